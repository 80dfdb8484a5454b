"""Hawkes processes (section 3.3 of the two-step paper), a generation of offspring at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsparse_ts.simulate.arguments import as_parameter, as_shape, device_of

# Only a limit ends an explosive process. This many events take about 2 GB while they are drawn.
MAX_EVENTS = 20_000_000


class Draws(NamedTuple):
    """The events of many paths in no order, each (events,)."""

    times: Tensor
    marks: Tensor
    paths: Tensor
    sizes: Tensor

    def only(self, chosen: Tensor) -> "Draws":
        return Draws(*(part[chosen] for part in self))


# From each child's block, mark, parent's mark and a uniform number, to the time since its parent.
Delay = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
# From marks to drawn sizes, and from sizes to how many times the usual number of children each event has.
Sizing = tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]


def hawkes(
    baseline: Any,
    branching: Any,
    end: float,
    *,
    decay: Any = 1.0,
    blocks: Any = None,
    batch: int | tuple[int, ...] = (),
    max_events: int = MAX_EVENTS,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Simulate events on [0, end), with none before, at the rate baseline + Σ kernel(t − earlier time).

    Parameters
    ----------
    baseline : float or array (marks,)
    branching : float or array (target, source)
        Each kernel's integral: the kernel is branching × decay × exp(−decay t). The result is on this
        tensor's device, or else on the generator's.
    end : float
    decay : float or array (target, source)
    blocks : array (n_blocks + 1,), optional
        The edges of a stepped kernel, as in `Hawkes.blocks_`, in place of `decay`. `branching` then
        holds each block's integral: (n_blocks,) or (n_blocks, target, source).
    batch : int or tuple of int
        Leading dimensions: independent replications.
    max_events : int
        More events than this, in all, raise an error.
    generator : torch.Generator, optional

    Returns
    -------
    times, marks : Tensor (*batch, events)
        In time order. Shorter replications are padded with NaN and −1.
    """
    batch = as_shape(batch)
    device = device_of(branching, generator)
    baseline = as_parameter(baseline, device, "baseline")
    decay = as_parameter(decay, device, "decay")
    mass = as_parameter(branching, device, "branching")
    mass = mass[None] if blocks is None else mass
    mass = mass[:, None, None] if mass.ndim == 1 else mass
    if mass.ndim != 3 or mass.shape[1] != mass.shape[2] or baseline.shape not in ((), mass.shape[1:2]):
        raise ValueError("branching must be square, with a row for each entry of baseline.")
    if (mass < 0).any() or (baseline < 0).any() or (decay <= 0).any() or not 0 < end < torch.inf:
        raise ValueError("baseline and branching must be non-negative, and decay and end positive.")

    def exponential(_: Tensor, target: Tensor, source: Tensor, uniform: Tensor) -> Tensor:
        return -(-uniform).log1p() / decay.expand(mass.shape[1:])[target, source]

    delay = exponential if blocks is None else stepped(as_parameter(blocks, device, "blocks"), len(mass))
    n_paths = torch.Size(batch).numel()
    first = immigrants(baseline.expand(mass.shape[1]), end, n_paths, max_events, generator)
    times, marks = _padded(with_descendants(first, mass, delay, end, max_events, generator), n_paths)
    return times.view(*batch, times.shape[1]), marks.view(*batch, times.shape[1])


def stepped(edges: Tensor, n_blocks: int) -> Delay:
    """Delays that are uniform within their block."""
    if edges.shape != (n_blocks + 1,) or edges[0] < 0 or (edges.diff() <= 0).any():
        raise ValueError(f"blocks must be {n_blocks + 1} increasing edges, none below zero.")
    return lambda block, _target, _source, uniform: edges[block] + uniform * edges.diff()[block]


def immigrants(
    baseline: Tensor, end: float, n_paths: int, max_events: int, generator: torch.Generator | None
) -> Draws:
    """The events that have no parent."""
    cell = _repeated((baseline * end).repeat(n_paths), 0, max_events, generator)
    return Draws(
        end * _uniform(cell, generator),
        cell % len(baseline),
        cell // len(baseline),
        baseline.new_zeros(len(cell)),
    )


def with_descendants(
    parents: Draws,
    mass: Tensor,
    delay: Delay,
    end: float,
    max_events: int,
    generator: torch.Generator | None,
    sizing: Sizing = (torch.zeros_like, torch.ones_like),
    is_open: Callable[[Tensor], Tensor] = torch.isfinite,
) -> Draws:
    """The events in [0, end): `parents`, which may come before 0, and all that descend from them.

    `mass` (block, target, source) is the mean number of children of each kind, while `is_open`.
    """
    by_source = mass.permute(2, 0, 1).flatten(1)
    fertility = by_source.sum(1)
    kinds = by_source.shape[1]
    # One sorted table serves every source: source j's shares run from j to j + 1.
    shares = (by_source.cumsum(1) / fertility[:, None]).nan_to_num(1.0).clamp_max(1.0)
    shares = (shares + torch.arange(len(shares), device=mass.device)[:, None]).flatten()
    generations = [parents.only(parents.times >= 0)]
    count = len(parents.times)
    while len(parents.times):
        born = parents.only(
            _repeated(fertility[parents.marks] * sizing[1](parents.sizes), count, max_events, generator)
        )
        kind = torch.searchsorted(shares, born.marks + _uniform(born.marks, generator), right=True) % kinds
        block = kind // len(fertility)
        target = kind % len(fertility)
        times = born.times + delay(block, target, born.marks, _uniform(kind, generator))
        inside = (times >= 0) & (times < end) & is_open(times)
        parents = Draws(times, target, born.paths, sizing[0](target)).only(inside)
        generations.append(parents)
        count += len(parents.times)
    return Draws(*map(torch.cat, zip(*generations, strict=True)))


def require_bounded(n_events: float, max_events: int) -> None:
    if n_events > max_events:
        raise ValueError(
            f"The simulation needs more than {max_events:,} events. Either the process is not stationary, "
            "or the time span and the number of paths are too large."
        )


def _repeated(means: Tensor, so_far: int, max_events: int, generator: torch.Generator | None) -> Tensor:
    """Each position of `means`, a Poisson number of times."""
    require_bounded(so_far + float(means.sum()), max_events)
    return torch.repeat_interleave(torch.poisson(means, generator).long())


def _uniform(like: Tensor, generator: torch.Generator | None) -> Tensor:
    return torch.rand(like.shape, dtype=torch.float64, device=like.device, generator=generator)


def _padded(events: Draws, n_paths: int) -> tuple[Tensor, Tensor]:
    """Each path's times and marks in order, padded with NaN and −1."""
    events = events.only(events.times.argsort())
    events = events.only(events.paths.argsort(stable=True))
    counts = events.paths.bincount(minlength=n_paths)
    filled = torch.arange(int(counts.max()), device=counts.device) < counts[:, None]
    return (
        events.times.new_full(filled.shape, torch.nan).masked_scatter(filled, events.times),
        events.marks.new_full(filled.shape, -1).masked_scatter(filled, events.marks),
    )
