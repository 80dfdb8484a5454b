"""The test of one offered group of terms against a fit."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.background.evidence import Evidence
from torchsparse_ts.background.setting import Offer
from torchsparse_ts.estimation.probe import Probe
from torchsparse_ts.estimation.select.automatic import CONFIRMED

# A group must leave a target this many degrees of freedom for each of its terms.
ROWS_PER_TERM = 5


@dataclass(frozen=True, eq=False)
class Trial:
    """Each target's likelihood ratio `gain` from the `offer`, on `count` degrees of freedom.

    The group's merit is by how much its −log p exceeds its threshold.
    """

    offer: Offer
    probe: Probe
    gain: Tensor
    count: Tensor

    @classmethod
    def of(cls, offer: Offer, probe: Probe, unlinked: Probe | None = None) -> "Trial":
        """`unlinked` probes the fit without its links."""
        if offer.excused is not None:
            probe = probe.absorbing(offer.excused)
        gain, count = _gain(offer, probe)
        if offer.replaces_links and unlinked is not None:
            gain = _gain_over_links(offer, gain, probe, unlinked)
        return cls(offer, probe, gain.cpu(), count.cpu())

    @cached_property
    def bound(self) -> float:
        """The merit if the noise is even and independent. It is never less than the true one."""
        return self._merit(torch.ones(len(self.gain), 2).double())[0]

    @cached_property
    def verdict(self) -> tuple[float, np.ndarray]:
        """The merit, and a mask of the targets that would keep the group."""
        merit, evidence = self._merit(self.probe.inflation(self.offer.columns, self.offer.block))
        if self.offer.scope == "all":
            return merit, np.ones(len(self.gain), dtype=bool)
        targets = evidence.each() > self.offer.threshold if self.offer.scope == "each" else evidence.showing()
        return merit * targets.any(), targets

    def _merit(self, inflation: Tensor) -> tuple[float, Evidence]:
        offer = self.offer
        dependence = self.probe.dependence

        def evidence(factors: Tensor) -> Evidence:
            gain = self.gain / factors.clamp_min(1).prod(-1) - offer.allowance
            return Evidence(gain.clamp_min(0).numpy(), self.count.numpy())

        own = evidence(inflation)
        each = own.each() - offer.threshold
        if offer.scope == "each":
            return max(each.max(), each.clip(0).sum() / dependence.largest), own
        # Each target's inflation is noisy, which costs a sum of weak gains more than the mean one does.
        pooled = evidence(inflation.mean(0))
        together = float(max(own.together(dependence), pooled.together(dependence))) - offer.threshold
        is_factor = offer.scope == "all" and offer.replaces_links
        return together if is_factor else max(each.max(), together), own


def _gain(offer: Offer, probe: Probe) -> tuple[Tensor, Tensor]:
    effects = probe.effects(offer.columns, offer.block)
    count = (~effects.isnan()).sum(1)
    counts = ROWS_PER_TERM * count <= probe.freedom[:, 0]
    if offer.rival is not None:
        own = effects.nan_to_num(0.0).clamp_min(0)
        rival = probe.effects(offer.rival).nan_to_num(0.0).clamp_min(0)
        counts &= (own[:, 0] > 0) & (own.norm() > rival.norm())
    return probe.ratio(effects.square().nansum(1, keepdim=True))[:, 0] * counts, count


def _gain_over_links(offer: Offer, gain: Tensor, probe: Probe, unlinked: Probe) -> Tensor:
    """A few links stand in well for a factor, so it may also win by saving the cost of selecting them."""
    explained = probe.explained(unlinked.residual)
    worth = (unlinked.ratio(explained) - CONFIRMED**2 * (unlinked.freedom - probe.freedom))[:, 0]
    return torch.maximum(worth + gain, _gain(offer, unlinked)[0]) - worth.clamp_min(0)
