"""Where a fit runs."""

from collections.abc import Callable
from typing import Any

import torch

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
