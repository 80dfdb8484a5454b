"""Nonlinear drifts: feasibility, selection, and error beside least squares on the true support."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.optimize import least_squares
from torch import Generator, Tensor

import torchsparse_ts as ts
from experiments import common, designs

N, COLUMNS = 300, 30
PATTERN = {0: 1.0, 3: -1.0, 6: 1.0, 19: 1.0}


def exponential(y: Tensor, theta: Tensor) -> Tensor:
    return torch.exp(y @ theta[:-1] + theta[-1])


def logistic(y: Tensor, theta: Tensor) -> Tensor:
    return torch.sigmoid(y @ theta)


def tanh(y: Tensor, theta: Tensor) -> Tensor:
    return torch.tanh(y[:, :15] @ theta[:15]) + y[:, 15:] @ theta[15:]


@dataclass(frozen=True)
class Study:
    drift: Callable[[Tensor, Tensor], Tensor]
    truth: dict[int, float]
    draw: Callable[[Tensor, Generator], Tensor]
    ready: str | None = None


STUDIES = {
    "exp": Study(
        exponential, {j: 0.7 * s for j, s in PATTERN.items()} | {COLUMNS: 0.5}, torch.poisson, "exponential"
    ),
    "logistic": Study(
        logistic,
        {j: 2.5 * s for j, s in PATTERN.items()},
        lambda m, g: torch.bernoulli(m, generator=g),
        "logistic",
    ),
    "tanh": Study(tanh, {0: 2, 3: -2, 6: 2, 19: 0.5}, lambda m, g: m + 0.5 * designs.normal(m.shape, g)),
}


def oracle_error(study: Study, features: Tensor, response: Tensor, truth: Tensor) -> float:
    """The error of SciPy's nonlinear least squares on the true support, started at the truth."""
    support = truth != 0

    def residual(values: np.ndarray) -> np.ndarray:
        return (
            response - study.drift(features, truth.masked_scatter(support, torch.from_numpy(values)))
        ).numpy()

    start = truth[support].numpy()
    return float(np.linalg.norm(least_squares(residual, start).x - start))


def violation(fit: ts.Fit, drift: object, features: Tensor, response: Tensor) -> Tensor:
    """How far each first step is beyond its bound on the true score, as a share of the bound."""
    theta = fit.dantzig_coef
    if isinstance(drift, str):
        centred = features - features.mean(-2, keepdim=True)
        mean = (features @ theta.unsqueeze(-1)).squeeze(-1) + fit.dantzig_intercept.unsqueeze(-1)
        mean = mean.exp() if drift == "exponential" else mean.sigmoid()
        score = ((response - mean).unsqueeze(-1) * centred).mean(-2)
    else:
        score = ts.Score(drift, features, response)(theta)
    return (score.abs() / fit.lam - 1).amax(-1)


def run(size: int, generator: Generator, design: str, ready: bool) -> dict[str, Any]:
    study = STUDIES[design]
    features = designs.correlated_columns((size, N, COLUMNS), 0.5, generator)
    truth = designs.sparse(max(COLUMNS, max(study.truth) + 1), study.truth, generator)
    response = study.draw(study.drift(features.flatten(0, 1), truth).view(-1, N), generator)
    drift = study.ready if ready else study.drift
    fit = ts.two_step(features, response, drift, None if ready else torch.zeros_like(truth))
    estimate = torch.cat([fit.coef, fit.intercept.unsqueeze(-1)], -1)[:, : len(truth)]
    feasible = violation(fit, drift, features, response) <= 1e-5
    return {
        "feasible": feasible,
        "wrongly converged": fit.converged & ~feasible,
        "converged": fit.converged,
        "exact selection": (fit.support == (truth != 0)[: fit.support.shape[-1]]).all(-1),
        "error": (estimate - truth).norm(dim=-1),
        "oracle": [
            oracle_error(study, *data, truth.cpu())
            for data in zip(features.cpu(), response.cpu(), strict=True)
        ],
    }


def main(argv: list[str] | None = None) -> None:
    args = common.parser(__doc__, replications=300).parse_args(argv)
    rows = {}
    for name, study in STUDIES.items():
        for ready in (False, True) if study.ready else (False,):
            results = common.replicate(run, "nonlinear", args, 50, design=name, ready=ready)
            ratio = float(results.pop("error").median() / results.pop("oracle").median())
            rows[name, "ready" if ready else "function"] = common.means(results) | {"error / oracle's": ratio}
    common.report(pd.DataFrame(rows).T.round(3), "nonlinear", args)


if __name__ == "__main__":
    main()
