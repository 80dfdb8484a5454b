"""The default forecast: an average of members, whose weights and band come from its own past errors."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from torchsparse_ts.core.family import WHOLE, Counts
from torchsparse_ts.core.run import Run
from torchsparse_ts.estimation.variances.power_law import PowerLaw
from torchsparse_ts.forecast.bands import Band
from torchsparse_ts.forecast.ensemble import DENSE_MEMBERS, Ensemble
from torchsparse_ts.forecast.forecaster import Forecaster
from torchsparse_ts.forecast.lags import LagProcess
from torchsparse_ts.forecast.members import TINY
from torchsparse_ts.forecast.origins import Origins
from torchsparse_ts.forecast.paths import Process
from torchsparse_ts.forecast.track_record import MEMORY, ORIGINS, TrackRecord, origins_in, stops_among
from torchsparse_ts.linalg.devices import CPU
from torchsparse_ts.linalg.nested import moved
from torchsparse_ts.linalg.rows import CHUNK_ELEMENTS

RECENT_ROWS = 1000  # after which the slowest smoother has forgotten. Members are fitted to twice as many.
MOST_NUMBERS = (
    2**23
)  # in the lags of all rows, or in one member's track record. A wide panel gets less of both.
LEAST_JUDGED = 12  # steps. All shorter forecasts share one track, and so agree on their first steps.
USUAL_ERRORS = 4  # are added to a history's own, so that a few cannot set the size of its noise
SPARSE_SHARE = 0.1  # of the one-step law, so that it rules out no value that the fitted model allows


@dataclass(frozen=True, eq=False)
class Combined(Process):
    """The predictor that averages the members of an `ensemble`, which was fitted to the data's last rows.

    Those rows are the `run`. `forecasters` keeps the weights and the band for each horizon that was asked
    for.
    """

    ensemble: Ensemble
    run: Run
    forecasters: dict[int, Forecaster] = field(default_factory=dict)

    @classmethod
    def of(cls, sparse: LagProcess, run: Run, waves: Tensor, period: int) -> "Combined":
        """The combination of the `sparse` model with dense members that are fitted to the end of the `run`.

        `waves` marks the seasonal covariates, and `period` is that of the shortest season, or 1.
        """
        affordable = MOST_NUMBERS // (sparse.memory * len(run.series))
        n_rows = max(ORIGINS + sparse.memory, min(affordable, 2 * RECENT_ROWS))
        run = run.between(-n_rows, None)
        is_whole = torch.as_tensor(sparse.fit.family.is_whole).flatten()
        run = replace(run, values=run.values.round().where(is_whole, run.values))
        at_work = moved((sparse, run, stops_among(origins_in(run)), waves), sparse.fit.work_device)
        ensemble = replace(Ensemble.of(*at_work, period), sparse=sparse)
        return cls(sparse.fit, sparse.memory, sparse.background, sparse.blocks, moved(ensemble, CPU), run)

    def forecaster(self, steps: int) -> Forecaster:
        """The weights and the band from a track record up to `steps` ahead, as far as the data allow."""
        affordable = MOST_NUMBERS // (ORIGINS * len(self.run.series))
        steps = max(min(steps, affordable), LEAST_JUDGED)
        steps = max(1, min(steps, int(self.run.age.max()) // 2, ORIGINS // 2))
        if steps not in self.forecasters:
            ensemble, run = moved((self.ensemble, self.run), self.fit.work_device)
            track = TrackRecord.of(ensemble, run, steps)
            weights, band = moved((track.weights, Band.of(track, run.observed, ensemble.range)), CPU)
            self.forecasters[steps] = Forecaster(self.ensemble, weights, band)
        return self.forecasters[steps]

    @property
    def history_rows(self) -> int:
        return self.memory + RECENT_ROWS

    @property
    def member_weights(self) -> dict[str, Tensor]:
        sparse, dense = self.forecaster(1).weights[:, 0].tensor_split([1])
        of_both_scales = dense.unflatten(0, (-1, 2)).sum(1)
        return {"sparse": sparse[0]} | dict(zip(DENSE_MEMBERS, of_both_scales, strict=False))

    def one_step_means(self, run: Run) -> Tensor:
        """The combined means (series, time), worked out for a stretch of the `run` at a time."""
        length = max(RECENT_ROWS, CHUNK_ELEMENTS // (self.memory * len(run.series)))
        means = []
        for first in range(self.memory, len(run.values), length):
            start = max(0, first - self.history_rows)
            part = run.between(start, first + length)
            origins = torch.arange(first - start, len(part.values)) - 1
            means.append(self.forecaster(1).centre(part, origins, 1)[:, 0])
        sparse = self.ensemble.sparse.one_step_means(run)
        has_left = self._is_out_of_range(run).cumsum(0)[self.memory - 1 : -1].T > 0
        return sparse.where(has_left | sparse.isnan(), torch.cat(means).T)

    def one_step_variances(self, run: Run, mean: Tensor) -> Tensor:
        if self._has_count_law:
            return PowerLaw.variance(self._variance_parameters, mean)
        return self.ensemble.sparse.one_step_variances(run, mean) * self._variance_parameters

    def log_densities(self, run: Run) -> Tensor:
        own = super().log_densities(run) + math.log(1 - SPARSE_SHARE)
        return own.logaddexp(self.ensemble.sparse.log_densities(run) + math.log(SPARSE_SHARE))

    def paths(self, origins: Origins, n_paths: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Paths from the band. A series that has left its fitted range gets the sparse model's instead."""
        n_rows = (~self.run.values.isnan()).sum(0)
        work = self.forecaster(origins.steps), origins, self._noise_after(origins), n_rows
        forecaster, at_work, noise, n_rows = moved(work, self.fit.work_device)
        paths, centre = forecaster.paths(at_work, noise, n_rows, n_paths, generator)
        found = paths.cpu(), centre.cpu()
        if not (has_left := self._is_out_of_range(origins.run).any(0)).any():
            return found
        own_paths, own_mean = self.ensemble.sparse.paths(origins, n_paths, generator)
        return own_paths.where(has_left, found[0]), own_mean.where(has_left, found[1])

    def _is_out_of_range(self, run: Run) -> Tensor:
        """A mask (T, series) of the cells that lie beyond the bounds which the fitted rows showed."""
        ensemble = self.ensemble
        excess = (run.observed - ensemble.range.nearest(run.observed)).abs()
        return excess > WHOLE * (ensemble.high[-1] - ensemble.low[-1])

    def _noise_after(self, origins: Origins) -> Tensor:
        """The size of each history's latest errors over that of the last fitted rows', (runs, series)."""
        latest = origins.latest(origins.run.values, MEMORY).nan_to_num(0.0)
        is_fitted = torch.equal(latest, self.run.values[None, -MEMORY:].nan_to_num(0.0))
        if is_fitted or (origins.guesses_covariates and self.ensemble.sparse.uses_covariates):
            return torch.ones_like(latest[:, 0])
        total, weight = self.forecaster(1).recent_noise(origins.run, origins.last)
        root = (total / self._usual_noise + USUAL_ERRORS) / (weight + USUAL_ERRORS)
        return root.square().nan_to_num(1.0, 1.0)

    @cached_property
    def _usual_noise(self) -> Tensor:
        """The mean root of the recent one-step errors, in the fitted runs that the band rests on."""
        ends = (self.run.age.roll(-1) <= self.run.age).nonzero()[:, 0]
        first_recent = origins_in(self.run)[-MEMORY:][0]
        total, weight = self.forecaster(1).recent_noise(self.run, ends[ends >= first_recent])
        return total.sum(0) / weight.sum(0)

    @property
    def _has_count_law(self) -> bool:
        return self.ensemble.sparse.has_law and isinstance(self.fit.family, Counts)

    @cached_property
    def _variance_parameters(self) -> Tensor:
        """The parameters of a power law for counts; else each series' factor on the sparse variance."""
        actual = self.run.observed[self.memory :].T
        mean = self.one_step_means(self.run)
        used = ~(actual - mean).isnan() & (self.run.age[self.memory :] >= self.memory)
        mean = self.fit.within_range(mean.nan_to_num(1.0))
        if self._has_count_law:
            return PowerLaw.for_each(actual.nan_to_num(0.0), mean, used.double())
        squares = (actual - mean).square() / self.ensemble.sparse.one_step_variances(self.run, mean)
        return squares.where(used, torch.nan).nanmean(1, keepdim=True).nan_to_num(1.0).clamp_min(TINY)
