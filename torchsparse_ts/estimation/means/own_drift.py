"""The terms of a user's drift: their names, their bounds, their groups, and the background that is added."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.core.design import Bounds
from torchsparse_ts.core.drift import UserDrift
from torchsparse_ts.core.terms import Group, Terms
from torchsparse_ts.estimation.laws.recursion import Recursion
from torchsparse_ts.estimation.means.drift_check import blended, check_drift
from torchsparse_ts.estimation.means.parameters import as_drift
from torchsparse_ts.estimation.means.plain_autograd import PlainAutograd
from torchsparse_ts.estimation.means.steps import recursion_of, undefined_at_zero
from torchsparse_ts.estimation.means.structure import (
    ROWS,
    feature_of_each,
    is_linear_in_theta,
    output_of_each,
)
from torchsparse_ts.estimation.means.vector import Stacked, with_outputs
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.linalg.rows import Rows


@dataclass(frozen=True)
class WithBackground:
    """The user's `function` of the first features and parameters, plus a linear term in each later feature.

    Each of the `outputs` has such terms of its own.
    """

    function: Callable[[Tensor, Tensor], Tensor]
    n_background: int
    outputs: int

    def __call__(self, features: Tensor, theta: Tensor) -> Tensor:
        n_added = self.outputs * self.n_background
        mean = self.function(features[:, : -self.n_background], theta[:-n_added])
        added = features[:, -self.n_background :] @ theta[-n_added:].view(self.outputs, -1).T
        return mean + added.view_as(mean)


def own_drift(
    features: Rows, columns: Terms, options: Options
) -> tuple[UserDrift, Tensor, Terms, Bounds | None]:
    """The drift, its start, its terms and their bounds. It sees no column of the background."""
    is_background = columns.group == Group.BACKGROUND
    background = columns[is_background]
    columns = columns[~is_background]
    seen = features.map(lambda chunk: chunk[..., : len(columns)]) if len(background) else features
    drift, theta, names = as_drift(options.drift, options.theta_init, seen.first)
    assert isinstance(drift, UserDrift)
    if options.is_law_of_a_step:
        drift = UserDrift(partial(_with_length_apart, drift.function))
    drift = with_form(drift, seen, theta, options.state_init)
    try:
        drift = _checked(drift, seen, theta)
    except ValueError:
        drift = _checked(replace(drift, function=PlainAutograd(drift.function)), seen, theta)
    function = _of_rows(drift)

    if names or options.theta_init is not None or drift.outputs > 1:
        names = names or [f"theta[{j}]" for j in range(theta.shape[-1])]
        terms = Terms.of(names, positive=bool(columns.positive.all()), device=theta.device)
    else:  # One parameter for each feature takes that feature's name.
        terms = replace(columns, group=np.full(len(columns), Group.OTHER), lag=0 * columns.lag)

    rows = seen.read(slice(None, None, max(1, seen.n_rows // ROWS)))
    sample = rows[(0,) * (rows.ndim - 2)].nan_to_num(1.0), theta[(0,) * (theta.ndim - 1)]
    is_curved = (
        isinstance(drift, Recursion) or bool(drift.thresholds) or not is_linear_in_theta(function, *sample)
    )
    if isinstance(drift, Stacked):
        if options.select == "inputs":
            raise ValueError(
                "select='inputs' needs a drift with one output. On a panel, each series gets its own copy."
            )
        drift = replace(drift, output=None if drift.thresholds else output_of_each(drift.function, *sample))
    elif options.select == "inputs" or (
        options.select == "auto" and is_curved and isinstance(options.drift, torch.nn.Module)
    ):
        terms = _by_feature(terms, columns, feature_of_each(function, *sample, columns.source), options)
    terms = _keeping(terms, columns, options.keep)
    is_threshold = torch.as_tensor(np.isin(range(len(terms)), drift.thresholds), device=theta.device)
    terms = replace(terms, kept=terms.kept | is_threshold)
    drift = replace(drift, is_curved=is_curved)
    if isinstance(drift, Recursion):
        terms = replace(terms, kept=terms.kept | undefined_at_zero(drift, seen, theta))

    bounds = None if options.bounds is None else _bounds(options.bounds, terms, theta)
    if bounds is not None:
        lower, upper = bounds
        # To drop a term is to set it to zero, which its bounds may rule out.
        kept = terms.kept | (lower > 0) | (upper < 0)
        terms = replace(terms, kept=kept, positive=terms.positive | (lower == 0) & ~kept)
    if not len(background):
        return drift, theta, terms, bounds
    return _with_background(drift, theta, terms, bounds, background.to(theta.device))


def with_form(drift: UserDrift, features: Rows, theta: Tensor, state_init: Any) -> UserDrift:
    """The kind of drift that suits what the function returns: a mean, several means, a law or a state."""
    return recursion_of(drift.function, features, theta, state_init) or with_outputs(drift, features, theta)


def _of_rows(drift: UserDrift) -> Callable[[Tensor, Tensor], Tensor]:
    """The drift's function of independent rows and θ."""
    return drift.at_first_state if isinstance(drift, Recursion) else drift.function


