"""Event times and marks, from what a user hands over."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.ndimage import uniform_filter1d

from torchsparse_ts.data.clock import Clock, on_wall
from torchsparse_ts.data.foreign import as_pandas
from torchsparse_ts.data.levels import Levels, with_indicators
from torchsparse_ts.data.tables import as_table, column_names, listed, require_columns, require_same_order
from torchsparse_ts.data.times import given_times

MAX_MARKS = 500  # the work grows with their square
MANY_REALISATIONS, FEW_EVENTS = 5, 30  # with fewer events in each, rates would be over 7% too high
SECONDS = 86_400
# One time of day is a heap if it has this share of the events, and so many times as many as any other.
HEAPED_SHARE, HEAPED_RATIO = 0.05, 20
# Sorted times on the clock, each mark's position, sizes or zeros, and the start and end of the window.
Realisation = tuple[np.ndarray, np.ndarray, np.ndarray, float, float]
# A timetable makes events share a minute of the day this much more often than chance, and by this z.
TIMETABLE, TIMETABLE_Z = 1.0, 8.0
MINUTES, CELLS_PER_HOUR = 1440, 3


def read_events(
    times: Any,
    marks: Any,
    sizes: Any,
    start: Any,
    end: Any,
    like: tuple[Clock, pd.Index] | None = None,
    windowed: bool = True,
) -> tuple[list[Realisation], Clock, pd.Index]:
    """Each realisation, the clock and the marks' sorted labels; the last two are a fit's if `like` is.

    Events that are not `windowed` are only a history, which may be of any length.
    """
    times, marks, sizes = map(as_pandas, _with_marks_apart(times, marks, sizes))
    require_same_order(times=times, marks=marks)
    require_same_order(times=times, sizes=sizes)
    each_times, each_marks = _realisations(times, marks)
    each_sizes = _realisations(times, sizes, "sizes")[1]
    indexes = [given_times(part, "times", like and like[0].in_days) for part in each_times]
    if windowed and not any(map(len, indexes)):
        raise ValueError("times holds no events.")
    labelled = [_as_marks(part, len(index)) for part, index in zip(each_marks, indexes, strict=True)]
    clock, labels = like or (
        Clock(next(index.min() for index in indexes if len(index))),
        pd.Index(
            pd.factorize(np.concatenate([part for part in labelled if len(part)]), sort=True)[1].tolist()
        ),
    )
    if len(labels) > MAX_MARKS:
        raise ValueError(
            f"marks has {len(labels):,} different values, and the limit is {MAX_MARKS}. They must be a "
            "few kinds of event, not identifiers. Pass magnitudes or amounts as sizes=."
        )
    if like and marks is None and len(labels) > 1:
        raise ValueError(f"The fit used the marks {listed(labels)}, so pass marks.")
    realisations = []
    bounds = (
        _per_realisation(bound, len(indexes), name) for name, bound in {"start": start, "end": end}.items()
    )
    for index, names, own, first, last in zip(indexes, labelled, each_sizes, *bounds, strict=True):
        codes = np.zeros(len(names), dtype=int) if marks is None else labels.get_indexer(names)
        if (codes < 0).any():
            raise ValueError(f"marks has {listed(pd.unique(names[codes < 0]))}, which the fit did not see.")
        elapsed = clock.elapsed(index, "times")
        amounts = _as_sizes(own, len(index))
        low, high = _window(elapsed, clock, first, last) if windowed else (-np.inf, np.inf)
        in_order = (np.diff(elapsed) > 0).all()
        order = np.arange(len(elapsed)) if in_order else np.lexsort((amounts, codes, elapsed))
        order = order if last is None else order[elapsed[order] < high]
        realisations.append((elapsed[order], codes[order], amounts[order], low, high))
    return realisations, clock, labels


def _with_marks_apart(times: Any, marks: Any, sizes: Any) -> tuple[Any, Any, Any]:
    """The times, marks and sizes of each realisation, if they came as an array for each mark.

    That is a dict, or a list with a dict or a list for each realisation. Other input stays as it is.
    """
    if isinstance(times, Mapping):
        return _with_marks_apart([times], marks, sizes if sizes is None else [sizes])
    first = times[0] if isinstance(times, list | tuple) and times else None
    if not (isinstance(first, Mapping) or (isinstance(first, list | tuple) and first and np.ndim(first[0]))):
        return times, marks, sizes
    if marks is not None:
        raise ValueError("times has an array for each mark, so leave marks out.")
    times = list(map(_joined, times))
    if sizes is not None:
        sizes = [_joined(each) for each in sizes if isinstance(each, Mapping | list | tuple)]
        if [dict(each.index) for each in sizes] != [dict(each.index) for each in times]:
            raise ValueError("times has an array for each mark, so sizes needs the same marks and lengths.")
        sizes = [own.reindex(each.index) for own, each in zip(sizes, times, strict=True)]
    return times, [each.index.get_level_values(0) for each in times], sizes


def _joined(arrays: Any) -> pd.Series:
    """The values of a dict or a list of arrays, indexed by each array's key and the position in it."""
    pairs = arrays.items() if isinstance(arrays, Mapping) else enumerate(arrays)
    parts = {mark: pd.Series(as_pandas(part)).reset_index(drop=True) for mark, part in pairs}
    parts = {mark: part for mark, part in parts.items() if len(part)}
    return pd.concat(parts or {0: pd.Series(dtype=float)})


