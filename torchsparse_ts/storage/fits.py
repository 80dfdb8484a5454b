"""The engine's results and a background, as they are stored."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchsparse_ts.core.design import Design
from torchsparse_ts.core.family import Binary, Counts, Family, Gaussian, Mixed
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.estimation.law_fit import LawFit, fit_class
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.variances.by_output import ByOutput
from torchsparse_ts.estimation.variances.choice import RISING, SPARSE, BestOfTwo, as_variance_model
from torchsparse_ts.fitting.engine import Engine
from torchsparse_ts.forecast.paths import is_plain
from torchsparse_ts.storage import format_1

Stored = dict[str, Any]
CHECKED_ROWS = 100


def stored_fit(fit: DesignFit) -> Stored:
    """All that the engine found, under the names that the file format gives it."""
    whole = fit.joint or fit
    return {
        "coefficients": whole.theta,
        "errors": whole.theta_stderr,
        "support": whole.active,
        "first step": whole.dantzig_theta,
        "first step's bound": whole.bound,
        "variances": whole.variance,
        "variance parameters": whole.h,
        "power of the weights": whole.power,
        "converged": whole.steps_converged,
        "error type": whole.cov_type,
        "widening": whole.widening,
        "family": _stored_family(whole.family),
        "family has origin": whole.family.has_origin,
        "least mean": fit.least_mean,
        "variance model": whole.variance_name,
        "rows": whole.design.frequency,
        "device": whole.workplace and str(whole.workplace),
        "some means": _sampled_means(whole),
    }


def recalling(stored: Stored) -> Engine:
    """A stand-in for `fitted` that gives the stored results."""

    def recalled(design: Design, family: Family, options: Options) -> DesignFit:
        """The stored fit, on this `design`. It is refused if it does not give the stored means."""
        family = restored_family(stored["family"], design) if "family" in stored else family
        if isinstance(family, Counts | Mixed):
            family = replace(family, has_origin=stored.get("family has origin", True))
        variance = "constant" if stored["variance model"] == "constant" else options.variance
        model = as_variance_model(variance, options.h_init, design, family)
        if isinstance(model, BestOfTwo):
            model = {each.name: each for each in (RISING, SPARSE, model)}[stored["variance model"]]
        fit = fit_class(design)(
            design=replace(design, frequency=stored["rows"]),
            family=family,
            solver=options.solver,
            cov_type=stored["error type"],
            variance_model=ByOutput(model, design.drift.outputs) if design.drift.outputs > 1 else model,
            workplace=stored["device"] and torch.device(stored["device"]),
            theta=stored["coefficients"],
            theta_stderr=stored["errors"],
            active=stored["support"],
            dantzig_theta=stored["first step"],
            bound=stored["first step's bound"],
            variance=stored["variances"],
            h=stored["variance parameters"],
            power=stored["power of the weights"],
            steps_converged=stored["converged"],
            widening=stored["widening"],
        )
        if fit.theta.shape[-1] != len(design.terms) or not _agrees(fit, stored["some means"]):
            raise ValueError(
                "The drift, basis or block is not the one that was fitted: it gives other means."
            )
        return fit

    return recalled


def floored(fit: DesignFit, stored: Stored) -> DesignFit:
    """The `fit` with the least mean that it had when it was saved."""
    if "least mean" in stored:
        return replace(fit, floor=stored["least mean"])
    if fit.design.drift.lower == 0 or not isinstance(fit.family, Counts | Mixed):
        return fit
    floor = format_1.least_count(fit.design.response, fit.fitted.mean, fit.design.frequency)
    return replace(
        fit, floor=floor.where(fit.family.counts, -torch.inf) if isinstance(fit.family, Mixed) else floor
    )


def restored_family(stored: str | Tensor, design: Design) -> Family:
    measured = Gaussian(design.drift.lower, design.drift.upper)
    if isinstance(stored, Tensor):
        return Mixed(stored, measured)
    return {"counts": Counts(), "binary": Binary(), "measurements": measured, "rates": Gaussian(0.0)}[stored]


def _stored_family(family: Family) -> str | Tensor:
    if isinstance(family, Mixed):
        return family.counts
    if isinstance(family, Gaussian):
        return "rates" if family == Gaussian(0.0) else "measurements"
    return "counts" if isinstance(family, Counts) else "binary"


def _agrees(fit: DesignFit, means: Tensor) -> bool:
    tolerance = 1e-6 * float(means.nan_to_num(0.0).abs().max())
    return is_plain(fit) or _sampled_means(fit).allclose(means, 0, tolerance, equal_nan=True)


def _sampled_means(fit: DesignFit) -> Tensor:
    means = fit.design.mean(fit.design.features, fit.theta)
    if isinstance(fit, LawFit):  # Its mean may be zero whatever the law.
        means = fit.law.value(fit.design.response, fit.prediction)
    return means[..., :: 1 + means.shape[-1] // CHECKED_ROWS].contiguous()