def _checked(drift: UserDrift, features: Rows, theta: Tensor) -> UserDrift:
    """The `drift` with its thresholds, if it passes the checks."""
    has_one_output = type(drift) is UserDrift
    function = drift.function if has_one_output else partial(blended, _of_rows(drift))
    return replace(drift, thresholds=tuple(check_drift(UserDrift(function), features, theta)))


def _with_length_apart(function: Callable[..., Any], features: Tensor, theta: Tensor) -> Any:
    return function(features[:, :-1], theta, features[:, -1])


def _with_background(
    drift: UserDrift, theta: Tensor, terms: Terms, bounds: Bounds | None, background: Terms
) -> tuple[UserDrift, Tensor, Terms, Bounds | None]:
    """The drift plus a linear sum of the `background`'s columns, with its start, terms and bounds."""
    count = len(background)
    drift = replace(drift, function=WithBackground(drift.function, count, drift.outputs))
    if isinstance(drift, Stacked):
        kept = background.kept.expand(drift.outputs, -1).flatten()
        background = replace(
            Terms.of([*background.name] * drift.outputs, Group.BACKGROUND, device=theta.device), kept=kept
        )
        if drift.output is not None:
            drift = replace(drift, output=np.append(drift.output, np.arange(drift.outputs).repeat(count)))
    more = 0, len(background)
    if bounds is not None:
        bounds = pad(bounds[0], more, value=-torch.inf), pad(bounds[1], more, value=torch.inf)
    return drift, pad(theta, more), terms + background, bounds


def _by_feature(terms: Terms, columns: Terms, feature: np.ndarray, options: Options) -> Terms:
    """The parameters of each feature as a group, and the rest kept."""
    owned = feature >= 0
    if options.select == "auto" and not (
        options.is_automatic and np.bincount(feature[owned]).max(initial=0) > 1
    ):
        return terms
    if not options.is_automatic:
        raise ValueError(
            "select='inputs' chooses its own λ and threshold; leave lam and threshold as they are."
        )
    if not owned.any():
        raise ValueError(
            "select='inputs' needs parameters that belong to one feature, as a first layer's do."
        )
    sources = terms.sources.copy()
    sources[owned] = columns.sources[feature[owned]]
    return replace(
        terms, feature=feature, sources=sources, kept=torch.as_tensor(~owned, device=terms.kept.device)
    )


def _keeping(terms: Terms, columns: Terms, keep: Any) -> Terms:
    """Where whole features are selected, `keep` may name a feature, and keeps the group of any parameter."""
    if not terms.selects_inputs or keep is None:
        return terms.keeping(keep)
    if not (isinstance(keep, str) and keep == "own"):
        keep = [
            member
            for name in np.ravel(np.array(keep, dtype=object))
            for member in (
                terms.name[terms.feature == list(columns.name).index(name)]
                if name in columns.name
                else [name]
            )
        ]
    kept = terms.keeping(keep).kept
    return replace(terms, kept=kept | (kept.double() @ terms.groups.double() > 0))


def _bounds(given: Any, terms: Terms, theta: Tensor) -> Bounds:
    """The lower and upper bound of every term, from the user's dict."""
    if not isinstance(given, Mapping):
        raise ValueError(f"bounds must be a dict such as {{'K': (0, None)}}; got {given!r}.")
    lower = np.full(len(terms), -np.inf)
    upper = np.full(len(terms), np.inf)
    for name, pair in given.items():
        if np.shape(pair) != (2,):
            raise ValueError(f"The bounds of {name!r} must be a pair (lower, upper); got {pair!r}.")
        at = terms.positions(name, "bounds")
        lower[at] = -np.inf if pair[0] is None else pair[0]
        upper[at] = np.inf if pair[1] is None else pair[1]
        if not (lower[at] < upper[at]).all():
            raise ValueError(f"The lower bound of {name!r} must be below its upper one; got {pair!r}.")
    bounds = theta.new_tensor(lower), theta.new_tensor(upper)
    outside = ((theta < bounds[0]) | (theta > bounds[1])).reshape(-1, len(terms)).any(0)
    if outside.any():
        raise ValueError(
            f"{terms.name[int(outside.char().argmax())]} starts outside its bounds. Start it within them."
        )
    return bounds
