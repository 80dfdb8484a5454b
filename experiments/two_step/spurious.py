"""Regressions between persistent series, and the rates of mean reversion of one or many."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from torch import Generator

import torchsparse_ts as ts
from experiments import common, designs

# The persistence of the 20 columns and of the errors, the coefficient of the first two, and a sort by y.
DESIGNS = {
    "AR(0.8)": (0.8, 0.8, 0.0, False),
    "random walks": (1.0, 1.0, 0.0, False),
    "random walks, two effects": (1.0, 1.0, 0.5, False),
    "cointegrated": (1.0, 0.5, 0.5, False),
    "independent": (0.0, 0.0, 0.3, False),
    "independent, sorted": (0.0, 0.0, 0.3, True),
}
RINGS = ((40, 2000), (20, 200), (100, 1000))  # series and rows


def persistent(rho: float, shape: tuple[int, ...], generator: Generator) -> np.ndarray:
    return lfilter([1], [1, -rho], designs.normal(shape, generator).cpu().numpy(), axis=0)


def regression(size: int, generator: Generator, design: str) -> dict[str, Any]:
    of_columns, of_errors, effect, sort = DESIGNS[design]
    truth = effect * (np.arange(20) < 2)

    def run() -> dict[str, float]:
        X = persistent(of_columns, (300, 20), generator)
        y = X @ truth + persistent(of_errors, (300,), generator)
        order = y.argsort() if sort else slice(None)
        model, plain = (
            ts.TwoStepRegressor(cov_type=kind).fit(X[order], y[order]) for kind in ("auto", "hc3")
        )
        lower, upper = model.conf_int().to_numpy()[:20].T
        return {
            "any false term": model.support_[truth == 0].any(),
            "with hc3": plain.support_[truth == 0].any(),
            "true terms found": model.support_[truth != 0].sum() / 2,
            "found with hc3": plain.support_[truth != 0].sum() / 2,
            "coverage": np.mean((lower <= truth) & (truth <= upper)),
        }

    return common.stacked(run() for _ in range(size))


def reversion(size: int, generator: Generator, rate: float) -> dict[str, Any]:
    def run() -> dict[str, float]:
        with warnings.catch_warnings(action="ignore", category=ts.NonStationaryWarning):
            model = ts.OrnsteinUhlenbeck().fit(persistent(np.exp(-rate), (500,), generator))
        lower, upper = model.conf_int().iloc[0]
        return {"excludes zero": not lower <= 0 <= upper, "coverage": lower <= -rate <= upper}

    return common.stacked(run() for _ in range(size))


def own_rates(size: int, generator: Generator, series: int, rows: int) -> dict[str, Any]:
    """The coverage of the rates in a ring of series that each keep nine tenths of their last value."""
    drift = 0.5 * np.roll(np.eye(series), 1, 1) - np.eye(series)

    def run() -> dict[str, float]:
        path = ts.simulate.ornstein_uhlenbeck(drift, rows, 0.1, generator=generator)
        own = ts.OrnsteinUhlenbeck().fit(path, dt=0.1).conf_int()[: series**2 : series + 1]
        return {"coverage": np.mean((own["lower"] <= -1) & (own["upper"] >= -1))}

    return common.stacked(run() for _ in range(size))


def main(argv: list[str] | None = None) -> None:
    args = common.parser(__doc__, replications=300).parse_args(argv)
    rows = {
        name: common.means(common.replicate(regression, "spurious", args, design=name)) for name in DESIGNS
    }
    for rate in (0.0, 0.01, 0.04):
        rows[f"rate {rate}"] = common.means(common.replicate(reversion, "spurious", args, rate=rate))
    args.replications = max(1, args.replications // 30)  # Each holds dozens of intervals.
    for series, length in RINGS:
        found = common.replicate(own_rates, "spurious", args, series=series, rows=length)
        rows[f"{series} series, {length} rows"] = common.means(found)
    common.report(pd.DataFrame(rows).T.round(3), "spurious", args)


if __name__ == "__main__":
    main()
