"""Move all the tensors of a batch of fits at once, or cut the batch into parts that fit in memory."""

import math
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchsparse_ts.estimation.design import WORKING_COLUMNS, Design
from torchsparse_ts.estimation.means.drift import Drift
from torchsparse_ts.linalg.checks import converted
from torchsparse_ts.linalg.rows import Rows

# Numbers that one part of a batch may hold in each of its largest arrays.
PART_ELEMENTS = {"cpu": 2**23, "cuda": 2**29}
LARGEST_SHARING_PART = 2**25

Held = TypeVar("Held")


def moved(value: Held, device: torch.device | str) -> Held:
    return _changed(value, lambda tensor, _: converted(tensor, torch.device(device), tensor.dtype))


def room_on(device: torch.device) -> int:
    return PART_ELEMENTS.get(device.type, PART_ELEMENTS["cpu"])


def in_parts(
    work: Callable[..., dict[str, Tensor]], design: Design, *extra: Any, copies: int = 1
) -> dict[str, Tensor]:
    """`work(part, *extra)` over parts of the batch, joined. Tensors in extras and results are (*batch, q).

    `copies` is how many fits `work` makes of each problem at once.
    """
    batch, n, p = design.batch, design.features.n_rows, len(design.terms)
    own = design.features.batch if design.drift.is_linear else batch
    size, room = copies * math.prod(batch) * (n + p) * WORKING_COLUMNS, room_on(design.response.device)
    if math.prod(own) > 1:
        size += math.prod(own) * n * p
    else:
        # Each part passes over shared features anew, so large ones call for large parts.
        room = max(room, min(n * p, LARGEST_SHARING_PART))
    n_parts = math.ceil(size / room)
    dim = next((dim - len(batch) for dim, length in enumerate(batch) if length > 1), None)
    if n_parts == 1 or dim is None:
        return {name: value.expand(*batch, -1) for name, value in work(design, *extra).items()}
    length = max(1, batch[dim] // n_parts)

    def cut(start: int, tensor: Tensor, own_dims: int) -> Tensor:
        axis = dim - own_dims
        shared = tensor.ndim < -axis or tensor.shape[axis] == 1
        return tensor if shared else tensor.narrow(axis, start, min(length, batch[dim] - start))

    results = [
        in_parts(work, *(_changed(whole, partial(cut, start)) for whole in (design, *extra)), copies=copies)
        for start in range(0, batch[dim], length)
    ]
    return {name: torch.cat([result[name] for result in results], dim - 1) for name in results[0]}


def _changed(value: Any, change: Callable[[Tensor, int], Tensor]) -> Any:
    """Apply `change(tensor, number of its dimensions that are not batch)` to all tensors but a drift's."""
    if isinstance(value, Tensor):
        return change(value, 1)
    if isinstance(value, Rows):
        return value.with_sources(lambda source: change(source, 2))
    if not is_dataclass(value) or isinstance(value, Drift | type):
        return value
    return replace(value, **{f.name: _changed(getattr(value, f.name), change) for f in fields(value)})
