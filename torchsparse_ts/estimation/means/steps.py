"""A user's function that returns a law or a state, as a `Recursion` whose steps are matrices of numbers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchsparse_ts.core.design import Design
from torchsparse_ts.estimation.laws.form import LawForm, tensors_of, unvalidated
from torchsparse_ts.estimation.laws.likelihood import Likelihood
from torchsparse_ts.estimation.laws.recursion import Recursion
from torchsparse_ts.estimation.means.drift_check import attempt
from torchsparse_ts.estimation.means.parameters import Layout
from torchsparse_ts.linalg.rows import Rows

TRIED_ROWS = 100
WITH_STATE = "With state_init, a drift takes (y, theta, state) and returns (a mean or a law, the new state)."


@dataclass(frozen=True, eq=False)
class Step:
    """The user's `function`, from rows of features and state to rows of prediction and state.

    `state` lays out a row's state as a vector, if there is one, and `form` does so for a law.
    """

    function: Callable[..., Any]
    state: Layout | None
    form: LawForm | None = None

    def __call__(self, rows: Tensor, theta: Tensor) -> Tensor:
        prediction, state = self.as_written(rows, theta)
        numbers = self.form.numbers(prediction, rows) if self.form else prediction.reshape(len(rows), 1)
        return torch.cat([numbers, state], 1) if self.state else numbers

    def as_written(self, rows: Tensor, theta: Tensor) -> tuple[Any, Tensor]:
        """The mean or the law that the function returns, and the new state (n, s)."""
        if self.state is None:
            with unvalidated():
                return self.function(rows, theta), rows[:, :0]
        features, state = rows.tensor_split([-self.state.size], 1)
        with unvalidated():
            found = self.function(features, theta, self.state.unflattened(state))
        if not (isinstance(found, tuple | list) and len(found) == 2):
            raise TypeError(f"it returned a {type(found).__name__}, not a pair")
        return found[0], self.state.flattened(found[1], len(rows))


def recursion_of(
    function: Callable[..., Any], features: Rows, theta: Tensor, state_init: Any
) -> Recursion | None:
    """The `Recursion` of a `function` that takes a state or returns a law. None for a plain mean."""
    state, first = (None, theta.new_zeros(0)) if state_init is None else Layout.of(state_init, theta)
    if not first.isfinite().all():
        raise ValueError("state_init must be finite.")
    step = Step(function, state)
    rows = features.read(slice(0, 1))
    rows = torch.cat([rows[(0,) * (rows.ndim - 2)].nan_to_num(1.0), first[None]], 1).repeat(2, 1)
    theta = theta[(0,) * (theta.ndim - 1)]
    hint = f"It was given {features.n_columns} features and {len(theta)} parameters"
    hint = WITH_STATE if state else f"{hint}; theta_init sets their number."
    prediction, _ = attempt("drift", lambda: step.as_written(rows, theta), hint)
    if not isinstance(prediction, Distribution):
        if state and not (isinstance(prediction, Tensor) and prediction.shape in ((2,), (2, 1))):
            raise ValueError(
                "A drift with a state must return one mean a row, or a law. For several series, return a "
                "law such as Normal(means, scales)."
            )
        return Recursion(step, first=first.cpu()) if state else None
    of_one_row, _ = attempt("drift", lambda: step.as_written(rows[:1], theta), "It must work on one row.")
    step = replace(step, form=LawForm.of(of_one_row, prediction))
    moving = attempt("law", lambda: _moving(step, rows, theta), "It needs log_prob and sample.")
    if not moving:
        raise ValueError("The law's density does not depend on the parameters, by autograd.")
    assert step.form
    return Recursion(step, first=first.cpu(), loss=Likelihood(step.form, moving))


def _moving(step: Step, rows: Tensor, theta: Tensor) -> list[int]:
    """The positions of the law's numbers that θ or the state moves, and that move its density in turn."""
    assert step.form
    form = step.form
    s = step.state.size if step.state else 0
    rows = torch.cat([rows[:, : rows.shape[1] - s], rows[:, rows.shape[1] - s :].clone().requires_grad_()], 1)
    law, _ = step.as_written(rows if s else rows.detach(), theta.clone().requires_grad_())
    numbers = form.numbers(law, rows).detach()
    if not form.has_valid_parameters(numbers).all():
        raise ValueError("its parameters are invalid in the first row, at theta_init")
    values = form.sample(numbers, seed=0)
    as_written = law.log_prob(values.view(-1, *form.shape)).reshape(len(rows), -1).sum(1)
    # A tensor that the density does not read, such as one kept for sampling, can be NaN and leave it whole.
    moving: list[int] = []
    position = 0
    for tensor, example in zip(tensors_of(law), tensors_of(form.template), strict=True):
        columns = range(position, position := position + example.numel())
        spoiled = numbers.index_fill(1, torch.tensor(columns, device=rows.device), torch.nan)
        if tensor.requires_grad and form.log_density(spoiled, values).isnan().any():
            moving += columns
    if not torch.allclose(form.log_density(numbers, values), as_written.detach().to(numbers)):
        raise ValueError("its density changes with the shapes of its tensors; give each a row dimension")
    return moving


