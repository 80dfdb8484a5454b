"""True and false links beside hidden factors, on simulated panels and on portfolios' returns.

python -m experiments.hidden_factors [RETURNS.npz]
"""

import argparse
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import torchsparse_ts as ts

Pairs = Sequence[tuple[int, int]]
ROWS, WARM_UP, PANELS = 500, 100, 10
CHAIN = [(series, series + 1) for series in range(9)]
DESIGNS: dict[str, dict] = {
    "10 of 13": {"d": 13, "factors": [(0, 10)]},
    "7 of 7": {"d": 7, "factors": [(0, 7)]},
    "5 of 20": {"d": 20, "factors": [(0, 5)]},
    "three factors": {
        "d": 20,
        "factors": [(0, 20), (0, 8), (6, 14)],
        "now": [(0, 1), (8, 15), (16, 17), (17, 18)],
    },
    "chain": {"d": 10, "now": CHAIN},
    "chain and factor": {"d": 10, "factors": [(0, 10)], "now": CHAIN},
    "star": {"d": 10, "now": [(0, series) for series in range(1, 7)]},
    "slow": {"d": 8, "factors": [(0, 8)], "rho": 0.9},
    "two slow": {"d": 15, "factors": [(0, 9), (6, 15)], "lagged": [(0, 1), (4, 10), (12, 13)], "rho": 0.9},
}


def simulated(
    rng: np.random.Generator,
    d: int,
    factors: Pairs = (),
    now: Pairs = (),
    lagged: Pairs = (),
    rho: float = 0.0,
) -> tuple[np.ndarray, np.ndarray]:
    """A panel and its links [target, source].

    The noise is uniform, with edges (source, target) `now` and `lagged`. Each of the `factors` is an
    AR(`rho`) on a range of the series.
    """
    links = np.zeros((2, d, d))
    for kind, (pairs, size) in enumerate([(now, 0.5), (lagged, 0.3)]):
        links[kind, [target for _, target in pairs], [source for source, _ in pairs]] = size
    mixing = np.linalg.inv(np.eye(d) - links[0])
    x = rng.uniform(-(3**0.5), 3**0.5, (WARM_UP + ROWS, d))
    for t in range(1, len(x)):
        x[t] = mixing @ (links[1] @ x[t - 1] + x[t])
    for first, stop in factors:
        path = lfilter([(1 - rho**2) ** 0.5], [1, -rho], rng.normal(size=len(x)))
        x[:, first:stop] += np.outer(path, rng.uniform(0.7, 1.3, stop - first))
    return x[WARM_UP:], links.sum(0) > 0


def judged(model: ts.Autoregression, truth: np.ndarray) -> dict[tuple[str, str], float]:
    """For each table, the true links, the false ones, those of them that are only reversed, and F1."""
    figures: dict[tuple[str, str], float] = {}
    for call in ("graph", "granger"):
        found = getattr(model, call)().query("significant")
        hits = truth[found["target"], found["source"]]
        figures |= {
            (call, "true"): hits.sum(),
            (call, "false"): (~hits).sum(),
            (call, "reversed"): (~hits & truth[found["source"], found["target"]]).sum(),
            (call, "F1"): 2 * hits.sum() / max(1, len(found) + truth.sum() - truth.trace()),
        }
    return figures


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("returns", nargs="*", help="files of returns with their known graphs")
    arguments = parser.parse_args(argv)
    rows = {}
    for name, design in DESIGNS.items():
        panels = (simulated(np.random.default_rng(100 + seed), **design) for seed in range(PANELS))
        rows[name] = pd.DataFrame(judged(ts.Autoregression(2).fit(x), truth) for x, truth in panels).mean()
    for path in arguments.returns:
        data = np.load(path)
        for case in (name.removeprefix("x_") for name in data if name.startswith("x_")):
            model = ts.Autoregression(int(data["lags"])).fit(data[f"x_{case}"][0])
            rows[case] = pd.Series(judged(model, data[f"g_{case}"] != 0))
    print(pd.DataFrame(rows).T.round(2).to_string())


if __name__ == "__main__":
    main()
