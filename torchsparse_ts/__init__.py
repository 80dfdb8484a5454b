"""Sparse inference for high-dimensional time series."""

from torchsparse_ts import datasets, simulate
from torchsparse_ts.solvers.certificate import Solution, Status
from torchsparse_ts.solvers.dantzig import dantzig, dantzig_path
from torchsparse_ts.estimation.lags import lagged
from torchsparse_ts.estimation.fit import Fit
from torchsparse_ts.estimation.score import Score
from torchsparse_ts.estimation.two_step import two_step
from torchsparse_ts.estimation.variance import KernelVariance
