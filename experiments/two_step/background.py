"""False links with and without a background, what is found where there is none, and what looking costs."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.signal import lfilter

import torchsparse_ts as ts
from experiments import common, designs

NONE = {"deterministic": None, "factors": None}
BURN_IN, NEAR = 100, 10
Rng = np.random.Generator
Study = Callable[[Rng], dict[str, float]]


def filtered(lags: list[float], shape: tuple[int, ...], rng: Rng) -> np.ndarray:
    return lfilter([1], [1, *(-np.array(lags))], rng.normal(size=(shape[0] + BURN_IN, *shape[1:])), 0)[
        BURN_IN:
    ]


def seasonal_counts(series: int, rng: Rng) -> np.ndarray:
    return rng.poisson(10 + 5 * np.sin(2 * np.pi * np.arange(520) / 52)[:, None], (520, series))


def factor_panel(rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    """Thirty series on one AR(0.8) factor, and five links (target, source) in what is left."""
    links, own = np.zeros((30, 30), dtype=bool), rng.normal(size=(501, 30))
    links[np.arange(1, 10, 2), np.arange(0, 10, 2)] = True
    return 0.6 * filtered([0.8], (500, 1), rng) * rng.uniform(0.5, 1.5, 30) + own[1:] + 0.4 * own[
        :-1
    ] @ links.T, links


def judged(model: Any, data: np.ndarray, links: np.ndarray) -> dict[str, float]:
    def false_terms(fit: Any) -> float:
        return (fit.support_ & ~links & ~np.eye(len(links), dtype=bool)).sum()

    without = false_terms(model.set_params(**NONE).fit(data))
    tests = model.set_params(deterministic="auto", factors="auto").fit(data).granger().query("significant")
    return {
        "false terms without": without,
        "false terms": false_terms(model),
        "true links": (model.support_[0] & links).sum(),
        "false discoveries": (~links[tests["target"], tests["source"]]).sum() / max(len(tests), 1),
        "groups found": len(model.background_),
    }


def season(series: int, rng: Rng) -> dict[str, float]:
    return judged(ts.INAR(2), seasonal_counts(series, rng), np.zeros((series, series), dtype=bool))


def shift(rng: Rng) -> dict[str, float]:
    model = ts.Autoregression(10).fit(rng.normal(size=500) + 2.0 * (np.arange(500) >= 250))
    times = model.background_.query("kind == 'shift'")["time"]
    right = not model.support_.any() and any(abs(time - 250) <= NEAR for time in times)
    return {"right": right, "groups found": len(model.background_)}


def run_levels(own: float, rng: Rng) -> dict[str, float]:
    """Forty runs of twenty rows, whose levels have a standard deviation of 2."""
    runs = (filtered([own], (20, 40), rng) + 2 * rng.normal(size=40)).T[..., None]
    model = ts.Autoregression(1).fit(runs)
    lower, upper = model.conf_int().iloc[0]
    return {"covered": lower <= own <= upper, "width": upper - lower, "groups found": len(model.background_)}


def counts(coef: Any, rng: Rng) -> np.ndarray:
    seed = common.torch_generator(rng)
    return ts.simulate.inar(
        designs.network(coef, seed)[None] if isinstance(coef, int) else coef, 0.5, 1000, generator=seed
    ).numpy()


CLEAN: dict[str, tuple[Any, Callable[[Rng], np.ndarray]]] = {
    "case1": (ts.INAR(10), partial(counts, designs.CASE_LAGS)),
    "case2": (ts.INAR(20), partial(counts, designs.CASE_LAGS)),
    "case3": (ts.INAR(1), partial(counts, 100)),
    "case4": (ts.INAR(1), partial(counts, 200)),
    "gaussian": (ts.Autoregression(20), lambda rng: rng.normal(size=1000)),
    "t3": (ts.Autoregression(20), lambda rng: rng.standard_t(3, 1000)),
    "poisson0.05": (ts.INAR(20), lambda rng: rng.poisson(0.05, 1000)),
    "t3-panel": (ts.Autoregression(1), lambda rng: rng.standard_t(3, (1000, 100))),
    "poisson0.05-panel": (ts.INAR(1), lambda rng: rng.poisson(0.05, (1000, 100))),
    "ar0.9": (ts.Autoregression(10), partial(filtered, [0.9], (500,))),
    "cyclical": (ts.Autoregression(10), partial(filtered, [1.6, -0.9], (500,))),
    "walk": (ts.Autoregression(10), partial(filtered, [1.0], (500,))),
    "walks": (ts.Autoregression(2), partial(filtered, [1.0], (300, 10))),
    "runs": (ts.Autoregression(2), lambda rng: filtered([0.5], (20, 40), rng).T[..., None]),
}


def clean(name: str, rng: Rng) -> dict[str, float]:
    model, data = CLEAN[name][0], CLEAN[name][1](rng)
    without = common.timed(partial(model.set_params(**NONE).fit, data))[0]
    seconds = common.timed(partial(model.set_params(deterministic="auto", factors="auto").fit, data))[0]
    found = len(model.background_) > 0
    return {"any background": found, "time over none": np.nan if found else seconds / without}


STUDIES: dict[str, Study] = {
    "season4": partial(season, 4),
    "season10": partial(season, 10),
    "shift": shift,
    "factor": lambda rng: judged(ts.Autoregression(2), *factor_panel(rng)),
    "levels0": partial(run_levels, 0.0),
    "levels0.5": partial(run_levels, 0.5),
    "levels0.8": partial(run_levels, 0.8),
    **{name: partial(clean, name) for name in CLEAN},
}


def main(argv: list[str] | None = None) -> None:
    warnings.simplefilter("ignore", ts.NonStationaryWarning)
    common.tabulate_studies(STUDIES, "background", __doc__, 200, argv)


if __name__ == "__main__":
    main()
