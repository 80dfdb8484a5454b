"""Where a fit runs, and the way to the host and back."""

import math
import os
from contextvars import ContextVar
from functools import cache
from timeit import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

CPU, GPU, APPLE = torch.device("cpu"), "cuda", "mps"
# Work is targets × rows × terms. At a tenth of this, launches make an H200 no faster than four cores.
GPU_MIN_WORK = 1e8
TIMED_SIDE = 1024  # of the matrices whose product compares two devices
HOST_ALLOWANCE = 2**26
# Set while a call that found the GPU full runs again on the CPU.
GPU_IS_FULL = ContextVar("GPU_IS_FULL", default=False)


def choose_device(requested: str | torch.device | None, data: Any, work: float) -> torch.device:
    """The requested device, else the input tensor's, else a GPU where there is one and it pays.

    Under `torchrun`, a GPU with no number is the worker's own.
    """
    if requested is None:
        if isinstance(data, Tensor):
            return CPU if data.device.type == APPLE else data.device
        pays = (
            work >= GPU_MIN_WORK and torch.cuda.is_available() and _beats_the_cpu(choose_device(GPU, None, 0))
        )
        requested = GPU if pays else CPU
    device = torch.device(requested)
    if device.type == APPLE:
        raise ValueError("device='mps' has no float64, which estimation needs. Use the CPU, or CUDA.")
    if device.type != GPU:
        return device
    if not torch.cuda.is_available() or (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device={requested!r} was asked for, but torch finds no such CUDA device.")
    if device.index is None and "LOCAL_RANK" in os.environ:
        return torch.device(GPU, int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return device


def any_gpu() -> str | None:
    return GPU if torch.cuda.is_available() else None


@cache
def _beats_the_cpu(gpu: torch.device) -> bool:
    """Cards for graphics do float64 at a sixty-fourth of their usual rate, which many cores can match."""
    try:
        return _product_seconds(gpu) < _product_seconds(CPU)
    except torch.OutOfMemoryError:
        return True  # The fit will find that it is full, and say so.


def _product_seconds(device: torch.device) -> float:
    matrix = torch.ones(TIMED_SIDE, TIMED_SIDE, dtype=torch.float64, device=device)
    return min(repeat(lambda: float((matrix @ matrix)[0, 0]), number=1, repeat=3))


def nearest_present(device: torch.device) -> torch.device:
    """A GPU of another machine becomes this one's own, or else the CPU."""
    if GPU_IS_FULL.get() or not torch.cuda.is_available():
        return CPU
    return device if (device.index or 0) < torch.cuda.device_count() else choose_device(GPU, None, 0)


def free_numbers(device: torch.device) -> int:
    """How many more float64 numbers a GPU can hold; elsewhere, a modest allowance."""
    if device.type != GPU:
        return HOST_ALLOWANCE
    held = torch.cuda.memory_stats_as_nested_dict(device)  # `memory_allocated` would flatten all of it
    cached = (
        held["reserved_bytes"]["all"]["current"] - held["allocated_bytes"]["all"]["current"] if held else 0
    )
    return int(torch.cuda.mem_get_info(device)[0] + cached) // 8


def together(device: torch.device, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Tensors of one device, on `device`, in one copy."""
    if not tensors or tensors[0].device == device:
        return tensors
    joined = torch.cat([part.flatten().double() for part in tensors]).to(device)
    parts = zip(joined.split([like.numel() for like in tensors]), tensors, strict=True)
    return tuple(part.view(like.shape).to(like.dtype, copy=True) for part, like in parts)


def quantile(values: Tensor, share: float) -> Tensor:
    """Along the last dimension, by interpolation. torch's own is slow on a CPU, and limited in size."""
    if values.is_cpu:
        return torch.as_tensor(np.quantile(values.numpy(), share, -1))
    place = share * (values.shape[-1] - 1)
    ordered = values.sort().values
    return ordered[..., math.floor(place)].lerp(ordered[..., math.ceil(place)], place % 1)


def nanmedian(values: Tensor, dim: int) -> Tensor:
    """The lower median, with `dim` kept. CUDA's own raises when determinism is asked for."""
    if values.is_cpu:
        return values.nanmedian(dim, keepdim=True).values
    middle = ((~values.isnan()).sum(dim, keepdim=True) - 1).clamp_min(0) // 2
    return values.sort(dim).values.gather(dim, middle)
