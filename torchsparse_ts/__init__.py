"""Sparse inference for high-dimensional time series."""