def require_windows(realisations: list[Realisation], start: Any, end: Any) -> None:
    """Refuse many short realisations with no window: from first to last event leaves out two waits."""
    usual = np.mean([len(times) for times, *_ in realisations])
    if (start is None or end is None) and len(realisations) >= MANY_REALISATIONS and usual < FEW_EVENTS:
        raise ValueError(
            f"The {len(realisations):,} realisations have {usual:.2g} events on average, too few to show "
            "when each was observed. Pass start and end: one time each, or one for each realisation."
        )


def doubt_about_marks(labels: pd.Index) -> str:
    """A warning about marks that are probably not meant as they are, or else an empty string."""
    if labels.dtype.kind == "f" and (labels % 1).any():
        return (
            f"marks holds fractional numbers, which makes {len(labels):,} unrelated kinds of event. If they "
            "are magnitudes or amounts, pass them as sizes=."
        )
    alike = labels[labels.astype(str).str.strip().str.casefold().duplicated(keep=False)]
    if len(alike):
        return (
            f"The marks {listed(alike)} differ only in case or spaces, and count as different kinds of event."
        )
    return ""


def read_covariates(
    exog: Any, levels: Levels, clock: Clock, start: float, fitted: list[str] | None = None
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The names, and each row's time on the clock and its values, which hold from then on."""
    if exog is None:
        return [], np.array([start]), np.zeros((1, 0))
    if not isinstance(exog, pd.Series | pd.DataFrame):
        raise ValueError("exog must be a Series or a DataFrame, indexed by the time from which a row holds.")
    exog = with_indicators(exog, levels, "exog")
    table = as_table(exog, "exog", allow_1d=True)
    names = column_names(table, "exog")
    times = clock.elapsed(given_times(table.index, "exog", clock.in_days), "exog")
    if fitted is not None and (isinstance(exog, pd.DataFrame) or len(fitted) != 1):
        require_columns(pd.Index(names), pd.Index(fitted), "exog")
    if times.min() > start:
        raise ValueError(
            f"exog starts at {table.index[times.argmin()]}, after the events. Add a row, or pass start."
        )
    return names, np.sort(times), table.to_numpy()[times.argsort(stable=True)]


def wall_times(clock: Clock, times: np.ndarray) -> np.ndarray:
    """Times on the clock as a wall clock shows them, which daily habits follow."""
    if not getattr(clock.origin, "tz", None):
        return times
    return np.asarray((on_wall(clock.labels(times)) - on_wall(clock.origin)) / pd.Timedelta(days=1))


def refuse_timetable(days: np.ndarray, shortest_lag: float) -> None:
    """Refuse a rate that leaps at the same minutes of each day, since that would pass for excitation.

    Pairs of events from different days are counted in cells of the `shortest_lag`, against a running mean.
    """
    n_cells = min(MINUTES, round(1 / shortest_lag))
    if n_cells < CELLS_PER_HOUR * 24:
        return
    day, cell = np.divmod(np.floor(days * n_cells + 1e-6).astype(int), n_cells)
    # A burst counts once.
    counts = np.bincount(np.unique((day - day.min()) * n_cells + cell) % n_cells, minlength=n_cells)
    smooth = uniform_filter1d(counts.astype(float), n_cells // 24, mode="wrap")
    by_chance = smooth @ smooth
    excess = counts @ (counts - 1.0) - by_chance
    if excess > max(TIMETABLE * by_chance, TIMETABLE_Z * np.sqrt(2 * by_chance + n_cells)):
        raise ValueError(
            "These events keep to a timetable: they recur at the same minutes of each day, which would look "
            "like excitation. Round the times to whole hours or days, or pass deterministic=None if you want "
            "the kernels to describe the timetable."
        )


def refuse_heaped(days: np.ndarray) -> None:
    """Refuse a heap of events at one time of day, since they would seem to trigger those a day later."""
    counts = np.sort(np.unique((days * SECONDS).round() % SECONDS, return_counts=True)[1])
    if len(counts) > 1 and counts[-1] > max(HEAPED_SHARE * len(days), HEAPED_RATIO * counts[-2]):
        raise ValueError(
            f"{counts[-1]:,} of the {len(days):,} events have one and the same time of day, as if theirs was "
            "not known. Round all times down to days, or leave those events out. To fit them as they are, "
            "with a constant baseline, pass deterministic=None."
        )


def _window(times: np.ndarray, clock: Clock, start: Any, end: Any) -> tuple[float, float]:
    """A realisation's start and end on the clock: by default, its first and last event."""
    if not len(times) and (start is None or end is None):
        raise ValueError("A realisation has no events, so pass start and end.")
    first = (
        times.min()
        if start is None
        else clock.elapsed(given_times(start, "start", clock.in_days), "start")[0]
    )
    last = times.max() if end is None else clock.elapsed(given_times(end, "end", clock.in_days), "end")[0]
    if not last > first:
        raise ValueError(
            f"The events are observed for no time: from {listed(clock.labels(np.array([first, last])))}."
        )
    return first, last


def _realisations(times: Any, marks: Any, name: str = "marks") -> tuple[list[Any], list[Any]]:
    """The times of each realisation, and the `marks` or sizes that go with them."""
    times, marks = (
        part.detach().cpu().numpy() if isinstance(part, torch.Tensor) else part for part in (times, marks)
    )
    if isinstance(times, pd.DataFrame):
        if times.shape[1] > 1:
            raise ValueError(f"times has the columns {listed(times.columns)}. Pass one, and the marks apart.")
        return [times.iloc[:, 0]], [marks]
    if isinstance(times, np.ndarray) and times.shape[1:] == (1,):
        return [times[:, 0]], [marks]
    if isinstance(times, np.ndarray) and times.shape[1:] == (2,) and len(times) > 2:
        raise ValueError("times has two columns. Pass one, and the marks apart.")
    if not (isinstance(times, list | tuple | np.ndarray) and len(times) and np.ndim(as_pandas(times[0]))):
        return [times], [marks]
    marks = [None] * len(times) if marks is None else marks
    if len(marks) != len(times):
        raise ValueError(f"times has {len(times)} realisations, and {name} has {len(marks)}.")
    if isinstance(times, np.ndarray) and times.dtype.kind == "f":
        # The simulator pads short realisations with NaN at their ends.
        lengths = [np.flatnonzero(~np.isnan(row)).max(initial=-1) + 1 for row in times]
        cut = (
            [row if row is None else row[:n] for row, n in zip(part, lengths, strict=True)]
            for part in (times, marks)
        )
        return next(cut), next(cut)
    return list(map(as_pandas, times)), list(map(as_pandas, marks))


def _per_realisation(bound: Any, count: int, name: str) -> list[Any]:
    if np.ndim(bound) and len(bound) != count:
        raise ValueError(f"{name} must be one time, or one for each of the {count} realisations.")
    return list(bound) if np.ndim(bound) else [bound] * count


def _as_sizes(sizes: Any, count: int) -> np.ndarray:
    if sizes is None:
        return np.zeros(count)
    values = as_table(sizes, "sizes", allow_1d=True, min_rows=0).to_numpy()
    if values.shape != (count, 1):
        raise ValueError(f"times has {count} events, so sizes needs as many numbers; got {np.shape(sizes)}.")
    return values[:, 0]


def _as_marks(marks: Any, count: int) -> np.ndarray:
    """The marks of `count` events, checked; zeros if there are none."""
    if marks is None:
        return np.zeros(count, dtype=int)
    marks = pd.Series(marks.cpu().numpy() if isinstance(marks, torch.Tensor) else marks)
    if len(marks) != count:
        raise ValueError(f"times has {count} events, and marks has {len(marks)}.")
    if marks.hasnans:
        raise ValueError(f"marks has no value in row {marks.isna().argmax()}; fill it in or drop the event.")
    return marks.to_numpy()
