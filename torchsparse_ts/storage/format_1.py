"""The reader of format 1. It is frozen: it imports nothing from the library, and its rules never change.

Format 1 left out some of what a fit had decided, to be worked out again by the rules of release 0.2. Those
rules are here, and they complete a stored fit to format 2.
"""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

Stored = dict[str, Any]
DAY, WEEK = pd.Timedelta(days=1), pd.Timedelta(days=7)


def migrated(model: str, settings: Stored, stored: Stored) -> tuple[Stored, Stored]:
    """The settings and the fit as format 2 has them."""
    if model == "SparsePCA":
        return settings, stored
    for fit in [*stored.get("fits", []), *(stored[name] for name in ("fit", "regression") if name in stored)]:
        # A third flag said that selection had collapsed, which is a failure of the first step.
        first, second, sound = fit["converged"].unbind(-1)
        fit["converged"] = torch.stack([first & sound, second], -1)
    if "drift" in settings:
        settings = settings | {"select": "parameters"}
    if model == "TwoStepRegressor":
        fit = stored["fit"] | {"family": _family(stored["y"][None], settings["drift"])}
        return settings, stored | {"fit": fit, "rows": stored["facts"].get("Rows")}
    if model == "Hawkes":
        baseline = stored["baseline"] | {"knee": 0.05, "least_events": 0.5}
        return settings, stored | {"baseline": baseline, "background": _background(stored["background"])}
    if model in ("Diffusion", "OrnsteinUhlenbeck"):
        return settings | {"outliers": None}, _path(_series(settings, stored))
    return settings, _lags(settings, _series(settings, stored), counts=model == "INAR")


def least_count(response: Tensor, mean: Tensor, frequency: Tensor) -> Tensor:
    """Where the predicted mean of a count stops. It needs the fitted means, so `migrated` cannot add it."""

    def average_up_to(level: Tensor | float) -> Tensor:
        rows = frequency * (mean <= level)
        return (rows * response).sum(-1, keepdim=True) / (rows.sum(-1, keepdim=True) + 10)

    at_zero = average_up_to(0.0)
    return at_zero.minimum(average_up_to(at_zero)) + 0.5 / frequency.sum(-1, keepdim=True)


def _series(settings: Stored, stored: Stored) -> Stored:
    """What lag models and diffusions have in common. The covariates' index is the grid, gaps included."""
    longest = max(stored["runs"], key=lambda run: len(run["values"]))
    clock = _clock(longest["values"].sort_index().index, stored.get("uneven", False))
    runs = [
        run
        | {"given": run["values"].index, "values": run["values"].reindex(run["exog"].index), "clock": clock}
        for run in stored["runs"]
    ]
    nowhere = np.zeros(0, dtype=int)
    row, column, expected = stored.get("recording errors", (nowhere, nowhere, np.zeros(0)))
    stored = stored | {
        "runs": runs,
        "recording errors": (row, column, expected, np.zeros(len(row), dtype=bool)),
    }
    return stored | {
        "zone lost": False,
        "cleans": False,
        "covariate lags": 0,
        "closed slots": [],
        "named terms": _named_terms(settings["deterministic"]),
        "fillers": (_fillers(_values(stored)), _fillers(_joined(stored, "exog"))),
        "fits": [fit | {"background": _background(fit["background"])} for fit in stored["fits"]],
    }


def _lags(settings: Stored, stored: Stored, counts: bool) -> Stored:
    """A lag model's fits, with their family, and for shared counts the levels of their runs."""
    response = pd.DataFrame(_values(stored)).ffill().bfill().fillna(0.0).to_numpy()[settings["max_lag"] :].T
    if stored["fits"][0]["coefficients"].ndim == 1:
        response = response.reshape(1, -1)  # One θ serves all series, which lie end to end.
    family = "counts" if counts else _family(response, settings.get("drift"))
    fits = [fit | {"family": family} for fit in stored["fits"]]
    if not settings["shared"]:
        return stored | {"fits": fits}
    lengths = [len(run["values"]) for run in stored["runs"]]
    run_of_row = np.repeat(np.arange(len(lengths)), lengths)[settings["max_lag"] :]
    for fit in fits:
        homes = run_of_row * fit["background"]["run levels"]
        fit["run levels"] = _count_levels(response, fit["rows"].numpy(), homes) if counts else None
    return stored | {"fits": fits, "exposure given": stored["exposure facts"].get("Exposure") == "as given"}


