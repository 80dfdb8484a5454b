"""A score near one θ as a weighted linear regression, and that regression's fit on a support."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchsparse_ts.linalg.checks import broadcast
from torchsparse_ts.linalg.dots import can_dot, dots
from torchsparse_ts.linalg.lu import inverse_of
from torchsparse_ts.linalg.matrix import Dense, is_worth_storing, padded, weighted_gram, weighted_product
from torchsparse_ts.linalg.nested import Matrices
from torchsparse_ts.linalg.picked import can_pick, picked_products, whitened
from torchsparse_ts.linalg.rows import Rows, apply, place, take
from torchsparse_ts.linalg.small import lower_inverse
from torchsparse_ts.linalg.threads import cached

# A column is left out if the columns before it explain all but this share of its sum of squares.
DEPENDENT = 1e-10
RIDGE = 1e-13  # lets the Cholesky factor that finds such columns pass over them
# Residuals below these shares of the response's spread, and of its size, are rounding. The floor keeps
# t-statistics from reading it.
ROUNDING, RESOLUTION = 1e-11, 4e-15
# Moments give a fit's mean square as a difference, which is trusted down to this share of the response's.
CANCELLED = 1e-9


@dataclass(frozen=True, eq=False)
class Moments:
    """XᵀWX, XᵀWy and yᵀWy, from which a fit on any support follows with no pass over the rows."""

    gram: Matrices
    cross: Tensor
    squares: Tensor


class WeightedRows:
    """A row stands for `frequency` observations, each of which has the weight `precision`."""

    frequency: Tensor
    precision: Tensor

    @cached
    def n(self) -> Tensor:
        return self.frequency.sum(-1, keepdim=True)

    @cached
    def weight(self) -> Tensor:
        return self.frequency * self.precision / self.n


@dataclass(frozen=True, eq=False)
class Linearised(WeightedRows):
    """The score (1/n) Σ f w z (response − xᵀθ), with x from `slopes` and z from `instruments` or x.

    The rows are those of several `outputs`, end to end, whose errors at one time may be correlated.
    """

    slopes: Rows
    response: Tensor
    frequency: Tensor
    precision: Tensor
    instruments: Rows | None = None
    outputs: int = 1
    resolution: Tensor | None = None  # see `Design`
    moments: Moments | None = None

    @cached
    def rounding(self) -> Tensor:
        """The least mean square that a residual is taken to have."""
        return rounding(self.response, self.weight)

    def mean_square(self, values: Tensor) -> Tensor:
        return weighted_squares(values, self.weight)

    def with_resolution(self, residual: Tensor) -> Tensor:
        """The `residual`, enlarged by any error that it does not show."""
        if self.resolution is None:
            return residual
        return (residual.square() + self.resolution).sqrt().copysign(residual)

    def summarised(self) -> "Linearised":
        """With its `moments`, if they are worth storing."""
        n_problems = broadcast(self.slopes.batch, self.weight.shape[:-1], self.response.shape[:-1]).numel()
        if self.instruments is not None or not is_worth_storing(self.slopes, self.weight, n_problems):
            return self
        cross = self.slopes.cross(self.weight * self.response)
        moments = Moments(weighted_gram(self.slopes, self.weight), cross, self.mean_square(self.response))
        return replace(self, moments=moments)

    def regress(self, rank: Tensor, within: "Regression | None" = None) -> "Regression":
        """Fit on the columns whose `rank` (..., p) is positive, or true.

        Of dependent columns, those stay that come first `by_priority`. A fit `within` whose support they lie
        lends its columns, products and coefficients.
        """
        # On a GPU, spare slots cost less than asking how many are needed.
        width = within.index.shape[-1] if within and not rank.is_cpu else int(rank.count_nonzero(-1).max())
        index, used = by_priority(rank, max(1, width))
        within = within if self.instruments is None else None
        columns = self.slopes.columns(index)
        instruments = None
        if within:
            slots = within.slots_of(index)
            gram = Dense(within.gram).block(slots, slots)
            if not self.slopes.is_stored:
                columns = within.slopes.columns(slots)
        elif self.moments:
            gram = Dense(self.moments.gram).block(index, index)
        elif self._is_in_place(index):
            gram = weighted_gram(self.slopes, self.weight, index)
        else:
            columns = columns.stored_if_small()
            if self.instruments is not None:
                instruments = self.instruments.columns(index).stored_if_small()
            gram = weighted_gram(instruments or columns, self.weight)

        matrix = gram if instruments is None else weighted_product(instruments, self.weight, columns)
        inverse, used = inverted(matrix, gram, used)

        if within:
            # The columns that stay take over what the others explained, which needs no pass over the data.
            staying = take(within.coef, slots) * used
            lost = within.coef.expand(*staying.shape[:-1], -1).scatter_add(
                -1, slots.expand_as(staying), -staying
            )
            coef = staying + apply(inverse, take(apply(within.gram, lost), slots))
        elif self.moments:
            coef = apply(inverse, take(self.moments.cross, index))
        else:
            coef = apply(inverse, self._cross(index, instruments or columns, self.response))
        fit = Regression(self, index, used, columns, instruments, gram, inverse, coef)
        if within or fit.mean_square_from_moments is not None:
            return fit
        # One refinement wins back the digits that the normal equations lose.
        return replace(
            fit, coef=coef + apply(inverse, self._cross(index, instruments or columns, fit.residual))
        )

    def _is_in_place(self, index: Tensor) -> bool:
        """Whether compiled code can read the columns at `index` with no copy of them."""
        matrix = self.slopes.sources[0]
        return (
            self.instruments is None
            and can_pick(self.slopes, index)
            and can_dot(matrix, matrix, index.shape[-1])
        )

    def _cross(self, index: Tensor, instruments: Rows, values: Tensor) -> Tensor:
        """ZᵀWv, where the `instruments` Z are those of the terms at `index`."""
        if self._is_in_place(index):
            return dots(self.slopes.read(), self.weight, values.contiguous().unsqueeze(-2).mT, index)[..., 0]
        return instruments.cross(self.weight * values)


@dataclass(frozen=True, eq=False)
class Regression:
    """A fit in k slots: `index` (..., k) names their columns, and slots that are not `used` hold zeros."""

    model: Linearised
    index: Tensor
    used: Tensor
    columns: Rows
    instrument_columns: Rows | None
    gram: Matrices
    inverse: Matrices
    coef: Tensor

    @cached
    def slopes(self) -> Rows:
        return self.columns.stored_if_small()

    @property
    def instruments(self) -> Rows:
        return self.instrument_columns or self.slopes

    def spread(self, values: Tensor) -> Tensor:
        """From slots (..., k) to columns (..., p)."""
        return place(values, self.index, self.model.slopes.n_columns)

    def slots_of(self, columns: Tensor) -> Tensor:
        return take(self.spread(torch.arange(self.index.shape[-1], device=columns.device)), columns)

    @property
    def theta(self) -> Tensor:
        return self.spread(self.coef)

    @property
    def support(self) -> Tensor:
        return self.spread(self.used)

    @cached
    def residual(self) -> Tensor:
        return self.model.response - self.combined(self.coef.unsqueeze(-2)).squeeze(-2)

    @property
    def reads_in_place(self) -> bool:
        """Whether its columns are best read from the model's matrix, with no copy."""
        return self.instrument_columns is None and can_pick(self.model.slopes, self.index)

    def combined(self, maps: Tensor) -> Tensor:
        """(..., m, n): the combinations `maps` (..., m, k) of its columns."""
        if self.reads_in_place:
            return picked_products(self.model.slopes.read(), self.index, maps)
        return self.slopes.rowwise(lambda _, chunk: maps @ chunk.mT)

    def basis(self) -> Tensor:
        """(..., k, n): the combinations of its columns that `whitening` gives."""
        if self.reads_in_place:
            start = self.index.new_zeros(1)
            return whitened(
                self.model.slopes.read(), self.index, self.whitening, start, self.index.shape[-1]
            )[0]
        return self.combined(self.whitening)

    @cached
    def whitening(self) -> Tensor:
        """The lower triangle (..., k, k) that makes its weighted columns orthonormal, or zero."""
        factor = torch.linalg.cholesky_ex(padded(self.gram, self.used)).L
        return lower_inverse(factor) * self.used.unsqueeze(-2)

    @cached
    def mean_square(self) -> Tensor:
        if self.mean_square_from_moments is not None:
            return self.mean_square_from_moments
        return torch.maximum(self.model.mean_square(self.error), self.model.rounding)

    @cached
    def mean_square_from_moments(self) -> Tensor | None:
        """The mean square as the model's moments give it, if it has any and they leave enough digits."""
        moments = self.model.moments
        if moments is None or self.model.resolution is not None or not self.coef.is_cpu:
            return None
        twice_cross = 2 * take(moments.cross, self.index)
        left = moments.squares - (self.coef * (twice_cross - apply(self.gram, self.coef))).sum(
            -1, keepdim=True
        )
        return left if (left > CANCELLED * moments.squares).all() else None

    @cached
    def error(self) -> Tensor:
        return self.model.with_resolution(self.residual)

    @cached
    def covariances(self) -> dict[str | bytes, Tensor]:
        return {}

    @property
    def degrees_of_freedom(self) -> Tensor:
        return (self.model.n - self.used.sum(-1, keepdim=True)).clamp_min(1)


