"""Recover a network of counts that also share a season. Give a file name to save the picture."""

import sys

import numpy as np
from matplotlib.figure import Figure

import torchsparse_ts as ts

SERIES, WEEKS = 24, 1040
rng = np.random.default_rng(0)
truth = np.zeros((SERIES, SERIES))
truth[np.arange(1, SERIES), np.arange(SERIES - 1) // 3] = 0.3  # a tree: each series drives three more
counts = np.zeros((WEEKS, SERIES))
for week in range(1, WEEKS):
    counts[week] = rng.poisson(6 + 4 * np.sin(2 * np.pi * week / 52) + truth @ counts[week - 1])

figure = Figure(figsize=(9, 5.1), layout="constrained")
models = {"Lags alone": ts.INAR(2, deterministic=None, factors=None), "By default": ts.INAR(2)}
for ax, (name, model) in zip(figure.subplots(1, 2), models.items(), strict=True):
    edges = model.fit(counts).edges()
    true = int((truth[edges["target"], edges["source"]] * (edges["lag"] == 1) > 0).sum())
    print(title := f"{name}: {true} of {SERIES - 1} links, and {len(edges) - true} false")
    ts.plot.network(edges, ax).set_title(title)
if len(sys.argv) > 1:
    figure.savefig(sys.argv[1], dpi=100)
