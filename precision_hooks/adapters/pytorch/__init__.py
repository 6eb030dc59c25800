"""Plain PyTorch: loops that no framework runs."""
