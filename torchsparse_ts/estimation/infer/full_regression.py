"""One weighted regression on all columns, with sandwich errors and a correction for feedback.

It selects nothing, so no term that selection missed can bias it. It needs several rows for each column.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchsparse_ts.core.design import shift_intercept
from torchsparse_ts.estimation.linearised import Linearised, by_priority, inverted
from torchsparse_ts.estimation.sandwich import clustered_by_time, left_out
from torchsparse_ts.linalg.kernels import product
from torchsparse_ts.linalg.matrix import Dense, weighted_gram, weighted_product
from torchsparse_ts.linalg.nested import Remainder, cut
from torchsparse_ts.linalg.power import irregular
from torchsparse_ts.linalg.rows import Rows, apply, working_numbers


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
        if self.theta.ndim != 2 or self.model.slopes.batch:
            return self._one_by_one(weights)
        is_alike = _weighted_alike(self.model.weight.expand(len(self.theta), -1))
        order = is_alike.char().argsort(descending=True, stable=True)
        alike, others = (Remainder(index).take(self) for index in order.tensor_split([int(is_alike.sum())]))
        found = [alike._together(weights)] + ([] if is_alike.all() else [others._one_by_one(weights)])
        return torch.cat(found)[order.argsort()]

    def _together(self, weights: Tensor | None) -> Tensor:
        """Targets that have the same columns and proportional weights share one inverse."""
        frequency, precision = (
            torch.atleast_2d(each)[0] for each in (self.model.frequency, self.model.precision)
        )
        shared = replace(self.model, frequency=frequency, precision=precision)
        inverse, used = inverse_on(shared, self.rank.amax(0))
        if (~used & (self.rank > 0) & (self.theta != 0)).any():
            return self._one_by_one(weights)  # Of two twins, each target keeps the one that it selected.
        return replace(self, model=shared)._solved(inverse, used, weights)

    def _one_by_one(self, weights: Tensor | None) -> Tensor:
        """With an inverse for each problem, a few problems at a time so that their rows stay in cache."""
        at_once = working_numbers(self.theta.device) // (self.theta.shape[-1] * self.model.slopes.n_rows) + 1
        if self.theta.ndim != 2 or len(self.theta) <= at_once:
            return self._solved(*inverse_on(self.model, self.rank), weights)
        spans = (slice(start, start + at_once) for start in range(0, len(self.theta), at_once))
        return torch.cat([cut(self, -1, span)._one_by_one(weights) for span in spans])

    def _solved(self, inverse: Tensor, used: Tensor, weights: Tensor | None) -> Tensor:
        """`estimates`, given the `inverse` of the score's Jacobian on the `used` columns."""
        model = self.model
        residual = model.response - model.slopes.times(self.theta)
        change = apply(inverse, (model.instruments or model.slopes).cross(model.weight * residual))
        residual = residual - model.slopes.times(change)

        rows = _Influences(model, residual)
        bias = _FeedbackBias(model, residual)
        # The variances alone need no row's influence to be kept.
        is_diagonal = weights is None and self.cov_type == "hc3" and model.outputs == 1
        variance, classical = torch.zeros_like(self.theta), torch.zeros_like(self.theta)
        influences = []
        for span, slopes, instruments in _spans_of_time(model, self.theta.numel()):
            pull = product(inverse, instruments)
            score = rows.score(span, slopes, pull)
            if self.has_feedback:
                bias.add(span, slopes, pull)
            pull[..., -1, :] -= (self.origin.unsqueeze(-2) @ pull).squeeze(-2)  # The user's intercept.
            if self.has_rare_outcomes:
                classical += apply(pull.square(), rows.typical_square(span))
            if is_diagonal:
                variance += apply(pull.square_(), score.square())
            else:
                influences.append(_by_time(pull * score.unsqueeze(-2), model.outputs))

        estimate = shift_intercept(self.theta + change - bias.total, -self.origin)
        if not is_diagonal:
            covariance = clustered_by_time(torch.cat(influences, -1).mT, used, self.cov_type)
            variance = covariance.diagonal(dim1=-2, dim2=-1)
            covariance = covariance + (classical - variance).clamp_min(0).diag_embed()
        variance = variance.maximum(classical)
        if weights is None:
            return torch.stack([estimate, variance, -bias.total], -1).where(used.unsqueeze(-1), torch.nan)
        found = torch.cat([apply(weights, estimate).unsqueeze(-1), weights @ covariance @ weights.T], -1)
        return found.masked_fill(((weights != 0) & ~used.unsqueeze(-2)).any(-1, keepdim=True), torch.nan)


