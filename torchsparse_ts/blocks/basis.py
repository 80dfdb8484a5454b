"""The basis φ that turns lags, or a diffusion's state, into candidate terms."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import comb
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.core.terms import Terms
from torchsparse_ts.linalg.checks import require_positive_integers
from torchsparse_ts.linalg.following import Following
from torchsparse_ts.linalg.rows import Rows

MAX_TERMS = 1_000_000
PROBED_ROWS = 16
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

    def placed(self, values: Tensor) -> "PlacedSplines":
        """For series (T, d), whose lags all share their knots."""
        require_positive_integers(knots=self.knots)
        if self.knots > len(values) // ROWS_PER_KNOT:
            raise ValueError(
                f"{len(values):,} rows allow {len(values) // ROWS_PER_KNOT:,} knots; got {self.knots:,}."
            )
        shares = np.arange(1, self.knots + 1) / (self.knots + 1)
        return PlacedSplines(tuple(map(tuple, np.nanquantile(values.numpy(), shares, axis=0).tolist())))


@dataclass(frozen=True)
class PlacedSplines:
    """`places` has a row for each knot, and a column for each series."""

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
    """Of `inputs` (..., n, q) at `knots` (k, q): each input's first hinge, then the second, and so on."""
    return (inputs.unsqueeze(-2) - knots).clamp_min(0).flatten(-2)


def placed(basis: Any, values: Tensor) -> Any:
    """The `basis`, with any knots that it takes from the `values` (T, series)."""
    return basis.placed(values) if isinstance(basis, Splines) else basis


@dataclass(frozen=True)
class Columns:
    """The user's basis on any device, as a matrix, also if it returns a dict of named columns."""

    basis: Any

    def __call__(self, inputs: Tensor) -> Tensor:
        made = Following(self.basis)(inputs)
        if not isinstance(made, Mapping):
            return made
        if wrong := [name for name, column in made.items() if np.shape(column) != inputs.shape[:1]]:
            raise ValueError(f"The term {wrong[0]!r} of basis must be a tensor with one value a row.")
        return torch.stack([column.to(inputs) for column in made.values()], -1)


def expanded_terms(inputs: Rows, basis: Any, terms: Terms) -> Terms:
    """The terms that `basis` makes of the inputs' `terms`. It must map each row to finite numbers."""
    if basis is None:
        return terms
    if not callable(basis):
        raise TypeError(f"basis must be a function of a tensor, such as ts.Polynomial(3); got {basis!r}.")
    sample = inputs.read(slice(0, 3))
    name = getattr(basis, "names", None)
    given = Following(basis)(sample)
    basis = Columns(basis)
    made = basis(sample)
    if (
        not isinstance(made, Tensor)
        or made.ndim != 2
        or len(made) != len(sample)
        or made.dtype != sample.dtype
    ):
        raise ValueError(
            "basis must map a float64 tensor (n, inputs) to a float64 tensor (n, terms), "
            "or to a dict of named columns."
        )
    if not torch.allclose(made[-1:], basis(sample[-1:]), rtol=1e-9, atol=0.0, equal_nan=True):
        raise ValueError("basis mixes rows: a row's terms must depend on that row alone.")
    names = list(map(str, given)) if isinstance(given, Mapping) else name and name(list(terms.name))
    names = names or [f"basis[{j}]" for j in range(made.shape[1])]
    undefined = inputs.map(basis).total(lambda _, chunk: (~chunk.isfinite()).sum(-2))
    if undefined.any():
        raise ValueError(f"basis gives NaN or infinity for the term {names[int(undefined.argmax())]}.")
    depends = _dependence(inputs, basis, terms.source)
    return Terms.of(names, sources=map(np.flatnonzero, depends.T))


def _dependence(inputs: Rows, basis: Any, source: np.ndarray) -> np.ndarray:
    """(sources, terms): whether a term changes when one source goes from its least values to its largest."""
    sample = inputs.read(slice(None, None, max(1, inputs.n_rows // PROBED_ROWS)))
    extremes = torch.stack([torch.stack(chunk.aminmax(dim=0)) for _, chunk in inputs.chunks()])
    low = extremes[:, 0].amin(0)
    high = extremes[:, 1].amax(0)
    sample = torch.cat([sample, low[None], high[None]])
    before = basis(sample)
    changes = []
    for one in torch.as_tensor(source == np.arange(source.max() + 1)[:, None]):
        mirrored = torch.where(one, low + high - sample, sample)
        changes.append(~basis(mirrored).isclose(before, 1e-12, 0.0, equal_nan=True).all(0))
    return torch.stack(changes).cpu().numpy()
