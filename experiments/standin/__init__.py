"""A stand-in for a GPU: it holds real values, keeps CUDA's rules, and counts launches and synchronisations.

Importing it registers a torch backend for good, so it belongs in a process of its own.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from experiments.standin.costs import Meter
from experiments.standin.tensors import DEVICE, Dispatch, Generator, meter
from torchsparse_ts.solvers.admm import iteration

__all__ = ["DEVICE", "Meter", "standing_in"]


@contextmanager
def standing_in(memory: float = 80e9) -> Iterator[Meter]:
    """Let `DEVICE` be the machine's one GPU, with this many bytes."""
    meter.reset(memory)
    patches = {
        "torch.Generator": Generator,
        "torch.cuda.is_available": lambda: True,
        "torch.cuda.device_count": lambda: 1,
        "torch.cuda.mem_get_info": lambda _: (memory - meter.held, memory),
        "torch.cuda.memory_stats_as_nested_dict": lambda _: {},
        "torchsparse_ts.linalg.devices.GPU": DEVICE.type,
        "torchsparse_ts.linalg.devices._beats_the_cpu": lambda _: True,
        "torchsparse_ts.solvers.admm.driver.fused_advance": lambda device: (
            _fused if device == DEVICE else None
        ),
    }
    with ExitStack() as stack, Dispatch():
        for name, value in patches.items():
            stack.enter_context(mock.patch(name, value))
        yield meter


def _fused(state: Any, begun: int, count: int) -> None:
    """The reference's values at the price of the Triton kernels, whose tests hold them to both."""
    meter.seconds -= time.perf_counter()
    with torch.utils._python_dispatch._disable_current_modes():
        iteration.advance(iteration.State(*(part.values_ for part in vars(state).values())), begun, count)
    meter.seconds += time.perf_counter()
    meter.add(1 if state.matrices.shape[-1] <= iteration.MAX_RESIDENT else 4 * count, 0)
