"""The design of a mean in the lags of one series or of a panel."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchsparse_ts.blocks.features import Blocks
from torchsparse_ts.blocks.linear_lags import LinearLags
from torchsparse_ts.blocks.past import Past
from torchsparse_ts.core.design import Design
from torchsparse_ts.core.run import Run, frequency_of, held
from torchsparse_ts.core.terms import Terms
from torchsparse_ts.estimation.designs import design_of
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.linalg.checks import require_positive_integers
from torchsparse_ts.linalg.rows import Rows

# A bounded intercept keeps columns from being centred. This many standard deviations from zero, rounding
# would drown them, so the bound is lifted.
FAR_FROM_ZERO = 1e3


def lag_design(blocks: Blocks, run: Run, max_lag: int, options: Options) -> Design:
    """The regression of each series on the `blocks`. If no term may be negative, nor may the intercept."""
    frequency = frequency_of(run.usable(max_lag))
    filled = run.filled()
    past = Past.of(filled, max_lag)
    terms = blocks.terms(past)
    return design_of(
        blocks.features(past),
        held(run.values)[max_lag:].T.squeeze(0).contiguous(),
        terms,
        options,
        positive_intercept=bool(terms.positive.all()) and not _is_far_from_zero(filled.values),
        frequency=frequency,
        gaps=blocks.features(Past.of(run, max_lag)) if run.has_gaps else None,
        has_feedback=True,
    )


@dataclass(frozen=True, eq=False)
class Lags:
    """The lags, the covariates and any factors, for callers that hold no `Blocks`."""

    max_lag: int
    basis: Any = None
    loadings: Tensor | None = None

    def design(self, run: Run, options: Options, positive: bool = False) -> Design:
        return lag_design(Blocks.of(run, LinearLags(positive), None, None), run, self.max_lag, options)

    def features(self, run: Run) -> Rows:
        return Blocks.of(run, LinearLags(), None, None).features(Past.of(run, self.max_lag))

    def after(self, windows: Tensor, covariates: Tensor) -> Rows:
        zero = windows.new_zeros(1, 1)
        terms = Terms.of([""] * covariates.shape[1])
        past = Past([""] * (windows.shape[1] // self.max_lag), terms, windows, covariates, zero, zero)
        return Blocks.of(past, LinearLags(), None, self.loadings).features(past)  # type: ignore[arg-type]

    def windows(self, run: Run) -> Tensor:
        return Past.of(run, self.max_lag).windows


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


def _is_far_from_zero(values: Tensor) -> bool:
    spread, mean = torch.std_mean(values, 0)
    return bool(((mean > FAR_FROM_ZERO * spread) & (spread > 0)).any())
