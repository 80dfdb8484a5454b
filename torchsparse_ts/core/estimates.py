"""Estimates, and the intervals and p-values that follow from their errors."""

from dataclasses import dataclass, replace

import torch
from scipy import special
from torch import Tensor

# For a random walk, the t of a rate of mean reversion has these means, without and with a trend (Dickey and
# Fuller). Its spread falls short of 1 by a share of that mean.
WALK_BIAS, TREND_BIAS, NARROWING = 1.53, 2.18, 0.11
# After c time constants the mean has faded by √(1 + c / this), as Kendall's bias of an autocorrelation does.
FADING = 1.9
BOUND_STEPS = 30


@dataclass(frozen=True, eq=False)
class Estimates:
    """Asymptotically normal estimates. Both are NaN for a term that the data cannot identify.

    A series' rate of reversion to its mean is not normal if it is slow beside the `record`'s length. Its t
    then leans below zero, by up to `t_bias`, and intervals invert the test that allows for that. The estimate
    may have been raised by `correction` standard errors already, which then count towards it.
    With degrees of `freedom`, Student's law takes the place of the normal one.
    """

    estimate: Tensor
    stderr: Tensor
    t_bias: Tensor | float = 0.0
    record: float = 0.0
    correction: Tensor | float = 0.0
    freedom: int | None = None

    def conf_int(self, alpha: float = 0.05) -> tuple[Tensor, Tensor]:
        """The lower and upper bounds at level 1 − `alpha`."""
        require_alpha(alpha)
        z = -(special.stdtrit(self.freedom, alpha / 2) if self.freedom else special.ndtri(alpha / 2))
        # Each bound starts outside, and moves in to the first value that the test accepts.
        lower = self.estimate - z * self.stderr
        upper = self._bound(self.t_bias, z)
        for _ in range(BOUND_STEPS if self.record else 0):
            lower = self._bound(self._bias_at(lower), -z)
            upper = self._bound(self._bias_at(upper), z)
        return lower, upper

    @property
    def p_value(self) -> Tensor:
        """Two-sided, for a true value of zero."""
        t = torch.where(self.estimate == 0, 0.0, self.estimate / self.stderr)
        if self.freedom:
            return t.new_tensor(2 * special.stdtr(self.freedom, -t.abs().cpu().numpy()))
        return torch.special.erfc(
            (t + self._shift(self.t_bias)).abs() / (1 - NARROWING * self.t_bias) / 2**0.5
        )

    def to(self, dtype: torch.dtype) -> "Estimates":
        return replace(self, estimate=self.estimate.to(dtype), stderr=self.stderr.to(dtype))

    def _bias_at(self, rate: Tensor) -> Tensor:
        return self.t_bias / (1 + (-rate * self.record).clamp_min(0) / FADING).sqrt()

    def _bound(self, t_bias: Tensor | float, z: float) -> Tensor:
        return self.estimate + self.stderr * (self._shift(t_bias) + z * (1 - NARROWING * t_bias))

    def _shift(self, t_bias: Tensor | float) -> Tensor:
        return (torch.zeros_like(self.stderr) + t_bias - self.correction).clamp_min(0)


def require_alpha(alpha: float) -> None:
    if isinstance(alpha, str | list) or not 0 < alpha < 1:
        raise ValueError(f"alpha must be between 0 and 1, such as 0.05 for 95% intervals; got {alpha!r}.")
