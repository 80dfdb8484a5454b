"""Estimate the levels of a cycle's slots, and shrink them towards the fit that has none."""

from collections.abc import Hashable

import torch
from torch import Tensor

from torchsparse_ts.estimation.probe import Probe
from torchsparse_ts.linalg.devices import nanmedian
from torchsparse_ts.linalg.lu import solved
from torchsparse_ts.linalg.rows import apply

RIDGE = 1e-3  # of a slot's information, since the fit already holds the sum of all slots
STANDOUT = 3.5  # the t of a slot, such as Christmas, that differs from all the rest


def slot_levels(probe: Probe, cycle: Hashable, slot: Tensor, count: int) -> Tensor:
    """(targets, count), with the fit's own terms free to move. `slot` (n,) is each row's in the `cycle`."""

    slot = slot.to(probe.device)

    def summed(values: Tensor) -> Tensor:
        return values.new_zeros(*values.shape[:-1], count).index_add_(-1, slot, values)

    unit = summed(probe.weight).rsqrt().nan_to_num(0.0, 0.0)
    score = summed(probe.weighted_residual) * unit
    overlap = torch.cat([span.scanned(cycle, summed) for span in probe.spans], 1) * unit.unsqueeze(1)
    # The information of the slots is I − overlapᵀ overlap, which Woodbury's identity inverts.
    inner = (1 + RIDGE) * torch.eye(overlap.shape[1], device=probe.device) - overlap @ overlap.mT
    effects = score + apply(overlap.mT, solved(inner, apply(overlap, score)))
    return _shrunk(effects, unit > 0) * unit


def _shrunk(effects: Tensor, seen: Tensor) -> Tensor:
    """By James and Stein's factor; a slot that stands out is shrunk only as far as its own size calls for."""
    effects = (effects - nanmedian(effects.masked_fill(~seen, torch.nan), 1)) * seen
    squares = effects.square()
    ordinary = squares.clamp_max(STANDOUT**2).sum(1, keepdim=True) / seen.sum(1, keepdim=True)
    share = torch.maximum(1 - 1 / ordinary, 1 - STANDOUT**2 / squares).clamp_min(0)
    return (effects * share).nan_to_num(0.0)
