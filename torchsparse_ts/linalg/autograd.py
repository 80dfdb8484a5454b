"""Keep autograd working inside a caller's `inference_mode`."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def with_autograd(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Leave `inference_mode` for the call: inside it, autograd returns zeros without an error."""

    @wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with torch.inference_mode(False):
            return function(*args, **kwargs)

    return wrapped
