"""How shocks spread. Sparse coefficients alone would make weak responses exactly zero."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.blocks.background import columns_at
from torchsparse_ts.blocks.features import Blocks
from torchsparse_ts.blocks.linear_lags import LinearLags
from torchsparse_ts.blocks.past import Past
from torchsparse_ts.blocks.season import Periodic
from torchsparse_ts.core.design import Design
from torchsparse_ts.core.estimates import Estimates
from torchsparse_ts.core.run import MIN_ROWS, Run, frequency_of, held
from torchsparse_ts.core.terms import Group, Terms
from torchsparse_ts.core.within_runs import earlier_means
from torchsparse_ts.estimation.designs import design_of
from torchsparse_ts.estimation.linearised import Linearised
from torchsparse_ts.estimation.objectives.score import scores_of
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.forecast.lags import LagProcess
from torchsparse_ts.linalg.checks import require_memory
from torchsparse_ts.linalg.devices import CPU
from torchsparse_ts.linalg.rows import STORED_ELEMENTS

ROWS_PER_COLUMN = 8  # With so many, selecting controls would narrow an interval by at most 7%.


def projections(
    process: LagProcess, run: Run, shock: int, steps: int, cumulative: bool, options: Options
) -> Design:
    """Each series 0 to `steps` ahead, or its sum so far, on the `shock` now, which is term 0, and the past.

    `shock` counts the series, and then the covariates. With one more lag than the shock's own news needs, its
    scores are serially uncorrelated, and HC3 errors hold (Montiel Olea and Plagborg-Møller, 2021).
    """
    memory = process.memory
    count = len(run.series)
    n = len(run.values) - memory - steps
    if n < MIN_ROWS or (inside := run.age[memory + steps :] >= memory + steps).sum() < MIN_ROWS:
        raise ValueError(f"The data are too short to project {steps} steps ahead from {memory} lags.")
    require_memory(8 * n * count * (steps + 1), f"{steps + 1:,} projections of {count:,} series", CPU)
    impulse = torch.cat([run.values, run.covariates], 1)[:, shock, None]
    if held(impulse).diff(dim=0).count_nonzero() == 0:
        raise ValueError(
            f"{[*run.series, *run.covariate_terms.name][shock]} is constant, so it has no shocks."
        )
    now = slice(memory, memory + n)
    ahead, recorded = (values[memory:].unfold(0, n, 1) for values in (held(run.values), run.values))
    if cumulative:
        ahead = ahead.cumsum(0)
        recorded = recorded.cumsum(0)
    usable = inside & ~recorded.flatten(0, 1).isnan() & ~impulse[now, 0].isnan()
    run = run.filled()
    # A covariate cannot be its own control.
    run = replace(run, covariates=run.covariates * (torch.arange(run.covariates.shape[1]) != shock - count))
    controls = Blocks.of(run, LinearLags(), None, process.background.loadings)
    past = Past.of(run, memory)[:n]
    features = controls.features(past).map(
        lambda chunk, first: torch.cat([first, chunk], -1), held(impulse)[now]
    )
    described = Terms.of(["shock"], Group.DETERMINISTIC) + controls.terms(past)
    if process.background.run_levels:
        levels = earlier_means(run.values, run.run_index, 1.0)[now]
        features = features.map(lambda *parts: torch.cat(parts, -1), levels)
        described += Terms.of(run.series)
    is_kept = described.group == Group.DETERMINISTIC
    is_kept[1 + shock] |= shock < count
    terms = replace(
        Terms.of([""] * len(described)), kept=torch.from_numpy(is_kept), derived=described.derived
    )
    frequency = frequency_of(usable)
    return design_of(features, ahead.flatten(0, 1), terms, options, frequency=frequency, has_feedback=True)


def has_plenty_of_rows(design: Design) -> bool:
    """Whether the `projections` need no selection, and their columns fit in memory."""
    rows = design.frequency.sum(-1).min()
    p = len(design.terms)
    return bool(rows >= ROWS_PER_COLUMN * p) and design.features.n_rows * p <= STORED_ELEMENTS


def responses_on_all_columns(design: Design) -> Estimates:
    """Term 0 of the `projections`, (targets, 1), by least squares on all their columns.

    The targets share one regression of the shock on the past, whose residual is its news. A target with gaps
    is the slope on that news of what the past leaves of it, in the rows that it has (Robinson, 1988).
    """
    used = design.frequency.expand_as(design.response)
    columns = scores_of(design)[0].features
    fit = Linearised(columns, design.response, used.amax(0), used.new_ones(1)).regress(
        used.new_ones(len(design.terms), dtype=torch.bool)
    )
    slot = int((fit.index == 0).nonzero())
    pulls = fit.pulls.read()
    news = used * pulls[:, slot]
    weights = news / (news * pulls[:, slot]).sum(1, keepdim=True) * fit.inverse[slot, slot]
    # The correction for feedback of `FullRegression`, with its sums turned round to serve every target.
    memory = math.isqrt(len(pulls))
    sums = (fit.slopes.read() * (fit.model.weight * pulls[:, slot]).unsqueeze(1)).cumsum(0)
    later = sums[(torch.arange(len(pulls)) + memory).clamp_max(len(pulls) - 1)] - sums
    feedback = used * fit.model.weight * torch.linalg.vecdot(pulls, later)
    estimate = fit.coef[:, slot] + ((weights + feedback) * fit.residual).sum(1)
    return Estimates(estimate.unsqueeze(1), (weights * fit.left_out).norm(dim=1, keepdim=True))


def variance_shares(process: LagProcess, run: Run, steps: int) -> Tensor:
    """(target, source): the generalised decomposition of Pesaran and Shin, with rows scaled to sum to 1."""
    coef, covariance = _dense(process, run)
    count = len(covariance)
    size = covariance.diagonal().sqrt()
    impacts = [(covariance / size).nan_to_num(0.0)]
    for _ in range(steps - 1):
        recent = torch.cat(impacts[: -1 - process.memory : -1])
        impacts.append(coef[:, : len(recent)] @ recent)
    squares = sum((impact.square() for impact in impacts), torch.zeros(count, count).double())
    squares += (squares.sum(1) == 0).diag()  # Nothing else moves a constant series.
    return squares / squares.sum(1, keepdim=True)


def _dense(process: LagProcess, run: Run) -> tuple[Tensor, Tensor]:
    """A VAR (target, lags × source) and its noise: the fit, and a ridge of what it leaves on every lag.

    The penalty is terms² / rows, so a small system gets least squares, and a wide one stays near the fit.
    The VAR has the covariates and the seasons. It has no shift or trend that the fit found, since a crisis
    that passes for one is just what connectedness is to measure.
    """
    is_missing = torch.atleast_2d(process.fit.residuals()).T.isnan()
    used = ~is_missing.all(1)
    require_memory(4 * is_missing.numel() * process.memory, "A dense VAR", CPU)
    run = run.filled()
    past = Past.of(run, process.memory).lags
    coef = torch.from_numpy(process.feedback()).transpose(0, 1).flatten(1)
    rest = run.values[process.rows] - past @ coef.T

    seasons = columns_at(process.background.of_kind(Periodic), run.position.numpy())
    given = run.covariates.numpy()[:, run.covariate_terms.group != Group.BACKGROUND]
    controls = torch.from_numpy(np.column_stack([given, *seasons]))[process.rows][used]
    past, rest = (_beside(controls, part[used]) for part in (past, rest))
    rest = rest.masked_fill(is_missing[used], 0.0)

    n, p = past.shape
    spread = past.std(0)
    past = (past / spread).nan_to_num(0.0, 0.0, 0.0)
    change = torch.linalg.solve(past.T @ past + p**2 / n * torch.eye(p), past.T @ rest)
    noise = rest - past @ change
    return coef + (change / spread.unsqueeze(1)).nan_to_num(0.0, 0.0, 0.0).T, noise.T @ noise / n


def _beside(controls: Tensor, values: Tensor) -> Tensor:
    """What a constant and the `controls` (n, c) leave of the `values` (n, m)."""
    columns = pad(controls - controls.mean(0), (1, 0), value=1.0).T
    return Linearised.of(columns, values.T - values.mean(0).unsqueeze(1), columns[0]).regress().residual.T
