"""Reads tensors, wrappers, optimizers and steps into facts. Judges nothing, changes nothing."""
