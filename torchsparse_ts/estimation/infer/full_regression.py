"""One weighted regression on all columns, with sandwich errors and a correction for feedback.

It selects nothing, so no term that selection missed can bias it. It needs several rows for each column.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.core.design import shift_intercept
from torchsparse_ts.estimation.linearised import Linearised, Regression
from torchsparse_ts.estimation.sandwich import (
    classical_covariance,
    covariance,
    influences,
)
from torchsparse_ts.linalg.nested import cut
from torchsparse_ts.linalg.rows import apply, take, working_numbers


@dataclass(frozen=True, eq=False)
class FullRegression:
    """A batch of regressions, each of which takes one step from the sparse estimate `theta` (..., p).

    For a linear drift that step is weighted least squares. The columns are measured from `origin`. Those of
    zero `rank`, and those that columns of higher rank determine, stay at `theta`. If it `has_feedback`, a
    row's noise enters the columns of later rows, as in an autoregression. If it `has_rare_outcomes`, no
    variance is less than the classical one: a few rows that all have the usual outcome show no noise at all.
    """

    model: Linearised
    theta: Tensor
    rank: Tensor
    origin: Tensor
    cov_type: str
    has_feedback: bool
    has_rare_outcomes: bool

    def estimates(self, weights: Tensor | None = None) -> Tensor:
        """Each term's estimate, variance and correction for feedback, (..., p, 3); NaN if not identified.

        Given `weights` (q, p), the estimates of those combinations beside their covariance, (..., q, 1 + q).
        """
        model = self.model
        at_once = working_numbers(self.theta.device) // (self.theta.shape[-1] * model.slopes.n_rows) + 1
        if self.theta.ndim == 2 and len(self.theta) > at_once:  # A few problems' rows stay in cache.
            spans = (slice(start, start + at_once) for start in range(0, len(self.theta), at_once))
            return torch.cat([cut(self, -1, span).estimates(weights) for span in spans])

        fit = replace(model, response=model.response - model.slopes.times(self.theta)).regress(self.rank)
        correction = fit.spread(feedback_correction(fit) if self.has_feedback else 0 * fit.coef)
        estimate = shift_intercept(self.theta + fit.theta + correction, -self.origin)
        change = uncentring(fit, self.origin)
        robust = change @ covariance(fit, self.cov_type) @ change.mT
        if self.has_rare_outcomes:
            excess = classical_covariance(fit, change) - robust
            robust = robust + excess.diagonal(dim1=-2, dim2=-1).clamp_min(0).diag_embed()
        if weights is None:
            variance = fit.spread(robust.diagonal(dim1=-2, dim2=-1))
            found = torch.stack([estimate, variance, correction], -1)
            return found.where(fit.support.unsqueeze(-1), torch.nan)
        on_slots = take(weights, fit.index.unsqueeze(-2))
        return with_covariance(fit, weights, apply(weights, estimate), on_slots @ robust @ on_slots.mT)


def with_covariance(fit: Regression, weights: Tensor, estimate: Tensor, covariance: Tensor) -> Tensor:
    """(..., q, 1 + q): estimates of `weights` times θ beside their covariance; NaN if `fit` lacks a term."""
    unidentified = ((weights != 0) & ~fit.support.unsqueeze(-2)).any(-1, keepdim=True)
    return torch.cat([estimate.unsqueeze(-1), covariance], -1).masked_fill(unidentified, torch.nan)


def uncentring(fit: Regression, origin: Tensor) -> Tensor:
    """The matrix (..., k, k) that takes centred slots to the user's. The intercept is the last column."""
    is_intercept = (fit.index == origin.shape[-1] - 1).unsqueeze(-1)
    identity = torch.eye(fit.index.shape[-1], dtype=origin.dtype, device=origin.device)
    return identity - is_intercept * take(origin, fit.index).unsqueeze(-2)


def feedback_correction(fit: Regression) -> Tensor:
    """(..., k): minus the bias that least squares has where today's noise is in tomorrow's columns.

    With the hat matrix P and residuals e, it is (XᵀX)⁻¹ Σₛ xₛ Σₗ Pₛ,ₛ₋ₗ eₛ₋ₗ, for lags l from 1 to √n.
    """
    model = fit.model
    influence = influences(fit.pulls, model.weight * fit.residual, model)
    memory = math.isqrt(influence.n_rows)
    # Several outputs lie end to end, and are read whole.
    length = max(memory, influence.chunk_length) if model.outputs == 1 else model.slopes.n_rows
    echoes = []
    for start in range(0, influence.n_rows, length):
        first = max(0, start - memory)
        rows = influence.read(slice(first, start + length)).mT
        sums = pad(rows, (1 + memory - (start - first), 0)).cumsum_(-1)
        recent = sums[..., memory:-1] - sums[..., : -1 - memory]
        slopes = fit.slopes.read(slice(start, start + length)).mT.unflatten(-1, (model.outputs, -1))
        echoes.append(torch.linalg.vecdot(slopes, recent.unsqueeze(-2), dim=-3).flatten(-2))
    return fit.pulls.cross(model.weight * torch.cat(echoes, -1))
