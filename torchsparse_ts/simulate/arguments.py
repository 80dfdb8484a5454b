"""What the simulators share: their parameters as tensors, and their checks."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.linalg.checks import require_few_steps, require_memory
from torchsparse_ts.linalg.devices import CPU

BURN_IN = 500


def device_of(values: Any, generator: torch.Generator | None) -> torch.device:
    """The generator's, since it cannot move; else that of the main parameter."""
    return generator.device if generator else values.device if isinstance(values, Tensor) else CPU


def as_shape(batch: int | Sequence[int]) -> tuple[int, ...]:
    """The shape of a batch of paths, which a single number counts."""
    shape = tuple(np.atleast_1d(batch).tolist())
    if not all(isinstance(length, int) and length >= 0 for length in shape):
        raise ValueError(f"batch must be a number of paths, or a tuple of such numbers; got {batch!r}.")
    return shape


def as_parameter(values: Any, device: torch.device, name: str) -> Tensor:
    values = values if isinstance(values, Tensor) else np.array(values, dtype=float)
    tensor = torch.as_tensor(values, dtype=torch.float64, device=device).detach()
    if not tensor.isfinite().all():
        raise ValueError(f"{name} must be finite.")
    return tensor


def gaussian_noise(
    shape: tuple[int, ...], steps: int, like: Tensor, generator: torch.Generator | None
) -> Tensor:
    """Standard normal numbers for a whole simulation, which then overwrites them with its path."""
    require_few_steps(steps)
    require_memory(2 * torch.Size(shape).numel(), f"A simulation of shape {shape}", like.device)
    return like.new_empty(shape).normal_(generator=generator)


def without_explosions(paths: Tensor, batch: tuple[int, ...], cause: str) -> Tensor:
    """The `paths` (*batch, ...), with NaN throughout any that exploded. If all did, that is an error."""
    has_exploded = ~paths.isfinite().flatten(len(batch)).all(-1)
    if not has_exploded.any():
        return paths
    if has_exploded.all():
        raise ValueError(f"The path exploded: {cause}.")
    count = f"{int(has_exploded.sum()):,} of {has_exploded.numel():,}"
    warnings.warn(f"{count} paths exploded, and are NaN: {cause}.", RuntimeWarning, stacklevel=3)
    paths[has_exploded] = torch.nan
    return paths


def time_steps(dt: Any, n: int, device: torch.device) -> Tensor:
    """The n − 1 steps between n rows."""
    steps = as_parameter(dt, device, "dt")
    if steps.shape not in ((), (n - 1,)) or not (steps > 0).all():
        raise ValueError(f"dt must be a positive number, or {n - 1} of them: one between each two rows.")
    return steps.expand(n - 1)
