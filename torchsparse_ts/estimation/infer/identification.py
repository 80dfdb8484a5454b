"""Which parameters of a user's drift the data identify well enough for an interval to mean anything."""

import torch
from torch import Tensor

from torchsparse_ts.estimation.objectives.score import WeightedScore
from torchsparse_ts.linalg.lu import inverse_of
from torchsparse_ts.linalg.matrix import padded
from torchsparse_ts.linalg.rows import CHUNK_ELEMENTS, place

RIDGE = 1e-13
# A move of one standard error changes the fit by one unit of deviance, if the linearisation holds. Beyond
# this factor either way, it does not.
CURVED = 100.0


def unidentified(score: WeightedScore, theta: Tensor, support: Tensor) -> Tensor:
    """A mask (..., p). Each term is moved by a standard error: alone, then with the others following.

    A term that fails alone, as the slope of a sharp step does, is held while the others are judged.
    """
    filled, index = support.char().topk(max(1, int(support.sum(-1).max())))
    mean = score.mean(theta)
    variance = score.dispersion(score.loss_at(theta, mean))
    gram, _ = score.normal_equations(theta, mean, index)
    unit = gram.diagonal(dim1=-2, dim2=-1).rsqrt().nan_to_num(0.0, 0.0)

    def holds(directions: Tensor) -> Tensor:
        """Whether one standard error along each direction moves the means as far as their slopes say."""
        moves = directions * (variance.sqrt() * unit).unsqueeze(-2)
        points = theta + place(moves.movedim(-2, 0), index, theta.shape[-1])
        changes = [
            (score.weight * (score.mean(part) - mean).square()).sum(-1)
            for part in points.split(max(1, CHUNK_ELEMENTS // mean.numel()))
        ]
        deviance = torch.cat(changes).movedim(0, -1) / variance
        return (deviance < CURVED) & (deviance > 1 / CURVED)

    used = holds(torch.diag_embed(filled.to(theta.dtype)))
    inverse = inverse_of(padded(gram * unit.unsqueeze(-1) * unit.unsqueeze(-2), used, RIDGE))
    together = inverse * inverse.diagonal(dim1=-2, dim2=-1).rsqrt().unsqueeze(-1) * used.unsqueeze(-2)
    return place(filled.bool() & ~(used & holds(together)), index, theta.shape[-1])
