"""From a history to the combined forecast's centre and paths, given any cells that are known."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchsparse_ts.core.run import Run, held
from torchsparse_ts.forecast.bands import Band, step_numbers, values_at
from torchsparse_ts.forecast.conditioning import Conditional
from torchsparse_ts.forecast.ensemble import Ensemble
from torchsparse_ts.forecast.origins import Origins
from torchsparse_ts.forecast.track_record import MEMORY, ORIGINS, recency
from torchsparse_ts.linalg.kernels import empty
from torchsparse_ts.linalg.rows import working_numbers

# A conditional mean stops this share of the way short of a bound, at which its law would collapse.
SHORT_OF_BOUND = 0.1


@dataclass(frozen=True, eq=False)
class Forecaster:
    """An `ensemble` with the `weights` (members, steps, series) and the `band` of its track record."""

    ensemble: Ensemble
    weights: Tensor
    band: Band

    def centre(self, run: Run, origins: Tensor, steps: int) -> Tensor:
        """The members' weighted mean, (origins, steps, series). Later steps keep the last judged weights."""
        judged_step = torch.arange(steps, device=origins.device).clamp_max(self.weights.shape[1] - 1)
        weights = self.weights[:, judged_step]
        forecasts = self.ensemble.range.nearest(self.ensemble.ahead(run, origins, steps))
        return (weights.unsqueeze(2) * forecasts).sum(0).transpose(0, 1)

    def recent_noise(self, run: Run, last: Tensor) -> tuple[Tensor, Tensor]:
        """The weighted sum of the roots of the one-step errors up to the rows `last`, and of the weights.

        Each is (runs, series). Recent errors weigh most, and roots keep an outlier from ruling the sum.
        """
        ago = torch.arange(ORIGINS // 2, device=last.device)
        number, ago = (ago < run.age[last].minimum(last).unsqueeze(1)).nonzero().T
        rows = last[number] - ago
        scale = self.band.scale
        errors = (scale.to(run.observed[rows]) - scale.to(self.centre(run, rows - 1, 1)[:, 0])).abs().sqrt()
        weight = recency(ago).unsqueeze(1) * ~errors.isnan()
        total = errors.new_zeros(len(last), errors.shape[1])
        return total.index_add(0, number, weight * errors.nan_to_num(0.0)), total.index_add(0, number, weight)

    def nowcast(self, origins: Origins) -> tuple[Run, Tensor, Tensor]:
        """The run, with the last cells that only some series lack predicted from the others' surprises.

        It also returns how many rows each series is late, (runs, series), and how many rows' worth of noise
        the other series leave unexplained.
        """
        run = origins.run
        rows = torch.arange(len(run.values), device=run.age.device).unsqueeze(1)
        last_seen = (rows * ~run.values.isnan()).cummax(0).values[origins.last]
        late = (origins.last.unsqueeze(1) - last_seen).minimum(run.age[origins.last].unsqueeze(1))
        unexplained = late.double()
        sample, spread = self.band.sample(1)
        for ago in reversed(range(min(int(late.max()), MEMORY))):
            numbers = (late > ago).any(1).nonzero()[:, 0]
            now = origins.last[numbers] - ago
            centres = self.centre(run, now - 1, 1)[:, 0]
            values = run.values.clone()
            for number, row, centre in zip(numbers.tolist(), now.tolist(), centres, strict=True):
                # A series that is fitted apart learns nothing from the others.
                news = run.observed[row] * (torch.nan if self.ensemble.sparse.n_apart > 1 else 1)
                nowcast, found = self.updated(centre, news, sample, spread[0])
                is_late = late[number] > ago
                values[row] = nowcast.where(is_late, values[row])
                unexplained[number] -= (1 - found.left) * is_late
            run = replace(run, values=values)
        return run, late, unexplained

    def updated(
        self, centre: Tensor, known: Tensor, sample: Tensor, spread: Tensor
    ) -> tuple[Tensor, Conditional]:
        """The `centre` given the `known` cells, the others being NaN, by regression on the band's scale."""
        scale = self.band.scale
        highest = self.ensemble.high[-1].maximum(centre)
        surprise = (scale.to(known, highest) - scale.to(centre)) / spread.where(spread > 0, torch.inf)
        found = Conditional.of(sample, surprise.flatten(), self.ensemble.sparse.n_apart)
        shifted = scale.back(scale.to(centre) + spread * found.shift.view_as(spread), highest)
        bounds = self.ensemble.range
        lower, upper = (
            (1 - SHORT_OF_BOUND) * end + SHORT_OF_BOUND * centre for end in (bounds.lower, bounds.upper)
        )
        return shifted.maximum(lower).minimum(upper), found

    def paths(
        self, origins: Origins, noise: Tensor, n_rows: Tensor, n_paths: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """The paths (n_paths, runs, steps, series) from the `origins`, and their mean.

        Their errors are `noise` (runs, series) times as large as those in the `n_rows` that were fitted.
        """
        band, bounds = self.band, self.ensemble.range
        run, late, unexplained = self.nowcast(origins)
        centre = self.centre(run, origins.last, origins.steps)
        later = step_numbers(origins.steps, centre)
        on_time, behind = (band.size_at(later + rows).square() for rows in (0, late.unsqueeze(1)))
        size = on_time.lerp(behind, (unexplained / late.clamp_min(1)).unsqueeze(1)).sqrt()
        # A short series has seen little of what can happen that far ahead.
        size = size * noise.unsqueeze(1) * (1 + (later / n_rows).clamp_max(1))
        dispersion = band.dispersion.at(later).expand_as(centre).clone()

        sample, spread = band.sample(origins.steps)
        samples = [sample] * len(centre)
        for number, given in enumerate(() if origins.given is None else origins.given):
            if given.isnan().all():
                continue
            centre[number], found = self.updated(centre[number], given, sample, spread)
            size[number] *= found.left.view_as(spread).sqrt()
            dispersion[number] *= found.left.view_as(spread)
            samples[number] = (found.rest / found.rest.norm(dim=0)).nan_to_num(0.0)

        highest = self.ensemble.high[-1].maximum(held(run.values)[origins.last]).unsqueeze(1)
        quantiles = band.quantiles(centre, size, dispersion, highest, bounds).flatten(2).movedim(0, -1)
        paths = empty((*quantiles.shape[:2], n_paths), centre)
        for own, table, into in zip(samples, quantiles, paths, strict=True):
            _draw(own, table, bounds.is_whole.repeat(origins.steps), generator, into)
        paths = paths.view(*centre.shape, n_paths).movedim(-1, 0)
        if origins.given is not None:
            paths, centre = (part.where(origins.given.isnan(), origins.given) for part in (paths, centre))
        return paths, centre


def _draw(
    sample: Tensor, quantiles: Tensor, is_whole: Tensor, generator: torch.Generator, paths: Tensor
) -> None:
    """Fill `paths` (cells, n_paths) by a Gaussian copula with the correlation of the `sample`."""
    # Random numbers come from the host, so that a seed gives the same paths on any device.
    n_paths = paths.shape[1]
    normal = torch.randn(len(sample), n_paths, generator=generator, dtype=torch.float32).to(paths.device)
    offset, stride = torch.rand(2, n_paths, generator=generator, dtype=torch.float64).to(paths.device)
    at_once = max(1, working_numbers(paths.device) // (4 * n_paths))
    for start in range(0, len(paths), at_once):
        cells = slice(start, start + at_once)
        values = values_at((sample[:, cells].T.float() @ normal), quantiles[cells])
        if is_whole[cells].any():
            # Rounding at random keeps the mean of small counts. A random stride round the unit
            # circle gives pairwise independent uniforms, far more cheaply than a draw for each cell.
            numbers = torch.arange(start, start + len(values), device=paths.device).unsqueeze(1)
            uniform = (offset + numbers * stride).frac_()
            values = uniform.add_(values).floor_().where(is_whole[cells, None], values)
        paths[cells] = values
