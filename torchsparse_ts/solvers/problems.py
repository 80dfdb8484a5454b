"""A flat batch of problems with stored matrices: what ADMM and the pivots are given."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from torchsparse_ts.linalg.matrix import Dense

Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Problems:
    """min Σ cⱼ|θⱼ| subject to |b − Aθ| ≤ λ, at each of the falling `lams` (B, L, p).

    Problem i has matrix `owner[i]` of `matrices` (G, p, p). `scales` (G, 2, p) is as in `Dense`.
    """

    matrices: Tensor
    scales: Tensor
    owner: Tensor
    b: Tensor
    lams: Tensor
    cost: Tensor

    @classmethod
    def of(cls, matrix: Dense, b: Tensor, lams: Tensor, cost: Tensor) -> "Problems":
        """From `lams` (..., L, p), whose leading dimensions the others share or broadcast to."""
        (*batch, n_levels, p) = lams.shape
        own = matrix.values.shape[:-2]
        owner = torch.arange(own.numel(), device=b.device).view(own).expand(batch).flatten()
        b, cost = (part.expand(*batch, p).reshape(-1, p) for part in (b, cost))
        matrices = matrix.values.reshape(-1, p, p)
        scales = matrix.scales.reshape(-1, 2, p)
        return cls(matrices, scales, owner, b, lams.reshape(-1, n_levels, p), cost)

    def singly(self, index: Tensor) -> "Problems":
        """These of the B·L pairs of a problem and a λ, each as a problem with one λ."""
        problem = index // self.lams.shape[1]
        level = index % self.lams.shape[1]
        matrices = self.matrices
        scales = self.scales
        owner = self.owner[problem]
        if len(index) < len(matrices):
            matrices = matrices[owner]
            scales = scales[owner]
            owner = torch.arange(len(index), device=index.device)
        lams = self.lams[problem, level].unsqueeze(1)
        return Problems(matrices, scales, owner, self.b[problem], lams, self.cost[problem])

    def halves(self) -> Iterator[tuple[Tensor, "Problems"]]:
        """Each half with its positions. Matrices are divided first, so each still owns equally many."""
        seats = self.owner.argsort(stable=True).view(len(self.matrices), -1)
        shared = len(self.matrices) == 1
        first = 0
        for part in seats.chunk(2, dim=int(shared)):
            at = part.flatten()
            own = slice(first, first + len(part))
            vectors = self.owner[at] - first, self.b[at], self.lams[at], self.cost[at]
            yield at, Problems(self.matrices[own], self.scales[own], *vectors)
            first = 0 if shared else own.stop
