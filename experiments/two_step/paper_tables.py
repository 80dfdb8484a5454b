"""Tables 1–4 and Figure 1 of the two-step paper: as printed, by its recipe, by our default, and by peers.

The recipe standardises the columns, picks λ by five random folds, thresholds at 0.05 and weights by the
fitted mean. BIC picks the order of a least-squares autoregression, so it applies to Cases 1 and 2 only.
"""

import argparse
from itertools import product

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from scipy import stats
from sklearn.linear_model import LassoCV
from torch import Generator, Tensor

import torchsparse_ts as ts
from experiments import common
from experiments.designs import DESIGNS
from experiments.two_step.royston import royston

NAME, CHUNK = "paper_tables", 50
COLUMNS = list(product((1, 2, 3, 4), (1000, 2000)))
PRINTED = pd.DataFrame(
    {
        "first ℓ∞": [0.061, 0.043, 0.064, 0.044, 0.083, 0.060, 0.083, 0.067],
        "first ℓ2": [0.085, 0.060, 0.090, 0.062, 0.114, 0.091, 0.115, 0.094],
        "exact": [0.816, 0.946, 0.822, 0.946, 0.940, 0.990, 0.910, 0.968],
        "final ℓ∞": [0.047, 0.033, 0.048, 0.032, 0.057, 0.038, 0.056, 0.036],
        "final ℓ2": [0.063, 0.043, 0.064, 0.043, 0.073, 0.048, 0.070, 0.046],
        "Royston p": ["< 0.01", 0.135, 0.15, 0.13, "< 0.01", 0.63, "< 0.01", "< 0.01"],
    },
    pd.MultiIndex.from_tuples(COLUMNS),
)
TRUE_TERMS = 4


def order_by_bic(features: Tensor, response: Tensor) -> Tensor:
    """Least squares on the first k lags, for the k with the least BIC. One QR serves every k."""
    n, p = features.shape[-2:]
    response = response - response.mean(-1, keepdim=True)
    q, r = torch.linalg.qr(features - features.mean(-2, keepdim=True))
    effects, orders = (response.unsqueeze(-2) @ q).squeeze(-2), torch.arange(p + 1, device=q.device)
    squares = response.square().sum(-1, keepdim=True) - torch.nn.functional.pad(
        effects.square().cumsum(-1), (1, 0)
    )
    best = (n * squares.log() + orders * np.log(n)).argmin(-1, keepdim=True)
    return torch.linalg.solve_triangular(r, (effects * (orders[1:] <= best)).unsqueeze(-1), upper=True)[
        ..., 0
    ]


def study(size: int, generator: Generator, case: int, n: int, method: str) -> dict[str, Tensor]:
    """Every method sees the same data, since a chunk's seed does not depend on the settings."""
    sample = DESIGNS[f"case{case}"](size, generator, n=n)
    features, response, estimates = sample.features, sample.response, {}
    if method == "LassoCV":
        data = zip(features.cpu().numpy(), response.cpu().numpy(), strict=True)
        estimates["final"] = response.new_tensor(np.array([LassoCV().fit(X, y).coef_ for X, y in data]))
    elif method == "BIC":
        estimates["final"] = order_by_bic(features, response)
    else:
        if method == "recipe":
            fit = ts.two_step(
                features, response, lam="cv", threshold=0.05, variance="mean", generator=generator
            )
        else:
            fit = ts.two_step(features, response, positive=True)
        estimates = {"first": fit.dantzig_coef, "final": fit.coef}
    results = {"error": estimates["final"] - sample.coef}
    results["exact"] = ((estimates["final"] != 0) == (sample.coef != 0)).all(-1)
    for step, coef in estimates.items():
        results[f"{step} ℓ∞"] = (coef - sample.coef).abs().amax(-1)
        results[f"{step} ℓ2"] = (coef - sample.coef).norm(dim=-1)
    return results


def histograms(errors: dict[tuple[int, int], Tensor], args: argparse.Namespace) -> Figure:
    """√n uᵀ(α̃ − α₀) for the recipe, with u uniform on [−1, 1]ᵖ and scaled to length one."""
    figure, rng = Figure(figsize=(10, 4.5), layout="constrained"), np.random.default_rng(args.seed)
    grid = figure.subplots(2, 4).T.ravel()
    for (case, n), error in errors.items():
        ax, u = grid[COLUMNS.index((case, n))], rng.uniform(-1, 1, error.shape[1])
        values = n**0.5 * error.numpy() @ u / np.linalg.norm(u)
        edges = ax.hist(values, bins=25, density=True)[1]
        ax.plot(edges, stats.norm.pdf(edges, values.mean(), values.std() or 1), color="black", linewidth=0.8)
        ax.set(title=f"Case {case}, n = {n}", yticks=[])
    return figure


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=500)
    options.add_argument("--cases", nargs="+", type=int, choices=(1, 2, 3, 4), default=(1, 2, 3, 4))
    options.add_argument("--no-peers", action="store_true", help="leave out LassoCV and BIC")
    args = options.parse_args(argv)
    rows, errors = {}, {}
    for case, n in (column for column in COLUMNS if column[0] in args.cases):
        rows[case, n, "printed"] = dict(PRINTED.loc[case, n])
        peers = [] if args.no_peers else ["LassoCV", "BIC"] if case <= 2 else ["LassoCV"]
        for method in ("recipe", "default", *peers):
            results = common.replicate(study, NAME, args, CHUNK, case=case, n=n, method=method)
            error = results.pop("error")
            row = common.means(results) | {"Royston p": royston(error[:, :TRUE_TERMS].numpy())}
            row |= {f"{name} s.e.": common.standard_error(results[name]) for name in ("exact", "final ℓ2")}
            rows[case, n, method] = {name: round(value, 4) for name, value in row.items()}
            if method == "recipe":
                errors[case, n] = error
    table = pd.DataFrame(rows.values(), pd.MultiIndex.from_tuples(rows, names=["case", "n", "method"]))
    common.report(table, NAME, args, histograms(errors, args))


if __name__ == "__main__":
    main()
