"""The slower route for a drift that `torch.func` cannot transform, but plain autograd can differentiate.

Such a drift may write in place, branch on θ, hold a recurrent layer or a `torch.autograd.Function`, or take a
gradient itself. It becomes one operation, with a derivative and a rule for batches of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchsparse_ts.linalg.autograd import row_jacobians, with_autograd

Function = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class PlainAutograd:
    """The `function` of rows and θ, which is never itself run under a transform."""

    function: Function

    def __call__(self, rows: Tensor, theta: Tensor) -> Tensor:
        return _Operation.apply(self.function, rows, theta)


class _Operation(torch.autograd.Function):
    """Any function of independent rows and one θ. Its second derivatives are taken as zero."""

    @staticmethod
    @with_autograd
    def forward(function: Function, rows: Tensor, theta: Tensor) -> Tensor:
        # The backward passes of the fused kernels for attention and recurrence cannot be differentiated.
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
            return function(rows.detach().clone(), theta.detach().clone().requires_grad_()).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.function, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients in the rows and in θ, from each row's Jacobians."""
        rows, theta = (tensor.detach() for tensor in ctx.saved_tensors)

        def by_row(jacobians: Callable[..., Tensor]) -> Tensor:
            slopes = _Operation.apply(partial(jacobians, ctx.function), rows, theta)
            return (weights.reshape(len(rows), -1, 1) * slopes).sum(1)

        _, wants_rows, wants_theta = ctx.needs_input_grad
        in_rows = by_row(_slopes_in_rows) if wants_rows else None
        in_theta = by_row(_slopes_in_theta).sum(0) if wants_theta else None
        return None, in_rows, in_theta

    @staticmethod
    def vmap(info: Any, in_dims: tuple, function: Function, rows: Tensor, theta: Tensor) -> tuple:
        """A batch of rows is one longer table. A batch of θ takes a loop."""
        _, rows_dim, theta_dim = in_dims
        rows = rows.expand(info.batch_size, -1, -1) if rows_dim is None else rows.movedim(rows_dim, 0)
        if theta_dim is None:
            return _Operation.apply(function, rows.flatten(0, 1), theta).unflatten(0, rows.shape[:2]), 0
        pairs = zip(rows, theta.movedim(theta_dim, 0), strict=True)
        return torch.stack([_Operation.apply(function, *pair) for pair in pairs]), 0


def _slopes_in_rows(function: Function, rows: Tensor, theta: Tensor) -> Tensor:
    """The slopes (n, outputs, d) of each row's values in its own features."""
    values = function(rows.requires_grad_(), theta).reshape(len(rows), -1)
    return row_jacobians(values, rows)


def _slopes_in_theta(function: Function, rows: Tensor, theta: Tensor) -> Tensor:
    """The slopes (n, outputs, p). A backward pass is linear in its weights, so its transpose gives them."""
    values = function(rows, theta).reshape(len(rows), -1)
    weights = torch.zeros_like(values, requires_grad=True)
    (gradient,) = torch.autograd.grad(values, theta, weights, create_graph=True)
    directions = torch.eye(len(theta), dtype=theta.dtype, device=theta.device)
    return torch.autograd.grad(gradient, weights, directions, is_grads_batched=True)[0].movedim(0, -1)
