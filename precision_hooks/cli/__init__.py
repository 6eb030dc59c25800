"""The commands, running a script, and the config file."""

from .run import main

__all__ = ["main"]
