"""Estimates, and the intervals and p-values that follow from their errors."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

# For a random walk, the t of a rate of mean reversion has these means, without and with a trend (Dickey and
# Fuller). Its spread falls short of 1 by a share of that mean.
WALK_LEAN, TREND_LEAN, NARROWING = 1.53, 2.18, 0.11
# After c time constants the mean has faded by √(1 + c / this), as Kendall's bias of an autocorrelation does.
FADING = 1.9
BOUND_STEPS = 30


@dataclass(frozen=True, eq=False)
class Estimates:
    """Asymptotically normal estimates. Both are NaN for a term that the data cannot identify.

    A series' rate of reversion to its mean is not normal if it is slow beside the `record`'s length. Its t
    then leans below zero, by up to `lean`, and intervals invert the test that allows for that.
    """

    estimate: Tensor
    stderr: Tensor
    lean: Tensor | float = 0.0
    record: float = 0.0

    def conf_int(self, alpha: float = 0.05) -> tuple[Tensor, Tensor]:
        require_alpha(alpha)
        z = -torch.special.ndtri(self.stderr.new_tensor(alpha / 2))
        # Each bound starts outside, and moves in to the first value that the test accepts.
        lower, upper = self.estimate - z * self.stderr, self._bound(self.lean, z)
        for _ in range(BOUND_STEPS if self.record else 0):
            lower, upper = self._bound(self._lean_at(lower), -z), self._bound(self._lean_at(upper), z)
        return lower, upper

    @property
    def p_value(self) -> Tensor:
        """Two-sided, for a true value of zero."""
        t = torch.where(self.estimate == 0, 0.0, self.estimate / self.stderr)
        return torch.special.erfc((t + self.lean).abs() / (1 - NARROWING * self.lean) / 2**0.5)

    def to(self, dtype: torch.dtype) -> "Estimates":
        return replace(self, estimate=self.estimate.to(dtype), stderr=self.stderr.to(dtype))

    def _lean_at(self, rate: Tensor) -> Tensor:
        return self.lean / (1 + (-rate * self.record).clamp_min(0) / FADING).sqrt()

    def _bound(self, lean: Tensor | float, z: Tensor) -> Tensor:
        return self.estimate + self.stderr * (lean + z * (1 - NARROWING * lean))


def require_alpha(alpha: float) -> None:
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must be between 0 and 1, such as 0.05 for 95% intervals; got {alpha!r}.")
