"""Names, patterns and files."""
