"""F-tests of groups of columns, given some controls, that hold on real series.

A group's F is the least of three. The classical one assumes even, independent noise. The sandwich allows for
uneven noise. The third measures the score against all circular shifts of the group in time, which allows for
any rhythm that the group and the residuals share by chance.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from scipy import special
from scipy.fft import next_fast_len
from torch import Tensor

from torchsparse_ts.estimation.sandwich import left_out
from torchsparse_ts.estimation.select.groups import rough_p_value
from torchsparse_ts.linalg.kernels import product, rfft
from torchsparse_ts.linalg.lu import solved
from torchsparse_ts.linalg.matrix import padded, weighted_gram, weighted_product
from torchsparse_ts.linalg.nested import Matrices, changed, cut
from torchsparse_ts.linalg.picked import squared_lengths
from torchsparse_ts.linalg.rows import STORED_ELEMENTS, Rows, apply, take, working_numbers
from torchsparse_ts.linalg.small import whitening
from torchsparse_ts.linalg.threads import cached, on_threads

SPANNED = 1e-9  # A column of which the others leave less than this share is not tested.
# Above this p-value the classical F stands alone. The others cost far more, and could only raise it further.
DOUBTFUL = 0.2
P_VALUE_WORK = 2000  # one takes as long as this many multiplications in a matrix product


@dataclass(frozen=True, eq=False)
class Groups:
    """m groups of g `columns` (p, n), at the `index` (d or 1, m, g), in which −1 is no column."""

    columns: Tensor
    index: Tensor

    @cached_property
    def values(self) -> Tensor:
        """(d or 1, m, g, n)."""
        return self.columns[self.index.contiguous()]

    def grams(self, weight: Tensor) -> Tensor:
        """(d, m, g, g), under each target's `weight` (d, n). Targets share the products of small groups."""
        g = self.index.shape[2]
        if len(self.index) > 1 or g > len(weight) or g * self.values.numel() > STORED_ELEMENTS:
            return weighted_gram(Rows((self.values.mT,)), weight.unsqueeze(1))
        return product(weight, self._products.T).unflatten(1, (-1, g, g))

    @cached_property
    def _products(self) -> Tensor:
        return (self.values[0].unsqueeze(1) * self.values[0].unsqueeze(2)).flatten(0, 2)


@dataclass(frozen=True, eq=False)
class Added:
    """What each of m groups of g columns adds to the controls outside it, for each of d targets.

    A column stands for a vector of unit length: `scale` × (the weighted column if it `is_new`, plus `inside`
    @ the controls' orthonormal basis). Those have the `gram` (d, m, g, g), and the `score` (d, m, g) against
    the response. `coef` solves the two. The scale is 0 for a column that adds nothing.
    """

    scale: Tensor
    inside: Tensor
    is_new: Tensor
    gram: Tensor
    score: Tensor
    coef: Tensor

    @property
    def has_control(self) -> Tensor:
        return ((self.scale > 0) & ~self.is_new).any(-1)


@dataclass(frozen=True, eq=False)
class Residuals:
    """A regression's residuals, as the robust tests use them, with the controls that they are net of.

    `left_out` holds the leave-one-out residuals, and `waves` the Fourier transform of the ordinary ones.
    """

    controls: Matrices
    change: Matrices
    root: Tensor
    left_out: Tensor
    waves: Tensor

    def wald(self, added: Added, columns: Tensor) -> Tensor:
        """The lesser of the sandwich's and the shifts' Wald statistics, for `columns` (d, m, g, n)."""
        scale = added.scale.unsqueeze(-1)
        on_controls = (added.inside * scale).flatten(1, 2) @ self.change
        vectors = product(on_controls, self.controls).view_as(columns)
        vectors.addcmul_(columns, scale * added.is_new.unsqueeze(-1)).mul_(self.root[:, None, None])

        def statistic(rows: Tensor) -> Tensor:
            """With the products of these `rows` as the score's covariance."""
            covariance = padded(product(rows, rows.mT), added.scale > 0)
            return (solved(covariance, added.score) * added.score).sum(-1).nan_to_num(torch.inf)

        # By Parseval's identity, the covariance over all shifts is a sum over frequencies, divided by
        # the numbers of shifts and of rows. A real transform holds half of the frequencies.
        n_shifts = _n_shifts(vectors)
        waves = torch.view_as_real(self._times_residual(rfft(vectors, n_shifts), added)).flatten(-2)
        over_shifts = statistic(waves) * n_shifts * (self.root > 0).sum(1, keepdim=True) / 2
        return over_shifts.minimum(statistic(vectors.mul_(self.left_out[:, None, None])))

    def _times_residual(self, waves: Tensor, added: Added) -> Tensor:
        """Each group's `waves` times the residual's of a fit without it. Groups in the fit come first."""
        residual = self.waves[:, None, None]
        held, others = waves.tensor_split([int(added.has_control.sum(1).max())], 1)
        in_fit = (added.coef * ~added.is_new)[:, : held.shape[1], :, None]
        held *= residual + (held * in_fit).sum(2, keepdim=True)
        others *= residual
        return waves


