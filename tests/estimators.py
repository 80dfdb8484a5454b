"""One small case of each two-step estimator."""

import numpy as np
import pandas as pd
import torch
from sklearn.base import clone

import torchsparse_ts as ts


def cubic(y, theta):
    return theta[0] * y[:, 0] + theta[1] * y[:, 0] ** 3


GENERATOR = torch.Generator().manual_seed(0)
COUNTS = pd.DataFrame(
    ts.simulate.inar([[[0.5, 0], [0.4, 0]]], 2.0, 400, generator=GENERATOR).numpy(), columns=["a", "b"]
)
PATH = ts.simulate.ornstein_uhlenbeck(-np.eye(2), 800, 0.2, generator=GENERATOR).numpy()
TIMES = ts.simulate.hawkes(0.5, 0.6, 400.0, generator=GENERATOR)[0].numpy()
CASES = {
    "regressor": (ts.TwoStepRegressor(), (COUNTS[:-1], COUNTS["b"][1:])),
    "autoregression": (ts.Autoregression(2, deterministic=7), (COUNTS,)),
    "inar": (ts.INAR(2), (COUNTS,)),
    "hawkes": (ts.Hawkes(8), (TIMES,)),
    "diffusion": (ts.Diffusion(cubic, [0.0, 0.0]), (PATH[:, 0], None, 0.2)),
    "ou": (ts.OrnsteinUhlenbeck(), (PATH, 0.2)),
}
SERIES = [name for name in CASES if name != "regressor"]


def fitted(name, **parameters):
    model, data = CASES[name]
    return clone(model).set_params(**parameters).fit(*data)
