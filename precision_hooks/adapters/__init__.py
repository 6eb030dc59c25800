"""Translate each framework's events into calls on a guard. They decide nothing."""
