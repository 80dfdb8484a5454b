"""How well each series is explained by selected links and by some same-time parents."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.functional import normalize

from torchsparse_ts.links import same_time
from torchsparse_ts.links.group_tests import SPANNED
from torchsparse_ts.links.panel import Panel
from torchsparse_ts.links.same_time import Parents


@dataclass(frozen=True, eq=False)
class _Partialled:
    """What the terms that one target keeps leave of the columns at `index`, and then of its response.

    These `rows` have unit length, or are zero.
    """

    index: ndarray
    rows: ndarray

    @cached_property
    def gram(self) -> ndarray:
        return self.rows @ self.rows.T


@dataclass(frozen=True, eq=False)
class Explanations:
    """Regressions of each series on lagged links and on a set of same-time parents, scored by a BIC.

    The `panel`'s last columns are its responses. A series' parents are among those `near` it.
    `offered` (d, p) marks the links that each series may select. The search for an order is a long chain of
    small regressions, which a GPU would only slow, so they run on the host.
    """

    panel: Panel
    offered: ndarray
    near: list[list[int]]
    known: dict[tuple[int, Parents], tuple[ndarray, float]] = field(default_factory=dict)

    def cost(self, target: int, parents: Parents) -> float:
        """A deviance with a penalty for each term, up to a constant for each target."""
        return self._fitted(target, parents)[1]

    def selected(self, parents: list[Parents]) -> Tensor:
        mask = self.panel.selected.cpu().clone()
        for target, own in enumerate(parents):
            mask[target, self._fitted(target, own)[0]] = True
        return mask.to(self.panel.device)

    @cached_property
    def _own(self) -> ndarray:
        return self.panel.own.cpu().numpy()

    @cached_property
    def _log_links(self) -> float:
        return np.log(int(self.panel.is_link.sum()))

    def _candidates(self, target: int, parents: Iterable[int]) -> ndarray:
        # What a parent inherits from the past may have to be taken out again, or may no longer be needed.
        candidates = self.offered[[target, *parents]].any(0) & ~self._own[target]
        candidates[[parent - len(self.near) for parent in parents]] = True
        return np.flatnonzero(candidates)

    @cached_property
    def _beyond_kept(self) -> list[_Partialled]:
        return [each for part in self.panel.mapped(self._partialled, self.panel.parts) for each in part]

    def _partialled(self, part: tuple[slice, Tensor]) -> list[_Partialled]:
        panel = self.panel
        span, past = part
        fit = panel.unweighted(span, past)
        controls = fit.controls
        found = []
        for number, target in enumerate(range(len(self.near))[span]):
            index = self._candidates(target, self.near[target])
            used = panel.used[target]
            columns = panel.columns[torch.as_tensor(index, device=panel.device)].mul_(used)
            change = fit.change[number]
            left = columns - (columns @ controls[number].T @ change.T @ change @ controls[number]).mul_(used)
            # What is left of a column that the kept terms span is rounding.
            left *= left.square().sum(1, keepdim=True) > SPANNED * columns.square().sum(1, keepdim=True)
            rows = normalize(torch.cat([left, fit.residual[number, None]]), dim=1, eps=1e-300)
            found.append(_Partialled(index, rows.cpu().numpy().compress(used.cpu().numpy() > 0, axis=1)))
        return found

    def _fitted(self, target: int, parents: Parents) -> tuple[ndarray, float]:
        """The columns that are left after pruning, and their cost."""
        if (target, parents) not in self.known:
            own = self._beyond_kept[target]
            n = own.rows.shape[1]
            penalty = np.log(n) + self._log_links
            terms = own.index.searchsorted(self._candidates(target, parents))
            left, coef = same_time.pruned(own.gram, -1, terms, n, penalty)
            residual = own.rows[-1] - coef @ own.rows[left]
            deviance = n * np.log(max(residual @ residual, 1e-300)) - 2 * n * same_time.negentropy(residual)
            self.known[target, parents] = own.index[left], deviance + penalty * len(left)
        return self.known[target, parents]
