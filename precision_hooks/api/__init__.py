"""The functions that need no framework."""
