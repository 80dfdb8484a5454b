"""Batched, seeded simulators."""

from torchsparse_ts.simulate.counts import inar

__all__ = ["inar"]
