"""Everything that defines a batch of fits, and how a large batch is cut into parts that fit in memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.estimation.means.drift import Drift, UserDrift
from torchsparse_ts.estimation.means.drift_check import check_drift
from torchsparse_ts.estimation.score import WeightedScore
from torchsparse_ts.linalg.checks import broadcast, converted, require_memory
from torchsparse_ts.linalg.kernels import empty
from torchsparse_ts.linalg.rows import Rows

# Numbers that one part of a batch may hold in each of its largest arrays.
PART_ELEMENTS = {"cpu": 2**23, "cuda": 2**29}
LARGEST_SHARING_PART = 2**25
# A problem holds about this many columns of its own at a time: refits, weights and residuals.
WORKING_COLUMNS = 32
RESULT_COLUMNS = 6
# A fit needs this many rows beyond one for each kept term.
SPARE_ROWS = 4


@dataclass(frozen=True, eq=False)
class Problem:
    """Data and terms, in float64, with leading dimensions that broadcast.

    A ready drift has an intercept, which is the last of the p terms; a user's drift has none added.

    Attributes
    ----------
    features : Rows (..., n, d)
    response, frequency, precision : Tensor (..., n)
        See `WeightedScore`. Rows that are left out must still hold finite numbers.
    duration : Tensor (..., n or 1)
        The length of a diffusion's step, else 1. The response has variance σ² / duration.
    theta_init, keep, positive : Tensor (..., p)
        The start, the terms that are never penalised, and those that may not be negative.
    end_features : Rows (..., n, d), optional
        The features at the end of each step. The second step then uses the trapezoid rule.
    """

    drift: Drift
    features: Rows
    response: Tensor
    frequency: Tensor
    precision: Tensor
    duration: Tensor
    theta_init: Tensor
    keep: Tensor
    positive: Tensor
    end_features: Rows | None = None

    @classmethod
    def of(
        cls,
        drift: Drift,
        features: Rows,
        response: Tensor,
        *,
        theta_init: Tensor | None = None,
        keep: Tensor | None = None,
        positive: Tensor | None = None,
        positive_intercept: bool = False,
        frequency: Tensor | None = None,
        precision: Tensor | None = None,
        duration: Tensor | None = None,
        end_features: Rows | None = None,
    ) -> "Problem":
        """Fill in defaults, add a ready drift's intercept to the terms, and check a user's drift."""
        theta = response.new_zeros(features.n_columns) if theta_init is None else theta_init
        nothing = torch.zeros(theta.shape[-1], dtype=torch.bool, device=theta.device)
        keep, positive = (nothing if mask is None else mask for mask in (keep, positive))
        if isinstance(drift, UserDrift):
            check_drift(drift, features, theta)
        else:
            drift.require_range(response)
            theta, keep = pad(theta, (0, 1)), pad(keep, (0, 1), value=True)
            positive = pad(positive, (0, 1), value=positive_intercept)
        frequency = response.new_ones(1).expand(features.n_rows) if frequency is None else frequency
        precision, duration = (
            response.new_ones(1) if part is None else part for part in (precision, duration)
        )
        rows, needed = frequency.sum(-1).min(), keep.sum(-1).max() + SPARE_ROWS
        if rows < needed:
            raise ValueError(
                f"Too few rows to fit: n_samples={int(rows)} are usable, and {int(needed)} are needed."
            )
        problem = cls(
            drift, features, response, frequency, precision, duration, theta, keep, positive, end_features
        )
        n, p, count = features.n_rows, theta.shape[-1], problem.batch.numel()
        numbers = (n + p) * (RESULT_COLUMNS * count + WORKING_COLUMNS)
        require_memory(numbers, f"Fitting {count:,} × {n:,} rows with {p:,} terms", response.device)
        return problem

    @property
    def has_intercept(self) -> bool:
        return not isinstance(self.drift, UserDrift)

    @property
    def batch(self) -> torch.Size:
        tensors = (self.response, self.frequency, self.precision, self.theta_init, self.keep, self.positive)
        return broadcast(self.features.batch, *(tensor.shape[:-1] for tensor in tensors))

    def scores(self) -> tuple[WeightedScore, WeightedScore, Tensor]:
        """The scores of the first and second steps, and the `origin` (..., p) of their columns.

        Columns beside a free intercept are centred, since a large mean would drown their Gram matrix
        in rounding. The scores' intercept is then the user's plus originᵀθ.
        """
        features, at_end, origin = self.features, self.end_features, torch.zeros_like(self.theta_init)
        if self.has_intercept:
            means = features.total(lambda _, chunk: chunk.sum(-2)) / features.n_rows
            means = torch.zeros_like(means) if self.positive[..., -1].any() else means
            features = features.map(_with_intercept, means.unsqueeze(-2))
            at_end = at_end and at_end.map(_with_intercept, means.unsqueeze(-2))
            origin = pad(means, (0, 1))
        score = WeightedScore(
            self.drift,
            features.stored_if_small(),
            self.response,
            self.frequency,
            self.precision * self.duration,
        )
        return score, replace(score, end_features=at_end) if at_end else score, origin

    def mean(self, features: Rows, theta: Tensor) -> Tensor:
        """The drift at other features, with θ in the user's terms."""
        if self.has_intercept:
            features = features.map(_with_intercept, theta.new_zeros(1, 1))
        return self.drift.mean(features, theta)

    def fitted(self, theta: Tensor) -> Tensor:
        """The response's mean; under the trapezoid rule, the drift averaged over both ends of each step."""
        start = self.mean(self.features, theta)
        return start if self.end_features is None else (start + self.mean(self.end_features, theta)) / 2

    def to(self, device: torch.device | str) -> "Problem":
        return self._changed(lambda tensor, _: converted(tensor, torch.device(device), tensor.dtype))

    def in_parts(
        self, work: Callable[..., dict[str, Tensor]], *extra: Tensor, copies: int = 1
    ) -> dict[str, Tensor]:
        """`work(part, *extra)` over parts of the batch, joined. Extras and results are (*batch, q).

        `copies` is how many fits `work` makes of each problem at once.
        """
        batch, n, p = self.batch, self.features.n_rows, self.keep.shape[-1]
        own = self.features.batch if self.drift.is_linear else batch
        size = copies * math.prod(batch) * (n + p) * WORKING_COLUMNS
        room = PART_ELEMENTS.get(self.response.device.type, PART_ELEMENTS["cpu"])
        if math.prod(own) > 1:
            size += math.prod(own) * n * p
        else:
            # Each part passes over shared features anew, so large ones call for large parts.
            room = max(room, min(n * p, LARGEST_SHARING_PART))
        n_parts = math.ceil(size / room)
        dim = next((dim - len(batch) for dim, length in enumerate(batch) if length > 1), None)
        if n_parts == 1 or dim is None:
            return {name: value.expand(*batch, -1) for name, value in work(self, *extra).items()}

        def cut(tensor: Tensor, own_dims: int, start: int, length: int) -> Tensor:
            axis = dim - own_dims
            shared = tensor.ndim < -axis or tensor.shape[axis] == 1
            return tensor if shared else tensor.narrow(axis, start, min(length, batch[dim] - start))

        length, results = max(1, batch[dim] // n_parts), []
        for start in range(0, batch[dim], length):
            part = self._changed(lambda tensor, own_dims, start=start: cut(tensor, own_dims, start, length))
            results.append(
                part.in_parts(work, *(cut(tensor, 1, start, length) for tensor in extra), copies=copies)
            )
        return {name: torch.cat([result[name] for result in results], dim - 1) for name in results[0]}

    def _changed(self, change: Callable[..., Tensor]) -> "Problem":
        """Apply `change(tensor, number of its dimensions that are not batch)` to every tensor."""
        changed: dict[str, Any] = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Tensor):
                changed[field.name] = change(value, 1)
            elif isinstance(value, Rows):
                changed[field.name] = value.with_sources(lambda source: change(source, 2))
        return replace(self, **changed)


def shift_intercept(theta: Tensor, origin: Tensor) -> Tensor:
    """θ for columns measured from `origin`; with −origin, the way back."""
    return theta + pad((origin * theta).sum(-1, keepdim=True), (theta.shape[-1] - 1, 0))


def _with_intercept(chunk: Tensor, means: Tensor) -> Tensor:
    design = empty((*chunk.shape[:-2], chunk.shape[-1] + 1, chunk.shape[-2]), chunk).mT
    design[..., -1] = 1.0
    torch.sub(chunk, means, out=design[..., :-1])
    return design
