"""Where a fit runs, and the way to the host and back."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")
# Below this many numbers, start-up and kernel launches are expected to cost more than a GPU saves.
CUDA_MIN_ELEMENTS = 2_000_000

# `choose_device` for work whose size is not yet known.
DeviceFor = Callable[[float], torch.device]


def choose_device(requested: str | torch.device | None, data: Any, elements: float) -> torch.device:
    """The requested device, else the input tensor's, else CUDA where it is there and pays."""
    if requested is None:
        if isinstance(data, torch.Tensor):
            return data.device
        requested = "cuda" if elements >= CUDA_MIN_ELEMENTS and torch.cuda.is_available() else "cpu"
    device = torch.device(requested)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device={requested!r} was asked for, but torch finds no CUDA device.")
    return device


def to_host(*tensors: Tensor) -> list[np.ndarray]:
    """As arrays. They leave a GPU in one copy, since each copy waits for it."""
    if not tensors[0].is_cpu:
        joined = torch.cat([part.flatten().double() for part in tensors]).cpu()
        tensors = _split_like(joined, tensors)
    return [part.detach().numpy() for part in tensors]


def from_host(device: torch.device, *arrays: np.ndarray) -> tuple[Tensor, ...]:
    tensors = tuple(map(torch.from_numpy, arrays))
    if device.type == "cpu":
        return tensors
    joined = torch.cat([part.flatten().double() for part in tensors])
    # CUDA has read pageable memory by the time the call returns, so the host need not wait.
    return _split_like(joined.to(device, non_blocking=True), tensors)


def _split_like(joined: Tensor, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    parts = joined.split([like.numel() for like in tensors])
    return tuple(part.view(like.shape).to(like.dtype) for part, like in zip(parts, tensors, strict=True))


def nanmedian(values: Tensor, dim: int) -> Tensor:
    """The lower median, with `dim` kept. CUDA's own raises when determinism is asked for."""
    if values.is_cpu:
        return values.nanmedian(dim, keepdim=True).values
    middle = ((~values.isnan()).sum(dim, keepdim=True) - 1).clamp_min(0) // 2
    return values.sort(dim).values.gather(dim, middle)
