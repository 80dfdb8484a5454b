"""Checks that stand in for a GPU."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

SYNCHRONISING = {
    *("item", "tolist", "numpy", "cpu", "nonzero", "unique", "equal", "bincount", "masked_select"),
    *("__bool__", "__int__", "__float__", "__index__"),
    *("linalg_solve", "linalg_inv", "linalg_cholesky", "linalg_eigh", "linalg_lstsq"),
}


class _RejectMeta(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in tree_leaves((args, kwargs))):
            raise AssertionError(f"{func} got a tensor that was made without device=")
        return func(*args, **(kwargs or {}))


@contextmanager
def explicit_devices_only():
    """Fail on any use of a tensor that was made without naming its device."""
    with torch.device("meta"), _RejectMeta():
        yield


class Synchronisations(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        masked = name in ("__getitem__", "__setitem__") and any(
            isinstance(leaf, torch.Tensor) and leaf.dtype == torch.bool for leaf in tree_leaves(args[1])
        )
        self.count += name in SYNCHRONISING or masked
        return func(*args, **(kwargs or {}))