@dataclass(frozen=True, eq=False)
class Controlled:
    """Regressions of `response` (d, n) on `controls` (d, k, n), with each row multiplied by `root` (d, n)."""

    response: Tensor
    controls: Tensor
    root: Tensor

    @cached
    def weight(self) -> Tensor:
        return self.root.square()

    @cached
    def change(self) -> Tensor:
        """(d, k, k), a lower triangle that makes the weighted controls orthonormal or zero."""
        gram = weighted_gram(Rows((self.controls.mT,)), self.weight)
        return whitening(gram, gram.diagonal(dim1=1, dim2=2), SPANNED)[0]

    @cached
    def effects(self) -> Tensor:
        return apply(self.change, apply(self.controls, self.weight * self.response))

    @cached
    def residual(self) -> Tensor:
        return self.root * (self.response - apply(self.controls.mT, apply(self.change.mT, self.effects)))

    @cached
    def freedom(self) -> Tensor:
        return (self.root > 0).sum(1, keepdim=True) - self.change.any(2).sum(1, keepdim=True)

    @cached
    def left_out(self) -> Tensor:
        typical = self.residual.norm(dim=1, keepdim=True) / self.freedom.clamp_min(1).sqrt()
        return left_out(self.residual, self.weight * squared_lengths(self.change, self.controls), typical)

    def tests(self, groups: Groups, slot: Tensor, doubtful: Tensor | float = DOUBTFUL) -> Tensor:
        """F and its two degrees of freedom, (d, m, 3), for each of the `groups`.

        A column that is among the controls has its place there in `slot` (d, p), and the others have −1. A
        classical p-value that is not below `doubtful` (d, m) stands alone.
        """
        added = self._added(groups, slot)
        used = added.scale > 0
        count = used.sum(-1)
        freedom = (self.freedom - (used & added.is_new).sum(-1)).clamp_min(1)
        shares = added.coef * added.score
        squares = self.residual.square().sum(1, keepdim=True)
        left = (squares - (shares * added.is_new).sum(-1)).clamp_min(SPANNED * squares)
        wald = shares.sum(-1) * freedom / left

        needs_all = rough_p_value(wald.clamp_min(0), count.double(), freedom.double()) < doubtful
        if needs_all.any():
            wald = wald.minimum(self._robust(added, groups, needs_all))
        return torch.stack([wald.clamp_min(0) / count, count, freedom], -1)

    def _robust(self, added: Added, groups: Groups, wanted: Tensor) -> Tensor:
        """(d, m): the robust statistics of the `wanted` groups, and infinity for the others."""
        # The targets that want most come first, so that each round leaves out those that are done.
        counts, targets = wanted.sum(1).sort(descending=True, stable=True)
        n_wanted = counts.tolist()
        # Within a target, the groups with a control come first, as `Residuals` expects.
        order = (wanted * (1 + added.has_control))[targets].topk(n_wanted[0]).indices
        residuals = Residuals(
            self.controls, self.change, self.root, self.left_out, rfft(self.residual, _n_shifts(self.root))
        )
        if len(targets) > 1:
            residuals = changed(residuals, lambda part, _: part.index_select(0, targets))
        found = torch.full_like(added.score[..., 0], torch.inf)
        at_once = max(1, 2 * working_numbers(order.device) // (self.root.numel() * added.score.shape[2]))
        for start in range(0, n_wanted[0], at_once):
            left = slice(sum(count > start for count in n_wanted))
            pairs = targets[left, None], order[left, start : start + at_once]
            found[pairs] = cut(residuals, -1, left).wald(
                *changed((added, groups.values), partial(_only, *pairs))
            )
        return found.where(wanted, torch.inf)

    def _added(self, groups: Groups, slot: Tensor) -> Added:
        """From sums over the rows alone."""
        shape = groups.index.shape[1:]
        index = groups.index.flatten(1)
        place = take(slot, index.clamp_min(0))
        is_control = (index >= 0) & (place >= 0)
        is_new = (index >= 0) & (place < 0)
        columns = Rows((groups.values.flatten(1, 2).squeeze(0).mT,))
        crossed = weighted_product(columns, self.weight, Rows((self.controls.mT,))).mT
        against_residual = columns.cross(self.root * self.residual)
        # A new column loses its fit on the controls. A control becomes its dual vector, which is what all
        # the other controls leave of it.
        crossed *= -1.0 * is_new.unsqueeze(1)
        crossed.scatter_add_(1, place.clamp_min(0).unsqueeze(1), is_control.unsqueeze(1).double())
        inside = product(crossed.mT, self.change.mT)
        score = torch.where(is_control, apply(inside, self.effects), against_residual).unflatten(1, shape)
        inside, is_new, is_control = (part.unflatten(1, shape) for part in (inside, is_new, is_control))

        raw = groups.grams(self.weight)
        inner = inside @ inside.mT
        gram = torch.where(_both(is_new), raw - inner, inner * _both(is_control))
        squares = gram.diagonal(dim1=-2, dim2=-1)
        used = squares > SPANNED * raw.diagonal(dim1=-2, dim2=-1) * is_new
        scale = torch.where(used, squares.rsqrt(), 0.0)
        gram = padded(gram.mul_(scale.unsqueeze(-1)).mul_(scale.unsqueeze(-2)), used, SPANNED)
        score = score * scale
        return Added(scale, inside, is_new, gram, score, solved(gram, score))


def _n_shifts(rows: Tensor) -> int:
    return next_fast_len(rows.shape[-1], real=True)


def _only(targets: Tensor, groups: Tensor, values: Tensor, _: int) -> Tensor:
    """Of `values` (d or 1, m, ...), the `groups` (t, c) of the `targets` (t, 1)."""
    places = groups + values.shape[1] * targets if len(values) > 1 else groups
    return values.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, groups.shape)


def _both(mask: Tensor) -> Tensor:
    return mask.unsqueeze(-1) & mask.unsqueeze(-2)


def p_values(tests: Tensor) -> np.ndarray:
    statistic, count, freedom = np.moveaxis(tests.numpy(), -1, 0)
    found = np.empty_like(statistic)

    def work(span: slice) -> None:
        special.fdtrc(count[span], freedom[span], statistic[span], out=found[span])

    on_threads(work, len(found), P_VALUE_WORK * found[:1].size)
    return found
