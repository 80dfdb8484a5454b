"""Run a user's function on any device, whatever tensors it has closed over."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only


@dataclass(frozen=True)
class Following:
    """`function`, in which an operation on tensors of several devices runs on that of the first argument."""

    function: Callable[..., Any]
    opaque = True

    def __call__(self, first: Tensor, *others: Any) -> Any:
        """The function's result, on the device of `first`."""
        try:
            result = self.function(first, *others)
        except RuntimeError:
            if not torch.cuda.is_available():
                raise
            # Watching every operation doubles its cost, so it is kept for a function that needs it.
            with _Gathering(first.device):
                result = self.function(first, *others)
        return result.to(first.device) if isinstance(result, Tensor) else result


class _Gathering(TorchFunctionMode):
    """A mode in which an operation on tensors of several devices first moves them all to `device`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = args, kwargs or {}
        if len({leaf.device for leaf in tree_leaves(call) if isinstance(leaf, Tensor)}) > 1:
            call = tree_map_only(Tensor, lambda tensor: tensor.to(self.device), call)
        return func(*call[0], **call[1])
