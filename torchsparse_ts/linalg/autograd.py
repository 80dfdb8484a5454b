"""Plain autograd: safe from the caller's global settings of torch, and for rows that are independent."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from torchsparse_ts.linalg.devices import CPU

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def with_autograd(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Leave `inference_mode`, in which autograd returns zeros without an error, and any default device."""

    @wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # A device's context slows every call of torch, so it is entered only where needed.
        on_cpu = nullcontext() if torch.get_default_device() == CPU else CPU
        with torch.inference_mode(False), on_cpu:
            return function(*args, **kwargs)

    return wrapped


def row_jacobians(outputs: Tensor, inputs: Tensor) -> Tensor:
    """The slopes (..., n, q, s) of each row's q outputs in its s inputs, by q backward passes."""
    slopes = [
        torch.autograd.grad(column.sum(), inputs, retain_graph=True, materialize_grads=True)[0]
        for column in outputs.unbind(-1)
    ]
    return torch.stack(slopes, -2)
