"""Event times and marks, from what a user hands over."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from torchsparse_ts.data.clock import Clock
from torchsparse_ts.data.tables import listed, require_same_order
from torchsparse_ts.data.times import given_times

MAX_MARKS = 500  # the work grows with their square
# Sorted times on the clock, each mark's position, and the start and end of the window.
Realisation = tuple[np.ndarray, np.ndarray, float, float]


def read_events(
    times: Any, marks: Any, start: Any, end: Any, like: tuple[Clock, pd.Index] | None = None
) -> tuple[list[Realisation], Clock, pd.Index]:
    """Each realisation, the clock and the marks' sorted labels; the last two are a fit's if `like` is."""
    require_same_order(times=times, marks=marks)
    each_times, each_marks = _realisations(times, marks)
    indexes = [given_times(part, "times", like and like[0].in_days) for part in each_times]
    if not any(map(len, indexes)):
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
            "few kinds of event, not sizes or identifiers."
        )
    if like and marks is None and len(labels) > 1:
        raise ValueError(f"The fit used the marks {listed(labels)}, so pass marks.")
    realisations = []
    bounds = (
        _per_realisation(bound, len(indexes), name) for name, bound in {"start": start, "end": end}.items()
    )
    for index, names, first, last in zip(indexes, labelled, *bounds, strict=True):
        codes = np.zeros(len(names), dtype=int) if marks is None else labels.get_indexer(names)
        if (codes < 0).any():
            raise ValueError(f"marks has {listed(pd.unique(names[codes < 0]))}, which the fit did not see.")
        realisations.append(_windowed(clock.elapsed(index, "times"), codes, clock, first, last))
    return realisations, clock, labels


def _windowed(times: np.ndarray, marks: np.ndarray, clock: Clock, start: Any, end: Any) -> Realisation:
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
    order = np.lexsort((marks, times))
    order = order if end is None else order[times[order] < last]
    return times[order], marks[order], first, last


def _realisations(times: Any, marks: Any) -> tuple[list[Any], list[Any]]:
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
    if not (isinstance(times, list | tuple | np.ndarray) and len(times) and np.ndim(times[0])):
        return [times], [marks]
    marks = [None] * len(times) if marks is None else marks
    if len(marks) != len(times):
        raise ValueError(f"times has {len(times)} realisations, and marks has {len(marks)}.")
    if isinstance(times, np.ndarray) and times.dtype.kind == "f":
        # The simulator pads short realisations with NaN at their ends.
        lengths = [np.flatnonzero(~np.isnan(row)).max(initial=-1) + 1 for row in times]
        cut = (
            [row if row is None else row[:n] for row, n in zip(part, lengths, strict=True)]
            for part in (times, marks)
        )
        return next(cut), next(cut)
    return list(times), list(marks)


def _per_realisation(bound: Any, count: int, name: str) -> list[Any]:
    if np.ndim(bound) and len(bound) != count:
        raise ValueError(f"{name} must be one time, or one for each of the {count} realisations.")
    return list(bound) if np.ndim(bound) else [bound] * count


def _as_marks(marks: Any, count: int) -> np.ndarray:
    if marks is None:
        return np.zeros(count, dtype=int)
    marks = pd.Series(marks.cpu().numpy() if isinstance(marks, torch.Tensor) else marks)
    if len(marks) != count:
        raise ValueError(f"times has {count} events, and marks has {len(marks)}.")
    if marks.hasnans:
        raise ValueError(f"marks has no value in row {marks.isna().argmax()}; fill it in or drop the event.")
    return marks.to_numpy()
