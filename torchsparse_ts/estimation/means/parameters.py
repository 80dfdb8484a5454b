"""One flat θ, with names, from the ways in which a user writes a drift: a function, a dict or a module."""

import copy
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchsparse_ts.core.drift import READY_DRIFTS, Drift, UserDrift
from torchsparse_ts.linalg.following import Following

Shapes = dict[str, torch.Size]


def unflatten(theta: Tensor, shapes: Shapes) -> dict[str, Tensor]:
    parts = theta.split([shape.numel() for shape in shapes.values()])
    return {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}


@dataclass(frozen=True)
class NamedFunction:
    """`function(y, parameters)`, where `parameters` is a dict, as a function of a flat θ."""

    function: Callable[[Tensor, dict[str, Tensor]], Tensor]
    shapes: Shapes

    def __call__(self, features: Tensor, theta: Tensor) -> Tensor:
        return self.function(features, unflatten(theta, self.shapes))


@dataclass(frozen=True)
class ModuleFunction:
    """A module as a function of its trainable parameters. It is kept on the CPU, and follows its input."""

    module: nn.Module

    def __call__(self, features: Tensor, parameters: dict[str, Tensor]) -> Tensor:
        state = itertools.chain(self.module.named_parameters(), self.module.named_buffers())
        fixed = {
            name: value.detach().to(features.device, features.dtype if value.is_floating_point() else None)
            for name, value in state
            if name not in parameters
        }
        mean = torch.func.functional_call(self.module, fixed | parameters, (features,))
        return mean.squeeze(1) if mean.ndim == 2 else mean


def as_drift(drift: Any, theta_init: Any, like: Tensor) -> tuple[Drift, Tensor, list[str] | None]:
    """The drift, its starting θ and its parameters' own names, for features like `like` (..., d)."""
    if drift is None or isinstance(drift, str):
        if drift not in READY_DRIFTS:
            raise ValueError(
                f"drift must be a function, a module or one of {list(READY_DRIFTS)}; got {drift!r}."
            )
        theta = _start(theta_init, like)
        if theta.shape[-1] != like.shape[-1]:
            raise ValueError(f"theta_init has {theta.shape[-1]} entries for {like.shape[-1]} features.")
        return READY_DRIFTS[drift], theta, None
    if not callable(drift):
        raise TypeError(f"drift must be a function of (y, theta) or a torch module; got {drift!r}.")

    if isinstance(drift, nn.Module):
        if theta_init is not None:
            raise ValueError("A module starts from its own parameters; set those and leave theta_init out.")
        theta_init = {name: value for name, value in drift.named_parameters() if value.requires_grad}
        drift = ModuleFunction(copy.deepcopy(drift).cpu().eval())
    if not isinstance(theta_init, Mapping):
        return UserDrift(Following(drift)), _start(theta_init, like), None
    if not theta_init:
        raise ValueError("The drift has no parameters to fit.")
    values = {name: _tensor(value, like) for name, value in theta_init.items()}
    shapes = {name: value.shape for name, value in values.items()}
    theta = torch.cat([value.flatten() for value in values.values()])
    return UserDrift(NamedFunction(Following(drift), shapes)), _start(theta, like), _entry_names(shapes)


def _entry_names(shapes: Shapes) -> list[str]:
    return [
        f"{name}[{', '.join(map(str, index))}]" if shape.numel() > 1 else str(name)
        for name, shape in shapes.items()
        for index in np.ndindex(*shape)
    ]


def _tensor(value: Any, like: Tensor) -> Tensor:
    value = value.detach() if isinstance(value, Tensor) else np.array(value, dtype=np.float64)
    return torch.as_tensor(value, dtype=like.dtype, device=like.device).clone()


def _start(theta_init: Any, like: Tensor) -> Tensor:
    theta = (
        like.new_zeros(like.shape[-1]) if theta_init is None else torch.atleast_1d(_tensor(theta_init, like))
    )
    if not theta.isfinite().all():
        raise ValueError("theta_init must be finite.")
    return theta
