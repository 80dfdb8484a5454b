"""The test of one group of background terms against a fit."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchsparse_ts.background.evidence import Evidence
from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.time_block import TimeBlock
from torchsparse_ts.estimation.probe import Addition, Dependence, Probe
from torchsparse_ts.estimation.select.automatic import CONFIRMED

# A group must leave a target this many degrees of freedom for each of its terms.
ROWS_PER_TERM = 5


@dataclass(frozen=True, eq=False)
class Trial:
    """An `addition` of columns to a fit, whose −log p must exceed the `cost`. Its merit is by how much.

    Merits and costs are (1,) for a panel, and (d,) for targets that are apart.

    Attributes
    ----------
    block : function of a target's number
        The block that these columns are. If they are none, `change` adds them to a background.
    allowance : float
        What comes off each target's gain.
    scope : str
        Who keeps the group in a panel: "some" targets that show it; "each" that passes alone, with
        columns of its own; "all" or none, if any shows it; or all or none, if they show it "together".
    excused : Tensor (d, m, n), optional
        Columns that the addition's probe has absorbed, so that their gain is no evidence.
    unlinked : Probe, optional
        The fit without its links, if the group may also take their place.
    """

    addition: Addition
    cost: float | ndarray
    block: Callable[[int], TimeBlock] | None = None
    change: Callable[[Background], Background] | None = None
    allowance: float = 0.0
    scope: Literal["some", "each", "all", "together"] = "some"
    excused: Tensor | None = None
    unlinked: Probe | None = None

    def bound(self, dependence: Dependence | None) -> ndarray:
        """The merit if the noise is even and independent. It is never less than the true one."""
        return self._merit(self._evidence(np.ones(1), dependence))

    def verdict(self, dependence: Dependence | None) -> tuple[ndarray, ndarray]:
        """The merit, and the mask of the targets that would keep the group."""
        inflation = self.addition.inflation().cpu().numpy()
        evidence = self._evidence(inflation, dependence)
        merit = self._merit(evidence)
        if dependence is None or self.scope == "each":
            return merit, evidence.each() > self.cost
        # Each target's inflation is noisy, which costs a sum of weak gains more than the mean one does.
        merit = np.maximum(merit, self._evidence(inflation.mean(0), dependence).together() - self.cost)
        targets = evidence.showing() | (self.scope != "some")
        return merit * targets.any(), targets

    def absorbed(self, probe: Probe, targets: ndarray) -> Probe:
        """The `probe` with the group and any excused columns, for the mask of `targets`."""
        if self.excused is not None:
            probe = probe.adding(self.excused).first(targets * self.excused.shape[1]).absorbed()
        added = self.addition if probe is self.addition.probe else probe.adding(self.addition.columns)
        return added.first(targets * self._width).absorbed()

    @property
    def _width(self) -> ndarray:
        """For each target, the number of columns up to the last that it uses."""
        used = self.addition.used.cpu().numpy()
        return used.shape[1] - used[:, ::-1].argmax(1)

    @cached_property
    def _gain_and_count(self) -> ndarray:
        count = self.addition.used.sum(1)
        has_room = ROWS_PER_TERM * count <= self.addition.probe.freedom[:, 0]
        gain = self.addition.gain if self.unlinked is None else _gain_over_links(self.addition, self.unlinked)
        return torch.stack([gain * has_room, count]).cpu().numpy()

    def _evidence(self, inflation: ndarray, dependence: Dependence | None) -> Evidence:
        gain, count = self._gain_and_count
        return Evidence((gain / inflation.clip(1).prod(-1) - self.allowance).clip(0), count, dependence)

    def _merit(self, evidence: Evidence) -> ndarray:
        if evidence.dependence and self.scope == "each":
            each = evidence.each() - self.cost
            return np.maximum(each.max(keepdims=True), each.clip(0).sum() / evidence.dependence.largest)
        return (evidence.together() if self.scope == "together" else evidence.strength()) - self.cost


def _gain_over_links(addition: Addition, unlinked: Probe) -> Tensor:
    """A few links stand in well for a factor, so it may also win by saving the cost of selecting them."""
    probe = addition.probe
    explained = probe.coordinates((unlinked.residual * probe.inverse_root).unsqueeze(1)).square().sum(2)
    worth = (unlinked.ratio(explained) - CONFIRMED**2 * (unlinked.freedom - probe.freedom))[:, 0]
    in_their_place = unlinked.adding(addition.columns).gain
    return torch.maximum(worth + addition.gain, in_their_place) - worth.clamp_min(0)
