"""Tests of a network's inputs. Where units saturate, a Wald test of those that matter most has no power."""

import torch
from torch import Tensor

from torchsparse_ts.core.design import Design
from torchsparse_ts.estimation.infer.double_selection import SecondStep, group_statistics
from torchsparse_ts.estimation.newton import ROUGH, descended
from torchsparse_ts.estimation.objectives.score import scores_of


def input_statistics(design: Design, fit: SecondStep, groups: Tensor) -> Tensor:
    """As `group_statistics`. For a group in the support, F is the real loss of deviance a term without it."""
    found = group_statistics(design, fit, groups)
    score = scores_of(design)[0].weighted(fit.weighting, fit.theta)
    full = descended(score, fit.theta, fit.active, tolerance=ROUGH)
    freedom = score.frequency.sum(-1, keepdim=True) - fit.active.sum(-1, keepdim=True)
    for number, group in enumerate(groups):
        dropped = fit.active & torch.isin(torch.arange(len(design.terms), device=group.device), group)
        count = dropped.sum(-1, keepdim=True)
        if count.any():
            reduced = descended(score, fit.theta * ~dropped, fit.active & ~dropped, tolerance=ROUGH)
            statistic = (reduced.deviance - full.deviance).clamp_min(0) / count
            tested = torch.cat([statistic, count, freedom], -1)
            found[..., number, :] = tested.where(count > 0, found[..., number, :])
    return found
