"""Size, false discoveries and power of `granger()`, beside the F-tests of a full VAR; and own lags kept."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch import Generator

import torchsparse_ts as ts
from experiments import common, designs

LAGS, LEVEL, BURN_IN = 4, 0.05, 100
# Series, rows, and whether the noise is GARCH(1, 1).
DESIGNS = {"spread": (20, 500, False), "wide": (40, 120, False), "garch": (20, 500, True)}


def spread(series: int, n: int, garch: bool, generator: Generator) -> tuple[np.ndarray, np.ndarray]:
    """AR(0.3) series with ten links of 0.09 on each of four lags; and the links, (target, source)."""
    links = np.zeros((series, series), dtype=bool)
    links[np.arange(1, 20, 2), np.arange(0, 20, 2)] = True
    path, variance = designs.normal((n + BURN_IN, series), generator).cpu().numpy(), np.ones(series)
    for now in range(LAGS, len(path)):
        shock = path[now] * variance**0.5
        variance = 0.05 + 0.15 * shock**2 + 0.8 * variance if garch else variance
        path[now] = 0.3 * path[now - 1] + 0.09 * links @ path[now - LAGS : now].sum(0) + shock
    return path[BURN_IN:], links


def full_var(path: np.ndarray) -> np.ndarray:
    """p-values (target, source), or NaN with more terms than rows."""
    y, series = path[LAGS:], path.shape[1]
    X = np.hstack([*(path[LAGS - lag : -lag] for lag in range(1, LAGS + 1)), np.ones((len(y), 1))])
    if (freedom := len(y) - X.shape[1]) <= 0:
        return np.full((series, series), np.nan)
    inverse = np.linalg.inv(X.T @ X)
    coef = inverse @ X.T @ y
    groups = np.arange(LAGS * series).reshape(LAGS, series).T
    squares = [np.sum(coef[at] * np.linalg.solve(inverse[np.ix_(at, at)], coef[at]), 0) for at in groups]
    return stats.f.sf((squares / (np.square(y - X @ coef).sum(0) / freedom)).T / LAGS, LAGS, freedom)


def study(size: int, generator: Generator, design: str) -> dict[str, Any]:
    def run() -> dict[str, float]:
        path, links = spread(*DESIGNS[design], generator)
        tests = ts.Autoregression(LAGS).fit(path).granger()
        pairs = tests["target"], tests["source"]
        true, rejected, peer = links[pairs], tests["p_value"] < LEVEL, full_var(path)[pairs]
        return {
            "size": rejected[~true].mean(),
            "power": rejected[true].mean(),
            "false discoveries": (tests["significant"] & ~true).sum() / max(tests["significant"].sum(), 1),
            "VAR size": np.mean(np.heaviside(LEVEL - peer[~true], 0)),
            "VAR power": np.mean(np.heaviside(LEVEL - peer[true], 0)),
        }

    return common.stacked(run() for _ in range(size))


def own_lags(size: int, generator: Generator) -> dict[str, Any]:
    """Ten AR(0.5) series of 300 rows whose shocks correlate at 0.95."""

    def run() -> dict[str, float]:
        shocks = designs.normal((300, 11), generator).cpu()
        path = 0.95**0.5 * shocks[:, :1] + 0.05**0.5 * shocks[:, 1:]
        for now in range(1, len(path)):
            path[now] += 0.5 * path[now - 1]
        support = torch.from_numpy(ts.Autoregression(2).fit(path.numpy()).support_)
        own = float(support[0].diagonal().sum())
        return {"own lags kept": own, "other terms": float(support.sum()) - own}

    return common.stacked(run() for _ in range(size))


def main(argv: list[str] | None = None) -> None:
    args = common.parser(__doc__, replications=200).parse_args(argv)
    rows = {name: common.means(common.replicate(study, "granger", args, design=name)) for name in DESIGNS}
    rows["correlated shocks"] = common.means(common.replicate(own_lags, "granger", args))
    common.report(pd.DataFrame(rows).T.round(3), "granger", args)


if __name__ == "__main__":
    main()
