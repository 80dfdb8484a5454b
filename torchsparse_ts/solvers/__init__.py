"""Optimisation on tensors, with no statistics."""
