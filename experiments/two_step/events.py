"""Hawkes fits where rates vary, times are rounded, links are weak or negative, and sizes matter."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import torchsparse_ts as ts
from experiments import common

Rng = np.random.Generator
MAX_LAG, SIZE_EFFECT = 8.0, 1.0
MONDAY, HOLIDAYS = pd.Timestamp("2024-01-01"), (14, 44, 67)


def ring_matrix(marks: int) -> np.ndarray:
    return 0.3 * np.eye(marks) + 0.25 * np.roll(np.eye(marks), 1, 0)


def ring(marks: int, events: int, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    end, seed = events / marks * 0.45 / 0.2, common.torch_generator(rng)
    times, labels = ts.simulate.hawkes(0.2, ring_matrix(marks), end, generator=seed)
    return times.numpy(), labels.numpy()


def thinned(rate: Any, most: float, end: float, rng: Rng) -> np.ndarray:
    times = np.sort(rng.uniform(0, end, rng.poisson(most * end)))
    return times[rng.uniform(0, most, len(times)) < rate(times)]


def ratio(model: ts.Hawkes, truth: float) -> dict[str, float]:
    lower, upper = model.linear_combination(np.diff(model.blocks_)).loc[0, ["lower", "upper"]]
    return {
        "ratio": model.branching_matrix_.item(),
        "covered": lower <= truth <= upper,
        "significant": len(model.edges()) > 0,
        "any background": len(model.background_) > 0,
    }


def unexcited(rate: Any, most: float, end: float, max_lag: float, rng: Rng) -> dict[str, float]:
    return ratio(ts.Hawkes(max_lag).fit(thinned(rate, most, end, rng)), 0.0)


def excited(rng: Rng) -> dict[str, float]:
    times = ts.simulate.hawkes(0.5, 0.6, 1000.0, generator=common.torch_generator(rng))[0]
    return ratio(ts.Hawkes(MAX_LAG).fit(times), 0.6)


def is_working(days: np.ndarray) -> np.ndarray:
    return (np.abs(days % 1 * 24 - 13) < 4) & (days % 7 < 5)


def working(
    rng: Rng,
    is_open: Any = is_working,
    rate: float = 30,
    delay: float = 0.01,
    end: float = 84,
    shape: Any = np.ones_like,
    ratio: float = 0.5,
) -> np.ndarray:
    """Days from a Monday, with this branching `ratio`. No event of any kind comes while closed."""
    times, parents = [], thinned(lambda t: rate * is_open(t) * shape(t), rate, end, rng)
    while len(parents):
        times.append(parents)
        parents = parents.repeat(rng.poisson(ratio, len(parents)))
        parents = parents + rng.exponential(delay, len(parents))
        parents = parents[is_open(parents) & (parents < end)]
    return np.sort(np.concatenate(times))


def is_trading(days: np.ndarray) -> np.ndarray:
    return is_working(days) & ~np.isin(days // 1, HOLIDAYS)


def trading(rng: Rng) -> dict[str, float]:
    """With holidays, and a baseline that is five times as high at the ends of the day as in its middle."""
    days = working(rng, is_trading, 300, shape=lambda t: 0.2 + 0.8 * ((t % 1 * 24 - 13) / 4) ** 2)
    model = ts.Hawkes("2h").fit(MONDAY + pd.to_timedelta(days, unit="D"))
    return ratio(model, 0.5) | {"converged": model.converged_}


def rounded(rng: Rng) -> dict[str, float]:
    times = ts.simulate.hawkes(0.5, 0.6, 1000.0, decay=4.0, generator=common.torch_generator(rng))[0]
    model = ts.Hawkes(7).fit(times.floor())
    upper = float(str(model.summary().facts["Ratio with the excess"]).partition(",")[0])
    return {
        "ratio": model.branching_matrix_.item(),
        "with the excess": upper,
        "any background": len(model.background_) > 0,
    }


def weak_links(rng: Rng) -> dict[str, float]:
    """Ten marks with 500 events each."""
    model, truth = ts.Hawkes(MAX_LAG).fit(*ring(10, 5000, rng)), ring_matrix(10)
    found, tests = model.branching_matrix_ > 0, model.granger()
    null = tests[truth[tests["target"], tests["source"]] == 0]
    return {
        "found": found[truth == 0.25].mean(),
        "false links": found[truth == 0].sum(),
        "size": (null["p_value"] < 0.05).mean(),
    }


def common_input(rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    """Twelve marks that follow a thirteenth, which is not recorded. Mark 0 also triggers mark 1."""
    matrix = np.zeros((13, 13))
    matrix[:12, 12], matrix[1, 0] = 0.3, 0.3
    times, marks = ts.simulate.hawkes(0.2, matrix, 8000.0, generator=common.torch_generator(rng))
    return times[marks < 12].numpy(), marks[marks < 12].numpy()


def unseen(rng: Rng) -> dict[str, float]:
    data, others = common_input(rng), ~np.eye(12, dtype=bool)
    found, without = (
        ts.Hawkes(MAX_LAG, factors=kind).fit(*data).branching_matrix_ > 0 for kind in ("auto", None)
    )
    return {
        "found": found[1, 0],
        "false links": found[others].sum() - found[1, 0],
        "false links without": without[others].sum() - without[1, 0],
    }


def inhibited(rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    """Mark 1 has half its rate for one unit of time after any event of mark 0. Each has 2,000 events."""
    first, rate = np.sort(rng.uniform(0, 4000, 2000)), 0.5 / (1 - (1 - np.exp(-0.5)) / 2)
    second = thinned(
        lambda t: rate / (1 + (first.searchsorted(t) > first.searchsorted(t - 1))), rate, 4000, rng
    )
    return np.append(first, second), np.repeat([0, 1], [len(first), len(second)])


def inhibition(rng: Rng) -> dict[str, float]:
    matrix = ts.Hawkes(MAX_LAG, signed=True).fit(*inhibited(rng)).branching_matrix_
    return {"found": matrix[1, 0] < 0, "false links": np.count_nonzero(matrix) - (matrix[1, 0] != 0)}


def sized(rng: Rng, end: float = 2000.0) -> tuple[np.ndarray, np.ndarray]:
    """A branching ratio of 0.5, with sizes that are exponential of mean 0.4."""
    times, sizes, parents = [], [], rng.uniform(0, end, rng.poisson(0.5 * end))
    while len(parents):
        times.append(parents)
        sizes.append(rng.exponential(0.4, len(parents)))
        parents = parents.repeat(rng.poisson(0.5 * (1 - 0.4 * SIZE_EFFECT) * np.exp(SIZE_EFFECT * sizes[-1])))
        parents = parents + rng.exponential(1, len(parents))
        parents = parents[parents < end]
    return np.concatenate(times), np.concatenate(sizes)


def sizes(rng: Rng) -> dict[str, float]:
    times, magnitudes = sized(rng)
    model = ts.Hawkes(MAX_LAG).fit(times, sizes=magnitudes)
    lower, upper = model.conf_int(terms="size effect").iloc[0]
    return ratio(model, 0.5) | {
        "size effect": model.size_effect_,
        "its coverage": lower <= SIZE_EFFECT <= upper,
    }


STUDIES: dict[str, Any] = {
    "daily": partial(unexcited, lambda t: 25 * (1 + 0.8 * np.sin(2 * np.pi * t)), 45, 60, 0.25),
    "office": partial(unexcited, lambda t: 100 * (np.abs(t % 1 * 24 - 13) < 4), 100, 60, 1 / 24),
    "drifting": partial(unexcited, lambda t: 6700 / 15_700 * (0.5 + t / 15_700), 0.65, 15_700, 30),
    "hawkes": excited,
    "working": lambda rng: ratio(ts.Hawkes("2h").fit(MONDAY + pd.to_timedelta(working(rng), unit="D")), 0.5),
    "trading": trading,
    "rounded": rounded,
    "weak": weak_links,
    "unseen": unseen,
    "inhibition": inhibition,
    "sizes": sizes,
}


def main(argv: list[str] | None = None) -> None:
    common.tabulate_studies(STUDIES, "events", __doc__, 200, argv)


if __name__ == "__main__":
    main()
