"""Sparse inference for high-dimensional time series."""

from torchsparse_ts import datasets, simulate
from torchsparse_ts.blocks.basis import Polynomial, Splines
from torchsparse_ts.blocks.block import Block
from torchsparse_ts.blocks.lags import lagged
from torchsparse_ts.core.fit import Fit
from torchsparse_ts.data.long import from_long
from torchsparse_ts.estimation.laws.own_loss import Quantile
from torchsparse_ts.estimation.tensor_score import Score
from torchsparse_ts.estimation.two_step import two_step
from torchsparse_ts.estimation.variances.models import KernelVariance
from torchsparse_ts.models.autoregression import Autoregression
from torchsparse_ts.models.diffusion import Diffusion
from torchsparse_ts.models.hawkes import Hawkes
from torchsparse_ts.models.inar import INAR
from torchsparse_ts.models.load import load
from torchsparse_ts.models.ornstein_uhlenbeck import OrnsteinUhlenbeck
from torchsparse_ts.models.regressor import TwoStepRegressor
from torchsparse_ts.models.sparse_pca import SparsePCA
from torchsparse_ts.pca import sparse_pca
from torchsparse_ts.report import plot
from torchsparse_ts.results.warning import NonStationaryWarning
from torchsparse_ts.solvers.certificate import Solution, Status
from torchsparse_ts.solvers.dantzig import dantzig, dantzig_path
from torchsparse_ts.studies.backtest import backtest
from torchsparse_ts.studies.monte_carlo import monte_carlo

__version__ = "0.7.0"
__all__ = [
    "INAR",
    "Autoregression",
    "Block",
    "Diffusion",
    "Fit",
    "Hawkes",
    "KernelVariance",
    "NonStationaryWarning",
    "OrnsteinUhlenbeck",
    "Polynomial",
    "Quantile",
    "Score",
    "Solution",
    "SparsePCA",
    "Splines",
    "Status",
    "TwoStepRegressor",
    "backtest",
    "dantzig",
    "dantzig_path",
    "datasets",
    "from_long",
    "lagged",
    "load",
    "monte_carlo",
    "plot",
    "simulate",
    "sparse_pca",
    "two_step",
]
