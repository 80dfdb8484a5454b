"""Batched linearized ADMM, on tensors."""