def _path(stored: Stored) -> Stored:
    """A diffusion's fit, with its usual and coarsest step and the continuity of its covariates."""
    steps = stored["steps"] or [_elapsed_steps(run["values"].index) for run in stored["runs"]]
    steps = [torch.as_tensor(own) for own in steps]
    # Between two runs lay the lower median of all steps.
    between = torch.cat(steps).median().repeat(len(steps) - 1)
    usual = float(np.median(torch.cat([*steps, between])))
    coarsest = max(float(np.median(own)) if len(own) >= 5 else usual for own in steps)
    continuity = np.nan_to_num(_autocorrelation(_joined(stored, "exog")), nan=1.0).clip(0)
    increments = {"usual step": usual, "coarsest step": coarsest, "continuity": torch.from_numpy(continuity)}
    return stored | increments


def _elapsed_steps(index: pd.Index) -> np.ndarray:
    times = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
    spans = times - times[0]
    return np.diff(np.asarray(spans / DAY if spans.dtype.kind == "m" else spans, dtype=float))


def _joined(stored: Stored, table: str) -> np.ndarray:
    return np.concatenate([run[table].to_numpy(float) for run in stored["runs"]])


def _values(stored: Stored) -> np.ndarray:
    values = _joined(stored, "values")
    row, column, *_ = stored["recording errors"]
    values[row, column] = np.nan
    return values


def _autocorrelation(values: np.ndarray) -> np.ndarray:
    table = pd.DataFrame(values)
    return (1 - (table.diff() ** 2).mean() / (2 * table.var(ddof=0))).to_numpy(float)


def _fillers(values: np.ndarray) -> Tensor:
    """A gap decays from the last known value to the mean, at the series' autocorrelation."""
    mean = pd.DataFrame(values).mean().fillna(0.0).to_numpy(float)
    rows = np.arange(len(values))[:, None]
    latest = np.maximum.accumulate(rows * ~np.isnan(values))
    decay = np.nan_to_num(_autocorrelation(values)).clip(0, 1)
    guess = mean + np.nan_to_num(np.take_along_axis(values - mean, latest, 0)) * decay ** (rows - latest)
    return torch.from_numpy(guess[np.isnan(values)])


def _family(response: np.ndarray, drift: Any) -> str | Tensor:
    """For a `response` (targets, n): a name, or a mask of the targets that are counts."""
    change = np.square(np.diff(response)).mean(1)
    whole = np.abs(response - response.round().clip(0)).max(1) <= 1e-3 * np.sqrt(change.clip(max=1))
    if isinstance(drift, str) and drift == "logistic":
        return "binary" if whole.all() else "measurements"
    counts = whole & (change >= 0.25 * response.mean(1))
    if counts.all():
        return "counts"
    return torch.from_numpy(counts[:, None]) if counts.any() else "measurements"


def _count_levels(response: np.ndarray, frequency: np.ndarray, homes: np.ndarray) -> Tensor:
    """Each series' mean count in each run over that in all, with half a count added to each sum."""
    in_run = (homes[:, None] == np.arange(homes.max() + 1)).astype(float)
    sums = (response * frequency) @ in_run
    rows = frequency @ in_run
    overall = (sums.sum(1, keepdims=True) + 0.5) / rows.sum(1, keepdims=True)
    return torch.from_numpy(np.where(rows > 0, (sums + 0.5) / rows.clip(1) / overall, 1.0))


def _background(stored: Stored) -> Stored:
    parts = [
        [kind, fields | ({"reach": 0.2} if kind == "trend" else {}), targets]
        for kind, fields, targets in stored["parts"]
    ]
    return stored | {"parts": parts}


def _named_terms(wanted: Any) -> list[Any]:
    """The setting `deterministic` as a list of "trend" and pairs (period, harmonics)."""
    if wanted is None or (isinstance(wanted, str) and wanted == "auto"):
        return []
    named: list[Any] = []
    for item in [wanted] if isinstance(wanted, str | tuple) or not np.iterable(wanted) else wanted:
        if isinstance(item, str):
            named.append(item)
            continue
        period, harmonics = item if isinstance(item, tuple) else (item, None)
        named.append((float(period), int(harmonics or (period / 2 if period <= 12 else 3))))
    return named


