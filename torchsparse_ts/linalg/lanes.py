"""Eight numbers at once, for compiled loops.

LLVM's own vector loops finish their last 31 numbers one by one, which is most of a pivot's short rows. These
read and write whole blocks, so an array must have room up to the next multiple of `LANES`. On a processor
with narrower registers, LLVM splits each block.
"""

import math
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_jitable, register_model

LANES = 8
# Narrower registers cannot hold a tile of sums, and BLAS is then faster.
HAS_WIDE_REGISTERS = torch.backends.cpu.get_cpu_capability() == "AVX512"
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)


class _Block(types.Type):
    pass


_BLOCK = _Block("block")
register_model(_Block)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


@register_jitable
def whole_blocks(size: int) -> int:
    return -(-size // LANES) * LANES


def aligned(*shape: int) -> np.ndarray:
    """Zeros that start on a cache line. Their memory is claimed only when it is written."""
    spare = np.zeros(math.prod(shape) + LANES)
    return spare[-spare.ctypes.data // 8 % LANES :][: math.prod(shape)].reshape(shape)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    first = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(first, [arguments[1]]), _VECTOR.as_pointer())


@intrinsic
def zero(_: Any) -> Any:
    return _BLOCK(), lambda *_: _VECTOR([0.0] * LANES)


@intrinsic
def load(_: Any, array: Any, start: Any) -> Any:
    """The block at this position of a contiguous array, counted as if it were flat."""
    return _BLOCK(array, types.intp), lambda *call: call[1].load(_address(*call), align=8)


@intrinsic
def store(_: Any, array: Any, start: Any, block: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=8)

    return types.void(array, types.intp, block), emit


@intrinsic
def plus_times(_: Any, total: Any, weight: Any, block: Any) -> Any:
    """total + weight × block, where `weight` is a number or a block."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        weights = arguments[1]
        if weight != _BLOCK:
            first = builder.insert_element(_VECTOR(ir.Undefined), weights, ir.IntType(32)(0))
            weights = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))
        return builder.fadd(
            arguments[0], builder.fmul(weights, arguments[2], flags=["contract"]), flags=["contract"]
        )

    return _BLOCK(total, weight if weight == _BLOCK else types.float64, block), emit


@intrinsic
def summed(_: Any, block: Any) -> Any:
    """The sum of a block's numbers."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        numbers = [builder.extract_element(arguments[0], ir.IntType(32)(lane)) for lane in range(LANES)]
        return reduce(partial(builder.fadd, flags=["reassoc", "nsz"]), numbers)

    return types.float64(block), emit
