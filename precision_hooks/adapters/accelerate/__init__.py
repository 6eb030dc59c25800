"""Accelerate, and `transformers.Trainer` on top of it."""
