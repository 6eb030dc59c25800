"""Compares two implementations: is their gap rounding or a bug, and where does it start?"""
