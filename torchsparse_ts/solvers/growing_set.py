"""A working set of columns of X that grows under one problem's vertex, whose inverse is never rebuilt."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.linalg.kernels import product
from torchsparse_ts.linalg.rows import place, take
from torchsparse_ts.solvers.pivots.batch import Workspace


class GrowingSet:
    """The programme of A = XᵀX/n and b on the columns `index`, at most `limit` of them."""

    def __init__(self, X: Tensor, b: Tensor, limit: int) -> None:
        self.X = X
        self.b = b.numpy()
        self.index = np.zeros(0, dtype=np.int64)
        self.columns = torch.from_numpy(np.empty((limit, len(X))))
        self.gram = np.empty((0, 0))
        self.workspace = Workspace(min(limit, len(X)) + 1, limit)

    @property
    def room(self) -> int:
        return len(self.columns) - len(self.index)

    def add(self, new: np.ndarray) -> None:
        """Add the columns `new` to the set, and their products to its Gram matrix."""
        old = len(self.index)
        size = len(self.index) + len(new)
        if size > len(self.gram):
            held = self.gram[:old, :old]
            self.gram = np.empty((min(3 * size, len(self.columns)),) * 2)
            self.gram[:old, :old] = held
        self.index = np.append(self.index, new)
        self.columns[old:size] = take(self.X, torch.from_numpy(new)).T
        entries = product(self.columns[old:size], self.columns[:size].T).numpy() / len(self.X)
        self.gram[old:size, :size], self.gram[:old, old:size] = entries, entries[:, :old].T

    def solve(self, lams: np.ndarray) -> tuple[Tensor, Tensor]:
        """θ and u on the set, (2, L, size), at each of the falling `lams`; and the numbers of pivots."""
        size = len(self.index)
        gram = self.gram[None, :size, :size]
        ones = np.ones((1, size))
        diagonal = gram[0].diagonal()
        scales = np.tile(np.where(diagonal > 0, diagonal, diagonal.max()) ** -0.5, (1, 2, 1))
        problem = (
            np.zeros(1, np.int64),
            self.b[None, self.index],
            lams[-1] * ones,
            ones,
            lams[None] - lams[-1],
        )
        pairs = np.zeros((4, 1, len(lams), size))
        outcomes = np.empty((2, 1, len(lams)), np.int64)
        self.workspace.solve(gram, gram, scales, *problem, scales[:0], *pairs, outcomes)
        return torch.from_numpy(pairs[:2, 0]), torch.from_numpy(outcomes[0, 0])

    def multiply(self, pairs: Tensor, screen: Tensor, out: Tensor) -> None:
        """Aθ and Aᵀu for `pairs` (2, L, size), on the columns of X in `screen`, in one pass over it."""
        vectors, mixtures = spanning(pairs.flatten(0, 1))
        fitted = product(vectors / len(self.X), self.columns[: len(self.index)])
        images = product(fitted, screen)
        for part, target in zip(mixtures.chunk(2), out, strict=True):
            torch.mm(part, images, out=target)


def spanning(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Few vectors (r, k), and the mixtures (c, r) of them that give `vectors` (c, k).

    The sparse solutions early in a path share a support, whose unit vectors are fewer than they are.
    """
    one = vectors.new_ones(())
    order = vectors.count_nonzero(1).argsort()
    unions = pad(vectors[order] != 0, (0, 0, 1, 0)).cumsum(0) > 0
    count = int((unions.sum(1) - torch.arange(len(unions), device=order.device)).argmin())
    entries = unions[count].nonzero()[:, 0]
    others = order[count:]
    units = place(one, entries.unsqueeze(1), vectors.shape[1])
    whole = place(one, others.unsqueeze(1), len(vectors)).T
    mixtures = torch.cat([vectors[:, entries].index_fill_(0, others, 0.0), whole], 1)
    return torch.cat([units, vectors[others]]), mixtures
