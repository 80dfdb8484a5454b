"""The engine's results and a background, as they are stored."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from torchsparse_ts.design.background.parts import Background, Season, Shift, Trend
from torchsparse_ts.estimation.design import Design
from torchsparse_ts.estimation.family import Family
from torchsparse_ts.estimation.fit import Fit
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.variances.by_output import ByOutput
from torchsparse_ts.estimation.variances.choice import RISING, SPARSE, BestOfTwo, as_variance_model
from torchsparse_ts.forecast.paths import is_plain

# The names in the file, and those of `Fit`.
FIELDS = {
    "coefficients": "theta",
    "errors": "theta_stderr",
    "support": "active",
    "first step": "dantzig_theta",
    "first step's bound": "bound",
    "variances": "variance",
    "variance parameters": "h",
    "power of the weights": "power",
    "converged": "steps_converged",
    "error type": "cov_type",
    "widening": "widening",
}
PARTS: dict[str, Any] = {"season": Season, "trend": Trend, "shift": Shift}
CHECKED_ROWS = 100


def stored_fit(fit: Fit) -> dict[str, Any]:
    fit = fit.joint or fit
    return {name: getattr(fit, field) for name, field in FIELDS.items()} | {
        "variance model": fit.variance_name,
        "rows": fit.design.frequency,
        "device": fit.workplace and str(fit.workplace),
        "some means": _some_means(fit),
    }


def recalling(stored: dict[str, Any]) -> Callable[[Design, Family, Options], Fit]:
    """A stand-in for `fitted` that gives the stored results."""

    def recalled(design: Design, family: Family, options: Options) -> Fit:
        model = as_variance_model(options.variance, options.h_init, design, family)
        if isinstance(model, BestOfTwo):
            model = {each.name: each for each in (RISING, SPARSE, model)}[stored["variance model"]]
        fit = Fit(
            replace(design, frequency=stored["rows"]),
            family,
            options.solver,
            variance_model=ByOutput(model, design.drift.outputs) if design.drift.outputs > 1 else model,
            workplace=stored["device"] and torch.device(stored["device"]),
            **{field: stored[name] for name, field in FIELDS.items()},
        )
        if fit.theta.shape[-1] != len(design.terms) or not _agrees(fit, stored["some means"]):
            raise ValueError("The drift or basis is not the one that was fitted: it gives other means.")
        return fit

    return recalled


def stored_background(found: Background) -> dict[str, Any]:
    names = {kind: name for name, kind in PARTS.items()}
    parts = [[names[type(part)], asdict(part), targets] for part, targets in found.parts.items()]
    return {"parts": parts, "factor weights": found.loadings, "run levels": found.run_levels}


def restored_background(stored: dict[str, Any]) -> Background:
    parts = {PARTS[name](**fields): targets for name, fields, targets in stored["parts"]}
    return Background(parts, stored["factor weights"], stored["run levels"])


def _agrees(fit: Fit, means: Tensor) -> bool:
    tolerance = 1e-6 * float(means.nan_to_num(0.0).abs().max())
    return is_plain(fit) or _some_means(fit).allclose(means, 0, tolerance, equal_nan=True)


def _some_means(fit: Fit) -> Tensor:
    means = fit.design.mean(fit.design.features, fit.theta)
    return means[..., :: 1 + means.shape[-1] // CHECKED_ROWS].contiguous()
