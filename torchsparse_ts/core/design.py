"""Everything that defines a batch of fits. A model is a function from data to this."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.core.drift import Drift
from torchsparse_ts.core.terms import Terms
from torchsparse_ts.linalg.checks import broadcast
from torchsparse_ts.linalg.kernels import empty
from torchsparse_ts.linalg.rows import Rows

Bounds = tuple[Tensor, Tensor]
# Filled-in values bias a fit a little. Losing more than this share of its rows would harm it more.
LEAST_COMPLETE = 0.5


@dataclass(frozen=True, eq=False)
class Earlier:
    """What a fit to the same responses found: its `support` and its first step, each (..., p).

    A target that `is_settled` (..., 1) keeps that support. Others start their selection from it.
    """

    support: Tensor
    dantzig_theta: Tensor
    bound: Tensor
    converged: Tensor
    is_settled: Tensor


@dataclass(frozen=True, eq=False)
class Design:
    """Data and terms, in float64, with leading dimensions that broadcast.

    A ready drift has an intercept, which is the last of the p terms; a user's drift has none added.

    Attributes
    ----------
    features : Rows (..., n, d)
    response, frequency, precision : Tensor (..., n)
        A row stands for `frequency` observations, each with the weight `precision`. Rows that are left
        out must still hold finite numbers.
    duration : Tensor (..., n or 1)
        The length of a diffusion's step, else 1. The response has variance σ² / duration.
    theta_init : Tensor (..., p)
    end_features : Rows (..., n, d), optional
        The features at the end of each step. The second step then uses the trapezoid rule.
    gaps : Rows (..., n, d), optional
        NaN wherever a feature was filled in.
    instruments : Rows (..., n, d), optional
        Stand-ins for features that correlate with the noise. The second step takes ∂S at these.
    offset : Tensor (..., n), optional
        A known part of the mean.
    bounds : pair of Tensor (..., p), optional
    resolution : Tensor (..., n), optional
        The variance of an error that the residuals do not show, such as a numerical one. It adds to theirs.
    earlier : Earlier, optional
        A fit of a linear drift to go on from. Its θ is `theta_init`.
    has_feedback : bool
        Whether the rows are in time order, with earlier responses among their features.
    clusters : Tensor (n,), optional
        Numbers from 0. The errors of rows with the same number may be correlated.
    first_row : int
        How many of the user's rows come before the first of these, for messages.
    """

    drift: Drift
    features: Rows
    response: Tensor
    terms: Terms
    frequency: Tensor
    precision: Tensor
    duration: Tensor
    theta_init: Tensor
    end_features: Rows | None = None
    gaps: Rows | None = None
    instruments: Rows | None = None
    offset: Tensor | None = None
    bounds: Bounds | None = None
    resolution: Tensor | None = None
    earlier: Earlier | None = None
    has_feedback: bool = False
    clusters: Tensor | None = None
    first_row: int = 0

    @property
    def has_intercept(self) -> bool:
        return self.drift.has_intercept

    @property
    def batch(self) -> torch.Size:
        tensors = (self.response, self.frequency, self.precision, self.theta_init, self.terms.kept)
        return broadcast(self.features.batch, *(tensor.shape[:-1] for tensor in tensors))

    def complete_for(self, theta: Tensor) -> "Design":
        """Without the rows in which a feature that the mean uses at θ was filled in, if most rows remain."""
        if self.gaps is None:
            return self
        frequency = self.frequency * ~lacks_any(self.gaps, self.drift.columns_used(self.features, theta))
        enough = frequency.sum(-1, keepdim=True) >= LEAST_COMPLETE * self.frequency.sum(-1, keepdim=True)
        return replace(self, frequency=frequency.where(enough, self.frequency))

    def mean(self, features: Rows, theta: Tensor) -> Tensor:
        """The drift at other features, with θ in the user's terms."""
        if self.drift.is_linear and self.has_intercept:
            return features.times(theta[..., :-1]) + theta[..., -1:]
        if self.has_intercept:
            features = features.map(with_intercept, theta.new_zeros(1, 1))
        return self.drift.mean(features, theta)

    def fitted(self, theta: Tensor) -> Tensor:
        """The response's mean; under the trapezoid rule, the drift averaged over both ends of each step."""
        mean = self.mean(self.features, theta)
        mean = mean if self.end_features is None else (mean + self.mean(self.end_features, theta)) / 2
        return mean if self.offset is None else mean + self.offset


def shift_intercept(theta: Tensor, origin: Tensor) -> Tensor:
    """θ for columns measured from `origin`; with −origin, the way back."""
    return theta + pad((origin * theta).sum(-1, keepdim=True), (theta.shape[-1] - 1, 0))


def column_means(features: Rows, frequency: Tensor) -> Tensor:
    """Each column's mean over the rows that any fit uses. The others may hold a code for a missing value."""
    used = frequency.reshape(-1, features.n_rows).any(0).double()
    return features.cross(used / used.sum())


def lacks_any(features: Rows, columns: Tensor) -> Tensor:
    """For each row, whether a feature in the mask `columns` (..., d) is NaN."""
    return features.map(lambda chunk: chunk.isnan().double()).times(columns.double()) > 0


def with_intercept(chunk: Tensor, means: Tensor) -> Tensor:
    """The columns less their `means`, and then a column of ones."""
    design = empty((*chunk.shape[:-2], chunk.shape[-1] + 1, chunk.shape[-2]), chunk).mT
    design[..., -1] = 1.0
    torch.sub(chunk, means, out=design[..., :-1])
    return design
