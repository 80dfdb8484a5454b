"""Dense forecasters of each series from its own past, to set beside the sparse model.

Each is fitted at several `stops`, on the rows up to there. So its forecasts from later rows are honest ones,
and the fit at the last stop serves the future. Values are (T, scales, series), standardised and with no gap.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.linalg.filters import decayed_sums
from torchsparse_ts.linalg.lu import solved

RATES = torch.logspace(-1.7, 0, 8, dtype=torch.float64)  # at which the smoother's level adapts, from 0.02
DRIFT = 0.5  # the share of a series' slope so far that the smoother carries on
TINY = 1e-12


@dataclass(frozen=True, eq=False)
class History:
    """The history that the members see: series whose gaps hold the last observation.

    `known` marks the `values` that were observed, and `age` counts the rows since each run began.
    """

    values: Tensor
    known: Tensor
    age: Tensor

    @cached_property
    def changes(self) -> "History":
        """First differences. One after a gap spans the gap, so that they add up to the series."""
        known = self.known & (self.age > 0).view(-1, 1, 1)
        known[0] = False
        return History((self.values - self.values.roll(1, 0)) * known, known, self.age)


def windows(values: Tensor, age: Tensor, rows: Tensor, count: int) -> Tensor:
    """The latest `count` values up to each row, (count, rows, ...). A run's first stands for all before."""
    back = torch.arange(count - 1, -1, -1, device=rows.device).unsqueeze(1)
    return values[rows - back.minimum(age[rows].minimum(rows))]


@dataclass(frozen=True, eq=False)
class Ridge:
    """Autoregressions in which lag l has a prior spread of 1 / l, as under the Minnesota prior.

    `coef` (terms, stops, scales, series) is on the lags in time order, and then the intercept. If it
    `is_pooled`, all series share it, and the lags of their mean come before the intercept. Forecasts stay
    within the range from `low` to `high` that was seen.
    """

    coef: Tensor
    low: Tensor
    high: Tensor
    is_pooled: bool

    @classmethod
    def of(cls, history: History, lags: int, stops: Tensor, is_pooled: bool = False) -> "Ridge":
        """The posterior means of autoregressions on so many `lags`, from the rows up to each stop."""
        window = windows(
            history.values, history.age, torch.arange(len(history.age), device=stops.device), lags + 1
        )
        own, response = window.split(lags)
        of_mean = [own.mean(-1, keepdim=True).expand_as(own)] * is_pooled
        table = torch.cat([own, *of_mean, torch.ones_like(response), response]).mul_(history.known)
        table = table.permute(2, 3, 0, 1)
        spans = table.tensor_split((stops + 1).tolist(), -1)[:-1]
        gram = torch.stack([_products(span, is_pooled) for span in spans]).cumsum_(0)

        noise = history.changes.values.square().mean(0).unsqueeze(-1) + TINY
        noise = noise.mean(1, keepdim=True) if is_pooled else noise
        penalty = (noise * torch.arange(lags, 0, -1).to(gram).square()).tile(1 + is_pooled)
        coef = solved(gram[..., :-1, :-1] + pad(penalty, (0, 1), value=1.0).diag_embed(), gram[..., :-1, -1])
        return cls(coef.movedim(-1, 0), *extremes(history.values, stops), is_pooled)

    def ahead(self, history: History, origins: Tensor, fits: Tensor, steps: int) -> Tensor:
        """Forecasts (steps, origins, scales, series), each from the stop whose number is in `fits`."""
        coef = self.coef[:, fits]
        lags = (len(coef) - 1) // (1 + self.is_pooled)
        window = windows(history.values, history.age, origins, lags)
        low = self.low[fits].minimum(window.amin(0))
        high = self.high[fits].maximum(window.amax(0))
        path = torch.cat([window, window.new_empty(steps, *window.shape[1:])])
        for step in range(steps):
            latest = path[step : step + lags]
            mean = torch.linalg.vecdot(latest, coef[:lags], dim=0) + coef[-1]
            if self.is_pooled:
                mean += torch.linalg.vecdot(latest.mean(-1, keepdim=True), coef[lags:-1], dim=0)
            path[step + lags] = mean.maximum(low).minimum(high)
        return path[lags:]


@dataclass(frozen=True, eq=False)
class Smoother:
    """Exponential smoothing with a `drift` for each stop: the theta method (Hyndman and Billah, 2003).

    Its rates are averaged by their Laplace likelihood, the `belief` (stops, rates, scales, series).
    """

    drift: Tensor
    belief: Tensor

    @classmethod
    def of(cls, history: History, stops: Tensor) -> "Smoother":
        """The smoother's drift, and its belief in each rate, from the rows up to each of the `stops`."""
        drift = DRIFT * _running_slope(history)
        level, lag = _levels(history)
        forecast = level.addcmul_(drift.unsqueeze(1), lag + 1).roll(1, 0)
        counted = history.changes.known.unsqueeze(1)
        missed = forecast.sub_(history.values.unsqueeze(1)).abs_().mul_(counted).cumsum_(0)[stops]
        return cls(drift[stops], (-counted.cumsum(0)[stops] * (missed + TINY).log()).softmax(1))

    def ahead(self, history: History, origins: Tensor, fits: Tensor, steps: int) -> Tensor:
        """Forecasts (steps, origins, scales, series), each from the stop whose number is in `fits`."""
        level, lag = (part[origins] for part in _levels(history))
        drift = self.drift[fits]
        present = (self.belief[fits] * (level + drift.unsqueeze(1) * lag)).sum(1)
        return present + drift * torch.arange(1, steps + 1).to(drift).view(-1, 1, 1, 1)


def extremes(values: Tensor, stops: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest of the `values` up to each of the `stops`."""
    spans = values.tensor_split((stops + 1).tolist())[:-1]
    low = torch.stack([span.amin(0) for span in spans])
    high = torch.stack([span.amax(0) for span in spans])
    return low.cummin(0).values, high.cummax(0).values


def _products(table: Tensor, is_pooled: bool) -> Tensor:
    """The sums of products of a `table` (scales, series, terms, rows), for each series or for all."""
    if is_pooled:
        table = table.transpose(1, 2).flatten(2).unsqueeze(1)
    table = table.contiguous()
    return table @ table.mT


def _levels(history: History) -> tuple[Tensor, Tensor]:
    """Exponential means (T, rates, scales, series) of each run so far, and by how many rows they lag."""
    decay = (history.age > 0).view(-1, 1, 1, 1) * (1 - RATES.to(history.age.device)).view(-1, 1, 1)
    decay[0] = 0.0
    return decayed_sums((1 - decay) * history.values.unsqueeze(1), decay), decayed_sums(decay, decay)


def _running_slope(history: History) -> Tensor:
    """The least-squares slope of the rows so far on their age."""
    weight = history.known.double()
    time = history.age.view(-1, 1, 1) * weight
    count, times, values = weight.cumsum(0), time.cumsum(0), (weight * history.values).cumsum(0)
    covariance = count * (time * history.values).cumsum(0) - times * values
    return (covariance / (count * time.square().cumsum(0) - times.square())).nan_to_num(0.0, 0.0, 0.0)
