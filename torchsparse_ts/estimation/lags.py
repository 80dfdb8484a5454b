"""Lag matrices as views."""

import torch
from torch import Tensor

from torchsparse_ts.linalg.checks import require_positive_integers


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
