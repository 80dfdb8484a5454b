"""A torch distribution as a matrix of numbers, a row for each observation, and the way back.

torch can differentiate and batch tensors, but not distributions. Any distribution is a tree of objects that
hold tensors, so it can be taken apart and put together again with no knowledge of its class.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, constraints


@contextmanager
def unvalidated() -> Iterator[None]:
    """Let distributions take invalid parameters. A fit tries such points, and must only reject them."""
    before = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


def tensors_of(law: Distribution) -> list[Tensor]:
    """Each tensor that the `law` holds, in a fixed order."""
    found: list[Tensor] = []
    _rebuilt(law, found.append, lambda _: None)
    return found


def _batch_shapes(law: Distribution) -> list[torch.Size]:
    """The batch shape of each distribution in the tree of the `law`."""
    parts: list[Distribution] = []
    _rebuilt(law, lambda tensor: tensor, parts.append)
    return [part.batch_shape for part in parts]


def _rebuilt(law: Distribution, for_tensor: Callable[[Tensor], Any], for_law: Callable[[Any], None]) -> Any:
    """A copy of the `law` with each tensor replaced. `for_law` is shown each distribution of the copy."""
    copies: dict[int, Any] = {}  # A transform and its inverse refer to each other.

    def copied(node: Any) -> Any:
        """The `node` with all that it holds. A law or a transform that is met twice is copied once."""
        if isinstance(node, Tensor):
            return for_tensor(node)
        if isinstance(node, list | tuple) and not isinstance(node, torch.Size):
            return [copied(part) for part in node]
        if isinstance(node, Distribution | Transform) and id(node) not in copies:
            copy = copies[id(node)] = object.__new__(type(node))
            vars(copy).update({name: copied(part) for name, part in vars(node).items()})
            if isinstance(copy, Distribution):
                for_law(copy)
        return copies.get(id(node), node)

    return copied(law)


@dataclass(frozen=True, eq=False)
class LawForm:
    """The tree of a `template` law of one row, and which of its tensors and parts have a row dimension."""

    template: Distribution
    tensor_has_rows: list[bool]
    part_has_rows: list[bool]

    @classmethod
    def of(cls, of_one_row: Distribution, of_two_rows: Distribution) -> "LawForm":
        """What changes its shape with the number of rows has a row dimension."""
        tensors = [
            a.shape != b.shape for a, b in zip(tensors_of(of_one_row), tensors_of(of_two_rows), strict=True)
        ]
        parts = [a != b for a, b in zip(_batch_shapes(of_one_row), _batch_shapes(of_two_rows), strict=True)]
        return cls(_rebuilt(of_one_row, lambda tensor: tensor.detach().cpu(), lambda _: None), tensors, parts)

    @property
    def shape(self) -> torch.Size:
        """The shape of one row's response."""
        return self.template.batch_shape[self.part_has_rows[-1] :] + self.template.event_shape

    def numbers(self, law: Distribution, like: Tensor) -> Tensor:
        """The parameters (n, K) of a `law` for the n rows of `like`."""
        columns = [
            tensor.reshape(len(like) if has_rows else 1, -1).to(like).expand(len(like), -1)
            for tensor, has_rows in zip(tensors_of(law), self.tensor_has_rows, strict=True)
        ]
        return torch.cat(columns, 1)

    def law(self, numbers: Tensor) -> Distribution:
        """The law with the parameters `numbers` (n, K)."""
        return self._parts(numbers)[-1]

    def log_density(self, numbers: Tensor, values: Tensor) -> Tensor:
        """The log density (n,) of the `values` (n, k), taking their validity on trust."""
        return _by_row(self.law(numbers).log_prob(values.view(-1, *self.shape))).sum(1)

    def has_valid_parameters(self, numbers: Tensor) -> Tensor:
        """For each row, whether the parameters meet the constraints that the law declares."""
        is_valid = ~numbers.isnan().any(1)
        for part in self._parts(numbers):
            with suppress(NotImplementedError):
                for name, constraint in part.arg_constraints.items():
                    if name in vars(part) and not constraints.is_dependent(constraint):
                        is_valid &= _by_row(constraint.check(vars(part)[name])).all(1)
        return is_valid

    def supports(self, numbers: Tensor, values: Tensor) -> Tensor:
        """For each row, whether the `values` (n, k) lie in any support that the law declares."""
        with suppress(NotImplementedError):
            if (support := self.law(numbers).support) is not None:
                return _by_row(support.check(values.view(-1, *self.shape))).all(1)
        return torch.ones_like(numbers[:, 0], dtype=torch.bool)

    def sample(self, numbers: Tensor, seed: int) -> Tensor:
        """A draw (n, k) for each row. The host draws, so that a seed gives the same on any device."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return _by_row(self.law(numbers.cpu()).sample()).to(numbers)

    def _parts(self, numbers: Tensor) -> list[Distribution]:
        """Every distribution in the tree of the law with these parameters. The whole law is the last."""
        n = len(numbers)
        columns = iter(numbers.split([tensor.numel() for tensor in tensors_of(self.template)], 1))
        tensor_has_rows, part_has_rows = iter(self.tensor_has_rows), iter(self.part_has_rows)
        parts: list[Distribution] = []

        def with_rows(tensor: Tensor) -> Tensor:
            values = next(columns).reshape(n, *tensor.shape[next(tensor_has_rows) :])
            return values if tensor.is_floating_point() else values.to(tensor.dtype)

        def note(part: Distribution) -> None:
            batch_shape = torch.Size([n, *part.batch_shape[next(part_has_rows) :]])
            Distribution.__init__(part, batch_shape, part.event_shape, validate_args=False)
            parts.append(part)

        _rebuilt(self.template, with_rows, note)
        return parts


def _by_row(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1)
