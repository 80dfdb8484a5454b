"""`two_step`: the engine for tensors."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchsparse_ts.core.drift import UserDrift
from torchsparse_ts.core.family import family_of
from torchsparse_ts.core.terms import Terms
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.estimation.designs import design_of
from torchsparse_ts.estimation.engine import fit_design
from torchsparse_ts.estimation.means.own_drift import with_form
from torchsparse_ts.estimation.means.parameters import as_drift
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.tensor_score import as_data
from torchsparse_ts.linalg.autograd import with_autograd
from torchsparse_ts.linalg.checks import broadcast, common_float, converted, unexpanded
from torchsparse_ts.linalg.rows import Rows


@with_autograd
def two_step(
    features: Tensor,
    response: Tensor,
    drift: Any = None,
    theta_init: Any = None,
    positive: bool = False,
    *,
    lam: Any = "auto",
    threshold: Any = "auto",
    variance: Any = "auto",
    h_init: Any = None,
    keep: Any = None,
    self_weight: Any = False,
    cov_type: str = "hc3",
    solver: str = "auto",
    folds: int = 5,
    generator: torch.Generator | None = None,
    bounds: Any = None,
    select: str = "auto",
    state_init: Any = None,
    loss: Any = None,
) -> DesignFit:
    """Select terms with the Dantzig selector, then refit them with weights 1/σ² (sections 2 and 3.1).

    Parameters
    ----------
    features : Tensor (..., n, d)
    response : Tensor (..., n)
        Leading dimensions broadcast and are fitted as one batch. The work is done in float64. For a drift
        that returns [n, k] it is (..., n, k), and errors are clustered by row.
    drift : None, "exponential", "logistic", callable or torch.nn.Module
        The conditional mean. None is linear. The ready drifts have an intercept; your own,
        `drift(features[n, d], theta[p]) -> [n]`, has only the one that you write. It may return a law, a
        `torch.distributions.Distribution`, in place of the mean.
    theta_init : Tensor (..., p) or dict of tensors, optional
        By default, one zero per feature. With a dict, the drift is given a dict.
    positive : bool
        Allow no negative coefficient.
    lam : "auto", "cv", float or list of floats
        A number bounds the score of standardised columns. "cv" and a list choose by cross-validation.
    threshold : "auto" or float
        A number selects the first-step coefficients above it; "auto" prunes by t-statistics.
    variance : str, callable or KernelVariance
        "auto", "constant", "mean", "quadratic", "linear", "sparse", "kernel", or `variance(features, h)`.
    h_init : Tensor or dict of tensors, optional
        The start of a variance function's h.
    keep : positions or names, optional
        Terms that are never penalised or dropped.
    self_weight : bool or callable
        Weight down rows with extreme features (Remark 3.15), or give `self_weight(features) -> [n]`.
    cov_type : {"hc3", "hac"}
        "hac" allows for serially dependent errors, in selection as well.
    solver : {"auto", "admm", "pivot"}
    folds : int
    generator : torch.Generator, optional
        Makes the folds random instead of consecutive.
    bounds : dict, optional
        From names or positions of your drift's parameters to (lower, upper), where None is no bound.
    select : {"auto", "parameters", "inputs"}
        "inputs" keeps or drops all the parameters of a feature together. "auto" does so for a neural network.
    state_init : number, array or dict of them, optional
        The state before the first row. Your drift is then `drift(features, theta, state) -> (mean or law,
        state)`, where each row is given the state that the row before returned.
    loss : callable, optional
        `loss(response, prediction)` for each row, such as `Quantile(0.9)`, in place of least squares.

    Returns
    -------
    DesignFit
        A problem with non-finite data has NaN results and `converged` false.
    """
    options = Options(
        drift,
        theta_init,
        lam,
        threshold,
        variance,
        h_init,
        keep,
        self_weight,
        cov_type,
        solver,
        folds,
        generator,
        bounds,
        select,
        state_init,
        loss,
    )
    features, response = common_float(features=features, response=response)
    features, response = as_data(features, response, _outputs(features, options))
    rows = Rows((converted(unexpanded(features, own_dims=2), features.device, torch.float64),))
    batch = broadcast(features.shape[:-2], response.shape[:-1])
    columns = Terms.of([f"x{j}" for j in range(rows.n_columns)], positive=positive, device=features.device)
    design = design_of(rows, response.double().expand(*batch, -1), columns, options)
    family = family_of(design.response, design.drift, positive=bool(design.terms.positive.any()))
    return replace(fit_design(design, family, options), dtype=response.dtype)


def _outputs(features: Tensor, options: Options) -> int:
    """How many responses a row has, by what the drift returns."""
    if not callable(options.drift) or features.ndim < 2 or not features.numel():
        return 1
    sample = features[..., :2, :].double()
    drift, theta, _ = as_drift(options.drift, options.theta_init, sample)
    assert isinstance(drift, UserDrift)
    drift = with_form(drift, Rows((sample,)), theta, options.state_init)
    return drift.outputs * drift.loss.responses
