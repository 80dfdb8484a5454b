"""Run a user's function on the device and in the precision of its data, whatever tensors it holds."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only


@dataclass(frozen=True)
class Following:
    """`function`, whose tensors follow the device and the dtype of its first argument."""

    function: Callable[..., Any]
    opaque = True

    def __call__(self, first: Tensor, *others: Any) -> Any:
        """The function's result, on the device of `first`."""
        # Watching every operation doubles its cost, so it is kept for a function that needs it.
        with suppress(RuntimeError):
            result = self.function(first, *others)
            if not isinstance(result, Tensor):
                return result
            if not _is_coarser(result, first):
                return result.to(first.device)
        with _Gathering(first):
            result = self.function(first, *others)
        return result.to(first.device) if isinstance(result, Tensor) else result


class _Gathering(TorchFunctionMode):
    """A mode in which operations work in the precision of `like`, and on its device if they span several."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.like = like

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.float:
            return args[0].to(self.like.dtype)
        call = tree_map_only(Tensor, self._precise, (args, kwargs or {}))
        if len({leaf.device for leaf in tree_leaves(call) if isinstance(leaf, Tensor)}) > 1:
            call = tree_map_only(Tensor, lambda tensor: tensor.to(self.like.device), call)
        result = func(*call[0], **call[1])
        return self._precise(result) if isinstance(result, Tensor) else result

    def _precise(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.like.dtype) if _is_coarser(tensor, self.like) else tensor


def _is_coarser(tensor: Tensor, other: Tensor) -> bool:
    return tensor.dtype == torch.float32 and other.dtype == torch.float64
