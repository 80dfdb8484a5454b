"""What autograd shows of a user's drift: which inputs and outputs each parameter has, and if it is linear."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.func import grad, jacrev, vmap

Function = Callable[[Tensor, Tensor], Tensor]
# Slopes are taken at a few arbitrary points. Rows of size near 1 saturate nothing, and are in most domains.
POINTS, ROWS = 4, 8


def is_linear_in_theta(function: Function, rows: Tensor, theta: Tensor) -> bool:
    """On small rows too: a term such as exp(−x / θ) may vanish on all the user's, and so seem linear."""
    points, small_rows = _arbitrary(rows, theta)

    def is_linear(y: Tensor) -> bool:
        first, second, middle = (function(y, point) for point in (points[0], points[1], points[:2].mean(0)))
        return bool(((first + second - 2 * middle).abs() <= 1e-10 * (first.abs() + second.abs()).max()).all())

    is_defined = bool(function(small_rows, theta).isfinite().all())
    return is_linear(rows) and (not is_defined or is_linear(small_rows))


def feature_of_each(function: Function, rows: Tensor, theta: Tensor, series: np.ndarray) -> np.ndarray:
    """The feature without which a parameter does nothing, as for a weight of a first layer; else −1.

    A weight of a recurrent layer acts through all the features of one `series` (d,), and gets the first.
    """
    points, rows = _arbitrary(rows, theta)
    slope = vmap(grad(lambda y, point: function(y, point).sum(), argnums=1), (None, 0))

    def acts(y: Tensor) -> Tensor:
        return (slope(y, points) != 0).any(0)

    whole_series = series == np.unique(series[series >= 0])[:, None]
    inputs = np.concatenate([np.eye(len(series), dtype=bool), whole_series])
    without_each = rows * torch.as_tensor(~inputs, device=rows.device).unsqueeze(1)
    needs = (acts(rows) & ~vmap(acts)(without_each)).cpu().numpy()
    return np.where(needs.any(0), inputs.argmax(1)[needs.argmax(0)], -1)


def output_of_each(function: Function, rows: Tensor, theta: Tensor) -> np.ndarray | None:
    """The one output that each parameter moves, or −1 for none. None if some parameter moves several."""
    points, small_rows = _arbitrary(rows, theta)
    slopes = jacrev(lambda y, point: function(y, point).sum(0), argnums=1, chunk_size=64)
    moves = (
        torch.stack([slopes(y, point) != 0 for y in (rows, small_rows) for point in points])
        .any(0)
        .cpu()
        .numpy()
    )
    if moves.sum(0).max() > 1 or not moves.any(1).all():
        return None
    return np.where(moves.any(0), moves.argmax(0), -1)


def _arbitrary(rows: Tensor, theta: Tensor) -> tuple[Tensor, Tensor]:
    """Points near `theta`, and rows like these but of size near 1."""
    generator = torch.Generator().manual_seed(0)
    shifts = torch.randn(POINTS, len(theta), generator=generator, dtype=theta.dtype).to(theta.device)
    small = torch.rand(ROWS, rows.shape[1], generator=generator, dtype=rows.dtype).to(rows.device)
    return theta + shifts / 4, small + 0.1
