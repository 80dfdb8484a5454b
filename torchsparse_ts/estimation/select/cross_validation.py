"""The paper's choice of λ: the least squared error on held-out rows."""

from dataclasses import replace

import torch
from torch import Tensor

from torchsparse_ts.estimation.designs import WORKING_COLUMNS
from torchsparse_ts.estimation.objectives.score import WeightedScore
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.select.first_step import first_step
from torchsparse_ts.estimation.standardised import Standardised
from torchsparse_ts.linalg.checks import require_memory

# The spacing that best matches the paper's tables.
GRID_RATIO = 10 ** (4 / 9)
MAX_GRID_POINTS = 19  # down to 1e-8 of the λ at which nothing is selected
# The automatic grid goes on until this many λ in a row have not improved on the best.
PATIENCE = 2
MAX_FOLDS = 10_000


def fold_labels(frequency: Tensor, folds: int, generator: torch.Generator | None) -> Tensor:
    """Blocks of consecutive rows, which respect serial dependence; with a generator, random folds."""
    n = frequency.shape[-1]
    if folds > min(n, MAX_FOLDS):
        raise ValueError(f"folds must be at most {MAX_FOLDS:,}, and at most the {n:,} rows; got {folds:,}.")
    require_memory(WORKING_COLUMNS * folds * n, f"{folds:,} folds of {n:,} rows", frequency.device)
    order = torch.arange(n, device=frequency.device)
    if generator is not None:
        order = torch.randperm(n, generator=generator, device=generator.device).to(frequency.device)
    before = frequency[..., order].cumsum(-1) - frequency[..., order]
    labels = (before * folds / frequency.sum(-1, keepdim=True)).long().clamp_max(folds - 1)
    return labels[..., order.argsort()]


def cross_validate(
    score: WeightedScore,
    problem: Standardised,
    keep: Tensor,
    options: Options,
    theta: Tensor,
    labels: Tensor,
) -> Tensor:
    """The best λ (..., 1) of the user's grid, or of one that falls from the largest useful λ."""
    folds = torch.arange(int(labels.max()) + 1, device=labels.device).view(-1, *[1] * theta.ndim)
    held_out = (labels == folds) * score.frequency
    training = replace(score, frequency=score.frequency - held_out)
    theta = theta.expand(len(folds), *theta.shape)
    in_folds = Standardised.of(training.linearised(theta), keep, barred=problem.scale == 0)

    top = problem.b.abs().amax(-1, keepdim=True)
    lams = [torch.full_like(top, lam) for lam in options.grid] or [
        top / GRID_RATIO**k for k in range(MAX_GRID_POINTS)
    ]
    best = top
    least = torch.full_like(top, torch.inf)
    stale = torch.zeros_like(top)
    for lam in lams:
        searching = (stale < PATIENCE) | bool(options.grid)
        if not searching.any():
            break
        step = first_step(training, in_folds, torch.where(searching, lam, top), keep, theta, options.solver)
        errors = score.drift.loss.value(score.response, score.mean(step.theta)) * score.precision
        errors = (errors * held_out).where(held_out > 0, 0.0)
        error = errors.sum(-1, keepdim=True).masked_fill(~step.converged, torch.inf).sum(0)
        improved = searching & (error < least)
        best = torch.where(improved, lam, best)
        least = torch.where(improved, error, least)
        stale = (stale + 1).masked_fill(improved, 0)
    return best
