"""The estimates behind intervals: from one regression on all columns, or by double selection if it is wide.

In between, the two estimates are averaged, and so are their variances. That bounds the variance of the
average from above, so an interval holds wherever both do, and no added row or column makes it jump.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchsparse_ts.core.design import Design
from torchsparse_ts.estimation.batches import in_parts
from torchsparse_ts.estimation.infer.double_selection import Local, SecondStep
from torchsparse_ts.estimation.infer.full_regression import FullRegression
from torchsparse_ts.estimation.newton import ROUGH, descended
from torchsparse_ts.linalg.rows import take

# The corrected regression's remaining feedback bias is of the order of (m / n)², for m persistent degrees of
# freedom, and its standard error of 1 / √n. Beyond this ratio of the two, double selection covers better.
TOLERATED_BIAS = 2.0


def share_of_all_columns(design: Design, fit: SecondStep) -> Tensor:
    """The weight (..., 1) of the regression on all columns, beside that of double selection.

    Rows are plenty from √p for each of the p columns on. That regression's cost and its loss of precision
    grow with p, and double selection needs many columns before it gains on either.
    """
    n = design.frequency.sum(-1, keepdim=True)
    share = _fading(len(design.terms) ** 1.5 / n)
    if not (design.has_feedback and share.any()):
        return share
    persistent = in_parts(lambda *part: _persistent_freedom(Local(*part)), design, fit)
    return share * _fading((persistent / n).square() * n.sqrt() / TOLERATED_BIAS)


def averaged(share: Tensor, on_all: Callable[[], Tensor], by_selection: Callable[[], Tensor]) -> Tensor:
    """The weighted mean of the two methods' results (..., m, q). One with no weight is not worked out."""
    if (share == 1).all():
        return on_all()
    if (share == 0).all():
        return by_selection()
    share = share.unsqueeze(-1)
    return (share * on_all()).where(share > 0, 0.0) + ((1 - share) * by_selection()).where(share < 1, 0.0)


def on_all_columns(design: Design, fit: SecondStep, weights: Tensor | None = None) -> Tensor:
    """`FullRegression.estimates` of the second step, linearised at its estimate."""

    def work(design: Design, fit: SecondStep) -> Tensor:
        """The estimates of a part of the batch."""
        local = Local(design, fit)
        rank = local.refits.rank(torch.ones_like(fit.active))
        theta, rank = (part.expand(*design.batch, -1) for part in (local.theta, rank))
        model = local.whole
        if design.drift.saturates:
            # One step from the sparse fit falls far short of a strong term that selection missed.
            score = local.score.weighted(fit.weighting, local.theta)
            theta = descended(score, theta, rank > 0, tolerance=ROUGH).theta
            model = score.linearised(theta)
        settings = fit.cov_type, design.has_feedback, design.drift.saturates
        regression = FullRegression(model, theta, rank, local.origin, *settings)
        found = regression.estimates(weights)
        if fit.cov_type == "hac":
            # Persistent columns take up the errors' slow part, which the residuals then fail to show.
            shown = 1 - _persistent_freedom(local) / local.whole.n
            covariances = found[..., 1:2] if weights is None else found[..., 1:]
            covariances /= shown.unsqueeze(-1)
        return found.flatten(-2)

    return in_parts(work, design, fit).unflatten(-1, (len(design.terms if weights is None else weights), -1))


def _fading(excess: Tensor) -> Tensor:
    """1 up to an `excess` of 1, and from there in a straight line to 0 at twice that."""
    return (2 - excess).clamp(0, 1)


def _persistent_freedom(local: Local) -> Tensor:
    """(..., 1): the degrees of freedom that the candidates' persistence takes, about Σ 2ρ / (1 − ρ).

    That is the sum of the hat matrix's entries, off its diagonal, in blocks of √n consecutive rows.
    """
    columns = local.columns
    n = columns.slopes.n_rows
    block = torch.arange(n, device=local.theta.device) // math.isqrt(n)
    root = columns.weight.sqrt().unsqueeze(-1)

    def block_sums(span: slice, chunk: Tensor) -> Tensor:
        rows = chunk * root[..., span, :]
        sums = rows.new_zeros(*rows.shape[:-2], math.isqrt(n) + 3, rows.shape[-1])
        return sums.index_add_(-2, block[span], rows)

    sums = columns.slopes.total(block_sums)

    def taken_by(terms: Tensor) -> Tensor:
        fit = columns.regress(terms)
        own = take(sums, fit.index.unsqueeze(-2))
        return (own @ fit.inverse * own).sum((-2, -1)).unsqueeze(-1) - fit.used.sum(-1, keepdim=True)

    # Double selection holds the kept terms too, so they make no difference between the two.
    return (taken_by(~local.held) - taken_by(local.kept_by_all)).clamp_min(0)