def _clock(index: pd.Index, free: bool) -> Stored:
    clock = {"origin": index[0], "name": index.name, "free": free}
    if trading := _trading_hours(index):
        return clock | trading
    step = next((step for step in _candidate_steps(index) if _lies_on_grid(index, step)), None)
    return clock | {"step": pd.Series(index[1:] - index[:-1]).median() if step is None else step}


def _commonest_step(index: pd.Index) -> Any:
    return pd.Series(index[1:] - index[:-1]).mode().iloc[0]


def _wall(times: Any) -> Any:
    return times.tz_localize(None) if getattr(times, "tz", None) else times


def _trading_hours(index: pd.Index) -> Stored | None:
    """The step, hours and days of an `index` that skips some hours or days; else None."""
    if not isinstance(index, pd.DatetimeIndex) or len(index) < 2:
        return None
    wall, step = _wall(index), _commonest_step(index)
    days = wall.normalize().unique()
    hours = (wall - wall.normalize()).unique().sort_values()
    if step > DAY / 2 or DAY % step or len(days) < 3 or len(wall) < 0.5 * len(days) * len(hours):
        return None
    closed = {day for day in range(7) if day not in days.day_of_week and (day >= 5 or len(days) > 15)}
    if len(hours) * step > 0.96 * DAY and not (closed and days[-1] - days[0] > WEEK):
        return None
    week = pd.offsets.CustomBusinessDay(weekmask=[int(day not in closed) for day in range(7)])
    return {"step": pd.tseries.frequencies.to_offset(step), "hours": hours, "days": week}


def _candidate_steps(index: pd.Index) -> list[Any]:
    """The steps that a sorted `index` may have, likeliest first."""
    offsets = pd.offsets
    if getattr(index, "freq", None) is not None:
        return [pd.Timedelta(index.freq) if isinstance(index, pd.TimedeltaIndex) else index.freq]
    if len(index) < 2:
        return [offsets.Day() if isinstance(index, pd.DatetimeIndex) else 1]
    if index.dtype.kind == "f":
        gaps = np.diff(index)
        return [(index[-1] - index[0]) / (gaps / np.median(gaps)).round().sum()]
    usual = _commonest_step(index)
    if not isinstance(index, pd.DatetimeIndex):
        return [usual]
    days = usual / DAY
    if days < 23 / 24:
        return [pd.tseries.frequencies.to_offset(usual)]
    if round(days) == 1 and index.day_of_week.max() < 5 and index[-1] - index[0] > WEEK:
        return [offsets.BusinessDay()]
    if round(days) == 1 and len(index) > 21 and index.day_of_week.nunique() < 7:
        return [
            offsets.CustomBusinessDay(weekmask="".join("01"[day in index.day_of_week] for day in range(7)))
        ]
    steps = [offsets.Day(round(days)), offsets.Hour(24 * round(days))]
    if months := round(days / 30.44):
        monthly = offsets.MonthBegin, offsets.MonthEnd, offsets.BMonthBegin, offsets.BMonthEnd
        return [*(kind(months) for kind in monthly), pd.DateOffset(months=months), *steps]
    return steps


def _lies_on_grid(index: pd.Index, step: Any) -> bool:
    """Whether a sorted `index` lies on a grid with this `step`, and fills enough of it."""
    first, last = index[0], index[-1]
    if len(index) > 1 and _wall(last) > _wall(first) + step * int(len(index) / (1 - 0.8)):
        return False
    if isinstance(index, pd.PeriodIndex):
        return bool(index.isin(pd.period_range(first, last, freq=step)).all())
    if isinstance(index, pd.DatetimeIndex):
        if index.tz is None or isinstance(step, pd.offsets.Tick):
            return bool(index.isin(pd.date_range(first, last, freq=step)).all())
        days = pd.date_range(_wall(first), _wall(last), freq=step)
        days = days.tz_localize(
            index.tz, ambiguous=np.ones(len(days), dtype=bool), nonexistent="shift_forward"
        )
        return bool(index.isin(days).all())
    if index.dtype.kind == "f":
        places = np.asarray((index - first) / step)
        return bool(np.abs(places - places.round()).max() < 0.05 and np.diff(places.round()).all())
    return bool(index.isin(first + step * np.arange(round((last - first) / step) + 1)).all())
