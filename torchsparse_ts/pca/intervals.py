"""Estimates and errors of a component's loadings, by the delta method, which allow for serial dependence.

Selected loadings are those of plain PCA on the selected columns. Any other is that of PCA on the scores and
its column. Each is a mean of terms over time, whose variance is read from their slowest cosines.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchsparse_ts.linalg.kernels import product

# Of n^(2/3): the number of cosines (Lazarus, Lewis, Stock and Watson, 2018).
COSINES = 0.4
MAX_COSINES = 200  # Their t is then as good as normal.


class Loadings(NamedTuple):
    """Estimates (p,) of loadings, whose ratio to their `stderr` is Student's t on `freedom(n)` degrees."""

    estimate: Tensor
    stderr: Tensor


def freedom(n: int) -> int:
    return min(max(1, int(COSINES * n ** (2 / 3))), MAX_COSINES)


def cosines(scores: Tensor) -> Tensor:
    """The rows that take a column x to the slowest cosine coefficients of x × `scores` (n,), over n."""
    n = len(scores)
    time = (torch.arange(n, device=scores.device) + 0.5).double() / n
    order = torch.arange(1, freedom(n) + 1, device=scores.device).unsqueeze(1)
    return torch.cos(torch.pi * order * time) * scores * (2**0.5 / n)


def refitted(data: Tensor, squares: Tensor, beta: Tensor) -> Loadings:
    """The loadings of the component `beta` (p,) of centred `data` (n, p), with these mean `squares`."""
    selected = beta != 0
    first = _on_support(data[:, selected], squares[selected], beta[selected])
    # Columns that were selected by luck would take a share of the unit length from all the others.
    p = len(beta)
    k = int(beta.count_nonzero())
    is_clear = first.estimate.abs() > math.sqrt(2 * math.log(p)) * (1 - k / p) * first.stderr
    if is_clear.sum() > 1:
        beta = beta * selected.masked_scatter(selected, is_clear)
    return _on_support(data, squares, beta)


def _on_support(data: Tensor, squares: Tensor, beta: Tensor) -> Loadings:
    """The loadings of plain PCA on the support of `beta`, and on that and each other column."""
    n = len(data)
    selected = beta != 0
    left, singular, right = torch.linalg.svd(data[:, selected], full_matrices=False)
    overlap = right @ beta[selected]
    own = overlap.abs().argmax()
    direction, scores = (part * overlap[own].sign() for part in (right[own], left[:, own] * singular[own]))
    variances = singular.square() / n

    waves = cosines(scores)
    products = product(torch.cat([scores[None] / n, waves]), data)
    covariance = products[0]
    gap = variances[own] - squares
    estimate = torch.sin(torch.atan2(2 * covariance, gap) / 2)
    terms = products[1:] - torch.outer(waves @ scores, covariance / variances[own])
    terms /= torch.hypot(gap, 2 * covariance)

    # Among the selected columns, each other component pulls by its covariance with the scores over its gap.
    pull = (singular / (variances[own] - variances)).index_fill(0, own, 0.0)
    estimate[selected] = direction
    terms[:, selected] = (waves @ left * pull) @ right
    return Loadings(estimate, terms.square().mean(0).sqrt())
