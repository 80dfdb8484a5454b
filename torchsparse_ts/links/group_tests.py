"""F-tests of groups of columns, given some controls, that hold on real series.

A group's F is the least of three. The classical one assumes even, independent noise. The sandwich allows for
uneven noise. The third measures the score against all circular shifts of the group in time, which allows for
any rhythm that the group and the residuals share by chance.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import special
from scipy.fft import next_fast_len
from torch import Tensor

from torchsparse_ts.estimation.sandwich import left_out
from torchsparse_ts.estimation.select.groups import rough_p_value
from torchsparse_ts.linalg.kernels import empty, product
from torchsparse_ts.linalg.matrix import padded, weighted_gram
from torchsparse_ts.linalg.nested import changed
from torchsparse_ts.linalg.picked import squared_lengths
from torchsparse_ts.linalg.rows import STORED_ELEMENTS, Rows, apply, take, working_numbers
from torchsparse_ts.linalg.small import whitening
from torchsparse_ts.linalg.threads import on_threads

SPANNED = 1e-9  # A column of which the others leave less than this share is not tested.
# Above this p-value the classical F stands alone. The others cost far more, and could only raise it further.
DOUBTFUL = 0.2
P_VALUE_WORK = 2000  # one takes as long as this many multiplications in a matrix product


@dataclass(frozen=True, eq=False)
class Added:
    """What each of m groups of g columns adds to the controls outside it, for each of d targets.

    Column j stands for the unit vector `outside`[j] × the column + `inside`[j] @ the controls' orthonormal
    basis, weighted. Those have the `gram` (d, m, g, g), and the `score` (d, m, g) against the response.
    """

    outside: Tensor
    inside: Tensor
    is_control: Tensor
    used: Tensor
    gram: Tensor
    score: Tensor

    def only(self, groups: Tensor) -> "Added":
        """The `groups` (d, c) of each target."""
        targets = torch.arange(len(groups), device=groups.device).unsqueeze(1)
        return changed(self, lambda part, _: part[targets, groups])


@dataclass(frozen=True, eq=False)
class Controlled:
    """Regressions of `response` (d, n) on `controls` (d, k, n), with each row multiplied by `root` (d, n)."""

    response: Tensor
    controls: Tensor
    root: Tensor

    @cached_property
    def weight(self) -> Tensor:
        return self.root.square()

    @cached_property
    def change(self) -> Tensor:
        """(d, k, k), a lower triangle that makes the weighted controls orthonormal or zero."""
        gram = weighted_gram(Rows((self.controls.mT,)), self.weight)
        return whitening(gram, gram.diagonal(dim1=1, dim2=2), SPANNED)[0]

    @cached_property
    def effects(self) -> Tensor:
        return apply(self.change, apply(self.controls, self.weight * self.response))

    @cached_property
    def residual(self) -> Tensor:
        return self.root * (self.response - apply(self.controls.mT, apply(self.change.mT, self.effects)))

    @cached_property
    def freedom(self) -> Tensor:
        return (self.root > 0).sum(1, keepdim=True) - self.change.any(2).sum(1, keepdim=True)

    @cached_property
    def left_out(self) -> Tensor:
        typical = self.residual.norm(dim=1, keepdim=True) / self.freedom.clamp_min(1).sqrt()
        return left_out(self.residual, self.weight * squared_lengths(self.change, self.controls), typical)

    def tests(
        self, columns: Tensor, slot: Tensor, groups: Tensor, doubtful: Tensor | float = DOUBTFUL
    ) -> Tensor:
        """F and its two degrees of freedom, (d, m, 3), for `groups` (d or 1, m, g) of `columns` (p, n).

        −1 is no column. One that is among the controls has its place there in `slot` (d, p), and the others
        have −1. A classical p-value that is not below `doubtful` (d, m) stands alone.
        """
        grouped = columns[groups]
        added = self._added(
            grouped, take(slot, groups.flatten(1).clamp_min(0)).unflatten(1, groups.shape[1:]), groups >= 0
        )
        count = added.used.sum(-1)
        freedom = (self.freedom - (added.used & ~added.is_control).sum(-1)).clamp_min(1)
        shares = _solved(added.gram, added.score) * added.score
        squares = self.residual.square().sum(1, keepdim=True)
        left = (squares - (shares * ~added.is_control).sum(-1)).clamp_min(SPANNED * squares)
        wald = shares.sum(-1) * freedom / left

        needs_all = rough_p_value(wald.clamp_min(0), count.double(), freedom.double()) < doubtful
        is_doubtful, order = needs_all.char().topk(int(needs_all.sum(1).max()))
        targets = torch.arange(len(order), device=order.device).unsqueeze(1)
        at_once = max(1, 4 * working_numbers(order.device) // (self.root.numel() * groups.shape[2]))
        for start in range(0, order.shape[1], at_once):
            some = order[:, start : start + at_once]
            own = grouped.expand(len(some), -1, -1, -1)[targets, some]
            robust = self._robust(added.only(some), own)
            robust = robust.where(is_doubtful[:, start : start + at_once].bool(), torch.inf)
            wald = wald.scatter(1, some, wald.gather(1, some).minimum(robust))
        return torch.stack([wald.clamp_min(0) / count, count, freedom], -1)

    def _added(self, grouped: Tensor, slot: Tensor, present: Tensor) -> Added:
        """From sums over the rows alone. `grouped` holds the columns, (d or 1, m, g, n)."""
        d, k, n = self.controls.shape
        vectors = empty((d, k + 1, n), self.controls)
        torch.mul(self.controls, self.weight.unsqueeze(1), out=vectors[:, :k])
        vectors[:, k] = self.root * self.residual
        flat = grouped.flatten(1, 2)
        if len(flat) == 1:
            crossed = product(vectors.flatten(0, 1), flat[0].T).unflatten(0, (d, k + 1))
        else:
            crossed = vectors @ flat.mT
        overlap = (crossed[:, :k].mT @ self.change.mT).unflatten(1, grouped.shape[1:3])
        against_residual = crossed[:, k].unflatten(1, grouped.shape[1:3])
        raw = _grams(grouped, self.weight)
        is_control = present & (slot >= 0)
        # The dual vector of a control is what all the other controls leave of it.
        dual = take(self.change, slot.flatten(1).clamp_min(0).unsqueeze(1)).mT.unflatten(1, slot.shape[1:])
        dual = dual * is_control.unsqueeze(-1)
        is_new = present & ~is_control
        gram = (raw - overlap @ overlap.mT) * (is_new.unsqueeze(-1) & is_new.unsqueeze(-2)) + dual @ dual.mT
        score = torch.where(is_control, (dual * self.effects[:, None, None]).sum(-1), against_residual)
        squares = gram.diagonal(dim1=-2, dim2=-1)
        used = squares > SPANNED * raw.diagonal(dim1=-2, dim2=-1) * is_new
        unit = torch.where(used, squares.rsqrt(), 0.0)
        return Added(
            outside=unit * is_new,
            inside=(dual - overlap * is_new.unsqueeze(-1)) * unit.unsqueeze(-1),
            is_control=is_control & used,
            used=used,
            gram=padded(gram * unit.unsqueeze(-1) * unit.unsqueeze(-2), used, SPANNED),
            score=score * unit,
        )

    def _robust(self, added: Added, grouped: Tensor) -> Tensor:
        """The lesser of the sandwich's and the shifts' Wald statistics."""
        vectors = product(added.inside.flatten(1, 2) @ self.change, self.controls).view_as(grouped)
        vectors.addcmul_(grouped, added.outside.unsqueeze(-1)).mul_(self.root[:, None, None])

        def wald(rows: Tensor) -> Tensor:
            covariance = padded(product(rows, rows.mT), added.used)
            return (_solved(covariance, added.score) * added.score).sum(-1).nan_to_num(torch.inf)

        # By Parseval's identity, the covariance over all shifts is a sum over frequencies.
        in_fit = _solved(added.gram, added.score) * added.is_control
        waves = self._transformed(vectors)
        on_parts = in_fit.unsqueeze(-2) @ torch.view_as_real(waves).flatten(-2)
        without_group = torch.view_as_complex(on_parts.unflatten(-1, (-1, 2))).add_(self._residual_waves)
        waves = torch.view_as_real(waves.mul_(without_group)).flatten(-2)
        n_products = self._n_shifts * (self.root > 0).sum(1, keepdim=True)
        return (wald(waves) * n_products / 2).minimum(wald(vectors.mul_(self.left_out[:, None, None])))

    @property
    def _n_shifts(self) -> int:
        return next_fast_len(self.root.shape[1], real=True)

    def _transformed(self, vectors: Tensor) -> Tensor:
        return torch.fft.rfft(vectors, self._n_shifts)

    @cached_property
    def _residual_waves(self) -> Tensor:
        return self._transformed(self.residual)[:, None, None]


def _grams(grouped: Tensor, weight: Tensor) -> Tensor:
    """Of each group under each target's weights. Targets that share small groups share their products."""
    g = grouped.shape[2]
    if len(grouped) > 1 or g > len(weight) or g * grouped.numel() > STORED_ELEMENTS:
        return weighted_gram(Rows((grouped.mT,)), weight.unsqueeze(1))
    products = grouped[0].unsqueeze(1) * grouped[0].unsqueeze(2)
    return product(weight, products.flatten(0, 2).T).unflatten(1, (-1, g, g))


def p_values(tests: Tensor) -> np.ndarray:
    statistic, count, freedom = np.moveaxis(tests.numpy(), -1, 0)
    found = np.empty_like(statistic)

    def work(span: slice) -> None:
        special.fdtrc(count[span], freedom[span], statistic[span], out=found[span])

    on_threads(work, len(found), P_VALUE_WORK * found[:1].size)
    return found


def _solved(matrix: Tensor, vector: Tensor) -> Tensor:
    if vector.shape[-1] == 1:  # LAPACK would be called once for each number.
        return vector / matrix[..., 0]
    return torch.linalg.solve_ex(matrix, vector.unsqueeze(-1)).result.squeeze(-1)
