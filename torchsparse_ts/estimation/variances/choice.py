"""From the user's `variance` to a model, and the default's choice between two."""

from typing import Any

import torch
from torch import Tensor

from torchsparse_ts.core.design import Design
from torchsparse_ts.core.drift import UserDrift
from torchsparse_ts.core.family import Family, Gaussian
from torchsparse_ts.estimation.means.drift_check import check_drift
from torchsparse_ts.estimation.means.parameters import as_drift
from torchsparse_ts.estimation.variances import models
from torchsparse_ts.estimation.variances.models import VarianceModel
from torchsparse_ts.estimation.variances.pilot import Pilot
from torchsparse_ts.linalg.rows import Rows

NAMED = {
    kind.name: kind()
    for kind in (
        models.Constant,
        models.Proportional,
        models.Quadratic,
        models.LinearOnSupport,
        models.SparseLogLinear,
        models.KernelVariance,
    )
}
RISING, SPARSE = models.Quadratic(from_bottom=True), models.SparseLogLinear()


class BestOfTwo(VarianceModel):
    """Quadratic in a model of counts. Elsewhere, that or sparse: whichever has the lower BIC.

    Neither depends on the data's origin. h holds both, in that order, and the loser's part is zero.
    """

    name = "quadratic or sparse"

    def fit(self, pilot: Pilot) -> Tensor:
        """The h of both models side by side, with zeros for the one that loses by BIC."""
        rising = RISING.fit(pilot)
        sparse = SPARSE.fit(pilot)
        n = pilot.design.frequency.sum(-1, keepdim=True)
        residual = pilot.squares.sqrt()
        rising_fit, sparse_fit = (
            pilot.average(
                Gaussian().log_density(
                    residual, 0 * residual, model.at(pilot, h, pilot.design.features, pilot.mean)
                )
            )
            for model, h in ((RISING, rising), (SPARSE, sparse))
        )
        more_terms = 1 - sparse[..., :-1].count_nonzero(-1).unsqueeze(-1)
        rises = pilot.bounded | (2 * n * (rising_fit - sparse_fit) > more_terms * n.log())
        return torch.cat([rising * rises, sparse * ~rises], -1)

    def fit_again(self, pilot: Pilot, h: Tensor) -> Tensor:
        return torch.cat([RISING.fit(pilot) * self.follows_mean(pilot, h), h[..., 3:]], -1)

    def at(self, pilot: Pilot, h: Tensor, features: Rows, mean: Tensor) -> Tensor:
        rising = RISING.at(pilot, h[..., :3], features, mean)
        sparse = SPARSE.at(pilot, h[..., 3:], features, mean)
        return torch.where(self.follows_mean(pilot, h), rising, sparse)

    def follows_mean(self, pilot: Pilot, h: Tensor) -> Tensor:
        return pilot.bounded | h[..., :3].any(-1, keepdim=True)

    def direction(self, h: Tensor) -> Tensor:
        return RISING.direction(h[..., :3])

    def narrowed(self, h: Tensor) -> tuple[VarianceModel, Tensor]:
        if not h[..., 3:].any() and h[..., :3].any():
            return RISING, h[..., :3]
        return (self, h) if h[..., :3].any() else (SPARSE, h[..., 3:])


def as_variance_model(variance: Any, h_init: Any, design: Design, family: Family) -> VarianceModel:
    """The model that the user's `variance` names or gives."""
    if not design.drift.loss.is_quasi_likelihood:
        if variance not in ("auto", "constant"):
            raise ValueError("A law or a loss of your own weights the rows itself, so leave variance out.")
        return models.OfTheLaw() if design.drift.loss.is_likelihood else models.Constant()
    if isinstance(variance, VarianceModel):
        return variance
    if callable(variance):
        if h_init is None and not isinstance(variance, torch.nn.Module):
            raise ValueError("A variance function of (y, h) needs h_init, the starting values of h.")
        function, start, _ = as_drift(variance, h_init, design.features.first)
        assert isinstance(function, UserDrift)
        check_drift(function, design.features, start, role="variance function")
        return models.Parametric(function, start.tolist())
    if not isinstance(variance, str) or variance not in ("auto", *NAMED):
        raise ValueError(f"variance must be a function or one of {['auto', *NAMED]}; got {variance!r}.")
    if variance != "auto":
        return NAMED[variance]
    if family.upper == 1:
        return models.Constant()
    is_bounded = family.has_origin and isinstance(family.lower, float) and family.lower == 0
    return RISING if is_bounded else BestOfTwo()
