"""The fit of a `Design`: of a regression, a lag model or a diffusion."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from scipy import special
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.core.design import Design
from torchsparse_ts.core.estimates import Estimates
from torchsparse_ts.core.family import Family
from torchsparse_ts.core.fit import Fit, is_papers
from torchsparse_ts.core.terms import Group, Terms
from torchsparse_ts.estimation.designs import by_output
from torchsparse_ts.estimation.digests import estimate_and_larger_variance, estimate_and_variance
from torchsparse_ts.estimation.infer.double_selection import (
    Local,
    SecondStep,
    group_statistics,
    refit_each_group,
    refitted_contrasts,
)
from torchsparse_ts.estimation.infer.intervals import averaged, on_all_columns, share_of_all_columns
from torchsparse_ts.estimation.infer.likelihood_ratio import input_statistics
from torchsparse_ts.estimation.laws.recursion import Recursion
from torchsparse_ts.estimation.profile import OneSidedEstimates, Profile
from torchsparse_ts.estimation.separable import Separation
from torchsparse_ts.estimation.variances.models import VarianceModel
from torchsparse_ts.estimation.variances.pilot import Pilot
from torchsparse_ts.linalg.autograd import with_autograd
from torchsparse_ts.linalg.nested import moved
from torchsparse_ts.linalg.rows import Rows, place, take


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DesignFit(Fit):
    """A `Fit` that holds its rows. `variance` (..., n) is the fitted conditional variance of each."""

    design: Design
    family: Family
    solver: str
    cov_type: str
    variance_model: VarianceModel
    variance: Tensor
    widening: Tensor | float = 1.0
    # For a linear diffusion, whose own terms are rates of mean reversion. See `Estimates`.
    t_bias: float = 0.0
    record: float = 0.0
    # In `by_output`, the fit that holds the one θ.
    joint: "DesignFit | None" = None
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
    def response_name(self) -> str:
        return self.family.name

    @property
    def errors(self) -> str:
        if self.freedom:
            return f"sandwich, clustered in {self.freedom + 1:,} groups"
        return f"sandwich ({self.cov_type.upper()})"

    @property
    def freedom(self) -> int | None:
        """One less than the number of clusters, if there are any."""
        return None if self.design.clusters is None else int(self.design.clusters.max())

    @property
    def n_rows(self) -> Tensor:
        return self.design.frequency.sum(-1).expand(self.design.batch).round().long()

    @with_autograd
    def refitted(self, index: Tensor) -> Estimates:
        """The estimates of the terms at `index` that hold even if selection missed a term."""
        separation = Separation.of(self.design)
        found = self._estimates_by_output(separation, index) if separation else self._estimates(index)
        # The linearisation behind a refit says nothing of a parameter that the data do not identify.
        unidentified = take(self.theta_stderr.isnan(), index).unsqueeze(-1)
        estimate, variance, correction = found.masked_fill(unidentified, torch.nan).unbind(-1)
        stderr = variance.sqrt() * self.widening
        if not self.record:
            return self._with_infinite_terms(Estimates(estimate, stderr), index)
        t_bias = self.t_bias * take(self.design.terms.own, index).double()
        return Estimates(
            estimate, stderr, t_bias, self.record, (correction / stderr).nan_to_num(0.0).clamp_min(0)
        )

    def as_fitted(self, index: Tensor) -> Estimates:
        return self._with_infinite_terms(super().as_fitted(index), index)

    def _with_infinite_terms(self, found: Estimates, index: Tensor) -> Estimates:
        unbounded = self.theta_stderr.isinf()
        if not (self.design.drift.saturates and take(unbounded, index).any()):
            return found
        return OneSidedEstimates.of(found, Profile.of(self.design, self.theta, self.active), unbounded, index)

    @with_autograd
    def group_tests(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """F and the p-value (..., m) for each of `groups` (m, g) of terms being zero. −1 is no term."""
        test = input_statistics if self.terms.selects_inputs else group_statistics
        statistic, count, freedom = self._digested(groups, test).cpu().unbind(-1)
        statistic = statistic / self.widening**2
        return statistic, torch.as_tensor(special.fdtrc(count.numpy(), freedom.numpy(), statistic.numpy()))

    @with_autograd
    def contrasts(self, weights: Any, method: str = "double") -> tuple[Tensor, Tensor]:
        """The estimates of `weights` (q, p) times θ, and their covariance."""
        weights = torch.atleast_2d(torch.as_tensor(weights, dtype=torch.float64, device=self.theta.device))
        if weights.ndim != 2 or weights.shape[1] not in (self.coef.shape[-1], self.theta.shape[-1]):
            raise ValueError(f"weights must be (q, {self.coef.shape[-1]}); got {tuple(weights.shape)}.")
        weights = pad(weights, (0, self.theta.shape[-1] - weights.shape[1]))
        design, step, weights = self._at_work(weights)
        if is_papers(method):
            found = refitted_contrasts(design, step, weights, trusts_support=True)
        else:
            on_all = partial(on_all_columns, design, step, weights)
            by_selection = partial(refitted_contrasts, design, step, weights, trusts_support=False)
            found = averaged(self._share.to(weights.device), on_all, by_selection)
        is_infinite = (weights.to(self.theta.device) != 0) & self.theta_stderr.isinf().unsqueeze(-2)
        found = found.to(self.theta.device).masked_fill(is_infinite.any(-1, keepdim=True), torch.nan)
        estimate, covariance = found[..., 0], found[..., 1:]
        covariance = (covariance.flatten(-2) * self.widening**2).view_as(covariance)
        return estimate.to(self.dtype), covariance.to(self.dtype)

    def stand_ins(self, term: int) -> list[int]:
        """The columns that best predict that of a `term`, strongest first, if all targets share them."""
        has_own_columns = self.design.drift.outputs > 1 or (self.batch and not self.design.drift.is_linear)
        if has_own_columns:
            return []
        design, step, terms = self._at_work(torch.tensor([term]))
        near = Local(design, step).neighbours(terms)[..., term, :].flatten()
        return near[near >= 0].tolist()

    def by_output(self) -> "DesignFit":
        """For means, variances and residuals: a vector drift's fit as a batch of targets."""
        outputs = self.design.drift.outputs
        if outputs == 1:
            return self
        return replace(
            self,
            design=by_output(self.design),
            variance_model=self.variance_model.of_one_output,
            theta=self.theta.unsqueeze(-2),
            active=self.active.unsqueeze(-2),
            variance=self.variance.unflatten(-1, (outputs, -1)),
            h=self.h.unflatten(-1, (outputs, -1)),
            joint=self,
        )

    def by_target(self, values: Tensor) -> Tensor:
        """`values` of the terms. A vector drift has each term of the background once for each output."""
        outputs = self.design.drift.outputs
        if outputs == 1:
            return values
        own, added = values.tensor_split([int((self.terms.group != Group.BACKGROUND).sum())])
        return torch.cat([own.expand(outputs, -1), added.view(outputs, len(added) // outputs)], 1)

    def separated(self, separation: Separation) -> "DesignFit":
        """For refits: the fit of a vector drift whose outputs have their own parameters, as a batch."""
        outputs = self.design.drift.outputs
        return replace(
            self,
            design=separation.design(self.design),
            theta=separation.split(self.theta),
            active=separation.split(self.active),
            variance=self.variance.view(outputs, -1),
            power=self.power.expand_as(self.variance).view(outputs, -1),
        )

    def widened(self, factor: Tensor) -> "DesignFit":
        """With every standard error multiplied by `factor` (..., 1)."""
        return replace(self, theta_stderr=self.theta_stderr * factor, widening=factor)

    def mean_at(self, features: Rows, offset: Tensor | float = 0.0) -> Tensor:
        return self.within_range(self.design.mean(features, self.theta) + offset)

    def within_range(self, mean: Tensor) -> Tensor:
        return self.family.within_range(mean).maximum(torch.as_tensor(self.least_mean, dtype=mean.dtype))

    @cached_property
    def least_mean(self) -> Tensor | float:
        """A drift that may fall to zero must not rule out a count."""
        if self.floor is not None:
            return self.floor
        if self.design.drift.lower == 0 or not self.design.drift.loss.is_quasi_likelihood:
            return self.design.drift.lower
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

    @property
    def response(self) -> Tensor:
        return self.design.response

    def uniform(self, jitter: Tensor) -> Tensor:
        """The probability integral transform. A uniform `jitter` spreads each count over its mass."""
        return self.family.uniform(self.response, *self.moments(), jitter)

    def residuals(self, standardised: bool = False) -> Tensor:
        mean, variance = self.moments()
        return (self.response - mean) / (variance.sqrt() if standardised else 1)

    @cached_property
    def mean_residual(self) -> Tensor | float:
        """How far the response's mean lies above the prediction (..., 1), as it does above a low quantile."""
        return 0.0 if self.design.drift.loss.is_quasi_likelihood else self.residuals().nanmean(-1, True)

    @property
    @with_autograd
    def states(self) -> Tensor | None:
        """The state that each row returned, (..., n, s), if the drift has one."""
        drift = self.design.drift
        if not (isinstance(drift, Recursion) and len(drift.first)):
            return None
        return drift.filtered(self.design.features.read(), self.theta)[1].to(self.dtype)

    def to(self, device: torch.device | str) -> "DesignFit":
        return moved(self, device)

    @cached_property
    def _refits(self) -> dict[Any, Tensor]:
        return {}

    def _digested(self, groups: Tensor, digest: Callable[[Design, SecondStep, Tensor], Tensor]) -> Tensor:
        key = digest, groups.shape, groups.cpu().numpy().tobytes()
        if key not in self._refits:
            self._refits[key] = digest(*self._at_work(groups)).to(self.theta.device)
        return self._refits[key]

    @cached_property
    def _share(self) -> Tensor:
        design, step, _ = self._at_work(self.theta)
        return share_of_all_columns(design, step).to(self.theta.device)

    @cached_property
    def _on_all_columns(self) -> Tensor:
        design, step, _ = self._at_work(self.theta)
        return on_all_columns(design, step).to(self.theta.device)

    def _estimates(self, index: Tensor) -> Tensor:
        """(..., m, 3): the estimate, variance and correction for feedback of the terms at `index`."""
        return averaged(
            self._share,
            lambda: take(self._on_all_columns.mT, index.unsqueeze(-2)).mT,
            lambda: self._digested(index, _each_refitted),
        )

    def _estimates_by_output(self, separation: Separation, index: Tensor) -> Tensor:
        asked = separation.split(torch.zeros_like(self.active).index_fill(0, index, True))
        slots = asked.char().topk(max(1, int(asked.sum(1).max()))).indices
        found = self.separated(separation)._estimates(slots).unbind(-1)
        joined = torch.stack([separation.joined(place(part, slots, asked.shape[1])) for part in found], -1)
        return joined.masked_fill(separation.output.unsqueeze(1) < 0, torch.nan)[index]

    def _at_work(self, asked: Tensor) -> tuple[Design, SecondStep, Tensor]:
        device = self.work_device
        step = SecondStep(self.theta, self.active, self.variance**self.power, self.solver, self.cov_type)
        return moved(self.design, device), moved(step, device), asked.to(device)


def _each_refitted(design: Design, fit: SecondStep, index: Tensor) -> Tensor:
    """Each term's estimate and variance by double selection, and its correction for feedback, which is 0."""
    digest = estimate_and_larger_variance if design.drift.saturates else estimate_and_variance
    return pad(refit_each_group(design, fit, index.unsqueeze(-1), digest), (0, 1))
