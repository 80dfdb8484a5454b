"""The 2P variables of a programme, the coefficients θ and the residuals r = b − Aθ, at a vertex.

Each has a value x and a price y (Aᵀu for θ, u for r), and lies on one of three pieces of a staircase:

    piece        −1                0                  +1
    θⱼ      x ≤ 0, y = −c     x = 0, |y| ≤ c     x ≥ 0, y = c
    rᵢ      x = −λ, y ≤ 0     |x| ≤ λ, y = 0     x = λ, y ≥ 0

On each piece one coordinate is free and the other is piece × width, the width being c or λ. A variable
whose x is free is basic, and has a row of the tableau; the others have a column. The vertex is optimal
if every free coordinate is within its piece.
"""

import torch
from torch import Tensor

from torchsparse_ts.linalg.kernels import zeros
from torchsparse_ts.solvers.arrays import Array, array, at_least, clamped, indices, tensor
from torchsparse_ts.solvers.basis import Basis
from torchsparse_ts.solvers.tolerances import MIN_SLACK

# Variables are one tensor (fields, 2, B, P), rows before columns, so that one operation moves all of one.
# θⱼ has the label j and rᵢ the label −i. VALUE is the free coordinate, which lies between LOWER and UPPER.
# As a walk's t grows, a value changes by SLOPE and its bounds part by WIDENING.
LABEL, VALUE, SLOPE, PIECE, WIDTH, WIDENING, LOWER, UPPER = FIELDS = range(8)
FAR = 1e40  # the open end of a piece; beyond every width


def variables_at(basis: Basis, b: Tensor) -> Array:
    """The labels and pieces of `Tableau(stack, basis)`, with the values of the empty basis."""
    index = torch.arange(b.shape[1], device=b.device)
    variables = zeros((len(FIELDS), 2, *b.shape), b)
    variables[LABEL] = torch.stack([-index, index]).unsqueeze(1)
    variables[VALUE, 0] = b
    if basis.rows.numel():
        slots = torch.stack([basis.rows, basis.columns])
        variables[LABEL].scatter_(2, slots, torch.stack([basis.columns, -basis.rows]).to(b.dtype))
        variables[PIECE].scatter_(2, slots, torch.stack([basis.column_signs, basis.row_signs]))
    return array(variables)


def look_up(variables: Array, of_theta: Tensor, of_residual: Tensor) -> Array:
    """Each variable's entry of the tables (B, P), as (2, B, P)."""
    table, label = torch.cat([of_residual.flip(1), of_theta[:, 1:]], 1), variables[LABEL]
    return array(table.expand(2, -1, -1).gather(2, tensor(indices(label + (label.shape[-1] - 1)))))


def set_bounds(variables: Array) -> None:
    """In plain arithmetic, which serves tensors, arrays and a list of one variable's fields alike."""
    piece, size = variables[PIECE], abs(variables[PIECE])
    reach = (1 - size) * variables[WIDTH]
    variables[LOWER], variables[UPPER] = (piece - size) * FAR - reach, (piece + size) * FAR + reach


def turned(variables: Array, heading: Array) -> Array:
    """Move variables that are at the end of a piece to the start of the next, in place."""
    variables[VALUE], variables[SLOPE] = variables[PIECE] * variables[WIDTH], -heading * variables[WIDENING]
    variables[PIECE] += heading
    set_bounds(variables)
    return variables


def excess(variables: Array) -> Array:
    """How far each value lies beyond its piece, with a sign."""
    value = variables[VALUE]
    return value - clamped(value, variables[LOWER], variables[UPPER])


def closing_speed(variables: Array, side: Array) -> Array:
    """How fast a growing t brings each value within its bound on that side."""
    return variables[WIDENING] - side * variables[SLOPE]


def room(variables: Array, drift: Array) -> Array:
    """How far each value may move in the direction of `drift`."""
    # Magnified and clamped, the drift becomes the bound that it heads for.
    gap = clamped(drift * FAR**2, variables[LOWER], variables[UPPER])
    gap -= variables[VALUE]
    return at_least(abs(gap), MIN_SLACK)