def by_priority(rank: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` columns of highest `rank` (..., p), and whether their rank is positive.

    Among equals the intercept comes first, and then the others in their order.
    """
    p = rank.shape[-1]
    order = torch.arange(p, 0, -1, device=rank.device).roll(-1)
    keys, index = order.add(rank, alpha=p).topk(count)
    return index, keys > p


def inverted(matrix: Tensor, gram: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of `matrix` on the `used` columns that are independent of those before, and their mask."""
    unit = gram.diagonal(dim1=-2, dim2=-1).rsqrt().nan_to_num(0.0, 0.0)
    units = unit.unsqueeze(-1) * unit.unsqueeze(-2)
    used = used & (unit > 0)
    factor = torch.linalg.cholesky_ex(padded(gram * units, used, RIDGE)).L
    used = used & (factor.diagonal(dim1=-2, dim2=-1).square() > DEPENDENT)
    inverse = inverse_of(padded(matrix * units, used))
    return inverse * units * used.unsqueeze(-1), used


def rounding(values: Tensor, weight: Tensor) -> Tensor:
    """The weighted sum of squares (..., 1) that rounding may leave in a fit to `values`."""
    spread = weighted_squares(values - values.mean(-1, keepdim=True), weight)
    return ROUNDING**2 * spread + RESOLUTION**2 * weighted_squares(values, weight)


def weighted_squares(values: Tensor, weight: Tensor) -> Tensor:
    return ((weight * values).unsqueeze(-2) @ values.unsqueeze(-1)).squeeze(-1)
