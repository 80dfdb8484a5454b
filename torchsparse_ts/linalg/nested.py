"""Change all the tensors that a value holds: move them, or keep only some problems of their batch."""

from collections.abc import Callable
from dataclasses import Field, fields, is_dataclass, replace
from typing import Annotated, Any, TypeVar

import torch
from torch import Tensor

from torchsparse_ts.linalg.checks import converted
from torchsparse_ts.linalg.devices import CPU, together

Held = TypeVar("Held")
# A field of a dataclass holds a vector for each problem, unless it is marked as one of these.
Matrices = Annotated[Tensor, 2]
Sources = Annotated[tuple[Tensor, ...], 2]
# Leaving finished problems behind pays once they are this share of a batch.
IDLE_SHARE = 0.3
SMALL = 2**18  # numbers


def changed(value: Held, change: Callable[[Tensor, int], Tensor]) -> Held:
    """Apply `change(tensor, number of its dimensions that are not batch)` inside tuples and dataclasses.

    What holds no changed tensor is kept, with its caches, and what was one object stays one. A class that
    sets `opaque` is not looked into.
    """
    known: dict[int, Any] = {}

    def visit(node: Any, own_dims: int) -> Any:
        if id(node) not in known:
            known[id(node)] = rebuilt(node, own_dims)
        return known[id(node)]

    def rebuilt(node: Any, own_dims: int) -> Any:
        """The `node` with its tensors changed, or the same object if none was."""
        if isinstance(node, Tensor):
            return change(node, own_dims)
        if isinstance(node, tuple):
            parts = tuple(visit(part, own_dims) for part in node)
            return node if all(new is old for new, old in zip(parts, node, strict=True)) else parts
        if not is_dataclass(node) or isinstance(node, type) or getattr(node, "opaque", False):
            return node
        new = {f.name: visit(getattr(node, f.name), _own_dims(f)) for f in fields(node)}
        return (
            node if all(part is getattr(node, name) for name, part in new.items()) else replace(node, **new)
        )

    return visit(value, 1)


def moved(value: Held, device: torch.device | str) -> Held:
    """Small tensors travel together, since each copy between the host and a GPU waits."""
    device = torch.device(device)
    small = {}

    def note(tensor: Tensor, _: int) -> Tensor:
        if tensor.is_cpu != (device == CPU) and tensor.numel() <= SMALL:
            small[id(tensor)] = tensor
        return tensor

    changed(value, note)
    copies = dict(zip(small, together(device, *small.values()), strict=True))
    return changed(
        value, lambda part, _: copies[id(part)] if id(part) in copies else converted(part, device, part.dtype)
    )


def along(value: Held, dim: int, pick: Callable[[Tensor, int], Tensor]) -> Held:
    """`pick(tensor, axis)` of each tensor that is not shared along the batch's `dim`, which is negative."""

    def change(tensor: Tensor, own_dims: int) -> Tensor:
        axis = dim - own_dims
        return tensor if tensor.ndim < -axis or tensor.shape[axis] == 1 else pick(tensor, axis)

    return changed(value, change)


def concatenated(parts: list[Held], dim: int) -> Held:
    """Values that are alike but for their tensors, joined along the batch's `dim`, which is negative."""

    def joined(nodes: list[Any], own_dims: int) -> Any:
        """The `nodes`, one from each part, as one."""
        first = nodes[0]
        if isinstance(first, Tensor):
            return torch.cat(nodes, dim - own_dims)
        if isinstance(first, tuple):
            return tuple(joined(list(alike), own_dims) for alike in zip(*nodes, strict=True))
        if not is_dataclass(first) or isinstance(first, type):
            return first
        new = {f.name: joined([getattr(node, f.name) for node in nodes], _own_dims(f)) for f in fields(first)}
        return replace(first, **new)

    return joined(parts, 1)


def _own_dims(field: Field) -> int:
    return 2 if field.type in (Matrices, Sources) else 1


class Remainder:
    """The unfinished problems of a batch, so that the work of a loop can shrink with them."""

    def __init__(self, index: Tensor) -> None:
        self.index = index

    @classmethod
    def of(cls, unfinished: Tensor) -> "Remainder | None":
        """From a mask (..., 1), if that pays. On a GPU idle problems cost less than asking which they are."""
        if not unfinished.is_cpu or unfinished.ndim != 2:
            return None
        index = unfinished[:, 0].nonzero()[:, 0]
        return cls(index) if len(index) <= (1 - IDLE_SHARE) * len(unfinished) else None

    def take(self, value: Held) -> Held:
        def pick(tensor: Tensor, axis: int) -> Tensor:
            # A matrix that is stored by columns stays so.
            by_column = tensor.ndim == 3 and tensor.mT.is_contiguous()
            return tensor.mT[self.index].mT if by_column else tensor.index_select(axis, self.index)

        return along(value, -1, pick)

    def put(self, whole: Tensor, part: Tensor) -> Tensor:
        return whole.index_copy(0, self.index, part.expand(len(self.index), -1))


def redone(
    again: Tensor, work: Callable[..., tuple[Tensor, ...]], given: tuple[Any, ...], before: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """The vectors of `work(*given)` where `again` (..., 1) is true, and elsewhere those from `before`."""
    if rest := Remainder.of(again):
        return tuple(map(rest.put, before, work(*rest.take(given))))
    return tuple(new.where(again, old) for new, old in zip(work(*given), before, strict=True))


def cut(value: Held, dim: int, span: slice) -> Held:
    """The problems in a `span` of the batch's `dim`, which is negative."""
    return along(value, dim, lambda tensor, axis: tensor.movedim(axis, 0)[span].movedim(0, axis))
