"""Coverage of 95% forecast intervals, one and eight steps ahead, on simulated data."""

from typing import Any

import numpy as np
import pandas as pd
from torch import Generator, Tensor

import torchsparse_ts as ts
from experiments import common, designs

STEPS, ORIGINS, SPACING = 8, 10, 50
OU_STEP = 0.25


def simulated(design: str, size: int, generator: Generator) -> tuple[Tensor, int]:
    """Paths, and how many of their rows are fitted."""
    n = {"poisson": 1000, "overdispersed": 2000, "ou": 1600}[design]
    length, common_options = n + ORIGINS * SPACING, {"batch": (size,), "generator": generator}
    simulate: Any = ts.simulate
    if design == "ou":
        return simulate.ornstein_uhlenbeck(designs.ou_matrix(), length, OU_STEP, **common_options), n
    if design == "poisson":
        return simulate.inar(designs.CASE_LAGS, 0.5, length, **common_options), n
    return simulate.inar(designs.DISPERSED_LAGS, 1.0, length, size=2.0, **common_options), n


def study(size: int, generator: Generator, design: str) -> dict[str, Any]:
    paths, n = simulated(design, size, generator)

    def run(path: np.ndarray) -> dict[str, float]:
        model = ts.OrnsteinUhlenbeck().fit(path[:n], OU_STEP) if design == "ou" else ts.INAR(20).fit(path[:n])
        covered = []
        for origin in range(n, len(path), SPACING):
            table = model.forecast(STEPS, history=path[:origin], n_paths=1000, random_state=origin)
            actual = pd.Series(path[origin : origin + STEPS].ravel(), table.index)
            covered.append(
                actual.between(table["lower"], table["upper"]).to_numpy().reshape(STEPS, -1).mean(1)
            )
        return {"1 step": np.mean(covered, 0)[0], f"{STEPS} steps": np.mean(covered, 0)[-1]}

    return common.stacked(map(run, paths.cpu().numpy()))


def main(argv: list[str] | None = None) -> None:
    args = common.parser(__doc__, replications=300).parse_args(argv)
    rows = {}
    # Each Ornstein–Uhlenbeck path holds twenty series.
    for design, runs in {"poisson": None, "overdispersed": None, "ou": 20}.items():
        results = common.replicate(study, "forecasts", args, 20, runs, design=design)
        rows[design] = common.means(results) | {
            "largest s.e.": max(map(common.standard_error, results.values()))
        }
    common.report(pd.DataFrame(rows).T.round(3), "forecasts", args)


if __name__ == "__main__":
    main()
