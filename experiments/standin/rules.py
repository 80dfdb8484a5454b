"""Where CUDA refuses what a CPU accepts, or computes something else."""

from typing import Any

import torch
from torch import Tensor

PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "baddbmm_", "mv", "addmv", "dot"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
TAKE_HOST_NUMBERS = {"fill_", "masked_fill", "masked_fill_", "index_fill", "index_fill_", "where"}
TAKE_ANY_DEVICE = {"copy_", "_to_copy", "is_same_size", "_has_compatible_shallow_copy_type"}
NOT_DETERMINISTIC = {"median.dim", "nanmedian.dim", "kthvalue.default", "histc.default", "put_.default"}
LARGEST_POISSON = 2**32 - 1
TF32_DROPPED_BITS = 13


def check(operation: Any, arguments: tuple[Any, ...], tensors: list[Tensor]) -> None:
    """Raise as CUDA would, for an operation that involves the device."""
    name, on_host = operation.overloadpacket.__name__, [tensor for tensor in tensors if tensor.is_cpu]
    if torch.are_deterministic_algorithms_enabled() and operation.__name__ in NOT_DETERMINISTIC:
        raise RuntimeError(f"{name} does not have a deterministic implementation on CUDA")
    if name in PRODUCTS and not tensors[-1].dtype.is_floating_point:
        raise RuntimeError(f"{name} is not implemented for {tensors[-1].dtype} on CUDA")
    if not on_host or name in TAKE_ANY_DEVICE or name.endswith("_like") or name.startswith("new_"):
        return
    if name in INDEXING:
        allowed = not arguments[0].is_cpu and (
            name == "index" or not arguments[2].is_cpu or not arguments[2].ndim
        )
    else:
        takes_numbers = torch.Tag.pointwise in operation.tags or name in TAKE_HOST_NUMBERS
        writes_host = operation._schema.is_mutable and arguments[0].is_cpu
        allowed = takes_numbers and not writes_host and not any(tensor.ndim for tensor in on_host)
    if not allowed:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")


def compute(operation: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The result from values on the host. Memory that was never written holds NaN."""
    name = operation.overloadpacket.__name__
    if name in ("mm", "bmm") and torch.backends.cuda.matmul.allow_tf32:
        arguments = tuple(map(_as_tf32, arguments))
    result = operation(*arguments, **options)
    if "empty" in name and result.is_floating_point():
        result.fill_(torch.nan)
    return result.clamp_max_(LARGEST_POISSON) if name == "poisson" else result


def _as_tf32(values: Tensor) -> Tensor:
    if values.dtype != torch.float32:
        return values
    return (values.contiguous().view(torch.int32) >> TF32_DROPPED_BITS << TF32_DROPPED_BITS).view(
        torch.float32
    )
