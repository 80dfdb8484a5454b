"""The basis φ that turns lags, or a diffusion's state, into candidate terms."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import comb
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.blocks.linear_lags import LinearLags
from torchsparse_ts.blocks.past import Past
from torchsparse_ts.blocks.user_block import UserBlock
from torchsparse_ts.core.run import Run
from torchsparse_ts.core.terms import Group
from torchsparse_ts.linalg.checks import require_positive_integers
from torchsparse_ts.linalg.following import Following

MAX_TERMS = 1_000_000
ROWS_PER_KNOT = 5


@dataclass(frozen=True)
class Polynomial:
    """Powers 1 to `degree` of each input and, with `interactions`, all their products up to that degree."""

    degree: int
    interactions: bool = False

    def __call__(self, inputs: Tensor) -> Tensor:
        blocks = (torch.tensor(block, device=inputs.device) for block in self._factors(inputs.shape[-1]))
        return torch.cat([inputs[..., block].prod(-1) for block in blocks], -1)

    def names(self, inputs: Sequence[str]) -> list[str]:
        return [
            " × ".join(
                inputs[j] if power == 1 else f"({inputs[j]})^{power}" for j, power in Counter(term).items()
            )
            for block in self._factors(len(inputs))
            for term in block
        ]

    def _factors(self, width: int) -> list[list[tuple[int, ...]]]:
        """For each degree, the inputs that each of its terms multiplies."""
        require_positive_integers(degree=self.degree)
        count = comb(width + self.degree, width) - 1 if self.interactions else width * self.degree
        if count > MAX_TERMS:
            raise ValueError(f"{self} of {width} inputs has {count:,} terms; the limit is {MAX_TERMS:,}.")
        degrees = range(1, self.degree + 1)
        if self.interactions:
            return [list(itertools.combinations_with_replacement(range(width), degree)) for degree in degrees]
        return [[(j,) * degree for j in range(width)] for degree in degrees]


@dataclass(frozen=True)
class Splines:
    """Each input and its hinges max(x − knot, 0): a line that may bend at `knots` quantiles."""

    knots: int = 2

    def __call__(self, inputs: Tensor) -> Tensor:
        raise ValueError("Splines takes its knots from the data. Pass it as the basis of an estimator.")

    def with_knots(self, values: Tensor) -> "KnottedSplines":
        """The splines with knots at quantiles of each series in `values` (T, series), for all of its lags."""
        require_positive_integers(knots=self.knots)
        if self.knots > len(values) // ROWS_PER_KNOT:
            raise ValueError(
                f"{len(values):,} rows allow {len(values) // ROWS_PER_KNOT:,} knots; got {self.knots:,}."
            )
        shares = np.arange(1, self.knots + 1) / (self.knots + 1)
        return KnottedSplines(tuple(map(tuple, np.nanquantile(values.numpy(), shares, axis=0).tolist())))


@dataclass(frozen=True)
class KnottedSplines:
    """Linear splines with known knots. `places` has a row for each knot, and a column for each series."""

    places: tuple[tuple[float, ...], ...]

    def __call__(self, inputs: Tensor) -> Tensor:
        knots = inputs.new_tensor(self.places).repeat(1, inputs.shape[-1] // len(self.places[0]))
        return torch.cat([inputs, hinges(inputs, knots)], -1)

    def names(self, inputs: Sequence[str]) -> list[str]:
        bent = [
            f"{name} above {knot:.4g}"
            for row in self.places
            for name, knot in zip(inputs, itertools.cycle(row))
        ]
        return [*inputs, *bent]


def hinges(inputs: Tensor, knots: Tensor) -> Tensor:
    """The hinges of `inputs` (..., n, q) at `knots` (k, q): the first of each input, then the second."""
    return (inputs.unsqueeze(-2) - knots).clamp_min(0).flatten(-2)


@dataclass(frozen=True, eq=False)
class Basis(UserBlock):
    """The terms that a function, the user's or a ready one, makes of the columns of the block `inputs`."""

    inputs: LinearLags
    group = Group.OTHER
    name = "basis"

    def output(self, past: Past) -> Any:
        return Following(self.written)(self.inputs.columns(past))

    def names(self, past: Past) -> list[str] | None:
        naming = getattr(self.written, "names", None)
        return super().names(past) or (naming and naming(list(self.inputs.terms(past).name)))


def basis_block(basis: Any, inputs: LinearLags, run: Run) -> Basis:
    """The setting `basis` as a block, with any knots that it takes from the values of the `run`."""
    if not callable(basis):
        raise TypeError(f"basis must be a function of a tensor, such as ts.Polynomial(3); got {basis!r}.")
    return Basis(basis.with_knots(run.values) if isinstance(basis, Splines) else basis, inputs)
