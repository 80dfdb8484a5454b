"""
A network behind a season
=========================

Series that share a season all seem to predict each other. The default fit finds the season by itself, and
keeps it out of the network.
"""

import matplotlib.pyplot as plt
import numpy as np

import torchsparse_ts as ts

SERIES, WEEKS = 24, 1040
rng = np.random.default_rng(0)
truth = np.zeros((SERIES, SERIES))
truth[np.arange(1, SERIES), np.arange(SERIES - 1) // 3] = 0.3  # a tree: each series drives three more
counts = np.zeros((WEEKS, SERIES))
for week in range(1, WEEKS):
    counts[week] = rng.poisson(6 + 4 * np.sin(2 * np.pi * week / 52) + truth @ counts[week - 1])

figure = plt.figure(figsize=(9, 5.1), layout="constrained")
models = {"Lags alone": ts.INAR(2, deterministic=None, factors=None), "By default": ts.INAR(2)}
for ax, (name, model) in zip(figure.subplots(1, 2), models.items(), strict=True):
    edges = model.fit(counts).edges(fdr=None)  # every link that was selected
    true = int((truth[edges["target"], edges["source"]] * (edges["lag"] == 1) > 0).sum())
    print(title := f"{name}: {true} of {SERIES - 1} links, and {len(edges) - true} false")
    ts.plot.network(edges, ax).set_title(title)
plt.show()
