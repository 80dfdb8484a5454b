"""The fit of a drift that returns a law, whose means, variances and ranks are that law's own."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchsparse_ts.core.design import Design
from torchsparse_ts.core.estimates import Estimates
from torchsparse_ts.core.fit import is_papers
from torchsparse_ts.estimation.batches import in_parts
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.estimation.infer.double_selection import Local
from torchsparse_ts.estimation.infer.observed_hessian import Sandwiches
from torchsparse_ts.estimation.laws.likelihood import Likelihood
from torchsparse_ts.linalg.autograd import with_autograd
from torchsparse_ts.linalg.nested import moved
from torchsparse_ts.linalg.rows import take


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LawFit(DesignFit):
    """Its values by row are (..., n), or (..., series, n) for a law of several series."""

    @property
    def law(self) -> Likelihood:
        assert isinstance(self.design.drift.loss, Likelihood)
        return self.design.drift.loss

    @property
    def variance_name(self) -> str:
        return "the law's"

    @property
    def response_name(self) -> str:
        return f"{type(self.law.form.template).__name__} law"

    @cached_property
    def prediction(self) -> Tensor:
        return self.design.drift.prediction(self.design.features, self.theta)

    @property
    def response(self) -> Tensor:
        return self.by_series(self.design.response)

    def refitted(self, index: Tensor) -> Estimates:
        found = super().refitted(index)
        every_term = torch.eye(self.theta.shape[-1], dtype=self.theta.dtype, device=self.theta.device)
        return replace(found, stderr=found.stderr * take(self._sandwiches.inflation(every_term), index))

    def contrasts(self, weights: Any, method: str = "double") -> tuple[Tensor, Tensor]:
        estimate, covariance = super().contrasts(weights, method)
        if is_papers(method):
            return estimate, covariance
        factor = self._sandwiches.inflation(torch.atleast_2d(torch.as_tensor(weights)).to(self.theta))
        return estimate, (covariance * factor.unsqueeze(-1) * factor.unsqueeze(-2)).to(self.dtype)

    @cached_property
    @with_autograd
    def _sandwiches(self) -> Sandwiches:
        design, step, _ = self._at_work(self.theta)
        return moved(in_parts(lambda *part: Sandwiches.of(Local(*part)), design, step), self.theta.device)

    def by_output(self) -> DesignFit:
        return replace(self, joint=self) if self.law.responses > 1 else self

    def by_series(self, values: Tensor) -> Tensor:
        """`values` (..., k·n) of a law of k series as (..., k, n)."""
        return values.unflatten(-1, (self.law.responses, -1)) if self.law.responses > 1 else values

    def moments(self) -> tuple[Tensor, Tensor]:
        mean = self.by_series(self.law.moment("mean", self.prediction))
        variance = self.by_series(self.law.moment("variance", self.prediction))
        is_left_out = self.by_series(self.design.frequency.tile(self.law.responses) == 0)
        return mean.masked_fill(is_left_out, torch.nan), variance

    def log_densities(self, values: Tensor, prediction: Tensor) -> Tensor:
        """The log densities of the `values` (series, n). The series of one law share its density equally."""
        responses = self.law.responses
        densities = -self.law.value(values.reshape(len(values) // responses, -1), prediction) / responses
        is_missing = values.isnan().unflatten(0, (-1, responses)).any(1)
        return densities.masked_fill(is_missing, torch.nan).expand_as(values)

    def uniform(self, jitter: Tensor) -> Tensor:
        jitter = jitter.view_as(self.design.response)
        return self.by_series(self.law.uniform(self.design.response, self.prediction, jitter))


def fit_class(design: Design) -> type[DesignFit]:
    return LawFit if design.drift.loss.is_likelihood else DesignFit
