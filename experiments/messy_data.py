"""Several runs, missing cells and recording errors, each beside the clean data's result."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.signal import lfilter
from torch import Generator

import torchsparse_ts as ts
from experiments import common

SERIES, LAGS, BURN_IN = 20, 4, 100
# Each series has 0.4 on its own first lag, and 0.3 on one lag of the next.
COEF = np.zeros((LAGS, SERIES, SERIES))
COEF[0] = 0.4 * np.eye(SERIES)
COEF[np.arange(SERIES) % LAGS, np.arange(SERIES), np.roll(np.arange(SERIES), -1)] = 0.3
OWN = np.array([0.5, 0.0, 0.3, 0, 0, 0, 0, 0, 0, 0])


def _numpy(generator: Generator) -> np.random.Generator:
    return np.random.default_rng(int(torch.randint(2**62, (), generator=generator, device=generator.device)))


def panel(n: int, rng: np.random.Generator) -> np.ndarray:
    path = rng.normal(size=(n + BURN_IN, SERIES))
    for now in range(LAGS, len(path)):
        path[now] += np.einsum("lts,ls->t", COEF, path[now - LAGS : now][::-1])
    return path[BURN_IN:]


def _f1(model: ts.Autoregression) -> float:
    return 2 * model.support_[COEF != 0].sum() / (model.support_.sum() + np.count_nonzero(COEF))


def _coverage(model: ts.Autoregression, truth: np.ndarray) -> np.ndarray:
    lower, upper = model.conf_int().to_numpy()[: truth.size].T.reshape(2, *truth.shape)
    return (lower <= truth) & (truth <= upper)


def runs(rng: np.random.Generator, _: Generator) -> dict[str, float]:
    short, long = [panel(20, rng) for _ in range(40)], panel(700, rng)
    return {"messy": _f1(ts.Autoregression(LAGS).fit(short)), "clean": _f1(ts.Autoregression(LAGS).fit(long))}


def missing(rng: np.random.Generator, _: Generator) -> dict[str, float]:
    clean = panel(400, rng)
    model = ts.Autoregression(LAGS).fit(np.where(rng.random(clean.shape) < 0.05, np.nan, clean))
    covered = _coverage(model, COEF)
    scores = {"messy": _f1(model), "clean": _f1(ts.Autoregression(LAGS).fit(clean))}
    return scores | {"coverage, true": covered[COEF != 0].mean(), "coverage, zero": covered[COEF == 0].mean()}


def missing_in_pca(rng: np.random.Generator, generator: Generator) -> dict[str, float]:
    leading = (np.arange(512) < 10) / 10**0.5
    clean = ts.simulate.spiked_var(torch.from_numpy(leading), 0.85, 256, generator=generator).cpu().numpy()
    panels = {"messy": np.where(rng.random(clean.shape) < 0.1, np.nan, clean), "clean": clean}
    return {
        name: np.sqrt(1 - (ts.SparsePCA().fit(X).components_[0] @ leading) ** 2) for name, X in panels.items()
    }


def one_error(kind: str, rng: np.random.Generator, generator: Generator) -> dict[str, float]:
    """The share of targets with exactly their true terms."""
    model: ts.Autoregression | ts.INAR = ts.Autoregression(10)
    truth, row = OWN, rng.integers(500)
    if kind == "counts":
        model, clean = ts.INAR(10), ts.simulate.inar(OWN, 20.0, 500, generator=generator).cpu().numpy()
    elif kind == "signed":
        clean = lfilter([1], [1, *-OWN], rng.normal(size=500 + BURN_IN))[BURN_IN:]
    else:
        model, truth, clean = ts.Autoregression(LAGS), COEF, panel(500, rng)
    messy = clean.copy()
    messy.flat[row * clean[0].size] = {
        "counts": 3 * clean.flat[row],
        "signed": 20 * clean.std(),
        "panel": -9999,
    }[kind]
    wrong = {name: model.fit(x).support_ != (truth != 0) for name, x in (("clean", clean), ("messy", messy))}
    exact = {
        name: np.mean(~(cells.any((0, 2)) if cells.ndim == 3 else cells.any()))
        for name, cells in wrong.items()
    }
    return exact | {"cells removed": len(model.outliers_)}


def shocks(kind: str, rng: np.random.Generator, generator: Generator) -> dict[str, float]:
    """Exact selection by default, as `messy`, and with `outliers=None`, as `clean`."""
    noise, variance = rng.standard_t(3, 600) if kind == "t3" else rng.normal(size=600), 1.0
    for now in range(600 if kind == "GARCH" else 0):
        noise[now] *= variance**0.5
        variance = 0.05 + 0.15 * noise[now] ** 2 + 0.8 * variance
    x = lfilter([1], [1, *-OWN], noise)
    if kind == "over-dispersed":
        x = ts.simulate.inar(OWN, 1.0, 600, size=2.0, generator=generator).cpu().numpy()
    results = {}
    for name, outliers in (("clean", None), ("messy", "auto")):
        model = ts.Autoregression(10, outliers=outliers).fit(x[:500])
        results[name] = float((model.support_ == (OWN != 0)).all())
        results[f"error, {name}"] = np.sqrt(np.mean((model.predict(x) - x)[500:] ** 2))
    covered = _coverage(model, OWN)
    results |= {"coverage, true": covered[OWN != 0].mean(), "coverage, zero": covered[OWN == 0].mean()}
    return results | {"cells removed": len(model.outliers_)}


CASES: dict[str, Callable[[np.random.Generator, Generator], dict[str, float]]] = {
    "40 runs of 20, F1": runs,
    "5% missing, F1": missing,
    "10% missing, sine": missing_in_pca,
    **{f"one error, {kind}": partial(one_error, kind) for kind in ("counts", "signed", "panel")},
    **{f"real shocks, {kind}": partial(shocks, kind) for kind in ("t3", "GARCH", "over-dispersed")},
}


def study(size: int, generator: Generator, case: str) -> dict[str, Any]:
    rng = _numpy(generator)
    with warnings.catch_warnings(action="ignore", category=ts.NonStationaryWarning):
        return common.stacked(CASES[case](rng, generator) for _ in range(size))


def main(argv: list[str] | None = None) -> None:
    args = common.parser(__doc__, replications=200).parse_args(argv)
    rows = {case: common.means(common.replicate(study, "messy_data", args, case=case)) for case in CASES}
    common.report(pd.DataFrame(rows).T.round(3), "messy_data", args)


if __name__ == "__main__":
    main()
