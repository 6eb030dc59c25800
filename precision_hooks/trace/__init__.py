"""The one source of ops: what ran, where and when, and from which values."""
