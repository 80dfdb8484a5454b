"""Everything that defines a batch of fits. A model is a function from data to this."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.estimation.means.drift import Drift, UserDrift
from torchsparse_ts.estimation.means.own_drift import Bounds, own_drift
from torchsparse_ts.estimation.means.parameters import as_drift
from torchsparse_ts.estimation.means.vector import COPIES, Apart, repeated
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.score import WeightedScore
from torchsparse_ts.estimation.self_weights import self_weights
from torchsparse_ts.estimation.terms import Group, Terms
from torchsparse_ts.linalg.checks import broadcast, require_memory
from torchsparse_ts.linalg.kernels import empty
from torchsparse_ts.linalg.rows import Rows

# A problem holds about this many columns of its own at a time: refits, weights and residuals.
WORKING_COLUMNS = 32
RESULT_COLUMNS = 6
# A fit needs this many rows beyond one for each kept term.
SPARE_ROWS = 4
# Filled-in values bias a fit a little. Losing more than this share of its rows would harm it more.
LEAST_COMPLETE = 0.5


@dataclass(frozen=True, eq=False)
class Design:
    """Data and terms, in float64, with leading dimensions that broadcast.

    A ready drift has an intercept, which is the last of the p terms; a user's drift has none added.

    Attributes
    ----------
    features : Rows (..., n, d)
    response, frequency, precision : Tensor (..., n)
        See `WeightedScore`. Rows that are left out must still hold finite numbers.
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
    selected : Tensor (..., p), optional
        The support that an unweighted selection has found already, at `theta_init`.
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
    selected: Tensor | None = None

    @classmethod
    def of(
        cls,
        features: Rows,
        response: Tensor,
        columns: Terms,
        options: Options,
        *,
        positive_intercept: bool = False,
        frequency: Tensor | None = None,
        duration: Tensor | None = None,
        end_features: Rows | None = None,
        gaps: Rows | None = None,
    ) -> "Design":
        """The design with the user's drift, kept terms and self-weights, for features named by `columns`."""
        device, bounds = response.device, None
        drift: Drift
        if callable(options.drift):
            drift, theta, terms, bounds = own_drift(features, columns, options)
        else:
            drift, theta, _ = as_drift(options.drift, options.theta_init, features.first)
            if drift.requirement and ((response < drift.lower) | (response > drift.upper)).any():
                raise ValueError(drift.requirement)
            intercept = Terms.of(["intercept"], Group.INTERCEPT, positive=positive_intercept, device=device)
            terms, theta = (columns + intercept).keeping(options.keep), pad(theta, (0, 1))
        one = response.new_ones(1)
        frequency = one.expand(features.n_rows) if frequency is None else frequency
        rows, needed = frequency.sum(-1).min(), terms.kept.sum(-1).max() + SPARE_ROWS
        if rows < needed:
            raise ValueError(
                f"Too few rows to fit: n_samples={int(rows)} are usable, and {int(needed)} are needed."
            )
        precision, duration = (
            self_weights(options.self_weight, features),
            one if duration is None else duration,
        )
        design = cls(
            drift,
            features,
            response,
            terms,
            frequency,
            precision,
            duration,
            theta,
            end_features,
            gaps,
            bounds=bounds,
        )
        n, p, count = features.n_rows, len(terms), design.batch.numel()
        if drift.outputs > 1:
            what = f"A drift with {count:,} × {n:,} values and {p:,} parameters"
            require_memory(COPIES * count * n * features.n_columns, what, device)
            return design._stacked()
        numbers = (n + p) * (RESULT_COLUMNS * count + WORKING_COLUMNS)
        require_memory(numbers, f"Fitting {count:,} × {n:,} rows with {p:,} terms", device)
        return design

    @property
    def has_intercept(self) -> bool:
        return not isinstance(self.drift, UserDrift | Apart)

    @property
    def batch(self) -> torch.Size:
        tensors = (self.response, self.frequency, self.precision, self.theta_init, self.terms.kept)
        return broadcast(self.features.batch, *(tensor.shape[:-1] for tensor in tensors))

    def with_instruments(self, instruments: Rows) -> "Design":
        outputs = self.drift.outputs
        return replace(self, instruments=repeated(instruments, outputs) if outputs > 1 else instruments)

    def _stacked(self) -> "Design":
        k, response = self.drift.outputs, self.response
        if (targets := response.shape[-2] if response.ndim > 1 else 1) != k:
            raise ValueError(f"The drift returns {k} values a row, but there are {targets} series.")
        weights = self.frequency, self.precision, self.duration
        frequency, precision, duration = (part.expand_as(response).flatten(-2) for part in weights)
        at_end, gaps = (each and repeated(each, k) for each in (self.end_features, self.gaps))
        rows = repeated(self.features, k), response.flatten(-2), self.terms, frequency, precision, duration
        return Design(self.drift, *rows, self.theta_init, at_end, gaps, bounds=self.bounds)

    def apart(self) -> "Design":
        """A vector drift's design, with a target for each output."""
        assert isinstance(self.drift, UserDrift)
        k, vectors = self.drift.outputs, (self.response, self.frequency, self.precision, self.duration)
        response, frequency, precision, duration = (part.unflatten(-1, (k, -1)) for part in vectors)

        def once(features: Rows) -> Rows:
            rows = features.read(slice(0, response.shape[-1]))
            return Rows((rows.unsqueeze(-3) if features.batch else rows,))

        rows = once(self.features), response, self.terms, frequency, precision, duration
        at_end = self.end_features and once(self.end_features)
        return Design(Apart(self.drift.function, k), *rows, self.theta_init.unsqueeze(-2), at_end)

    def complete_for(self, theta: Tensor) -> "Design":
        """Without the rows in which a feature that the mean uses at θ was filled in, if most rows remain."""
        if self.gaps is None:
            return self
        frequency = self.frequency * ~lacks_any(self.gaps, self.drift.columns_used(self.features, theta))
        enough = frequency.sum(-1, keepdim=True) >= LEAST_COMPLETE * self.frequency.sum(-1, keepdim=True)
        return replace(self, frequency=frequency.where(enough, self.frequency))

    def scores(self) -> tuple[WeightedScore, WeightedScore, Tensor]:
        """The scores of the first and second steps, and the `origin` (..., p) of their columns.

        Columns beside a free intercept are centred, since a large mean would drown their Gram matrix
        in rounding. The scores' intercept is then the user's plus originᵀθ.
        """
        matrices, origin = (
            [self.features, self.end_features, self.instruments],
            torch.zeros_like(self.theta_init),
        )
        if self.has_intercept:
            means = self.features.total(lambda _, chunk: chunk.sum(-2)) / self.features.n_rows
            means = means * ~self.terms.positive[..., -1].any()
            matrices = [each and each.map(_with_intercept, means.unsqueeze(-2)) for each in matrices]
            origin = pad(means, (0, 1))
        features, at_end, instruments = matrices
        assert features is not None
        weights = self.frequency, self.precision * self.duration
        score = WeightedScore(
            self.drift,
            features.stored_if_small(),
            self.response,
            *weights,
            offset=self.offset,
            bounds=self.bounds,
        )
        score = score.balanced() if self.drift.outputs > 1 else score
        second = (
            replace(score, end_features=at_end, instruments=instruments) if at_end or instruments else score
        )
        return score, second, origin

    def mean(self, features: Rows, theta: Tensor) -> Tensor:
        """The drift at other features, with θ in the user's terms."""
        if self.has_intercept:
            features = features.map(_with_intercept, theta.new_zeros(1, 1))
        return self.drift.mean(features, theta)

    def fitted(self, theta: Tensor) -> Tensor:
        """The response's mean; under the trapezoid rule, the drift averaged over both ends of each step."""
        mean = self.mean(self.features, theta)
        mean = mean if self.end_features is None else (mean + self.mean(self.end_features, theta)) / 2
        return mean if self.offset is None else mean + self.offset


def shift_intercept(theta: Tensor, origin: Tensor) -> Tensor:
    """θ for columns measured from `origin`; with −origin, the way back."""
    return theta + pad((origin * theta).sum(-1, keepdim=True), (theta.shape[-1] - 1, 0))


def lacks_any(features: Rows, columns: Tensor) -> Tensor:
    """For each row, whether a feature in the mask `columns` (..., d) is NaN."""
    return features.map(lambda chunk: chunk.isnan().double()).times(columns.double()) > 0


def _with_intercept(chunk: Tensor, means: Tensor) -> Tensor:
    design = empty((*chunk.shape[:-2], chunk.shape[-1] + 1, chunk.shape[-2]), chunk).mT
    design[..., -1] = 1.0
    torch.sub(chunk, means, out=design[..., :-1])
    return design
