"""The result of a two-step fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from scipy import special
from torch import Tensor

from torchsparse_ts.estimation.coefficients import Coefficients
from torchsparse_ts.estimation.design import Design
from torchsparse_ts.estimation.digests import estimate_and_error
from torchsparse_ts.estimation.family import Family
from torchsparse_ts.estimation.infer.double_selection import (
    SecondStep,
    estimate_contrasts,
    refit_each_group,
)
from torchsparse_ts.estimation.infer.estimates import Estimates
from torchsparse_ts.estimation.infer.likelihood_ratio import input_statistics
from torchsparse_ts.estimation.infer.screening import group_statistics
from torchsparse_ts.estimation.separable import Separation
from torchsparse_ts.estimation.terms import Terms
from torchsparse_ts.estimation.variances.by_output import ByOutput
from torchsparse_ts.estimation.variances.models import VarianceModel
from torchsparse_ts.estimation.variances.pilot import Pilot
from torchsparse_ts.linalg.autograd import with_autograd
from torchsparse_ts.linalg.devices import nearest_present
from torchsparse_ts.linalg.nested import moved
from torchsparse_ts.linalg.rows import Rows, place, take

METHODS = ("double", "paper")
MAX_INFLATION = 5.0  # of a term's error, by its neighbours


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Coefficients):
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

    design: Design
    family: Family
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
    # The second step divided each row by the variance to this power.
    power: Tensor
    steps_converged: Tensor
    dtype: torch.dtype = torch.float64
    widening: Tensor | float = 1.0
    # For a linear diffusion, whose own terms are rates of mean reversion. See `Estimates`.
    lean: float = 0.0
    record: float = 0.0
    # Where inference runs, if the fit was made on a GPU and is stored on the CPU.
    workplace: torch.device | None = None
    # In `by_output`, the fit that holds the one θ.
    joint: "Fit | None" = None
    # The `least_mean`, if that is settled.
    floor: Tensor | float | None = None

    @property
    def terms(self) -> Terms:
        return self.design.terms

    @property
    def has_intercept(self) -> bool:
        return self.design.has_intercept

    @property
    def batch(self) -> torch.Size:
        return self.design.batch

    @property
    def variance_name(self) -> str:
        return self.variance_model.name

    @property
    def errors(self) -> str:
        return f"sandwich ({self.cov_type.upper()})"

    @property
    def n_rows(self) -> Tensor:
        return self.design.frequency.sum(-1).expand(self.design.batch).round().long()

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
        if is_papers(method) or not index.shape[-1]:
            return Estimates(take(self.theta, index), take(self.theta_stderr, index)).to(self.dtype)
        if separation := Separation.of(self.design):
            estimate, stderr = self._estimates_by_output(separation, index)
        else:
            estimate, stderr = self._digested(index.unsqueeze(-1), _estimates).unbind(-1)
        # The linearisation behind a refit says nothing of a parameter that the data do not identify.
        unidentified = take(self.theta_stderr.isnan(), index)
        estimate, stderr = (
            estimate.masked_fill(unidentified, torch.nan),
            stderr.masked_fill(unidentified, torch.nan),
        )
        lean = self.lean * take(self.design.terms.own, index).double() if self.record else 0.0
        return Estimates(estimate, stderr * self.widening, lean, self.record).to(self.dtype)

    @with_autograd
    def group_tests(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """F and the p-value (..., m) for each of `groups` (m, g) of terms being zero. −1 is no term."""
        test = input_statistics if self.terms.selects_inputs else group_statistics
        statistic, count, freedom = self._digested(groups, test).cpu().unbind(-1)
        statistic = statistic / self.widening**2
        return statistic, torch.as_tensor(special.fdtrc(count.numpy(), freedom.numpy(), statistic.numpy()))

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
        found = estimate_contrasts(*self._at_work(weights), "paper" if is_papers(method) else method)
        estimate, covariance = (part.to(self.theta.device) for part in found)
        return estimate.to(self.dtype), (covariance.flatten(-2) * self.widening**2).view_as(covariance).to(
            self.dtype
        )

    def by_output(self) -> "Fit":
        """For means, variances and residuals: a vector drift's fit as a batch of targets."""
        if not isinstance(model := self.variance_model, ByOutput):
            return self
        variance, h = (part.unflatten(-1, (model.outputs, -1)) for part in (self.variance, self.h))
        theta, active = self.theta.unsqueeze(-2), self.active.unsqueeze(-2)
        apart = replace(self, design=self.design.apart(), variance_model=model.each, joint=self)
        return replace(apart, theta=theta, active=active, variance=variance, h=h)

    def widened(self, factor: Tensor) -> "Fit":
        """With every standard error multiplied by `factor` (..., 1)."""
        return replace(self, theta_stderr=self.theta_stderr * factor, widening=factor)

    def mean_at(self, features: Rows, offset: Tensor | float = 0.0) -> Tensor:
        return self.within_range(self.design.mean(features, self.theta) + offset)

    def within_range(self, mean: Tensor) -> Tensor:
        return self.family.within_range(mean).clamp_min(self.least_mean)

    @cached_property
    def least_mean(self) -> Tensor | float:
        """A drift that may fall to zero must not rule out a count."""
        if self.floor is not None:
            return self.floor
        if self.design.drift.lower == 0:
            return 0.0
        return self.family.least_mean(self.design.response, self.fitted.mean, self.design.frequency)

    @with_autograd
    def variance_at(self, features: Rows, mean: Tensor) -> Tensor:
        return self.variance_model.at(self.fitted, self.h, features, mean)

    @cached_property
    def fitted(self) -> Pilot:
        """The second step's means and residuals."""
        return Pilot(
            self.design, self.family, self.theta, self.design.fitted(self.theta), self.active, self.solver
        )

    def moments(self) -> tuple[Tensor, Tensor]:
        """Each row's mean and variance, (..., n). The mean is NaN in rows that were left out."""
        mean = self.within_range(self.fitted.mean).masked_fill(self.design.frequency == 0, torch.nan)
        return mean, self.variance / self.design.duration

    def residuals(self, standardised: bool = False) -> Tensor:
        mean, variance = self.moments()
        return (self.design.response - mean) / (variance.sqrt() if standardised else 1)

    def to(self, device: torch.device | str) -> "Fit":
        return moved(self, device)

    def __repr__(self) -> str:
        converged = f"{int(self.converged.sum())} of {self.converged.numel()}"
        return f"Fit(coef: {tuple(self.coef.shape)}, converged: {converged})"

    @cached_property
    def _refits(self) -> dict[Any, Tensor]:
        return {}

    def _digested(self, groups: Tensor, digest: Callable[[Design, SecondStep, Tensor], Tensor]) -> Tensor:
        key = digest, groups.shape, groups.cpu().numpy().tobytes()
        if key not in self._refits:
            self._refits[key] = digest(*self._at_work(groups)).to(self.theta.device)
        return self._refits[key]

    def _estimates_by_output(self, separation: Separation, index: Tensor) -> tuple[Tensor, Tensor]:
        k = self.design.drift.outputs
        parts = replace(
            self,
            design=separation.design(self.design),
            theta=separation.split(self.theta),
            active=separation.split(self.active),
            variance=self.variance.view(k, -1),
            power=self.power.expand_as(self.variance).view(k, -1),
        )
        asked = separation.split(torch.zeros_like(self.active).index_fill(0, index, True))
        slots = asked.char().topk(max(1, int(asked.sum(1).max()))).indices
        found = parts._digested(slots.unsqueeze(-1), _estimates).movedim(-1, 0)
        estimate, stderr = (
            separation.joined(place(part, slots, asked.shape[1])).masked_fill(
                separation.output < 0, torch.nan
            )[index]
            for part in found
        )
        return estimate, stderr

    def _at_work(self, asked: Tensor) -> tuple[Design, SecondStep, Tensor]:
        device = nearest_present(self.workplace) if self.workplace else self.theta.device
        step = SecondStep(self.theta, self.active, self.variance**self.power, self.solver, self.cov_type)
        return moved(self.design, device), moved(step, device), asked.to(device)


def _estimates(design: Design, fit: SecondStep, groups: Tensor) -> Tensor:
    """Each term's estimate and error. Its neighbours are left out if they all but determine it."""
    found = refit_each_group(design, fit, groups, estimate_and_error)
    # A twin, or the series that add up to a factor, would leave only rounding to estimate from.
    no_neighbours = groups.new_full((len(design.terms), 1), -1)
    alone = refit_each_group(design, fit, groups, estimate_and_error, no_neighbours)
    return found.where(found[..., 1:] <= MAX_INFLATION * alone[..., 1:], alone)


def is_papers(method: str) -> bool:
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}; got {method!r}.")
    return method == "paper"
