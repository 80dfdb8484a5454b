"""What every kind of fit shows of its θ. `Fit` describes the fields."""

import torch
from torch import Tensor


class Coefficients:
    theta: Tensor
    theta_stderr: Tensor
    active: Tensor
    dantzig_theta: Tensor
    bound: Tensor
    steps_converged: Tensor
    dtype: torch.dtype = torch.float64
    advice = (
        "With a nonlinear drift, try another theta_init, or keep the terms that it cannot do without; with a "
        "numeric lam, a larger one."
    )

    @property
    def has_intercept(self) -> bool:
        return True

    @property
    def coef(self) -> Tensor:
        return self._slopes(self.theta).to(self.dtype)

    @property
    def stderr(self) -> Tensor:
        return self._slopes(self.theta_stderr).to(self.dtype)

    @property
    def support(self) -> Tensor:
        return self._slopes(self.active)

    @property
    def intercept(self) -> Tensor:
        return self._intercept(self.theta)

    @property
    def dantzig_coef(self) -> Tensor:
        return self._slopes(self.dantzig_theta).to(self.dtype)

    @property
    def dantzig_intercept(self) -> Tensor:
        return self._intercept(self.dantzig_theta)

    @property
    def lam(self) -> Tensor:
        return self._slopes(self.bound).to(self.dtype)

    @property
    def feasible(self) -> Tensor:
        return self.steps_converged[..., 0]

    @property
    def converged(self) -> Tensor:
        return self.steps_converged.all(-1)

    def _slopes(self, values: Tensor) -> Tensor:
        return values[..., :-1] if self.has_intercept else values

    def _intercept(self, theta: Tensor) -> Tensor:
        return (theta[..., -1] if self.has_intercept else torch.zeros_like(theta[..., -1])).to(self.dtype)
