"""The user's choices of how to fit, checked once."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.core.terms import Terms
from torchsparse_ts.estimation.linearised import Regression
from torchsparse_ts.estimation.sandwich import COV_TYPES
from torchsparse_ts.solvers.dantzig import METHODS

SELECTS = ("auto", "parameters", "inputs")


@dataclass(frozen=True)
class Options:
    """`ts.two_step` describes each field but the last four.

    `revise` gives the final support, from the weighted regression on the selected and kept terms.
    `device` is where an estimator was told to work, if it was. A drift `for_diffusion` may ask for `dt`.
    A selection that `starts_full` takes its first λ from the residuals of all terms, not of the kept ones.
    """

    drift: Any = None
    theta_init: Any = None
    lam: Any = "auto"
    threshold: Any = "auto"
    variance: Any = "auto"
    h_init: Any = None
    keep: Any = None
    self_weight: Any = False
    cov_type: str = "hc3"
    solver: str = "auto"
    folds: int = 5
    generator: torch.Generator | None = None
    bounds: Any = None
    select: str = "auto"
    state_init: Any = None
    loss: Any = None
    revise: Callable[[Regression, Terms], Tensor] | None = None
    device: str | torch.device | None = None
    for_diffusion: bool = False
    starts_full: bool = False

    def __post_init__(self) -> None:
        """Refuse settings that mean nothing, alone or together."""
        if not (self.lam in ("auto", "cv") if isinstance(self.lam, str) else _non_negative(self.lam)):
            raise ValueError(f"lam must be 'auto', 'cv', a number ≥ 0 or a list of them; got {self.lam!r}.")
        if not (
            self.threshold == "auto" or (isinstance(self.threshold, Real) and _non_negative(self.threshold))
        ):
            raise ValueError(f"threshold must be 'auto' or a number ≥ 0; got {self.threshold!r}.")
        for name, choices in {"solver": METHODS, "cov_type": COV_TYPES, "select": SELECTS}.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}; got {getattr(self, name)!r}.")
        if not callable(self.drift) and (self.bounds is not None or self.select == "inputs"):
            raise ValueError("bounds and select='inputs' are for the parameters of a drift of your own.")
        if not callable(self.drift) and self.state_init is not None:
            raise ValueError("state_init is for a drift of your own, which takes and returns a state.")
        if not isinstance(self.folds, Integral) or self.folds < 2:
            raise ValueError(f"folds must be an integer ≥ 2; got {self.folds!r}.")

    @property
    def lam_rule(self) -> str:
        return self.lam if isinstance(self.lam, str) else "given" if len(self.grid) == 1 else "cv"

    @property
    def is_automatic(self) -> bool:
        return self.lam_rule == self.threshold == "auto"

    @property
    def is_law_of_a_step(self) -> bool:
        """Whether the drift asks for the length `dt` of a diffusion's step, and so gives that step's law."""
        if not (self.for_diffusion and callable(self.drift)):
            return False
        function = self.drift.forward if isinstance(self.drift, torch.nn.Module) else self.drift
        dt = signature(function).parameters.get("dt")
        return dt is not None and dt.default is dt.empty

    @property
    def grid(self) -> list[float]:
        return [] if isinstance(self.lam, str) else sorted(_numbers(self.lam), reverse=True)


def _numbers(values: Any) -> list[float]:
    return np.ravel(values.tolist() if isinstance(values, Tensor) else values).tolist()


def _non_negative(values: Any) -> bool:
    numbers = _numbers(values)
    return bool(numbers) and all(isinstance(value, Real) and 0 <= float(value) < np.inf for value in numbers)
