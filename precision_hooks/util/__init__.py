"""Names, patterns, files and modules."""
