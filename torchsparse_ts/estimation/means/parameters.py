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


@dataclass(frozen=True)
class Layout:
    """Where a tensor, or a dict of tensors, lies in one vector. A lone tensor has the name None."""

    shapes: dict[str | None, torch.Size]

    @classmethod
    def of(cls, given: Any, like: Tensor) -> tuple["Layout", Tensor]:
        """The layout of the `given` numbers, and their vector, with the dtype and device of `like`."""
        named = given if isinstance(given, Mapping) else {None: given}
        values = {name: _tensor(value, like) for name, value in named.items()}
        shapes = {name: value.shape for name, value in values.items()}
        return cls(shapes), torch.cat([value.flatten() for value in values.values()])

    @property
    def size(self) -> int:
        return sum(shape.numel() for shape in self.shapes.values())

    def names(self, lone: str) -> list[str]:
        """A name for each entry. A lone tensor is called `lone`."""
        return [
            f"{name or lone}[{', '.join(map(str, index))}]" if shape.numel() > 1 else str(name or lone)
            for name, shape in self.shapes.items()
            for index in np.ndindex(*shape)
        ]

    def unflattened(self, vectors: Tensor) -> Any:
        """`vectors` (..., size) in the form that was given, with their leading dimensions in front."""
        parts = vectors.split([shape.numel() for shape in self.shapes.values()], -1)
        named = {
            name: part.reshape(vectors.shape[:-1] + shape)
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }
        return named.get(None, named)

    def flattened(self, value: Any, n: int) -> Tensor:
        """The vectors (n, size) of a `value` in the form that was given, with n rows in front."""
        named = {None: value} if None in self.shapes else value
        for name, shape in self.shapes.items():
            if named[name].shape != (n, *shape):
                raise ValueError(f"it returned a state of shape {tuple(named[name].shape)} for {(n, *shape)}")
        return torch.cat([named[name].reshape(n, -1) for name in self.shapes], 1)


@dataclass(frozen=True)
class NamedFunction:
    """`function(y, parameters)`, where `parameters` is a dict, as a function of a flat θ."""

    function: Callable[..., Any]
    layout: Layout

    def __call__(self, features: Tensor, theta: Tensor, *state: Any) -> Any:
        return self.function(features, self.layout.unflattened(theta), *state)


@dataclass(frozen=True)
class ModuleFunction:
    """A module as a function of its trainable parameters. It is kept on the CPU, and follows its input."""

    module: nn.Module

    def __call__(self, features: Tensor, parameters: dict[str, Tensor], *state: Any) -> Any:
        """The module's output, with a single column as a vector."""
        tensors = itertools.chain(self.module.named_parameters(), self.module.named_buffers())
        fixed = {
            name: value.detach().to(features.device, features.dtype if value.is_floating_point() else None)
            for name, value in tensors
            if name not in parameters
        }
        found = torch.func.functional_call(self.module, fixed | parameters, (features, *state))
        return found.squeeze(1) if isinstance(found, Tensor) and found.ndim == 2 else found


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
        theta_init = _trainable(drift)
        drift = ModuleFunction(copy.deepcopy(drift).cpu().eval())
    if not isinstance(theta_init, Mapping):
        return UserDrift(Following(drift)), _start(theta_init, like), None
    if not theta_init:
        raise ValueError("The drift has no parameters to fit.")
    layout, theta = Layout.of(theta_init, like)
    return UserDrift(NamedFunction(Following(drift), layout)), _start(theta, like), layout.names("theta")


def as_given(theta: Tensor, drift: Any, theta_init: Any) -> Any:
    """A copy of `theta` (..., p) in the form of its start: a tensor or a dict."""
    start = _trainable(drift) if isinstance(drift, nn.Module) else theta_init
    if not isinstance(start, Mapping):
        return theta.clone()
    layout, _ = Layout.of(start, theta)
    return layout.unflattened(theta.clone())


def with_parameters(module: nn.Module, theta: Tensor) -> nn.Module:
    """A copy of the `module` that holds the fitted `theta` (p,)."""
    fitted = copy.deepcopy(module)
    fitted.load_state_dict(as_given(theta, module, None), strict=False)
    return fitted.eval()


def _trainable(module: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in module.named_parameters() if value.requires_grad}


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
