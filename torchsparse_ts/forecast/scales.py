"""The scales on which series are forecast, and the ranges within which they stay."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchsparse_ts.core.run import held

INTERMITTENT = 0.05  # the share of zeros from which a series is forecast by its mean, and never in logarithms
LEAST_SIZE = 0.01  # of the least value seen, from which logarithms stop falling
STRAIGHT = 0.99  # a correlation with time
RETURNS = 5  # to its least or greatest value, from which that is a series' bound


@dataclass(frozen=True, eq=False)
class BoxCox:
    """Box and Cox's transformation at a `power` of 0, ½ or 1, for the series that are `bent`.

    A series that has zeros is first raised by its least positive value, the `shift`.
    """

    power: float
    bent: Tensor
    shift: Tensor
    least: Tensor

    @classmethod
    def of(cls, values: Tensor, power: float, allowed: Tensor) -> "BoxCox":
        """The transformation of the `allowed` series in `values` (T, series), which are never negative."""
        least = values.where(values > 0, torch.inf).amin(0)
        bent = allowed & (power < 1) & least.isfinite()
        least = least.where(bent, 1.0)
        return cls(power, bent, least * (values == 0).any(0), least)

    def to(self, values: Tensor, highest: Tensor | None = None) -> Tensor:
        """The `values` on this scale. Above any `highest` value seen, the scale follows its tangent."""
        if highest is not None:
            return self.to(values.minimum(highest)) + (values - highest).clamp_min(0) / self.stretch(highest)
        size = self._size(values)
        return (size**self.power / self.power if self.power else size.log()).where(self.bent, values)

    def back(self, scaled: Tensor, highest: Tensor) -> Tensor:
        """The inverse of `to`. It is straight above `highest`, so that nothing grows exponentially."""
        knee = self.to(highest)
        below = scaled.minimum(knee)
        size = (self.power * below.clamp_min(0)) ** (1 / self.power) if self.power else below.exp()
        values = size * self.least - self.shift + (scaled - below) * self.stretch(highest)
        return values.where(self.bent, scaled)

    def stretch(self, values: Tensor) -> Tensor:
        """How far the `values` move for a unit on this scale."""
        return (self.least * self._size(values) ** (1 - self.power)).where(self.bent, 1.0)

    def _size(self, values: Tensor) -> Tensor:
        """The shifted `values` over the least value seen. New data may fall far below that, or below zero."""
        return ((values + self.shift) / self.least).clamp_min(LEAST_SIZE)


@dataclass(frozen=True, eq=False)
class Range:
    """The values that each series can take, as far as its past shows."""

    lower: Tensor
    upper: Tensor
    is_whole: Tensor
    is_intermittent: Tensor
    variation: Tensor  # the squared coefficient of variation of its positive values

    @classmethod
    def of(cls, values: Tensor, lower: float, upper: float, is_log: bool) -> "Range":
        """The range of `values` (T, series), with NaN in gaps, within a model's own `lower` and `upper`."""
        is_missing = values.isnan()
        is_positive = ~(values < 0).any(0) & (not is_log)
        is_binary = ((values == 0) | (values == 1) | is_missing).all(0) & (values == 1).any(0)
        floor = torch.where(is_positive & ~_falls_through_zero(values), 0.0, lower)
        has_many_zeros = (values == 0).sum(0) > INTERMITTENT * (~is_missing).sum(0)
        sizes = values.where(values > 0, torch.nan)
        return cls(
            lower=(-_ceiling(-values)).maximum(floor),
            upper=_ceiling(values).masked_fill(is_binary, 1.0).clamp_max(upper),
            is_whole=((values == values.round()) | is_missing).all(0),
            is_intermittent=is_binary | (is_positive & has_many_zeros),
            variation=((sizes / sizes.nanmean(0)).square().nanmean(0) - 1).nan_to_num(0.0),
        )

    @property
    def may_bend(self) -> Tensor:
        """Whether a series may be forecast in roots or logarithms."""
        return (self.lower >= 0) & ~self.is_intermittent

    def nearest(self, values: Tensor) -> Tensor:
        return values.maximum(self.lower).minimum(self.upper)


def _falls_through_zero(values: Tensor) -> Tensor:
    """Whether the second half of a series falls along a line, and not a curve that levels out."""
    recent = held(values)[len(values) // 2 :]
    time = torch.arange(len(recent)).to(recent).view(-1, 1, 1)
    both = torch.stack([recent, recent.sqrt()], 1)
    line, curve = torch.cosine_similarity(both - both.mean(0), time - time.mean(), 0, eps=1e-300)
    return (line < -STRAIGHT) & (line < curve) & (recent > 0).all(0)


def _ceiling(values: Tensor) -> Tensor:
    """Each series' greatest value, if it returns there far more often than to the next one; else ∞."""
    known = values.nan_to_num(-torch.inf, neginf=-torch.inf)
    top = known.amax(0)
    is_top = known == top
    second = known.masked_fill(is_top, -torch.inf).amax(0)
    returns = (is_top[1:] & ~is_top[:-1]).sum(0)
    piles_up = is_top.sum(0) >= RETURNS + 2 * (known == second).sum(0)
    return top.where((returns >= RETURNS) & piles_up, torch.inf)
