"""A drift that maps (n, d) features to (n, k) means with one θ.

The engine fits one response, so the k outputs lie end to end in k·n rows, and the features are repeated.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.func import grad, jacrev, vmap

from torchsparse_ts.core.drift import Drift, UserDrift, over_batch
from torchsparse_ts.linalg.checks import require_memory
from torchsparse_ts.linalg.rows import CHUNK_ELEMENTS, Rows

COPIES = 4  # of a vector drift's features and slopes


@dataclass(frozen=True)
class Stacked(UserDrift):
    """Of k·n rows. If each parameter moves one `output` (p,) at most, that is known."""

    outputs: int = 1
    output: np.ndarray | None = field(default=None, compare=False)

    def mean(self, features: Rows, theta: Tensor) -> Tensor:
        return over_batch(self.function, self._once(features), theta).mT.flatten(-2)

    def slopes(self, features: Rows, theta: Tensor) -> Rows:
        """The Jacobian in θ, with the rows of the outputs end to end."""
        one_row = jacrev(lambda row, parameters: self.function(row.unsqueeze(0), parameters)[0], argnums=1)
        rows = self._once(features)
        numbers = self.outputs * rows.shape[-2] * theta.numel()
        require_memory(
            COPIES * numbers,
            f"The Jacobian of {self.outputs} outputs in {theta.shape[-1]:,} parameters",
            theta.device,
        )
        at_once = max(1, CHUNK_ELEMENTS // (self.outputs * theta.numel()))
        parts = [over_batch(vmap(one_row, (0, None)), part, theta) for part in rows.split(at_once, -2)]
        return Rows((torch.cat([part.transpose(-3, -1) for part in parts], -1).flatten(-2).mT,))

    def slopes_of(self, features: Rows, theta: Tensor, index: Tensor) -> Rows:
        return self.slopes(features, theta).columns(index).stored_if_small()

    def columns_used(self, features: Rows, theta: Tensor) -> Tensor:
        return depends(self.function, range(self.outputs), self._once(features), theta).any(-2)

    def _once(self, features: Rows) -> Tensor:
        return features.read(slice(0, features.n_rows // self.outputs))


@dataclass(frozen=True)
class Apart(Drift):
    """As a batch of k targets. Features are (..., 1, n, d) or (n, d), and θ (..., k, p) repeats itself."""

    has_intercept = False
    function: Callable[[Tensor, Tensor], Tensor]
    count: int

    def mean(self, features: Rows, theta: Tensor) -> Tensor:
        return over_batch(self.function, _shared(features), theta[..., 0, :]).mT

    def columns_used(self, features: Rows, theta: Tensor) -> Tensor:
        return depends(self.function, range(self.count), _shared(features), theta[..., 0, :])


def _shared(features: Rows) -> Tensor:
    return features.read().squeeze(-3) if features.batch else features.read()


def depends(
    function: Callable[[Tensor, Tensor], Tensor], outputs: Iterable[int], rows: Tensor, theta: Tensor
) -> Tensor:
    """(..., k, d): which features each output depends on."""
    each = (
        grad(lambda y, parameters, output=output: function(y, parameters)[:, output].sum())
        for output in outputs
    )
    return torch.stack([over_batch(slope, rows, theta).abs().sum(-2) for slope in each], -2) != 0


def with_outputs(drift: UserDrift, features: Rows, theta: Tensor) -> UserDrift:
    """The drift as `Stacked` if its function returns a matrix."""
    rows = features.read(slice(0, 2))
    means = drift.function(rows[(0,) * (rows.ndim - 2)], theta[(0,) * (theta.ndim - 1)])
    is_matrix = isinstance(means, Tensor) and means.ndim == 2 and len(means) == rows.shape[-2]
    return Stacked(drift.function, means.shape[1]) if is_matrix and means.shape[1] > 1 else drift


def repeated(features: Rows, outputs: int) -> Rows:
    return Rows((torch.cat([shared_rows(features)] * outputs, -2),))


def shared_rows(features: Rows) -> Tensor:
    """The features without any dimension of length 1 that stands for the outputs."""
    return _shared(features) if features.batch[-1:] == (1,) else features.read()
