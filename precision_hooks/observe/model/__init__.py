"""The models of a run: their tensors, their engines, and what belongs to them."""
