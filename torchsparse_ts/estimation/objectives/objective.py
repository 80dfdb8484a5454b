"""What Newton's method needs to know of a model."""

import torch
from torch import Tensor

from torchsparse_ts.core.design import Bounds


class Objective:
    """A loss in θ (..., p) for each problem of a batch. By default it is minus a log-likelihood.

    A subclass writes `mean`, `loss_at` and `normal_equations`.
    """

    bounds: Bounds | None = None

    def mean(self, theta: Tensor) -> Tensor:
        """The fitted values (..., n), which the other methods are given back. NaN where θ is not allowed."""
        raise NotImplementedError

    def trial_mean(self, theta: Tensor) -> Tensor:
        """`mean` for a θ that may yet be rejected, and so need not be worked out at any cost."""
        return self.mean(theta)

    def loss_at(self, theta: Tensor, mean: Tensor) -> Tensor:
        """(..., 1)."""
        raise NotImplementedError

    def normal_equations(self, theta: Tensor, mean: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        """For the terms at `index` (..., k): the loss's expected Hessian, and minus its gradient."""
        raise NotImplementedError

    def dispersion(self, loss: Tensor) -> Tensor:
        """The covariance of θ is this times the inverse of the Hessian."""
        return torch.ones_like(loss)

    def deviance(self, loss: Tensor) -> Tensor:
        """Up to a constant. A move of one standard error from the least loss raises it by 1."""
        return 2 * loss

    @property
    def least_loss(self) -> Tensor | float:
        """A change of the loss below this is rounding."""
        return 0.0

    def has_settled(self, loss: Tensor, at_root: Tensor, in_valley: Tensor) -> Tensor:
        """Whether to trust a θ that is at a root of the score, or in a valley of the loss that is flat."""
        return at_root | in_valley

    def loss(self, theta: Tensor) -> Tensor:
        return self.loss_at(theta, self.mean(theta))

    def within_bounds(self, theta: Tensor) -> Tensor:
        return theta if self.bounds is None else theta.clamp(*self.bounds)
