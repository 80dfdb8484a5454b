"""F-tests of groups of columns, given some controls, that hold on real series.

A group's F is the least of three. The classical one assumes even, independent noise. The sandwich allows for
uneven noise. The third measures the score against all circular shifts of the group in time, which allows for
any rhythm that the group and the residuals share by chance.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchsparse_ts.estimation.sandwich import left_out
from torchsparse_ts.linalg.matrix import padded
from torchsparse_ts.linalg.rows import CHUNK_ELEMENTS
from torchsparse_ts.linalg.small import whitening

SPANNED = 1e-9  # A column of which the others leave less than this share is not tested.


@dataclass(frozen=True, eq=False)
class Controlled:
    """A regression of `response` (n,) on `controls` (k, n), with each row multiplied by `root` (n,)."""

    response: Tensor
    controls: Tensor
    root: Tensor

    @cached_property
    def _whitened(self) -> tuple[Tensor, Tensor]:
        weighted = self.controls * self.root
        gram = weighted @ weighted.T
        change = whitening(gram[None], gram.diagonal()[None], SPANNED)[0][0]
        return change, change @ weighted

    @property
    def basis(self) -> Tensor:
        """(k, n), with rows that are orthonormal or zero."""
        return self._whitened[1]

    @cached_property
    def coef(self) -> Tensor:
        return self._whitened[0].T @ (self.basis @ (self.root * self.response))

    @cached_property
    def residual(self) -> Tensor:
        weighted = self.root * self.response
        return weighted - (self.basis @ weighted) @ self.basis

    @cached_property
    def freedom(self) -> Tensor:
        return (self.root > 0).sum() - self.basis.any(1).sum()

    @cached_property
    def left_out(self) -> Tensor:
        typical = self.residual.norm() / self.freedom.clamp_min(1).sqrt()
        return left_out(self.residual, self.basis.square().sum(0), typical)

    def tests(self, columns: Tensor, slot: Tensor, groups: Tensor) -> Tensor:
        """F and its two degrees of freedom, (m, 3), for `groups` (m, g) of `columns` (p, n). −1 is no column.

        A column that is among the controls has its place there in `slot` (p,), and the others have −1.
        """
        at_once = max(1, CHUNK_ELEMENTS // (4 * groups.shape[1] * len(self.root)))
        return torch.cat(
            [self._tests(columns[part], slot[part], part >= 0) for part in groups.split(at_once)]
        )

    def _tests(self, columns: Tensor, slot: Tensor, present: Tensor) -> Tensor:
        left, is_control = self._beyond_the_others(columns, slot, present)
        used = left.any(-1)
        gram = padded(left @ left.mT, used, SPANNED)
        score = left @ (self.root * self.response)

        def solved(matrix: Tensor, vector: Tensor) -> Tensor:
            return torch.linalg.solve_ex(matrix, vector.unsqueeze(-1)).result.squeeze(-1)

        coef = solved(gram, score)
        added = (coef * score * ~is_control).sum(-1)
        freedom = (self.freedom - (used & ~is_control).sum(-1)).clamp_min(1)
        squares = self.residual.square().sum()
        classical = (coef * score).sum(-1) * freedom / (squares - added).clamp_min(SPANNED * squares)

        influence = left * self.left_out
        sandwich = (solved(padded(influence @ influence.mT, used), score) * score).sum(-1)

        # By Parseval's identity, the covariance over all shifts is a sum over frequencies.
        without_group = (
            self.residual + ((coef * is_control).unsqueeze(1) @ left)[:, 0]
            if is_control.any()
            else self.residual
        )
        n = left.shape[-1]
        waves = torch.view_as_real(
            torch.fft.rfft(left) * torch.fft.rfft(without_group).abs().unsqueeze(-2)
        ).flatten(-2)
        shifted = (
            solved(padded(waves @ waves.mT * (2 / (n * (self.root > 0).sum())), used), score) * score
        ).sum(-1)

        count = used.sum(-1)
        least = classical.minimum(sandwich.nan_to_num(torch.inf)).minimum(shifted.nan_to_num(torch.inf))
        return torch.stack([least.clamp_min(0) / count, count, freedom], -1)

    def _beyond_the_others(self, columns: Tensor, slot: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """Unit vectors (m, g, n) that span what each group adds to the controls outside it."""
        weighted = columns * self.root
        size = weighted.norm(dim=-1)
        left = weighted - (weighted @ self.basis.T) @ self.basis
        is_control = present & (slot >= 0)
        # The dual vector of a control is what all the other controls leave of it.
        left[is_control] = self._whitened[0].T[slot[is_control]] @ self.basis
        length = left.norm(dim=-1)
        adds = present & torch.where(is_control, length > 0, length > SPANNED**0.5 * size)
        return left.mul_(torch.where(adds, 1 / length, 0.0).unsqueeze(-1)), is_control & adds
