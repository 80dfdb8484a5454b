"""Granger tests: whether all the terms of one series together add to the fit of another."""

from dataclasses import replace

import torch
from torch import Tensor

from torchsparse_ts.core.run import Run
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.estimation.newton import ROUGH, descended
from torchsparse_ts.estimation.objectives.score import scores_of
from torchsparse_ts.linalg.autograd import with_autograd
from torchsparse_ts.links.factors import HiddenFactors
from torchsparse_ts.links.panel import Panel


@with_autograd
def granger_tests(fit: DesignFit, run: Run, memory: int, factors: HiddenFactors) -> Tensor:
    """F and its two degrees of freedom (target, source, 3), for a `fit` to a `run` with this `memory`."""
    panel = Panel.of(fit, run, memory, factors)
    groups = fit.terms.by_source(len(run.series))
    tests = panel.source_tests(groups)
    if fit.terms.selects_inputs:
        tests = _with_inputs_refitted(tests, fit.to(fit.work_device), panel, groups)
    tests[..., 0] /= fit.widening**2
    return tests


def _with_inputs_refitted(tests: Tensor, fit: DesignFit, panel: Panel, groups: Tensor) -> Tensor:
    """The `tests` of a network, whose slopes say little of the inputs that saturate its units.

    The network is refitted without each selected input. What that refit loses is the one column under test,
    and it counts for as many degrees of freedom as the input has parameters.
    """
    score = scores_of(fit.design)[0].weighted(fit.variance**fit.power, fit.theta)
    n = panel.responses.shape[1]

    def residual(terms: Tensor) -> Tensor:
        theta = descended(score, fit.theta * terms, terms, tolerance=ROUGH).theta
        model = score.linearised(theta)
        return (model.response - model.slopes.times(theta))[:, :n]

    full = residual(fit.active)
    nothing = torch.zeros_like(fit.active[:, :1])
    for source, group in enumerate(groups.to(full.device)):
        dropped = fit.active & torch.isin(torch.arange(len(fit.terms), device=full.device), group)
        count = dropped.sum(1).cpu()
        if count.any():
            reduced = residual(fit.active & ~dropped)
            lost = (reduced - full).unsqueeze(1)
            alone = replace(panel, responses=reduced, columns=lost, selected=nothing, own=nothing)
            statistic, _, freedom = alone.term_tests(~nothing).T
            tests[count > 0, source] = torch.stack([statistic / count, count, freedom], 1)[count > 0]
    return tests
