"""F-tests of groups of columns, given some controls, that hold on real series.

A group's F is the least of three. The classical one assumes even, independent noise. The sandwich allows for
uneven noise. The third measures the score against all circular shifts of the group in time, which allows for
any rhythm that the group and the residuals share by chance.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy import special
from scipy.fft import next_fast_len
from torch import Tensor

from torchsparse_ts.estimation.linearised import DEPENDENT, Regression
from torchsparse_ts.estimation.select.groups import rough_p_value
from torchsparse_ts.linalg.kernels import product, rfft
from torchsparse_ts.linalg.lu import solved
from torchsparse_ts.linalg.matrix import crossed, padded, weighted_gram
from torchsparse_ts.linalg.nested import changed
from torchsparse_ts.linalg.rows import STORED_ELEMENTS, Rows, apply, take, working_numbers
from torchsparse_ts.linalg.threads import cached

# Above this p-value the classical F stands alone. The others cost far more, and could only raise it further.
DOUBTFUL = 0.2


@dataclass(frozen=True, eq=False)
class Groups:
    """m groups of g `columns` (d or 1, p, n), at the `index` (d or 1, m, g), in which −1 is no column."""

    columns: Tensor
    index: Tensor

    @cached
    def values(self) -> Tensor:
        """(d or 1, m, g, n)."""
        owner = torch.arange(len(self.columns), device=self.index.device).view(-1, 1, 1)
        return self.columns[owner, self.index.contiguous()]

    def grams(self, weight: Tensor) -> Tensor:
        """(d, m, g, g), under each target's `weight` (d, n). Targets share the products of small groups."""
        g = self.index.shape[2]
        if len(self.values) > 1 or g * self.values.numel() > STORED_ELEMENTS:
            return weighted_gram(Rows((self.values.mT,)), weight.unsqueeze(1))
        return product(weight, self._products.T).unflatten(1, (-1, g, g))

    @cached
    def _products(self) -> Tensor:
        return (self.values[0].unsqueeze(1) * self.values[0].unsqueeze(2)).flatten(0, 2)


@dataclass(frozen=True, eq=False)
class Added:
    """What each of m groups of g columns adds to the controls outside it, for each of d targets.

    A column stands for a vector of unit length: `scale` × (the column if it `is_new`, plus `inside` @ the
    controls' orthonormal basis). The vectors have the `score` (d, m, g) against the response, and the
    coefficients `coef`. The scale is 0 for a column that adds nothing.
    """

    scale: Tensor
    inside: Tensor
    is_new: Tensor
    score: Tensor
    coef: Tensor

    @classmethod
    def of(cls, fit: Regression, groups: Groups, slot: Tensor) -> "Added":
        """From sums over the rows alone. See `group_tests` for the arguments."""
        weight = fit.model.weight
        index = groups.index.flatten(1)
        place = take(slot, index.clamp_min(0))
        is_control = (index >= 0) & (place >= 0)
        is_new = (index >= 0) & (place < 0)
        place = place.clamp_min(0)
        # A new column loses its fit on the controls. A control becomes its dual vector, which is what all
        # the other controls leave of it.
        columns = groups.values.flatten(1, 2).squeeze(0)
        coordinates = crossed(columns.mT, (fit.basis * weight.unsqueeze(1)).mT)
        duals = take(fit.whitening, place.unsqueeze(1)).mT
        inside = torch.where(is_new.unsqueeze(2), -coordinates, duals).contiguous()
        score = torch.where(is_new, apply(columns, weight * fit.residual), take(fit.coef, place))
        inside, score, is_new, is_control = (
            part.unflatten(1, groups.index.shape[1:]) for part in (inside, score, is_new, is_control)
        )

        raw = groups.grams(weight)
        inner = inside @ inside.mT
        gram = torch.where(_both(is_new), raw - inner, inner * _both(is_control))
        squares = gram.diagonal(dim1=-2, dim2=-1)
        used = squares > DEPENDENT * raw.diagonal(dim1=-2, dim2=-1) * is_new
        scale = torch.where(used, squares.rsqrt(), 0.0)
        gram = padded(gram * scale.unsqueeze(-1) * scale.unsqueeze(-2), used, DEPENDENT)
        return cls(scale, inside, is_new, score * scale, solved(gram, score * scale))

    def robust_wald(self, fit: Regression, columns: Tensor) -> Tensor:
        """The lesser of the sandwich's and the shifts' Wald statistics, given the `columns` (d, m, g, n)."""
        root = fit.model.weight.sqrt()[:, None, None]
        scale = self.scale.unsqueeze(-1)
        vectors = product((self.inside * scale).flatten(1, 2), fit.basis).view_as(columns)
        vectors.addcmul_(columns, scale * self.is_new.unsqueeze(-1)).mul_(root)

        def statistic(rows: Tensor) -> Tensor:
            """With the products of these `rows` as the score's covariance."""
            covariance = padded(product(rows, rows.mT), self.scale > 0)
            return (solved(covariance, self.score) * self.score).sum(-1).nan_to_num(torch.inf)

        n_shifts = next_fast_len(columns.shape[-1], real=True)
        waves = rfft(vectors, n_shifts)
        # The shifts are measured against the residual of a fit without the group.
        in_fit = (self.coef * ~self.is_new).unsqueeze(-2) @ torch.view_as_real(waves).flatten(-2)
        residual = torch.view_as_complex(in_fit.unflatten(-1, (-1, 2)))
        waves *= residual.add_(rfft(root * fit.residual[:, None, None], n_shifts))
        # By Parseval's identity, the covariance over all shifts is a sum over frequencies, divided by
        # the numbers of shifts and of rows. A real transform holds half of the frequencies.
        over_shifts = statistic(torch.view_as_real(waves).flatten(-2)) * n_shifts * fit.model.n / 2
        return over_shifts.minimum(statistic(vectors.mul_(root * fit.left_out[:, None, None])))


