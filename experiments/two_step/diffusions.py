"""The Ornstein–Uhlenbeck estimator's selection, coverage and normality; and a double well's drift."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from scipy import stats
from torch import Generator, Tensor

import torchsparse_ts as ts
from experiments import common
from experiments.designs import ou_matrix

# Length of the record, step, scheme.
ROWS = [
    (200, 0.05, "trapezoid"),
    *((400, dt, scheme) for dt in (0.05, 0.25) for scheme in ("trapezoid", "euler")),
]
COVERED_SOURCES = 4  # each interval is a refit, so only these columns of the matrix get them
IDLE, WELL_STEP, WELL_ROWS = 50, 0.02, 20_000


def ornstein_uhlenbeck(
    size: int, generator: Generator, length: float, dt: float, scheme: str
) -> dict[str, Any]:
    matrix = ou_matrix()
    truth = matrix[:, :COVERED_SOURCES].ravel()

    def run(path: Tensor) -> dict[str, Any]:
        model = ts.OrnsteinUhlenbeck(scheme=scheme).fit(path, dt)
        lower, upper = model.conf_int(terms=range(COVERED_SOURCES)).to_numpy().T
        covered = (lower <= truth) & (truth <= upper)
        return {
            "exact rows": (model.support_ == (matrix != 0)).all(1).mean(),
            "covered, non-zero": covered[truth != 0].mean(),
            "covered, zero": covered[truth == 0].mean(),
            "z": np.diagonal(model.coef_ - matrix) / np.diagonal(model.stderr_),
        }

    paths = ts.simulate.ornstein_uhlenbeck(
        matrix, round(length / dt) + 1, dt, batch=(size,), generator=generator
    )
    return common.stacked(map(run, paths))


def well_drift(y: Tensor, theta: Tensor) -> Tensor:
    """A polynomial of degree five in the state, which is column 0, and a linear term in each covariate."""
    powers = y[:, :1] ** torch.arange(6, device=y.device)
    return powers @ theta[:6] + y[:, 1:] @ theta[6:]


def double_well(size: int, generator: Generator, rows: int) -> dict[str, Any]:
    """dX = (X − X³) dt + 0.7 √(1 + X² / 2) dW, beside idle Ornstein–Uhlenbeck covariates."""
    paths = ts.simulate.euler_maruyama(
        lambda x, _: x - x**3,
        1.0,
        rows,
        WELL_STEP,
        noise=lambda x, _: 0.7 * (1 + x**2 / 2).sqrt(),
        batch=(size,),
        generator=generator,
    )
    idle = ts.simulate.ornstein_uhlenbeck(-np.eye(IDLE), rows, WELL_STEP, batch=(size,), generator=generator)

    def run(path: Tensor, covariates: Tensor) -> dict[str, Any]:
        model = ts.Diffusion(well_drift, np.zeros(6 + IDLE)).fit(path, covariates, WELL_STEP)
        exact = np.flatnonzero(model.support_).tolist() == [1, 3]
        return {"exact": exact, "x": model.coef_[1], "x³": model.coef_[3], "converged": model.converged_}

    return common.stacked(map(run, paths, idle))


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=100)
    options.add_argument("--well-rows", type=int, default=WELL_ROWS)
    args = options.parse_args(argv)
    rows, figure = [], Figure(figsize=(11, 2.6), layout="constrained")
    for ax, (length, dt, scheme) in zip(figure.subplots(1, len(ROWS), sharey=True), ROWS, strict=True):
        results = common.replicate(ornstein_uhlenbeck, "ou", args, 20, length=length, dt=dt, scheme=scheme)
        z = results.pop("z").numpy().ravel()
        rows.append(
            common.means(results)
            | {"z mean": z.mean(), "z s.d.": z.std(), "Shapiro p": stats.shapiro(z).pvalue}
        )
        ax.hist(z, bins=30, density=True)
        ax.plot(grid := np.linspace(-4, 4), stats.norm.pdf(grid), color="black", linewidth=0.8)
        ax.set(title=f"T = {length}, Δ = {dt}\n{scheme}", xlabel="z of the diagonal")
    index = pd.MultiIndex.from_tuples(ROWS, names=["T", "Δ", "scheme"])
    common.report(pd.DataFrame(rows, index).round(3), "ou", args, figure)
    results = common.replicate(double_well, "double_well", args, 20, rows=args.well_rows)
    common.report(pd.DataFrame(results).agg(["mean", "std"]).round(3), "double_well", args)


if __name__ == "__main__":
    main()
