"""Batched, seeded simulators."""

from torchsparse_ts.simulate.autoregression import autoregression
from torchsparse_ts.simulate.counts import inar
from torchsparse_ts.simulate.diffusion import euler_maruyama
from torchsparse_ts.simulate.hawkes import hawkes
from torchsparse_ts.simulate.ornstein_uhlenbeck import ornstein_uhlenbeck
from torchsparse_ts.simulate.var import spiked_var

__all__ = ["autoregression", "euler_maruyama", "hawkes", "inar", "ornstein_uhlenbeck", "spiked_var"]
