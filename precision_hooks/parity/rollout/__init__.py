"""Compares a sampler's log-probabilities with the trainer's."""
