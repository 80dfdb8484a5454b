"""A first estimate and its residuals, to which a variance is fitted."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from torchsparse_ts.core.design import Design
from torchsparse_ts.core.family import Family
from torchsparse_ts.core.terms import Terms
from torchsparse_ts.estimation.designs import design_of
from torchsparse_ts.estimation.linearised import rounding
from torchsparse_ts.estimation.objectives.score import WeightedScore, scores_of
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.linalg.rows import Rows

# Shares of the mean squared residual and of the mean fitted value. A variance fitted near zero would
# give a few rows all the weight.
VARIANCE_FLOOR, MEAN_FLOOR = 0.1, 0.05


@dataclass(frozen=True, eq=False)
class Pilot:
    """An estimate θ (..., p) in the user's terms, its fitted means, and its support."""

    design: Design
    family: Family
    theta: Tensor
    mean: Tensor
    support: Tensor
    solver: str
    # The columns as a linear fit has centred them, with their `origin`, if it still holds them.
    centred: tuple[Rows, Tensor] | None = None

    @cached_property
    def share(self) -> Tensor:
        return self.design.frequency / self.design.frequency.sum(-1, keepdim=True)

    def average(self, values: Tensor) -> Tensor:
        return (self.share * values).sum(-1, keepdim=True)

    @cached_property
    def squares(self) -> Tensor:
        return (self.design.response - self.mean).square_() * self.design.duration

    @cached_property
    def level(self) -> Tensor:
        """The mean squared residual, kept positive when the fit is exact."""
        level = torch.maximum(self.average(self.squares), rounding(self.mean, self.share))
        return level.masked_fill(level == 0, 1.0)

    @cached_property
    def largest_square(self) -> Tensor:
        return self.squares.masked_fill(self.share == 0, 0.0).amax(-1, keepdim=True)

    def least(self, values: Tensor) -> Tensor:
        return values.masked_fill(self.share == 0, torch.inf).amin(-1, keepdim=True)

    @cached_property
    def bounded(self) -> Tensor:
        """Whether variances count from the family's least value, which is then zero, (..., 1)."""
        return (torch.zeros_like(self.level) == self.family.lower) & self.family.has_origin

    @cached_property
    def bottom(self) -> Tensor:
        """The family's least value, or else the least observation, which moves with the data's origin."""
        return self.least(self.design.response).masked_fill(self.bounded, 0.0)

    @cached_property
    def top(self) -> Tensor:
        return -self.least(-self.design.response)

    def height(self, mean: Tensor, sign: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """How far `mean` lies above zero, kept positive, and how far the fitted means typically do.

        With a `sign` (..., 1), heights count up from the `bottom` or down from the `top`.
        """
        from_zero, from_bottom, from_top = self._typical_heights
        if sign is None:
            return mean.maximum(MEAN_FLOOR * from_zero), from_zero
        typical = from_bottom.where(sign > 0, from_top)
        height = (mean - self.bottom.where(sign > 0, self.top)).mul_(sign)
        return height.maximum(MEAN_FLOOR * typical), typical

    @cached_property
    def _typical_heights(self) -> Tensor:
        found = torch.stack(
            [self.average((self.mean - origin).abs()) for origin in (0.0, self.bottom, self.top)]
        )
        return found.masked_fill(found == 0, 1.0)

    @property
    def columns(self) -> Tensor:
        """The features that the selected drift depends on, (..., d)."""
        return self.design.drift.columns_used(self.design.features, self.theta * self.support)

    def mirrored(self, sign: Tensor) -> "Pilot":
        """With the response and its means times `sign` (..., 1)."""
        return replace(
            self, design=replace(self.design, response=sign * self.design.response), mean=sign * self.mean
        )

    def floored(self, variance: Tensor) -> Tensor:
        return torch.maximum(variance, VARIANCE_FLOOR * self.level)

    def regression_of(self, response: Tensor) -> tuple[WeightedScore, Terms, Tensor]:
        """A linear score for another response on the same rows, its terms, and the origin of its columns."""
        features = self.design.features
        columns = Terms.of([""] * features.n_columns, device=response.device)
        design = design_of(features, response, columns, Options(), frequency=self.design.frequency)
        if self.centred is None:
            score, _, origin = scores_of(design)
        else:
            centred, origin = self.centred
            score = WeightedScore(design.drift, centred, response, design.frequency, design.precision)
        return score, design.terms, origin
