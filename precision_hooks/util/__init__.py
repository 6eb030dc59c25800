"""Names, patterns, files and module trees."""