def undefined_at_zero(drift: Recursion, features: Rows, theta: Tensor) -> Tensor:
    """A mask (p,) of the terms that cannot be dropped, as degrees of freedom cannot: zero gives no model."""
    theta = theta[(0,) * (theta.ndim - 1)]
    rows = features.read(slice(0, TRIED_ROWS))
    rows = rows[(0,) * (rows.ndim - 2)]
    without_each = theta * (1 - torch.eye(len(theta)).to(theta))[theta != 0]
    prediction, _ = drift.filtered(rows, torch.cat([theta[None], without_each]))
    is_defined = prediction.isfinite().all(-1)
    if isinstance(drift.loss, Likelihood):
        is_defined &= drift.loss.form.has_valid_parameters(prediction.flatten(0, 1)).view_as(is_defined)
    is_needed = (is_defined[0] & ~is_defined[1:]).any(-1)
    return torch.zeros_like(theta, dtype=torch.bool).masked_scatter(theta != 0, is_needed)


def require_defined(design: Design) -> None:
    """Raise a ValueError that names the first row in which the model has no likelihood at its start."""
    drift = design.drift
    assert isinstance(drift, Recursion)
    features = design.features.read()
    prediction, states = drift.filtered(features, design.theta_init)
    loss = drift.loss.value(design.response, prediction.flatten(-2))
    is_data = features.isfinite().all((-2, -1)).unsqueeze(-1) & design.response.isfinite().all(-1, True)
    fails = is_data & (~states.isfinite().all(-1) | ~loss.isfinite() & (design.frequency > 0))
    if not fails.any():
        return
    has_exploded = is_data & ~states.isfinite().all(-1)
    *problem, row = (int(index) for index in (has_exploded if has_exploded.any() else fails).nonzero()[0])
    where = f"row {row + design.first_row:,} (counting from 0)"
    if has_exploded.any():
        raise ValueError(
            f"The state explodes or is undefined from {where} on, at theta_init. Start where the recursion "
            "is stable, for example with a smaller coefficient on the state."
        )
    if loss.expand_as(fails)[*problem, row].isnan():
        raise ValueError(
            f"The prediction is invalid in {where} at theta_init, as a negative scale would be. Start where "
            "it is valid in every row, or keep it so with exp or softplus."
        )
    values = design.response.expand(*fails.shape[:-1], -1)[*problem][row :: fails.shape[-1]].tolist()
    raise ValueError(
        f"The law rules out the value {', '.join(f'{value:g}' for value in values)} in {where}. Choose a law "
        "whose support holds the data."
    )
