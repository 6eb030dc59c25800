"""Runs any code for real in float32. It shares nothing with the shadow, so each can check the other."""

from .draws import Draws
from .run import Float32Run, NoFloat32Run, run_compiled_in_float32, run_in_float32

__all__ = ["Draws", "Float32Run", "NoFloat32Run", "run_compiled_in_float32", "run_in_float32"]
