"""Sparse inference for high-dimensional time series."""

from torchsparse_ts import datasets, simulate
from torchsparse_ts.solvers.certificate import Solution, Status
from torchsparse_ts.solvers.dantzig import dantzig, dantzig_path
from torchsparse_ts.estimation.lags import lagged
