"""The result of a two-step fit, whatever its model."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.core.estimates import Estimates
from torchsparse_ts.core.terms import Terms
from torchsparse_ts.linalg.devices import nearest_present
from torchsparse_ts.linalg.rows import take

METHODS = ("double", "paper")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit:
    """A batch of two-step fits. Shapes below follow the leading dimensions of the data.

    Tables of any model are functions of this class. A subclass holds the data, and says how terms are
    refitted for their intervals.

    Attributes
    ----------
    coef, stderr, support : Tensor (..., p)
        The second step, its standard error, and the selected and kept terms. Zero off the support.
    intercept : Tensor (...)
        Zero for a drift of the user's own.
    dantzig_coef, dantzig_intercept : Tensor (..., p), (...)
        The first step.
    lam : Tensor (..., p)
        The bound on |ψₙ| that `dantzig_coef` meets, in the user's units. Zero for kept terms.
    h : Tensor (..., q)
        The parameters of the variance model.
    feasible : Tensor (...)
        Whether the first step meets its bound; for a linear drift, whether it is certified.
    converged : Tensor (...)
        Whether the second step is a root of its score as well.
    """

    advice: ClassVar[str] = (
        "With a nonlinear drift, try another theta_init, or keep the terms that it cannot do without; with a "
        "numeric lam, a larger one."
    )

    # These five count any intercept as a last term.
    theta: Tensor
    theta_stderr: Tensor
    active: Tensor
    dantzig_theta: Tensor
    bound: Tensor
    h: Tensor
    # The second step divided each row by the variance to this power.
    power: Tensor
    steps_converged: Tensor
    dtype: torch.dtype = torch.float64
    # Where inference runs, if the fit was made on a GPU and is stored on the CPU.
    workplace: torch.device | None = None

    @property
    def work_device(self) -> torch.device:
        """Where further work on the fit runs."""
        return nearest_present(self.workplace) if self.workplace else self.theta.device

    @property
    def terms(self) -> Terms:
        raise NotImplementedError

    @property
    def n_rows(self) -> Tensor:
        raise NotImplementedError

    @property
    def variance_name(self) -> str:
        raise NotImplementedError

    @property
    def errors(self) -> str:
        """The kind of standard errors, in words."""
        raise NotImplementedError

    def estimates(self, terms: Any = None, method: str = "double") -> Estimates:
        """The estimates and errors behind intervals and p-values, each (..., m).

        Parameters
        ----------
        terms : names, or integers (m,) or (..., m), optional
            Positions in `coef`, by default all. Position p is a ready drift's intercept.
        method : {"double", "paper"}
            "double" holds where selection misses a term: it is a regression on all columns, or double
            selection where they are too many. The paper's method trusts the support.
        """
        terms = range(self.coef.shape[-1]) if terms is None else terms
        if not isinstance(terms, Tensor) and np.asarray(terms).dtype.kind in "UO":
            terms = self.terms.positions(terms, "terms")
        index = torch.atleast_1d(torch.as_tensor(terms, dtype=torch.long, device=self.theta.device))
        if ((index < 0) | (index >= self.theta.shape[-1])).any():
            raise ValueError(f"terms must be positions from 0 to {self.theta.shape[-1] - 1}.")
        found = self.as_fitted(index) if is_papers(method) or not index.shape[-1] else self.refitted(index)
        return replace(found, freedom=self.freedom).to(self.dtype)

    @property
    def freedom(self) -> int | None:
        """The degrees of freedom of the estimates' t statistics, unless they are taken as normal."""
        return None

    def as_fitted(self, index: Tensor) -> Estimates:
        """The second step's own estimates of the terms at `index` (..., m)."""
        return Estimates(take(self.theta, index), take(self.theta_stderr, index))

    def refitted(self, index: Tensor) -> Estimates:
        """Of the terms at `index` (..., m), each from a refit that does not trust the support."""
        raise NotImplementedError

    def contrasts(self, weights: Any, method: str = "double") -> tuple[Tensor, Tensor]:
        """Estimates (..., q) of uᵀθ for each row u of `weights` (q, p or p + 1), and their covariance."""
        raise NotImplementedError

    def conf_int(
        self, alpha: float = 0.05, terms: Any = None, method: str = "double"
    ) -> tuple[Tensor, Tensor]:
        """Lower and upper bounds, each (..., m), at level 1 − alpha. See `estimates`."""
        return self.estimates(terms, method).conf_int(alpha)

    @property
    def has_intercept(self) -> bool:
        return True

    @property
    def batch(self) -> torch.Size:
        return self.theta.shape[:-1]

    @property
    def coef(self) -> Tensor:
        return self._slopes(self.theta).to(self.dtype)

    @property
    def stderr(self) -> Tensor:
        return self._slopes(self.theta_stderr).to(self.dtype)

    @property
    def support(self) -> Tensor:
        return self._slopes(self.active)

    @property
    def intercept(self) -> Tensor:
        return self._intercept(self.theta)

    @property
    def dantzig_coef(self) -> Tensor:
        return self._slopes(self.dantzig_theta).to(self.dtype)

    @property
    def dantzig_intercept(self) -> Tensor:
        return self._intercept(self.dantzig_theta)

    @property
    def lam(self) -> Tensor:
        return self._slopes(self.bound).to(self.dtype)

    @property
    def feasible(self) -> Tensor:
        return self.steps_converged[..., 0]

    @property
    def converged(self) -> Tensor:
        return self.steps_converged.all(-1)

    def __repr__(self) -> str:
        converged = f"{int(self.converged.sum())} of {self.converged.numel()}"
        return f"Fit(coef: {tuple(self.coef.shape)}, converged: {converged})"

    def _slopes(self, values: Tensor) -> Tensor:
        return values[..., :-1] if self.has_intercept else values

    def _intercept(self, theta: Tensor) -> Tensor:
        last = theta[..., -1].to(self.dtype)
        return last if self.has_intercept else torch.zeros_like(last)


def is_papers(method: str) -> bool:
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}; got {method!r}.")
    return method == "paper"
