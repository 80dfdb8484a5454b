"""Cut a batch of fits into parts that fit in memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchsparse_ts.estimation.design import WORKING_COLUMNS, Design
from torchsparse_ts.linalg.devices import free_numbers
from torchsparse_ts.linalg.nested import along

FREE_SHARE = 1 / 8  # of free memory, for each of the largest arrays of a part
SHARING_FACTOR = 4


def room_on(device: torch.device) -> int:
    return max(1, int(FREE_SHARE * free_numbers(device)))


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
    elif design.response.is_cpu:
        # Each part would work out the shared features' products anew.
        room *= SHARING_FACTOR
    n_parts = math.ceil(size / room)
    dim = next((dim - len(batch) for dim, length in enumerate(batch) if length > 1), None)
    if n_parts == 1 or dim is None:
        try:
            return {name: value.expand(*batch, -1) for name, value in work(design, *extra).items()}
        except torch.OutOfMemoryError:
            if dim is None:
                raise
    length = max(1, batch[dim] // max(n_parts, 2))

    def cut(start: int, tensor: Tensor, axis: int) -> Tensor:
        return tensor.narrow(axis, start, min(length, batch[dim] - start))

    results = [
        in_parts(work, *along((design, *extra), dim, partial(cut, start)), copies=copies)
        for start in range(0, batch[dim], length)
    ]
    return {name: torch.cat([result[name] for result in results], dim - 1) for name in results[0]}
