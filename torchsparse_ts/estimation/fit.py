"""The result of a two-step fit."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchsparse_ts.estimation.design import Problem
from torchsparse_ts.estimation.infer.double_selection import Estimates, estimate_contrasts, estimate_terms
from torchsparse_ts.estimation.score import with_autograd
from torchsparse_ts.estimation.variances.models import Pilot, VarianceModel
from torchsparse_ts.linalg.rows import Rows


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A batch of two-step fits. Shapes below follow the leading dimensions of the data.

    Attributes
    ----------
    coef, stderr, support : Tensor (..., p)
        The second step, its sandwich error, and the selected and kept terms. Zero off the support.
    intercept : Tensor (...)
        Zero for a drift of the user's own.
    dantzig_coef, dantzig_intercept : Tensor (..., p), (...)
        The first step.
    lam : Tensor (..., p)
        The bound on |ψₙ| that `dantzig_coef` meets, in the user's units. Zero for kept terms.
    variance, h : Tensor (..., n), (..., q)
        The fitted conditional variances and their model's parameters.
    feasible : Tensor (...)
        Whether the first step meets its bound; for a linear drift, whether it is certified.
    converged : Tensor (...)
        Whether the second step is a root of its score as well.
    """

    problem: Problem
    solver: str
    cov_type: str
    variance_model: VarianceModel
    # These five count a ready drift's intercept as a last term.
    theta: Tensor
    theta_stderr: Tensor
    active: Tensor
    dantzig_theta: Tensor
    bound: Tensor
    variance: Tensor
    h: Tensor
    steps_converged: Tensor
    dtype: torch.dtype
    widening: Tensor | float = 1.0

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

    @with_autograd
    def estimates(self, terms: Any = None, method: str = "double") -> Estimates:
        """The estimates and errors behind intervals and p-values, each (..., m).

        Parameters
        ----------
        terms : integers (m,) or (..., m), optional
            Positions in `coef`, by default all. Position p is a ready drift's intercept.
        method : {"double", "paper"}
            Double selection holds where selection misses. The paper's method trusts the support.
        """
        terms = range(self.coef.shape[-1]) if terms is None else terms
        index = torch.atleast_1d(torch.as_tensor(terms, dtype=torch.long, device=self.theta.device))
        if ((index < 0) | (index >= self.theta.shape[-1])).any():
            raise ValueError(f"terms must be positions from 0 to {self.theta.shape[-1] - 1}.")
        return estimate_terms(self, index, method).to(self.dtype)

    def conf_int(
        self, alpha: float = 0.05, terms: Any = None, method: str = "double"
    ) -> tuple[Tensor, Tensor]:
        """Lower and upper bounds, each (..., m), at level 1 − alpha. See `estimates`."""
        return self.estimates(terms, method).conf_int(alpha)

    @with_autograd
    def contrasts(self, weights: Any, method: str = "double") -> tuple[Tensor, Tensor]:
        """Estimates (..., q) of uᵀθ for each row u of `weights` (q, p or p + 1), and their covariance."""
        weights = torch.atleast_2d(torch.as_tensor(weights, dtype=torch.float64, device=self.theta.device))
        if weights.ndim != 2 or weights.shape[1] not in (self.coef.shape[-1], self.theta.shape[-1]):
            raise ValueError(f"weights must be (q, {self.coef.shape[-1]}); got {tuple(weights.shape)}.")
        weights = torch.nn.functional.pad(weights, (0, self.theta.shape[-1] - weights.shape[1]))
        estimate, covariance = estimate_contrasts(self, weights, method)
        return estimate.to(self.dtype), covariance.to(self.dtype)

    def widened(self, factor: Tensor) -> "Fit":
        """With every standard error multiplied by `factor` (..., 1)."""
        return replace(self, theta_stderr=self.theta_stderr * factor, widening=factor)

    def mean_at(self, features: Rows) -> Tensor:
        return self.problem.mean(features, self.theta)

    @with_autograd
    def variance_at(self, features: Rows, mean: Tensor) -> Tensor:
        return self.variance_model.at(self.fitted, self.h, features, mean)

    @cached_property
    def fitted(self) -> Pilot:
        """The second step's means and residuals."""
        return Pilot(self.problem, self.theta, self.problem.fitted(self.theta), self.active, self.solver)

    def to(self, device: torch.device | str) -> "Fit":
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        moved: dict[str, Any] = {
            name: value.to(device) for name, value in values.items() if isinstance(value, Tensor | Problem)
        }
        return replace(self, **moved)

    def __repr__(self) -> str:
        converged = f"{int(self.converged.sum())} of {self.converged.numel()}"
        return f"Fit(coef: {tuple(self.coef.shape)}, converged: {converged})"

    def _slopes(self, values: Tensor) -> Tensor:
        return values[..., :-1] if self.problem.has_intercept else values

    def _intercept(self, theta: Tensor) -> Tensor:
        return (theta[..., -1] if self.problem.has_intercept else torch.zeros_like(theta[..., -1])).to(
            self.dtype
        )
