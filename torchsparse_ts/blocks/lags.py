"""A mean in the lags of one series or of a panel. Lag matrices are views."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.blocks.basis import expanded_terms, placed
from torchsparse_ts.blocks.factors import factor_terms
from torchsparse_ts.blocks.features import features_of
from torchsparse_ts.core.design import Design
from torchsparse_ts.core.run import Run, frequency_of, held
from torchsparse_ts.core.terms import Group, Terms
from torchsparse_ts.estimation.designs import design_of
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.linalg.checks import require_positive_integers
from torchsparse_ts.linalg.rows import Rows

# A bounded intercept keeps columns from being centred. This many standard deviations from zero, rounding
# would drown them, so the bound is lifted.
FAR_FROM_ZERO = 1e3


@dataclass(frozen=True, eq=False)
class Lags:
    """Features: lag 1 of every series, then lag 2 and so on, or `basis` of those; covariates; factors."""

    max_lag: int
    basis: Any = None
    loadings: Tensor | None = None

    def __post_init__(self) -> None:
        require_positive_integers(max_lag=self.max_lag)

    def for_run(self, run: Run, loadings: Tensor | None) -> "Lags":
        return replace(self, basis=placed(self.basis, run.values), loadings=loadings)

    def design(self, run: Run, options: Options, positive: bool = False) -> Design:
        """With `positive`, no lag may be negative; nor may the intercept, unless there are covariates."""
        frequency = frequency_of(run.usable(self.max_lag))
        gaps = self.features(run) if run.has_gaps else None
        response = held(run.values)[self.max_lag :].T.squeeze(0).contiguous()
        run, width = run.filled(), len(run.series)
        prefixes = [""] if width == 1 else [f"{name} " for name in run.series]
        names = [f"{prefix}lag {lag + 1}" for lag in range(self.max_lag) for prefix in prefixes]
        lag, source = np.divmod(np.arange(len(names)), width)
        terms = Terms.of(names, Group.LINK, source[:, None], lag + 1, positive)
        terms = expanded_terms(self._lags(self.windows(run)), self.basis, terms) + run.covariate_terms
        terms = (terms + factor_terms(self.loadings, self.max_lag, positive)).preferring_own(width)
        bounded = positive and bool(terms.positive.all()) and not _is_far_from_zero(run.values)
        return design_of(
            self.features(run),
            response,
            terms,
            options,
            positive_intercept=bounded,
            frequency=frequency,
            gaps=gaps,
            has_feedback=True,
        )

    def features(self, run: Run) -> Rows:
        """A row for each time that has a full history."""
        return self.after(self.windows(run), run.covariates[self.max_lag :])

    def after(self, windows: Tensor, covariates: Tensor) -> Rows:
        """The features that follow `windows` (n, max_lag × series), which run forward in time."""
        return features_of(self._lags(windows), self.basis, covariates, self.loadings)

    def windows(self, run: Run) -> Tensor:
        width = run.values.shape[1]
        return run.values.flatten()[:-width].unfold(0, self.max_lag * width, width)

    def _lags(self, windows: Tensor) -> Rows:
        return (
            Rows((windows,)) if self.max_lag == 1 else Rows((windows,), partial(_newest_first, self.max_lag))
        )


def lagged(x: Tensor, max_lag: int) -> tuple[Tensor, Tensor]:
    """Each value of a series beside the `max_lag` values before it, as views of `x`.

    A view cannot run backwards, so a row is in time order: its **last** column is lag 1.
    Flip a fit's coefficients, `fit.coef.flip(-1)`, to read them from lag 1 up.

    Parameters
    ----------
    x : Tensor (..., T)
    max_lag : int

    Returns
    -------
    features : Tensor (..., T − max_lag, max_lag)
    response : Tensor (..., T − max_lag)
    """
    x = torch.as_tensor(x, device=x.device if isinstance(x, Tensor) else "cpu")
    require_positive_integers(max_lag=max_lag)
    if x.ndim < 1 or x.shape[-1] <= max_lag:
        raise ValueError(f"The series must be longer than max_lag={max_lag}; got shape {tuple(x.shape)}.")
    return x[..., :-1].unfold(-1, max_lag, 1), x[..., max_lag:]


def _newest_first(max_lag: int, windows: Tensor) -> Tensor:
    order = torch.arange(windows.shape[1], device=windows.device).view(max_lag, -1).flip(0).flatten()
    return windows.T.index_select(0, order).T


def _is_far_from_zero(values: Tensor) -> bool:
    spread, mean = torch.std_mean(values, 0)
    return bool(((mean > FAR_FROM_ZERO * spread) & (spread > 0)).any())
