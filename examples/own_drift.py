"""
A drift of your own
===================

Sunspots switch between two regimes. The model is a torch function, whose terms are selected by name.
"""

import matplotlib.pyplot as plt
import numpy as np
import torch

import torchsparse_ts as ts


def two_regimes(lags: torch.Tensor, theta: dict[str, torch.Tensor]) -> torch.Tensor:
    active = torch.sigmoid((lags[:, 1] - 60) / 10)
    return theta["level"] + lags @ theta["always"] + active * (lags @ theta["active"])


sunspots = ts.datasets.load_sunspots()
start = {"level": 0.0, "always": np.zeros(11), "active": np.zeros(11)}
model = ts.Autoregression(11, two_regimes, start, keep="level").fit(sunspots)
print(model.summary())

figure = plt.figure(figsize=(10, 3.6), layout="constrained")
left, right = figure.subplots(1, 2)
ts.plot.coefficients(model.summary().table.drop("level"), left)
ts.plot.forecast(model.forecast(11, [0.5, 0.95], combine=True), sunspots, ax=right)
plt.show()
