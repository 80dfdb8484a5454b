"""How well `granger()` ranks the true links, by AUROC, beside a VAR's F-tests, LassoCV and tigramite's PCMCI.

The folder may hold dream3_ecoli1.npz and dream3_yeast1.npz, with `runs` (run, time, gene), and spikes.npz,
with `times` in seconds and `marks`. Each has `graph[target, source]`. Peers see spikes as counts in bins.
"""

import importlib.util
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LassoCV
from sklearn.metrics import roc_auc_score

import torchsparse_ts as ts
from experiments import common
from experiments.two_step.coupled import f1, observed_lorenz

SPIKE_LAG, SPIKE_BIN = 0.02, 0.005
# The data as runs (run, time, series), the peers' lags, the graph, and our fit.
Case = tuple[np.ndarray, int, np.ndarray, Callable[[], Any]]


def lagged(runs: np.ndarray, max_lag: int) -> tuple[np.ndarray, np.ndarray]:
    lags = np.concatenate([runs[:, max_lag - lag : -lag] for lag in range(1, max_lag + 1)], -1)
    X, y = lags.reshape(-1, lags.shape[-1]), runs[:, max_lag:].reshape(-1, runs.shape[-1])
    return (X - X.mean(0)) / X.std(0), (y - y.mean(0)) / y.std(0)


def f_tests(runs: np.ndarray, max_lag: int) -> np.ndarray:
    X, y = lagged(runs, max_lag)
    inverse = np.linalg.inv(X.T @ X)
    coef, groups = inverse @ X.T @ y, np.arange(X.shape[1]).reshape(max_lag, -1).T
    squares = [np.sum(coef[at] * np.linalg.solve(inverse[np.ix_(at, at)], coef[at]), 0) for at in groups]
    return (squares / np.square(y - X @ coef).sum(0)).T


def lasso(runs: np.ndarray, max_lag: int) -> np.ndarray:
    X, y = lagged(runs, max_lag)
    return np.array(
        [np.linalg.norm(LassoCV().fit(X, each).coef_.reshape(max_lag, -1), axis=0) for each in y.T]
    )


def pcmci(runs: np.ndarray, max_lag: int) -> np.ndarray:
    from tigramite.data_processing import DataFrame
    from tigramite.independence_tests.parcorr import ParCorr
    from tigramite.pcmci import PCMCI

    found = PCMCI(DataFrame(runs, analysis_mode="multiple"), ParCorr()).run_pcmci(tau_min=1, tau_max=max_lag)
    return np.abs(found["val_matrix"][..., 1:]).max(-1).T


def cases(folder: Path | None, rng: np.random.Generator) -> Iterator[tuple[str, Case]]:
    graph = sum(np.roll(np.eye(20), shift, 1) for shift in (1, -1, -2))
    for force in (10, 40):
        path = observed_lorenz(force, 250, rng)
        model = ts.Diffusion(basis=ts.Polynomial(2, interactions=True))
        yield f"lorenz, F = {force}", (path[None], 2, np.asarray(graph), partial(model.fit, path, dt=0.05))
    for file in sorted(folder.glob("dream3_*.npz")) if folder else ():
        data = np.load(file)
        yield (
            file.stem,
            (data["runs"].astype(float), 2, data["graph"], partial(ts.Autoregression(2).fit, data["runs"])),
        )
    if folder and (folder / "spikes.npz").exists():
        data = np.load(folder / "spikes.npz")
        counts = np.zeros((int(data["times"].max() / SPIKE_BIN) + 1, len(data["graph"])))
        np.add.at(counts, ((data["times"] / SPIKE_BIN).astype(int), data["marks"]), 1)
        fit = partial(ts.Hawkes(SPIKE_LAG).fit, data["times"], data["marks"])
        yield "spikes", (counts[None], round(SPIKE_LAG / SPIKE_BIN), data["graph"], fit)


def main(argv: list[str] | None = None) -> None:
    peers = {"VAR": f_tests, "LassoCV": lasso} | (
        {"PCMCI": pcmci} if importlib.util.find_spec("tigramite") else {}
    )
    options = common.parser(__doc__, replications=1)
    options.add_argument("folder", type=Path, nargs="?")
    options.add_argument("--peers", nargs="*", choices=peers, default=list(peers))
    options.add_argument("--only", nargs="+", default=[""], help="the data whose names start so")
    args, rows = options.parse_args(argv), {}
    warnings.simplefilter("ignore")
    for name, (runs, max_lag, graph, fit) in cases(args.folder, np.random.default_rng(args.seed)):
        if not name.startswith(tuple(args.only)):
            continue
        seconds, tests = common.timed(lambda fit=fit: fit().granger())  # type: ignore[misc]
        pairs = tests["target"], tests["source"]
        truth = graph[pairs] != 0
        auroc = roc_auc_score(truth, -tests["p_value"].fillna(1.0))
        rows[name, "ours"] = {"AUROC": auroc, "F1": f1(tests["significant"], truth), "seconds": seconds}
        for peer in args.peers:
            seconds, scores = common.timed(partial(peers[peer], runs, max_lag))
            rows[name, peer] = {"AUROC": roc_auc_score(truth, scores[pairs]), "seconds": seconds}
    common.report(pd.DataFrame(rows).T.rename_axis(["data", "method"]).round(3), "known_graphs", args)


if __name__ == "__main__":
    main()
