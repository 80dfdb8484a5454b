"""A score that is the gradient of no loss, as with instruments or the trapezoid rule."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from torchsparse_ts.core.design import Bounds
from torchsparse_ts.estimation.linearised import Regression
from torchsparse_ts.estimation.objectives.objective import Objective
from torchsparse_ts.estimation.objectives.score import WeightedScore
from torchsparse_ts.linalg.matrix import Dense, weighted_gram
from torchsparse_ts.linalg.rows import apply, take


@dataclass(frozen=True, eq=False)
class DistanceToRoot(Objective):
    """Half the mean square of the change in the fit that the `score` calls for, which is zero at its root.

    The Jacobian stays that of the `regression`, as in the chord method, since a score costs much less.
    """

    score: WeightedScore
    regression: Regression
    bounds: Bounds | None

    @cached_property
    def hessian(self) -> Tensor:
        return weighted_gram(self.regression.slopes, self.regression.model.weight)

    @property
    def least_loss(self) -> Tensor:
        return self.regression.model.rounding

    def mean(self, theta: Tensor) -> Tensor:
        """Newton's step, in the regression's slots."""
        return apply(self.regression.inverse, take(self.score(theta), self.regression.index))

    def loss_at(self, theta: Tensor, mean: Tensor) -> Tensor:
        return (mean * apply(self.hessian, mean)).sum(-1, keepdim=True) / 2

    def normal_equations(self, theta: Tensor, mean: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        slots = self.regression.slots_of(index)
        return Dense(self.hessian).block(slots, slots), take(apply(self.hessian, mean), slots)

    def dispersion(self, loss: Tensor) -> Tensor:
        return self.regression.mean_square / self.regression.model.n

    def deviance(self, loss: Tensor) -> Tensor:
        return 2 * loss / self.dispersion(loss)

    def has_settled(self, loss: Tensor, at_root: Tensor, in_valley: Tensor) -> Tensor:
        return at_root
