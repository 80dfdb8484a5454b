"""Known graphs: how well a method ranks the true directed links (AUROC), and how well it picks them (F1).

A file of FOLDER/graphs has `lags`, and for each case `x_CASE` (run, time, series) and `g_CASE` [target,
source]. The DREAM3 files have `runs` and `graph`, and the spikes `times` in seconds, `marks` and `graph`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.metrics import roc_auc_score

import torchsparse_ts as ts
from experiments.scoreboard.trials import OURS, Figures, Plan, Trial, installed
from experiments.two_step.coupled import f1, observed_lorenz

QUICK_CASES = 4
FDR = 0.05
SPIKE_LAG = 0.02
# On wider panels PCMCI+ takes minutes, so the quick form leaves it out.
QUICK_PCMCI_SERIES = 15
# A score that ranks the pairs and a mask of those that are found, both [target, source].
Verdict = tuple[np.ndarray, np.ndarray]
Method = Callable[[np.ndarray, int], Verdict]


def lagged(runs: np.ndarray, max_lag: int) -> tuple[np.ndarray, np.ndarray]:
    """Centred lags, from lag 1 of every series on, and the centred values that follow them."""
    lags = np.concatenate([runs[:, max_lag - lag : -lag] for lag in range(1, max_lag + 1)], -1)
    X, y = lags.reshape(-1, lags.shape[-1]), runs[:, max_lag:].reshape(-1, runs.shape[-1])
    return X - X.mean(0), y - y.mean(0)


def from_table(tests: pd.DataFrame) -> Verdict:
    tests = tests.assign(score=tests["statistic"].fillna(0.0))
    score, found = (
        tests.pivot(index="target", columns="source", values=name).to_numpy(float, na_value=0.0)
        for name in ("score", "significant")
    )
    return score, found > 0


def granger(runs: np.ndarray, max_lag: int) -> Verdict:
    return from_table(ts.Autoregression(max_lag).fit(runs if len(runs) > 1 else runs[0]).granger())


def graph_table(runs: np.ndarray, max_lag: int) -> Verdict:
    return from_table(ts.Autoregression(max_lag).fit(runs if len(runs) > 1 else runs[0]).graph())


def var_f_tests(runs: np.ndarray, max_lag: int) -> Verdict:
    X, y = lagged(runs / runs.std((0, 1)), max_lag)
    inverse = np.linalg.pinv(X.T @ X)
    coef = inverse @ X.T @ y
    groups = np.arange(X.shape[1]).reshape(max_lag, -1).T
    squares = [np.sum(coef[at] * np.linalg.solve(inverse[np.ix_(at, at)], coef[at]), 0) for at in groups]
    freedom = len(X) - X.shape[1] - 1
    statistic = (squares / np.square(y - X @ coef).sum(0)).T * freedom / max_lag
    return statistic, _discoveries(stats.f.sf(statistic, max_lag, freedom))


def pcmci_plus(runs: np.ndarray, max_lag: int) -> Verdict:
    from tigramite.data_processing import DataFrame
    from tigramite.independence_tests.parcorr import ParCorr
    from tigramite.pcmci import PCMCI

    found = PCMCI(DataFrame(runs, analysis_mode="multiple"), ParCorr()).run_pcmciplus(tau_max=max_lag)
    against = found["graph"] == "<--"
    score = np.where(against, 0.0, np.abs(found["val_matrix"])).max(-1)
    return score.T, (found["graph"] == "-->").any(-1).T


def var_lingam(runs: np.ndarray, max_lag: int) -> Verdict:
    from lingam import VARLiNGAM

    rows = np.concatenate(runs / runs.std((0, 1)))
    score = np.abs(VARLiNGAM(max_lag, criterion=None).fit(rows).adjacency_matrices_).max(0)
    return score, score > 0


def _discoveries(p_values: np.ndarray) -> np.ndarray:
    pairs = ~np.eye(len(p_values), dtype=bool)
    found = np.zeros_like(pairs)
    found[pairs] = stats.false_discovery_control(np.nan_to_num(p_values[pairs], nan=1.0)) <= FDR
    return found


def judged(method: Callable[[], Verdict], graph: np.ndarray) -> Figures:
    score, found = method()
    pairs = ~np.eye(len(graph), dtype=bool)
    truth = graph[pairs] != 0
    return {"AUROC": roc_auc_score(truth, score[pairs]), "F1": f1(found[pairs], truth)}


def _methods(plan: Plan, series: int) -> dict[str, Method]:
    methods: dict[str, Method] = {OURS: graph_table, "granger()": granger, "VAR F": var_f_tests}
    if installed("tigramite") and (plan.full or series <= QUICK_PCMCI_SERIES):
        methods["PCMCI+"] = pcmci_plus
    if installed("lingam"):
        methods["VARLiNGAM"] = var_lingam
    return methods


def trials(plan: Plan) -> Iterator[Trial]:
    for path in sorted(plan.folder.glob("graphs/*.npz")):
        data = np.load(path)
        cases = [name.removeprefix("x_") for name in data if name.startswith("x_")]
        stride = 1 if plan.full else -(-len(cases) // QUICK_CASES)
        for number, case in list(enumerate(cases))[::stride]:
            runs, graph = data[f"x_{case}"], data[f"g_{case}"]
            for name, method in _methods(plan, len(graph)).items():
                work = partial(judged, partial(method, runs, int(data["lags"])), graph)
                yield Trial(path.stem, work, number, name)


def _fitted_tests(model: Any, *data: Any) -> Verdict:
    return from_table(model.fit(*data).granger())


def other_trials(plan: Plan) -> Iterator[Trial]:
    """A diffusion with quadratic terms, two large gene networks, and spikes."""
    graph = np.sum([np.roll(np.eye(20), shift, 1) for shift in (1, -1, -2)], 0)
    for force in (10, 40):
        name = f"Lorenz-96, F = {force}"
        path = observed_lorenz(force, 250, plan.rng(name))
        model = ts.Diffusion(basis=ts.Polynomial(2, interactions=True))
        yield Trial(name, partial(judged, partial(_fitted_tests, model, path, None, 0.05), graph))
        yield Trial(name, partial(judged, partial(var_f_tests, path[None], 2), graph), method="VAR F")
    for file in sorted(plan.folder.glob("dream3_*.npz")):
        data = np.load(file)
        for name, method in {OURS: granger, "VAR F": var_f_tests}.items():
            work = partial(judged, partial(method, data["runs"].astype(float), 2), data["graph"])
            yield Trial(file.stem, work, method=name)
    if plan.has("spikes.npz"):
        data = np.load(plan.folder / "spikes.npz")
        tests = partial(_fitted_tests, ts.Hawkes(SPIKE_LAG), data["times"], data["marks"])
        yield Trial("spikes", partial(judged, tests, data["graph"]))
