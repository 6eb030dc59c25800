"""The only code that changes a model or its ops."""