def group_tests(fit: Regression, groups: Groups, slot: Tensor, doubtful: Tensor | float = DOUBTFUL) -> Tensor:
    """F and its two degrees of freedom, (d, m, 3), for each of the `groups` beside each of d regressions.

    A column that is in the `fit` has its place there in `slot` (d, p), and the others have −1. A classical
    p-value that is not below `doubtful` (d, m) stands alone.
    """
    added = Added.of(fit, groups, slot)
    used = added.scale > 0
    count = used.sum(-1).double()
    freedom = (fit.degrees_of_freedom - (used & added.is_new).sum(-1)).clamp_min(1)
    shares = added.coef * added.score
    squares = fit.model.mean_square(fit.residual)
    left = (squares - (shares * added.is_new).sum(-1)).clamp_min(DEPENDENT * squares)
    wald = (shares.sum(-1) * freedom / left).clamp_min(0)

    is_doubtful = rough_p_value(wald, count, freedom) < doubtful
    # Each target's doubtful groups are taken a few at a time, so that their rows stay in cache.
    order = is_doubtful.char().topk(int(is_doubtful.sum(1).max())).indices
    at_once = max(1, working_numbers(order.device) // (fit.residual.numel() * used.shape[2]))
    robust = wald.clone()
    for start in range(0, order.shape[1], at_once):
        chosen = order[:, start : start + at_once]
        some, columns = changed((added, groups.values), partial(_only, chosen))
        robust.scatter_(1, chosen, some.robust_wald(fit, columns))
    wald = wald.minimum(robust.clamp_min(0)).where(is_doubtful, wald)
    return torch.stack([wald / count, count, freedom], -1)


def p_values(tests: Tensor) -> np.ndarray:
    """The p-values of `tests` (..., 3), each of which is an F and its degrees of freedom."""
    statistic, count, freedom = np.moveaxis(tests.numpy(), -1, 0)
    return special.fdtrc(count, freedom, statistic)


def _only(groups: Tensor, values: Tensor, _: int) -> Tensor:
    """Of `values` (d or 1, m, ...), each target's `groups` (d, c)."""
    places = groups + values.shape[1] * torch.arange(len(values), device=groups.device).unsqueeze(1)
    return values.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, groups.shape)


def _both(mask: Tensor) -> Tensor:
    return mask.unsqueeze(-1) & mask.unsqueeze(-2)
