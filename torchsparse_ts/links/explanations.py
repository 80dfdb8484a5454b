"""How well each series is explained by selected links and by some same-time parents."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchsparse_ts.estimation.linearised import DEPENDENT
from torchsparse_ts.links import same_time
from torchsparse_ts.links.panel import Panel
from torchsparse_ts.links.same_time import Parents, unit_rows

BLUR = 1e-8  # Every column is taken to hold this share of noise.


@dataclass(frozen=True, eq=False)
class Explanations:
    """Regressions of each series on lagged links and on a set of same-time parents, scored by a BIC.

    The `panel`'s last columns are its responses. A series' parents are among those `near` it.
    `offered` (d, p) marks the links that each series may select, and `usable` all that the user allows it.
    The search for an order is a long chain of small regressions, so it runs on the host and not on a GPU.
    """

    panel: Panel
    offered: ndarray
    usable: ndarray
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
    def _n_links(self) -> int:
        return int(self.panel.is_link.sum())

    def _candidates(self, target: int, parents: Iterable[int]) -> ndarray:
        # What a parent inherits from the past may have to be taken out again, or may no longer be needed.
        candidates = self.offered[[target, *parents]].any(0) & ~self._own[target]
        candidates[[parent - len(self.near) for parent in parents]] = True
        return np.flatnonzero(candidates & self.usable[target])

    @cached_property
    def _beyond_kept(self) -> list[tuple[ndarray, ndarray, ndarray]]:
        return [each for part in self.panel.mapped(self._unexplained) for each in part]

    def _unexplained(self, part: Panel) -> list[tuple[ndarray, ndarray, ndarray]]:
        """Each target's candidates; what kept terms leave of them and of itself; and the correlations."""
        fit, _ = part.regression(part.selected, part.weights)
        indices = [self._candidates(target, self.near[target]) for target in part.targets[:, 0].tolist()]
        index = pad_sequence([torch.from_numpy(each) for each in indices], batch_first=True)
        columns = part.columns[0, index.to(part.columns.device)]
        left = fit.unexplained(columns)
        # What is left of a column that the kept terms span is rounding.
        left *= left.norm(dim=2, keepdim=True) > DEPENDENT**0.5 * columns.norm(dim=2, keepdim=True)
        rows = (
            unit_rows(torch.cat([left, fit.residual.unsqueeze(1)], 1) * part.weights.sqrt().unsqueeze(1))
            .cpu()
            .numpy()
        )
        own_rows = [each.compress(used, 1) for each, used in zip(rows, part.used.cpu().numpy(), strict=True)]
        return [(index, each, each @ each.T) for index, each in zip(indices, own_rows, strict=True)]

    def _fitted(self, target: int, parents: Parents) -> tuple[ndarray, float]:
        """The columns that are left after pruning, and their cost."""
        if (target, parents) not in self.known:
            index, rows, correlation = self._beyond_kept[target]
            n = rows.shape[1]
            penalty = np.log(n * self._n_links)
            terms = index.searchsorted(self._candidates(target, parents))
            left, coef = same_time.pruned(correlation, -1, terms, n, penalty)
            residual = rows[-1] - coef @ rows[left]
            squares = residual @ residual
            # An identity, as of a total and its parts, must fit as well whichever series it is solved for.
            blurred = squares + BLUR * (1 + coef @ coef)
            deviance = n * np.log(blurred) - 2 * n * same_time.negentropy(residual) * squares / blurred
            self.known[target, parents] = index[left], deviance + penalty * len(left)
        return self.known[target, parents]
