"""A working set of columns of X that grows under one problem's tableau, which is never rebuilt."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.linalg.kernels import product
from torchsparse_ts.linalg.rows import place, take
from torchsparse_ts.solvers.basis import Basis
from torchsparse_ts.solvers.pivot import Point, resume
from torchsparse_ts.solvers.programme import Programme, Stack
from torchsparse_ts.solvers.tableau import Tableau
from torchsparse_ts.solvers.variables import FIELDS, LABEL


class GrowingSet:
    """The programme of A = XᵀX/n and b on the columns `index`, at most `limit` of them. CPU only.

    It is scaled as `Scaled` would: A to a unit diagonal, and b and the cost to 1 where |b| is largest.
    """

    def __init__(self, X: Tensor, b: Tensor, limit: int) -> None:
        self.X, self.b, self.index = X, b.double().numpy(), np.zeros(0, dtype=np.int64)
        top = np.abs(self.b).argmax()
        self.cost_size = float(X[:, top].square().mean().rsqrt())
        self.b_size = abs(self.b[top]) * self.cost_size
        # Position 0 is the programme's spare index.
        self.columns, self.scale = np.empty((limit + 1, len(X))), np.ones(1)
        self.columns[0] = 0.0
        self.variables = np.zeros((len(FIELDS), 2, 1, 1))
        self._seat(np.zeros((1, 1)))

    @property
    def room(self) -> int:
        return len(self.columns) - len(self.scale)

    def add(self, new: np.ndarray) -> None:
        """Give each of the `new` columns a basic residual and a coefficient at zero."""
        if not len(new):
            return
        old, size = len(self.scale), len(self.scale) + len(new)
        added = self.columns[old:size]
        added[:] = take(self.X, torch.from_numpy(new)).numpy().T
        norms = np.sqrt(np.vecdot(added, added))
        norms[norms == 0] = 1.0
        added /= norms[:, None]
        self.index, self.scale = np.append(self.index, new), np.append(self.scale, len(self.X) ** 0.5 / norms)
        self._border(_product(self.columns[:size], added.T))
        variables = np.zeros((len(FIELDS), 2, 1, len(new)))
        variables[LABEL, :, 0] = -np.arange(old, size), np.arange(old, size)
        self.variables = np.concatenate([self.variables, variables], -1)

    def solve(self, lams: np.ndarray) -> tuple[Tensor, Tensor]:
        """θ and u on the set, (2, L, size), at each of the falling `lams`; and the numbers of pivots."""
        b, scale = np.append(0.0, self.b[self.index]) * self.scale / self.b_size, self.scale / self.cost_size
        lams = lams * (self.cost_size / self.b_size)
        vectors = {
            "b": b,
            "lam": scale * lams[-1],
            "cost": scale,
            "spread": scale,
            "margins": lams - lams[-1],
        }
        tensors = {name: torch.from_numpy(part[None]) for name, part in vectors.items()}
        programme = Programme(self.stack, **tensors)
        zero = torch.zeros_like(programme.b)
        found = resume(self.tableau, self.variables, programme, Point(zero, programme.b, zero, zero))
        pairs = (
            np.stack([found.theta.numpy() * self.b_size, found.dual.numpy() * self.cost_size]) * self.scale
        )
        return torch.from_numpy(pairs[..., 1:]), found.n_iter

    def multiply(self, pairs: Tensor, screen: Tensor, out: Tensor) -> None:
        """Aθ and Aᵀu for `pairs` (2, L, size), on the columns of X in `screen`, in one pass over it."""
        vectors, mixtures = spanning(pairs.flatten(0, 1))
        scaled = vectors / torch.from_numpy(self.scale[1:] * len(self.X) ** 0.5)
        fitted = product(scaled, torch.from_numpy(self.columns[1 : len(self.scale)]))
        images = product(fitted.to(screen.dtype), screen)
        for part, target in zip(mixtures.to(screen.dtype).chunk(2), out, strict=True):
            torch.mm(part, images, out=target)

    def _border(self, entries: np.ndarray) -> None:
        """Extend N = −M, given the new columns of A.

        A new coefficient acts on the old residuals as a change of b, and a new residual is a combination
        of the old coefficients. Labels of the other kind are sent to index 0, where A is zero.
        """
        self.tableau.fold()
        inner, size, old = self.tableau.base[0], len(entries), self.variables.shape[-1]
        row_label, column_label = self.variables[LABEL, :, 0].astype(np.int64)
        basic, tight = np.flatnonzero(row_label > 0), np.flatnonzero(column_label < 0)
        N = np.empty((size, size))
        N[:old, :old], N[old:, old:] = inner, entries[old:]
        through_tight = _product(inner.take(tight, 1), entries[-column_label[tight]])
        N[:old, old:] = entries[np.maximum(-row_label, 0)] + through_tight
        N[old:, :old] = entries[np.maximum(column_label, 0)].T
        N[old:] -= _product(entries[row_label[basic]].T, N[basic])
        self._seat(N)

    def _seat(self, matrix: np.ndarray) -> None:
        base = torch.from_numpy(matrix[None])
        self.stack = Stack(base, base.new_zeros(1, dtype=torch.long))
        self.tableau = Tableau(self.stack, Basis.empty(base[0, :1]))
        self.tableau.owned = True


def spanning(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Few vectors (r, k), and the mixtures (c, r) of them that give `vectors` (c, k).

    The sparse solutions early in a path share a support, whose unit vectors are fewer than they are.
    """
    one = vectors.new_ones(())
    order = vectors.count_nonzero(1).argsort()
    unions = pad(vectors[order] != 0, (0, 0, 1, 0)).cumsum(0) > 0
    count = int((unions.sum(1) - torch.arange(len(unions), device=order.device)).argmin())
    entries, others = unions[count].nonzero()[:, 0], order[count:]
    units = place(one, entries.unsqueeze(1), vectors.shape[1])
    whole = place(one, others.unsqueeze(1), len(vectors)).T
    mixtures = torch.cat([vectors[:, entries].index_fill_(0, others, 0.0), whole], 1)
    return torch.cat([units, vectors[others]]), mixtures


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return product(torch.from_numpy(left), torch.from_numpy(right)).numpy()
