"""Weighted least squares for a batch of problems, with or without instruments.

Near one θ, the score of any model is that of a weighted linear regression: `Linearised`. Its fit on some of
the columns is a `Regression`, on which refits, tables, tests of links and tests of the background all rest.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchsparse_ts.linalg.checks import broadcast
from torchsparse_ts.linalg.kernels import product
from torchsparse_ts.linalg.lu import inverse_of
from torchsparse_ts.linalg.matrix import Dense, is_worth_storing, padded, weighted_gram, weighted_product
from torchsparse_ts.linalg.nested import Matrices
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
FULL_LEVERAGE = 1 - 1e-8  # A row with this leverage is fitted exactly, and so shows no noise.


@dataclass(frozen=True, eq=False)
class Moments:
    """XᵀWX, XᵀWy and yᵀWy, from which a fit on any support follows with no pass over the rows."""

    gram: Matrices
    cross: Tensor
    squares: Tensor


class WeightedRows:
    """Rows that each stand for `frequency` observations, each of which has the weight `precision`."""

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

    The rows are those of several `outputs`, end to end, whose errors at one time may be correlated. So may
    those of the times that have the same number among the `clusters`, which count from 0. A likelihood fixes
    the mean square of the residuals, at its `dispersion` (..., 1). A `ridge` (..., p) raises each column's
    sum of squares by that share of it.
    """

    slopes: Rows
    response: Tensor
    frequency: Tensor
    precision: Tensor
    instruments: Rows | None = None
    outputs: int = 1
    resolution: Tensor | None = None  # see `Design`
    moments: Moments | None = None
    dispersion: Tensor | None = None
    clusters: Tensor | None = None
    ridge: Tensor | None = None

    @classmethod
    def of(cls, columns: Tensor, response: Tensor, weight: Tensor) -> "Linearised":
        """The regression of `response` (..., n) on `columns` (..., p, n). A row of `weight` 0 is left out."""
        used = weight > 0
        return cls(Rows((columns.mT,)), response, used.to(response.dtype), weight.where(used, 1.0))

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

    def summarised(self, uses: int = 1) -> "Linearised":
        """The same regression with its `moments`, if they are worth storing for so many `uses`."""
        n_problems = broadcast(self.slopes.batch, self.weight.shape[:-1], self.response.shape[:-1]).numel()
        if self.instruments is not None or not is_worth_storing(self.slopes, self.weight, uses * n_problems):
            return self
        cross = self.slopes.cross(self.weight * self.response)
        moments = Moments(weighted_gram(self.slopes, self.weight), cross, self.mean_square(self.response))
        return replace(self, moments=moments)

    def regress(self, rank: Tensor | None = None, within: "Regression | None" = None) -> "Regression":
        """The fit on the columns whose `rank` (..., p) is positive or true; by default on all, in order.

        Of dependent columns, those stay that come first `by_priority`. A fit `within` whose support they lie
        lends its columns, products and coefficients.
        """
        if rank is None:
            index = torch.arange(self.slopes.n_columns, device=self.response.device)
            return self._fitted(index, index >= 0, self.slopes, self.instruments)
        # On a GPU, spare slots cost less than asking how many are needed.
        width = within.index.shape[-1] if within and not rank.is_cpu else int(rank.count_nonzero(-1).max())
        index, used = by_priority(rank, max(1, width))
        if within and not self.instruments:
            return within.narrowed(index, used)
        instruments = self.instruments and self.instruments.columns(index).stored_if_small()
        return self._fitted(index, used, self.slopes.columns(index), instruments)

    def _fitted(self, index: Tensor, used: Tensor, columns: Rows, instruments: Rows | None) -> "Regression":
        """The fit on the `used` ones of the `columns`, which are those at `index`."""
        if self.moments:
            gram = Dense(self.moments.gram).block(index, index)
            cross = take(self.moments.cross, index)
        else:
            columns = columns.stored_if_small()
            gram = weighted_gram(instruments or columns, self.weight)
            cross = (instruments or columns).cross(self.weight * self.response)
        if self.ridge is not None:
            gram = gram * (1 + take(self.ridge, index).diag_embed())
        jacobian = weighted_product(instruments, self.weight, columns) if instruments else gram
        inverse, used = inverted(jacobian, gram, used)
        fit = Regression(self, index, used, columns, instruments, gram, inverse, apply(inverse, cross))
        if fit.mean_square_from_moments is not None or self.ridge is not None:
            return fit
        # One refinement wins back the digits that the normal equations lose.
        step = apply(inverse, fit.instruments.cross(self.weight * fit.residual))
        return replace(fit, columns=fit.slopes, coef=fit.coef + step)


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
        return self.model.response - self.slopes.times(self.coef)

    def narrowed(self, index: Tensor, used: Tensor) -> "Regression":
        """The fit on the `used` columns at `index`, all of which this fit has. It reads no row."""
        slots = self.slots_of(index)
        gram = Dense(self.gram).block(slots, slots)
        inverse, used = inverted(gram, gram, used)
        # The columns that stay take over what the others explained.
        staying = take(self.coef, slots) * used
        lost = self.coef.expand(*staying.shape[:-1], -1).scatter_add(-1, slots.expand_as(staying), -staying)
        coef = staying + apply(inverse, take(apply(self.gram, lost), slots))
        is_stored = self.model.slopes.is_stored
        columns = self.model.slopes.columns(index) if is_stored else self.slopes.columns(slots)
        return Regression(self.model, index, used, columns, None, gram, inverse, coef)

    @cached
    def whitening(self) -> Tensor:
        """The lower triangle (..., k, k) that makes its weighted columns orthonormal, or zero."""
        factor = torch.linalg.cholesky_ex(padded(self.gram, self.used)).L
        return lower_inverse(factor) * self.used.unsqueeze(-2)

    @cached
    def basis(self) -> Tensor:
        """(..., k, n): combinations of its columns that are orthonormal under the weights, or zero."""
        return self.slopes.rowwise(lambda _, chunk: product(self.whitening, chunk.mT))

    def unexplained(self, columns: Tensor) -> Tensor:
        """The residuals of other `columns` (..., m, n), regressed on its own with the same weights."""
        coordinates = product(columns * self.model.weight.unsqueeze(-2), self.basis.mT)
        return columns - product(coordinates, self.basis)

    @cached
    def pulls(self) -> Rows:
        """(..., n, k): how far a unit of weighted residual in each row moves the coefficients."""
        return combinations(self.instruments, self.inverse).stored_if_small()

    @cached
    def left_out(self) -> Tensor:
        """Each row's residual from a fit without it, as HC3 takes it. An exact row gets a typical one."""
        model = self.model
        distance = self.pulls.rowwise(lambda span, pull: torch.linalg.vecdot(pull, self.slopes.read(span)))
        leverage = distance * model.precision / model.n
        typical = (self.mean_square / model.precision).sqrt()
        residual = torch.where(leverage < FULL_LEVERAGE, self.error / (1 - leverage), typical)
        return residual.where(model.weight > 0, 0.0)

    @cached
    def mean_square(self) -> Tensor:
        if self.model.dispersion is not None:
            return self.model.dispersion.expand(*self.coef.shape[:-1], 1)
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
    # The pivots alone would pass a chain of columns, each of which cancels most of the one before.
    used = used & (lower_inverse(factor).square().sum(-1) < 1 / DEPENDENT)
    inverse = inverse_of(padded(matrix * units, used))
    return inverse * units * used.unsqueeze(-1), used


def rounding(values: Tensor, weight: Tensor) -> Tensor:
    """The weighted sum of squares (..., 1) that rounding may leave in a fit to `values`."""
    spread = weighted_squares(values - values.mean(-1, keepdim=True), weight)
    return ROUNDING**2 * spread + RESOLUTION**2 * weighted_squares(values, weight)


def weighted_squares(values: Tensor, weight: Tensor) -> Tensor:
    return ((weight * values).unsqueeze(-2) @ values.unsqueeze(-1)).squeeze(-1)


def combinations(rows: Rows, maps: Tensor) -> Rows:
    """(..., n, q): the combinations `maps` (..., q, k) of the columns, worked out a chunk at a time."""
    return rows.map(lambda chunk: product(maps, chunk.mT).mT)
