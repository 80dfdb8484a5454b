"""Cut a batch of fits into parts that fit in memory."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch

from torchsparse_ts.core.design import Design
from torchsparse_ts.estimation.designs import WORKING_COLUMNS
from torchsparse_ts.linalg.devices import free_numbers
from torchsparse_ts.linalg.nested import Remainder, changed, concatenated, cut
from torchsparse_ts.linalg.power import irregular

FREE_SHARE = 1 / 8  # of free memory, for each of the largest arrays of a part
SHARING_FACTOR = 4
LEAST_COMMON = 32  # targets; for fewer, a second fit's overhead outweighs the saving
Found = TypeVar("Found")


def room_on(device: torch.device) -> int:
    return max(1, int(FREE_SHARE * free_numbers(device)))


def in_parts(work: Callable[..., Found], design: Design, *extra: Any, copies: int = 1) -> Found:
    """`work(part, *extra)` over parts of the batch, joined. See `linalg/nested.py` for what values may hold.

    `copies` is how many fits `work` makes of each problem at once.
    """
    batch = design.batch
    n_parts = _parts_needed(design, copies)
    dim = next((dim - len(batch) for dim, length in enumerate(batch) if length > 1), None)
    if n_parts == 1 or dim is None:
        try:
            found = work(design, *extra)
            return changed(found, lambda tensor, own_dims: tensor.expand(*batch, *[-1] * own_dims))
        except torch.OutOfMemoryError:
            if dim is None:
                raise
    length = max(1, batch[dim] // max(n_parts, 2))

    parts = [
        in_parts(work, *cut((design, *extra), dim, slice(start, start + length)), copies=copies)
        for start in range(0, batch[dim], length)
    ]
    return concatenated(parts, dim)


def by_common_rows(work: Callable[..., Found], design: Design, *extra: Any) -> Found:
    """`work(design, *extra)`, apart for the many targets that have the same gaps and so one Gram matrix."""
    frequency = design.frequency
    has_own_rows = frequency.ndim == 2 and len(design.batch) == 1 and not design.features.batch
    # On a GPU, a second round of launches costs more than the products that it would save.
    if not (has_own_rows and design.drift.is_linear and frequency.is_cpu):
        return work(design, *extra)
    fingerprint = frequency @ irregular(frequency[0])
    is_common = (frequency == frequency[fingerprint.mode().indices]).all(1)
    if is_common.sum() < LEAST_COMMON or is_common.all():
        return work(design, *extra)
    order = is_common.char().argsort(descending=True, stable=True)
    common, others = (
        Remainder(index).take((design, *extra)) for index in order.tensor_split([int(is_common.sum())])
    )
    parts = [work(replace(common[0], frequency=common[0].frequency[0]), *common[1:]), work(*others)]
    return Remainder(order.argsort()).take(concatenated(parts, -1))


def _parts_needed(design: Design, copies: int) -> int:
    """Into how many parts the batch must be cut for so many `copies` of its work to fit in memory."""
    n = design.features.n_rows
    p = len(design.terms)
    size = copies * design.batch.numel() * (n + p) * WORKING_COLUMNS
    room = room_on(design.response.device)
    n_matrices = (design.features.batch if design.drift.is_linear else design.batch).numel()
    if n_matrices > 1:
        size += n_matrices * n * p
    elif design.response.is_cpu:
        # Each part would work out the shared features' products anew.
        room *= SHARING_FACTOR
    return math.ceil(size / room)
