"""A Gamma regression with a log link, for squared residuals."""

from dataclasses import dataclass

from torch import Tensor

from torchsparse_ts.estimation.linearised import Regression
from torchsparse_ts.estimation.objectives.objective import Objective
from torchsparse_ts.linalg.matrix import Dense
from torchsparse_ts.linalg.rows import take


@dataclass(frozen=True, eq=False)
class LogVariance(Objective):
    """log E[`squares`] is linear in the slots of the `regression`.

    The expected Hessian does not depend on θ, so the regression's Gram matrix serves every step.
    """

    regression: Regression
    squares: Tensor

    def mean(self, theta: Tensor) -> Tensor:
        return self.regression.slopes.times(theta)

    def loss_at(self, theta: Tensor, mean: Tensor) -> Tensor:
        return (self.regression.model.weight * (mean + self.squares / mean.exp())).sum(-1, keepdim=True)

    def normal_equations(self, theta: Tensor, mean: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        fit = self.regression
        score = fit.slopes.cross(fit.model.weight * (self.squares / mean.exp() - 1))
        return Dense(fit.gram).block(index, index), take(score, index)

    def dispersion(self, loss: Tensor) -> Tensor:
        """That of the squares of normal noise."""
        return 2 / self.regression.model.n

    def deviance(self, loss: Tensor) -> Tensor:
        return 2 * loss / self.dispersion(loss)