class _Influences:
    """Each row's part in the HC3 sandwich, from its leave-one-out residual."""

    def __init__(self, model: Linearised, residual: Tensor) -> None:
        self.model = model
        self.error = model.with_resolution(residual)
        mean_square = model.mean_square(self.error).maximum(model.rounding)
        self.typical = (mean_square / model.precision).sqrt().expand_as(self.error)
        self.each = (model.precision / model.n).expand_as(model.weight)  # the weight of one observation

    def score(self, span: slice, slopes: Tensor, pull: Tensor) -> Tensor:
        """What multiplies the `pull` A⁻¹z of each row of the `span` in its influence on the estimate."""
        parts = self.error, self.typical, self.each, self.model.frequency
        error, typical, each, frequency = (_during(span, part, self.model.outputs) for part in parts)
        leverage = torch.linalg.vecdot(pull, slopes, dim=-2) * each
        scale = frequency.sqrt() * each
        return torch.where(scale > 0, scale * left_out(error, leverage, typical), 0.0)

    def typical_square(self, span: slice) -> Tensor:
        """The square of each row's `score`, if its residual were of the size that its weight implies."""
        return _during(span, self.model.frequency * (self.each * self.typical).square(), self.model.outputs)


class _FeedbackBias:
    """Today's noise is in tomorrow's columns, which biases least squares where they are persistent.

    With the hat matrix P and residuals e, the bias is −(XᵀX)⁻¹ Σₛ xₛ Σₗ Pₛ,ₛ₋ₗ eₛ₋ₗ, for lags l from 1 to √n.
    """

    def __init__(self, model: Linearised, residual: Tensor) -> None:
        self.model = model
        self.score = model.weight * residual
        self.memory = math.isqrt(model.slopes.n_rows // model.outputs)
        self.total = residual.new_zeros(*residual.shape[:-1], model.slopes.n_columns)
        # The running sum of the rows' influences, at each of the latest times.
        self.sums = residual.new_zeros(*residual.shape[:-1], model.slopes.n_columns, self.memory + 1)

    def add(self, span: slice, slopes: Tensor, pull: Tensor) -> None:
        """Add the part of the next `span` of time."""
        outputs = self.model.outputs
        influence = _by_time(pull * _during(span, self.score, outputs).unsqueeze(-2), outputs)
        sums = torch.cat([self.sums, influence.cumsum_(-1).add_(self.sums[..., -1:])], -1)
        recent = sums[..., self.memory : -1] - sums[..., : -1 - self.memory]
        echo = torch.linalg.vecdot(slopes.unflatten(-1, (outputs, -1)), recent.unsqueeze(-2), dim=-3)
        self.total = self.total - apply(pull, echo.flatten(-2) * _during(span, self.model.weight, outputs))
        self.sums = sums[..., -1 - self.memory :]


def inverse_on(model: Linearised, rank: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse (..., p, p) of the score's Jacobian on independent columns, and a mask of those."""
    gram = weighted_gram(model.instruments or model.slopes, model.weight)
    jacobian = weighted_product(model.instruments, model.weight, model.slopes) if model.instruments else gram
    order, is_wanted = by_priority(rank, rank.shape[-1])
    inverse, used = inverted(Dense(jacobian).block(order, order), Dense(gram).block(order, order), is_wanted)
    back = order.argsort()
    return Dense(inverse).block(back, back), used.gather(-1, back.expand_as(used))


def _weighted_alike(weight: Tensor) -> Tensor:
    """A mask of the largest set of problems whose weights (problems, n) are proportional."""
    relative = weight / weight.amax(1, keepdim=True)
    fingerprint = (relative @ irregular(relative[0])).float().cpu()
    return torch.isclose(relative, relative[fingerprint.mode().indices], 1e-12, 0, equal_nan=True).all(1)


def _spans_of_time(model: Linearised, width: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each span with its slopes and instruments (..., p, rows). Several outputs lie end to end."""
    n_times = model.slopes.n_rows // model.outputs
    length = max(math.isqrt(n_times), 2 * working_numbers(model.response.device) // (width * model.outputs))

    def read(rows: Rows, span: slice) -> Tensor:
        firsts = range(0, rows.n_rows, n_times)
        chunks = [rows.read(slice(first + span.start, first + span.stop)).mT for first in firsts]
        return torch.cat(chunks, -1) if len(chunks) > 1 else chunks[0]

    for start in range(0, n_times, length):
        span = slice(start, min(start + length, n_times))
        slopes = read(model.slopes, span)
        yield span, slopes, read(model.instruments, span) if model.instruments else slopes


def _during(span: slice, values: Tensor, outputs: int) -> Tensor:
    """The `values` (..., n) of all outputs in a `span` of time."""
    return values.unflatten(-1, (outputs, -1))[..., span].flatten(-2)


def _by_time(values: Tensor, outputs: int) -> Tensor:
    """Sums over the outputs of each time, whose errors may be correlated."""
    return values if outputs == 1 else values.unflatten(-1, (outputs, -1)).sum(-2)
