"""The seasons that are taken out of a series before its dense members forecast it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.season import Periodic
from torchsparse_ts.core.run import Run, held
from torchsparse_ts.core.terms import Group
from torchsparse_ts.estimation.linearised import DEPENDENT
from torchsparse_ts.linalg.devices import nanmedian
from torchsparse_ts.linalg.small import whitening

CYCLES = 4.0  # after so many, a cycle's weight in the seasonal indices has fallen to 1/e
CAUTION = 1.5  # times what chance adds to a season, by which it is shrunk
JUMP = 5.0  # median deviations of a change from the usual one of its slot, at which it is clipped
CLEAR = 3.0  # standard errors, by which changes must repeat at a period that no calendar suggests


@dataclass(frozen=True, eq=False)
class Seasons:
    """The seasons of each series: `coef` times the covariates at `columns`, plus `indices` (period, series).

    The covariates are the fit's own seasonal ones. The indices hold what the latest cycles of the shortest
    season add to that fixed pattern.
    """

    columns: Tensor
    coef: Tensor
    indices: Tensor

    @classmethod
    def of(cls, values: Tensor, run: Run, columns: Tensor, period: int) -> "Seasons":
        """The seasons of `values` (T, series), with NaN in gaps. They are fitted to its changes.

        `columns` (series or 1, covariates) marks those that draw each series' seasons.
        """
        changes = values.diff(dim=0).masked_fill(run.age[1:, None] == 0, torch.nan)
        centred = (changes - changes.nanmean(0)).nan_to_num(0.0)
        used = columns.any(0)
        waves = run.covariates[:, used].diff(dim=0) * (run.age[1:, None] > 0)
        coef = waves.new_zeros(waves.shape[1], values.shape[1])
        masks, kind = np.unique(columns[:, used].cpu().numpy(), axis=0, return_inverse=True)
        for number, mask in enumerate(masks):
            series = np.flatnonzero(np.resize(kind, values.shape[1]) == number)
            own = waves[:, np.flatnonzero(mask)]
            gram = own.T @ own
            root, _ = whitening(gram, gram.diagonal(), DEPENDENT)
            coef[np.flatnonzero(mask)[:, None], series] = root.T @ (root @ (own.T @ centred[:, series]))
        return cls(used, coef, _indices(changes - waves @ coef, _slots(run, period)[1:], period))

    def at(self, run: Run) -> Tensor:
        """The seasons' sum at each row of the `run`, (T, series)."""
        return run.covariates[:, self.columns] @ self.coef + self.indices[_slots(run, len(self.indices))]


def period_of(run: Run, calendar: dict[float, str], longest: int) -> int:
    """The calendar's shortest cycle, or else the lag up to `longest` at which changes repeat most."""
    changes = held(run.observed).diff(dim=0)
    changes = changes[:, changes.std(0) > 0]
    changes = normalize(changes - changes.mean(0), dim=0)
    lags = [] if calendar else range(2, min(longest, len(changes)) + 1)
    correlations = {lag: float((changes[lag:] * changes[:-lag]).sum(0).mean()) for lag in lags}
    clear = [lag for lag in lags if correlations[lag] > CLEAR / len(changes) ** 0.5]
    period = round(min(calendar, default=max(clear, key=correlations.__getitem__, default=1)))
    return period if 2 * period <= int(run.age.max()) else 1


def seasonal_columns(run: Run, background: Background, period: int, by_series: bool) -> Tensor:
    """A mask of the covariates that draw the seasons that the user named, and others than the `period`.

    It has one row for all series, or `by_series` a row for each with the seasons that were found in it.
    """
    terms = run.covariate_terms
    is_seasonal = (terms.group == Group.DETERMINISTIC) & (terms.name != "trend")
    for part, span in background.spans(terms).items():
        is_seasonal[span] = isinstance(part, Periodic) and period % part.period > 0
    return torch.atleast_2d(torch.from_numpy(is_seasonal) & (terms.kept if by_series else True))


def _slots(run: Run, period: int) -> Tensor:
    return run.position.round().long() % period


def _indices(changes: Tensor, slots: Tensor, period: int) -> Tensor:
    """The seasonal indices (period, series), from the `changes` in each of the cycle's `slots`.

    They are a weighted mean of the latest cycles, shrunk as by James and Stein. A jump in level leaves no
    mark.
    """
    # Cycles are counted back from the last row, so that the latest one is whole.
    place = (slots - slots[-1] - 1) % period
    cycle = pad((place[1:] <= place[:-1]).cumsum(0), (1, 0))
    table = changes.new_full((int(cycle[-1]) + 1, period, changes.shape[1]), torch.nan)
    table[cycle, place] = changes
    table = table[int(place[0] > 0) :]
    seen = (~table.isnan()).double().mean(1)
    usual = nanmedian(table, 0).nan_to_num(0.0)
    deviations = table - usual
    sizes = deviations.abs().flatten(0, 1)
    limit = JUMP * nanmedian(sizes.where(sizes > 0, torch.nan), 0).nan_to_num(0.0)
    table = usual + deviations.nan_to_num(0.0).clamp(-limit, limit)

    cycles = (table - table.mean(1, keepdim=True)).cumsum(1)
    cycles = cycles - cycles.mean(1, keepdim=True)
    # A cycle counts by the share of it that was seen, since its filled gaps would agree with any season.
    recency = (torch.arange(len(cycles)).to(cycles) / CYCLES).softmax(0)
    shape, chance = _mean_cycle(cycles, seen * recency.unsqueeze(1))
    # A few cycles of noise often look like a season. All of them together must bear it out.
    _, chance_in_all = _mean_cycle(cycles, seen)
    share = (1 - chance.maximum(CAUTION * chance_in_all)).nan_to_num(0.0).clamp_min(0)
    return (share * shape).roll(int(slots[-1]) + 1, 0)


def _mean_cycle(cycles: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted mean of `cycles` (cycles, period, series), and the share of its squares that is chance."""
    weight = normalize(weight, 1, 0, eps=1e-300).unsqueeze(1)
    shape = (weight * cycles).sum(0)
    noise = (weight * (cycles - shape).square()).sum((0, 1)) / (1 / weight.square().sum((0, 1)) - 1)
    return shape, noise / shape.square().sum(0)
