"""Batched, seeded simulators."""

from torchsparse_ts.simulate.counts import inar
from torchsparse_ts.simulate.var import spiked_var

__all__ = ["inar", "spiked_var"]
