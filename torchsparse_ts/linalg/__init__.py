"""Matrices, draws, devices and argument checks: what every layer above computes with."""
