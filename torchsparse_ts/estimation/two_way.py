"""Differences in differences: the effect of covariates, given a level for each series and for each time.

It uses no lags. Errors are clustered by series, which allows for any persistence within each.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchsparse_ts.linalg.rows import apply

MAX_STEPS, SWEEPS = 50, 20
TOLERANCE = 1e-6  # of a step in the fitted logarithms
LONGEST_STEP = 2.0
SPANNED = 1e-8


class Effects(NamedTuple):
    """Each is (q,), and NaN for a covariate that the levels span. t has so many degrees of `freedom`."""

    estimate: Tensor
    stderr: Tensor
    freedom: Tensor


def two_way_effects(response: Tensor, covariates: Tensor, used: Tensor, exposure: Tensor | None) -> Effects:
    """For a `response` (series, n) and `covariates` (q, series, n), in the cells where `used` is 1.

    With an `exposure` the response is a count, and the effects are on the logarithm of its rate. Its working
    variance is then μ + μ², so that large series do not drown the others.
    """
    if exposure is None:
        return _regressed(response, covariates, used)[0]
    offset = exposure.log()
    log_mean = (
        (response + (response * used).sum(1, keepdim=True) / used.sum(1, keepdim=True)) / 2 + 0.1
    ).log()
    for _ in range(MAX_STEPS):
        mean = log_mean.exp()
        working = log_mean - offset + (response - mean) / mean
        weight = used * mean / (1 + mean)
        effects, residual = _regressed(working, covariates, weight)
        step = (working - residual + offset - log_mean).clamp(-LONGEST_STEP, LONGEST_STEP) * used
        log_mean = log_mean + step
        if (weight * step).abs().max() < TOLERANCE:
            break
    return effects


def _regressed(response: Tensor, covariates: Tensor, weight: Tensor) -> tuple[Effects, Tensor]:
    """The errors are the jackknife's over the series, with the levels held. Also the residual."""
    within = _without_levels(torch.cat([covariates, response[None]]), weight)
    columns = within[:-1]
    is_left = (weight * columns.square()).sum((1, 2)) > SPANNED * (weight * covariates.square()).sum((1, 2))
    columns = columns * is_left.view(-1, 1, 1)
    grams = torch.einsum("asn,bsn->sab", columns * weight, columns)
    inverse = torch.linalg.pinv(grams.sum(0), hermitian=True)
    estimate = inverse @ (columns * weight * within[-1]).sum((1, 2))
    residual = within[-1] - torch.tensordot(estimate, columns, 1)
    scores = (columns * weight * residual).sum(2).T
    changes = apply(torch.linalg.pinv(grams.sum(0) - grams, hermitian=True), scores)
    shares = (inverse @ grams @ inverse).diagonal(dim1=1, dim2=2)
    freedom = (shares.sum(0).square() / shares.square().sum(0)).clamp_min(1)
    unknown = torch.where(is_left, 0.0, torch.nan)
    return Effects(estimate + unknown, changes.norm(dim=0) + unknown, freedom), residual


def _without_levels(values: Tensor, weight: Tensor) -> Tensor:
    """By alternating projections (Guimarães and Portugal, 2010)."""
    for _ in range(SWEEPS):
        for axis in (-1, -2):
            means = (values * weight).sum(axis, keepdim=True) / weight.sum(axis, keepdim=True)
            values = values - means.nan_to_num(0.0)
    return values
