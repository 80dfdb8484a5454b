"""The design of a mean in the lags of one series or of a panel."""

from dataclasses import replace

import torch
from torch import Tensor

from torchsparse_ts.blocks.features import Blocks
from torchsparse_ts.blocks.past import Past
from torchsparse_ts.core.design import Design
from torchsparse_ts.core.run import Run, frequency_of, held
from torchsparse_ts.estimation.designs import design_of
from torchsparse_ts.estimation.laws.recursion import Recursion
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.linalg.checks import require_positive_integers

# A bounded intercept keeps columns from being centred. This many standard deviations from zero, rounding
# would drown them, so the bound is lifted.
FAR_FROM_ZERO = 1e3


def lag_design(
    blocks: Blocks, run: Run, max_lag: int, options: Options, links: Tensor | None = None
) -> Design:
    """The regression of each series on the `blocks`, by the `links` (target, source) that are allowed.

    If no term may be negative, nor may the intercept.
    """
    frequency = frequency_of(run.usable(max_lag))
    filled = run.filled()
    past = Past.of(filled, max_lag)
    terms = blocks.terms(past)
    design = design_of(
        blocks.features(past),
        held(run.values)[max_lag:].T.squeeze(0).contiguous(),
        terms if links is None else terms.allowing(links),
        options,
        positive_intercept=bool(terms.positive.all()) and not _is_far_from_zero(filled.values),
        frequency=frequency,
        gaps=blocks.features(Past.of(run, max_lag)) if run.has_gaps else None,
        has_feedback=True,
    )
    if isinstance(design.drift, Recursion):
        return replace(design, drift=along_run(design.drift, run, max_lag))
    return design


def along_run(drift: Recursion, run: Run, max_lag: int) -> Recursion:
    """The `drift` with a state that starts anew in each run, and waits while there is no news.

    A row has no news if the value before it is missing, or one of its covariates.
    """
    pauses = run.values[max_lag - 1 : -1].isnan().any(1) | run.covariates[max_lag:].isnan().any(1)
    return drift.along(run.age[max_lag:] <= max_lag, pauses if pauses.any() else None)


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
