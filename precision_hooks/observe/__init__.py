"""Turns models, optimizers and the events of a step into facts. It changes nothing."""
