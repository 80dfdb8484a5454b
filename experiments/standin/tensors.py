"""Tensors that claim to be on another device, and the dispatch of their operations to the CPU."""

import time
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from experiments.standin import rules
from experiments.standin.costs import Meter, cost

_setup_privateuseone_for_python_backend("standin")
torch.autograd.set_multithreading_enabled(False)
DEVICE, CPU = torch.device("standin", 0), torch.device("cpu")
HostGenerator: Any = torch.Generator
meter = Meter()


class _AnyGenerator(type(HostGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, HostGenerator)


class Generator(HostGenerator, metaclass=_AnyGenerator):
    """Draws as the host's does. Operations see a bare copy, so its device is looked up by its identity."""

    devices: ClassVar[dict[int, tuple[Any, torch.device]]] = {}

    def __new__(cls, device: Any = "cpu") -> "Generator":
        return super().__new__(cls)

    def __init__(self, device: Any = "cpu") -> None:
        self.devices[self._cdata] = self, CPU if torch.device(device) == CPU else DEVICE

    @property
    def device(self) -> torch.device:
        return self.devices[self._cdata][1]


class DeviceTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    values_: Tensor

    def __new__(cls, values: Tensor) -> "DeviceTensor":
        meter.allocate(values)
        size = values.untyped_storage().nbytes()
        tensor = Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=DEVICE,
            storage_size=size,
        )
        tensor.values_ = values
        return tensor

    def __del__(self) -> None:
        """Giving memory back is the device's work too."""
        meter.seconds -= time.perf_counter()
        self.__dict__.clear()
        meter.seconds += time.perf_counter()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeviceTensor({self.values_})"

    def numpy(self, *, force: bool = False) -> Any:
        raise TypeError("can't convert a device tensor to numpy. Use Tensor.cpu() first.")

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise RuntimeError("A tensor on the device was pickled, and would not open on a machine without one.")

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _timed(func, args, kwargs or {})


class Dispatch(TorchDispatchMode):
    """Also catches the operations that make a tensor on the device from nothing."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _timed(func, args, kwargs or {})


def _timed(operation: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    before = meter.seconds - time.perf_counter()
    result = _dispatch(operation, arguments, options)
    meter.seconds = before + time.perf_counter()
    meter.operations += 1
    return result


def _dispatch(operation: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    leaves = tree_leaves((arguments, options))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    wrappers = {id(tensor.values_): tensor for tensor in tensors if isinstance(tensor, DeviceTensor)}
    involved = bool(wrappers) or any(isinstance(leaf, torch.device) and leaf != CPU for leaf in leaves)
    for generator in (leaf for leaf in leaves if isinstance(leaf, HostGenerator)):
        if involved != (Generator.devices.get(generator._cdata, (None, CPU))[1] == DEVICE):
            raise RuntimeError("The generator is on another device than the tensors.")
    if not involved:
        start = time.perf_counter()
        result = operation(*arguments, **options)
        meter.host_seconds += time.perf_counter() - start
        return result
    name, has_kernel = operation.overloadpacket.__name__, torch._C._dispatch_has_kernel_for_dispatch_key
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    # Inference mode passes composite operations on whole.
    if has_kernel(operation.name(), composite) and not has_kernel(
        operation.name(), torch._C.DispatchKey.CUDA
    ):
        with Dispatch():
            return operation._op_dk(composite, *arguments, **options)
    if name == "_conj":  # the wrapper has no lazy conjugate
        return DeviceTensor(arguments[0].values_.conj_physical())

    rules.check(operation, arguments, tensors)
    with torch._C._AutoDispatchBelowADInplaceOrView():
        result = rules.compute(operation, *tree_map(_on_host, (arguments, options)))
    leaves_device = options.get("device") == CPU or (name == "copy_" and arguments[0].is_cpu)
    arrives = name in {"copy_", "_to_copy", *rules.INDEXING} and any(
        part.is_cpu and part.ndim for part in tensors
    )
    if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
        meter.add(*cost(name, arguments, arrives or (leaves_device and "copy" in name)))

    def wrapped(value: Any) -> Any:
        if not isinstance(value, Tensor) or leaves_device:
            return value
        if operation._schema.is_mutable and id(value) in wrappers:
            return _laid_out_like(wrappers[id(value)], value)
        with torch.inference_mode(
            arguments[0].is_inference() if operation.is_view else torch.is_inference_mode_enabled()
        ):
            return DeviceTensor(value)

    return tree_map(wrapped, result)


def _on_host(value: Any) -> Any:
    return (
        value.values_
        if isinstance(value, DeviceTensor)
        else CPU
        if isinstance(value, torch.device)
        else value
    )


def _laid_out_like(tensor: Tensor, values: Tensor) -> Tensor:
    """After an operation in place has changed the shape or the strides of the values."""
    if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):
        with (
            torch.utils._mode_utils.no_dispatch(),
            torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.Meta),
        ):
            tensor.as_strided_(values.shape, values.stride(), values.storage_offset())
    return tensor


# `torch.tensor(data, device=...)` goes past dispatch modes, straight to a backend's kernels.
def _empty(size: Any, stride: Any = None, dtype: Any = None, **_: Any) -> Tensor:
    with _disable_current_modes():
        values = torch.empty(size, dtype=dtype)
        return DeviceTensor(values if stride is None else torch.empty_strided(size, stride, dtype=dtype))


def _copy(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    meter.add(0, 1)
    with _disable_current_modes():
        _on_host(target).copy_(_on_host(source))
    return target


def _number(value: Any, dtype: Any = None, **_: Any) -> Tensor:
    with _disable_current_modes():
        return DeviceTensor(torch.scalar_tensor(value, dtype=dtype))


_KERNELS = torch.library.Library("aten", "IMPL")
for _name, _kernel in {
    "empty.memory_format": _empty,
    "empty_strided": _empty,
    "_copy_from": _copy,
    "scalar_tensor": _number,
}.items():
    _KERNELS.impl(_name, _kernel, "PrivateUse1")
