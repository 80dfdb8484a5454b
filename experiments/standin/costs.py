"""What an operation would cost on CUDA, in kernel launches and in waits for the device."""

import sys
import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor

# Estimates from ATen's sources, for operations that are not one launch.
LAUNCHES = {
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_"), 0),
    **dict.fromkeys(("_unsafe_view", "lift_fresh", "is_same_size", "_efficientzerotensor"), 0),
    **dict.fromkeys(("equal", "sort", "topk", "constant_pad_nd", "scatter", "masked_fill", "index_add"), 2),
    **dict.fromkeys(("nonzero", "count_nonzero"), 3),
    **dict.fromkeys(("bincount", "masked_select", "linalg_cholesky_ex"), 4),
    **dict.fromkeys(("_unique2", "linalg_inv_ex", "_linalg_solve_ex"), 8),
    **dict.fromkeys(("_linalg_eigh", "linalg_eig", "_linalg_eigvals", "linalg_matrix_exp"), 20),
    "_local_scalar_dense": 0,
    "linalg_qr": 6,
}
WAITING = {
    *(
        "_local_scalar_dense",
        "equal",
        "nonzero",
        "masked_select",
        "bincount",
        "_unique2",
        "repeat_interleave",
    ),
    *("_linalg_check_errors", "_linalg_eigh", "linalg_eig", "_linalg_eigvals", "linalg_matrix_exp"),
}


def cost(name: str, arguments: tuple[Any, ...], crosses: bool) -> tuple[int, int]:
    """`crosses` says that data go to or from the host. Every such copy counts as a wait."""
    launches, waits = LAUNCHES.get(name, 1), (name in WAITING) + crosses
    if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
        masks = sum(index is not None and index.dtype == torch.bool for index in arguments[1])
        return launches + 3 * masks, waits + masks
    return launches, waits


class Meter:
    """Running counts, with the library's lines that caused them, and the bytes that tensors hold."""

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        self.held = 0
        self.reset(torch.inf)

    def reset(self, memory: float) -> None:
        self.memory, self.peak = memory, self.held
        # The time inside the stand-in, and the part of it that went to tensors on the host.
        self.seconds = self.host_seconds = 0.0
        self.operations = 0
        self.launches: Counter[str] = Counter()
        self.waits: Counter[str] = Counter()

    def add(self, launches: int, waits: int) -> None:
        frame: Any = sys._getframe()
        while frame and not frame.f_globals.get("__name__", "").startswith("torchsparse_ts."):
            frame = frame.f_back
        place = f"{frame.f_globals['__name__']}.{frame.f_code.co_name}" if frame else ""
        self.launches[place] += launches
        self.waits[place] += waits

    def allocate(self, values: Tensor) -> None:
        storage = values.untyped_storage()
        if storage._cdata in self.sizes:
            return
        if self.held + storage.nbytes() > self.memory:
            raise torch.OutOfMemoryError("The stand-in device is out of memory.")
        self.sizes[storage._cdata] = storage.nbytes()
        self.held += storage.nbytes()
        self.peak = max(self.peak, self.held)
        weakref.finalize(storage, self._free, storage._cdata)

    def _free(self, key: int) -> None:
        self.held -= self.sizes.pop(key)
