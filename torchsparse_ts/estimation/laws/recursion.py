"""A drift that carries a state from row to row, or predicts the several numbers of a law, or both.

The user's function takes one step. Newton's method finds the states of all rows at once, and each of its
steps is a linear recursion (Lim et al., 2024). So is the states' slope in θ.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.func import jacrev, vmap
from torch.nn.functional import pad

from torchsparse_ts.core.drift import UserDrift, over_batch
from torchsparse_ts.core.loss import TINY
from torchsparse_ts.estimation.laws.likelihood import Likelihood
from torchsparse_ts.linalg.autograd import row_jacobians
from torchsparse_ts.linalg.checks import broadcast
from torchsparse_ts.linalg.recursion import linear_recursion, small_product
from torchsparse_ts.linalg.rows import Rows, take, working_numbers

# Where a recursion is stable, Newton's method needs a few steps. A trial θ that needs more is rejected,
# and for any other the method starts again.
MAX_NEWTON_STEPS, TRIAL_NEWTON_STEPS = 200, 8
SETTLED = 1e-9  # of the largest state so far


class Guesses:
    """Where a search for the states starts, for each shape of batch.

    That is at the states of the θ that was last `accepted`, unless this very θ was the last to be `tried`.
    """

    def __init__(self) -> None:
        self.accepted: dict[object, Tensor] = {}
        self.tried: dict[object, tuple[Tensor, Tensor]] = {}

    def at(self, theta: Tensor, first: Tensor) -> Tensor:
        guess = self.accepted.get(_kind(first), first)
        if _kind(first) not in self.tried:
            return guess
        tried_theta, states = self.tried[_kind(first)]
        return states.where((theta == tried_theta).all(-1)[..., None, None], guess)


def _kind(states: Tensor) -> object:
    return states.shape, states.device


@dataclass(frozen=True, kw_only=True)
class Recursion(UserDrift):
    """Its `function` maps rows of features and the state before to rows of the prediction and the new state.

    The state starts at `first` (s,), and is empty for a law that has none. It starts anew in the rows that
    the mask `restarts` (n,) marks, and passes unchanged through those of `pauses`.
    """

    first: Tensor = field(compare=False)
    restarts: Tensor | None = field(default=None, compare=False)
    pauses: Tensor | None = field(default=None, compare=False)
    newton_steps: int = MAX_NEWTON_STEPS
    guesses: Guesses = field(default_factory=Guesses, compare=False)

    def for_trials(self) -> "Recursion":
        return replace(self, newton_steps=TRIAL_NEWTON_STEPS)

    def along(self, restarts: Tensor | None, pauses: Tensor | None) -> "Recursion":
        """The same drift for other rows, with no memory of these."""
        return replace(self, restarts=restarts, pauses=pauses, guesses=Guesses())

    def at_first_state(self, features: Tensor, theta: Tensor) -> Tensor:
        """The `function` of rows that each start from the first state, and so are independent."""
        return self.function(_beside(features, self.first.to(features).expand(len(features), -1)), theta)

    def mean(self, features: Rows, theta: Tensor) -> Tensor:
        prediction = self.prediction(features, theta)
        return self.loss.moment("mean", prediction) if isinstance(self.loss, Likelihood) else prediction

    def prediction(self, features: Rows, theta: Tensor) -> Tensor:
        return self.filtered(features.read(), theta)[0].flatten(-2)

    def step(self, features: Tensor, theta: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
        """The predictions (..., n, K) and the new states of rows that each have their own state `before`."""
        try:
            found = over_batch(self.function, _beside(features, before), theta)
        except torch.linalg.LinAlgError:  # A covariance matrix that is not positive definite has no law.
            assert isinstance(self.loss, Likelihood)
            found = before.new_full((*before.shape[:-1], self.loss.width + len(self.first)), torch.nan)
        prediction, states = found.tensor_split([found.shape[-1] - len(self.first)], -1)
        return prediction, states

    def filtered(self, features: Tensor, theta: Tensor) -> tuple[Tensor, Tensor]:
        """The predictions (..., n, K) and the states (..., n, s). They are NaN once a state has exploded."""
        rows = (*broadcast(features.shape[:-2], theta.shape[:-1]), features.shape[-2])
        first = self.first.to(features).expand(*rows, -1)
        if not len(self.first):
            return self.step(features, theta, first)
        states = self.guesses.at(theta, first)
        for count in range(1, 1 + self.newton_steps):
            with torch.enable_grad():
                before = self.before(states).requires_grad_()
                prediction, new = self.step(features, theta, before)
                new = self._paused(before, new)
                is_exact = _exact_so_far(states, new.detach())
                # The row after the exact ones is exact too. If it is not finite, no step can help.
                is_next = pad(is_exact, (1, -1), value=True)
                has_exploded = (is_next & ~new.isfinite().all(-1)).any(-1)
                if (is_exact[..., -1] | has_exploded).all():
                    break
                factors = self._linked(row_jacobians(new, before))
            states = _newton_step(states, new.detach(), factors, first)
            if count < self.newton_steps and not count % TRIAL_NEWTON_STEPS:
                states = self._swept(features, theta, new.detach().where(is_next[..., None], first), count)
        self.guesses.tried[_kind(states)] = theta, states
        prediction, new = (part.detach().where(is_next[..., None], torch.nan) for part in (prediction, new))
        return prediction, new

    def before(self, states: Tensor) -> Tensor:
        """The state that each row is given."""
        first = self.first.to(states)
        before = torch.cat([first.expand_as(states[..., :1, :]), states[..., :-1, :]], -2)
        return before if self.restarts is None else first.where(_for(self.restarts, states), before)

    def slopes(self, features: Rows, theta: Tensor) -> Rows:
        return self.slopes_of(features, theta, torch.arange(theta.shape[-1], device=theta.device))

    def slopes_of(self, features: Rows, theta: Tensor, index: Tensor) -> Rows:
        """The slopes of the moving predictions, output by output, through the earlier states as well."""
        rows = features.read()
        s, k = len(self.first), index.shape[-1]
        if s:
            _, states = self.filtered(rows, theta)
            self.guesses.accepted[_kind(states)] = states.where(states.isfinite(), self.first.to(states))
            rows = _beside(rows, self.before(states))
        columns = torch.cat([index, pad(index[..., :0], (0, s)) + self._state_columns(theta)], -1)
        at_once = max(1, 4 * working_numbers(theta.device) // (theta.numel() * (s + len(self._moving))))
        jacobians = torch.cat(
            [
                take(over_batch(self._jacobians, part, theta), columns[..., None, None, :])
                for part in rows.split(at_once, -2)
            ],
            -3,
        )
        of_prediction, of_state = jacobians.tensor_split([len(self._moving)], -2)
        slopes = of_prediction[..., :k]
        if s:
            unchanged = pad(torch.eye(s, dtype=theta.dtype, device=theta.device), (k, 0))
            of_state = self._paused(unchanged.flatten(), of_state.flatten(-2)).view_as(of_state)
            of_states = linear_recursion(self._linked(of_state[..., k:]), of_state[..., :k])
            through = self._linked(of_prediction[..., k:])
            slopes = slopes + small_product(through, pad(of_states, (0, 0, 0, 0, 1, -1)))
        return Rows((slopes.transpose(-3, -1).flatten(-2).mT,))

    def columns_used(self, features: Rows, theta: Tensor) -> Tensor:
        """Which features move a prediction or a state at θ."""
        rows = features.read()
        before = self.before(self.filtered(rows, theta)[1]).nan_to_num(0.0)
        with torch.enable_grad():
            rows = rows.expand(*before.shape[:-1], -1).clone().requires_grad_()
            found = torch.cat(self.step(rows, theta, before), -1)
            if not found.requires_grad:
                return torch.zeros_like(rows[..., 0, :], dtype=torch.bool)
            return row_jacobians(found, rows).ne(0).any(-2).any(-2)

    @property
    def _moving(self) -> list[int]:
        return self.loss.moving if isinstance(self.loss, Likelihood) else [0]

    def _state_columns(self, theta: Tensor) -> Tensor:
        return theta.shape[-1] + torch.arange(len(self.first), device=theta.device)

    def _jacobians(self, rows: Tensor, theta: Tensor) -> Tensor:
        """For each row, the slopes of the moving predictions and the new state, in θ and the state before."""
        s = len(self.first)
        outputs = [*self._moving, *range(-s, 0)]

        def one_row(features: Tensor, theta: Tensor, state: Tensor) -> Tensor:
            return self.function(torch.cat([features, state])[None], theta)[0, outputs]

        slopes: Callable[..., tuple[Tensor, Tensor]] = vmap(jacrev(one_row, (1, 2)), (0, None, 0))
        features, states = rows.tensor_split([rows.shape[1] - s], 1)
        return torch.cat(slopes(features, theta, states), -1)

    def _swept(self, features: Tensor, theta: Tensor, states: Tensor, sweeps: int) -> Tensor:
        """The `states` after so many plain steps of all rows. These cannot overshoot, as Newton's may."""
        for _ in range(sweeps):
            before = self.before(states)
            states = self._paused(before, self.step(features, theta, before)[1])
        return states

    def _paused(self, before: Tensor, new: Tensor) -> Tensor:
        return new if self.pauses is None else before.where(_for(self.pauses, new), new)

    def _linked(self, slopes: Tensor) -> Tensor:
        """`slopes` (..., n, q, s) in the state before, as slopes in the state of the row before."""
        if self.restarts is None:
            return slopes
        return slopes.masked_fill(_for(self.restarts, slopes[..., 0]).unsqueeze(-1), 0.0)


def _beside(features: Tensor, states: Tensor) -> Tensor:
    if not states.shape[-1]:
        return features
    return torch.cat([features.expand(*states.shape[:-1], -1), states], -1)


def _for(mask: Tensor, values: Tensor) -> Tensor:
    """The `mask` as a column for `values` (..., n, q). A search for a start takes only the first n rows."""
    return mask[: values.shape[-2], None].to(values.device)


def _exact_so_far(states: Tensor, new: Tensor) -> Tensor:
    """(..., n): whether each row up to this one has the state that follows from the row before."""
    size = new.abs().cummax(-2).values
    agrees = (((new - states).abs() <= SETTLED * size + TINY) & new.isfinite()).all(-1)
    return (~agrees).cumsum(-1) == 0


def _newton_step(states: Tensor, new: Tensor, factors: Tensor, first: Tensor) -> Tensor:
    """Better `states`. Where the function is undefined at a guess, that row starts again from `first`."""
    is_defined = new.isfinite()
    gap = new.where(is_defined, first) - states
    factors = factors.nan_to_num(0.0, 0.0, 0.0) * is_defined.unsqueeze(-1)
    better = states + linear_recursion(factors, gap.unsqueeze(-1)).squeeze(-1)
    return better.where(better.isfinite(), first)
