"""Argument checks that the public tensor functions share."""

import math
import os
import sys
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.linalg import devices

MAX_STEPS = 10**8  # of a simulated path
GB = 1e9
MAPPED_PAGES = Path("/proc/self/statm")  # on Linux


def common_float(keep_gradients: bool = False, /, **arguments: Any) -> list[Tensor]:
    """The arguments as tensors on one device: float32 if the data are, else float64.

    The first two arguments are the data; the rest follow them. All are detached unless `keep_gradients`.
    """
    data = dict(list(arguments.items())[:2])
    places = {value.device for value in data.values() if isinstance(value, Tensor) and value.ndim}
    if len(places) > 1:
        raise ValueError(f"{' and '.join(data)} must be on one device; got {sorted(map(str, places))}.")
    device = places.pop() if places else devices.CPU
    tensors = [
        value if isinstance(value, Tensor) else torch.as_tensor(np.array(value), device=device)
        for value in arguments.values()
    ]
    for name, tensor in zip(arguments, tensors, strict=True):
        if tensor.is_complex():
            raise TypeError(f"{name} must be real; got {tensor.dtype}.")
    floats = {tensor.dtype for tensor in tensors[:2] if tensor.is_floating_point()}
    dtype = torch.float32 if floats and torch.float64 not in floats else torch.float64
    return [converted(tensor if keep_gradients else tensor.detach(), device, dtype) for tensor in tensors]


def converted(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """`tensor.to(...)` that keeps a view with overlaps, such as a lag matrix, a view."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if tensor.numel() <= span or not tensor.numel() or tensor.requires_grad:
        return tensor.to(device, dtype)
    storage = tensor.as_strided((span,), (1,)).to(device, dtype)
    return storage.as_strided(tensor.shape, tensor.stride())


def broadcast(*shapes: Sequence[int]) -> torch.Size:
    if len(distinct := {tuple(shape) for shape in shapes if len(shape)}) <= 1:
        return torch.Size(*distinct)
    # torch.broadcast_shapes is slower, and its first call spends half a second importing SymPy.
    return torch.Size(np.broadcast_shapes(*shapes))


def require_broadcast(shapes: Mapping[str, Sequence[int]]) -> torch.Size:
    try:
        return broadcast(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
        raise ValueError(f"These dimensions do not broadcast: {listed}.") from None


def unexpanded(tensor: Tensor, own_dims: int) -> Tensor:
    """Undo `expand` on the leading dimensions, so that a shared matrix is seen to be shared."""
    leading = tensor.stride()[: tensor.ndim - own_dims]
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in leading)]


def require_positive_integers(**counts: Any) -> None:
    for name, count in counts.items():
        if not isinstance(count, Integral) or count < 1:
            raise ValueError(f"{name} must be a positive integer; got {count!r}.")


def require_few_steps(steps: int) -> None:
    if steps > MAX_STEPS:
        raise ValueError(
            f"A path has at most {MAX_STEPS:,} steps, which are taken one by one; got {steps:,}."
        )


def require_memory(numbers: float, what: str, device: torch.device) -> None:
    """Refuse work on this many float64 numbers if they would not fit in the device's memory."""
    limit = torch.cuda.mem_get_info(device)[1] if device.type == devices.GPU else _host_bytes()
    if (needed := torch.float64.itemsize * numbers) > limit:
        raise MemoryError(f"{what} would take {needed / GB:,.1f} GB, and {device} has {limit / GB:,.1f} GB.")


def _host_bytes() -> float:
    """The machine's memory, or what this process has left under a cap, as from `ulimit -v`."""
    if sys.platform == "win32":
        return math.inf  # Windows does not overcommit, so the allocation itself fails at once.
    import resource

    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    if cap == resource.RLIM_INFINITY:
        return physical
    pages = int(MAPPED_PAGES.read_text().split()[0]) if MAPPED_PAGES.exists() else 0
    return min(physical, cap - pages * os.sysconf("SC_PAGE_SIZE"))
