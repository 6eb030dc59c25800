"""The names under which models that were pickled with `keep_fp32` by version 0.1 refer to their casts."""

from .boundary_casts import Edge, Slot

__all__ = ["Edge", "Slot"]
