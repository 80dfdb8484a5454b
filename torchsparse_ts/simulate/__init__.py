"""Batched, seeded simulators."""
