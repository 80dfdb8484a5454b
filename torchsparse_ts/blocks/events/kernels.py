"""A Hawkes process's rate in terms of the counts in blocks of lags (section 3.3)."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.blocks.events.baseline import BaselineTerms
from torchsparse_ts.blocks.events.bins import (
    FINE_BINS,
    Events,
    collapse,
    halving_edges,
    on_one_axis,
    resolution,
)
from torchsparse_ts.blocks.events.cells import cells_of_each, shared_cells
from torchsparse_ts.blocks.findings import Finding
from torchsparse_ts.core.design import Design
from torchsparse_ts.core.terms import Group, Terms
from torchsparse_ts.estimation.designs import design_of
from torchsparse_ts.estimation.events.likelihood import Cells
from torchsparse_ts.estimation.events.record import Record
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.linalg.rows import Rows

MIN_EVENTS = 5
ROUNDING = 1e-6  # of a bin, by which a lag may fall short of its edge
MAX_TERMS = 100_000
DELAY_STEPS = 16  # into which the blocks that hold delays are divided, between them
MAX_RECORDS = 100  # in max_lag; the bins, which are a share of it, must still resolve the record
# Where a signed rate is cut off at zero is seen at this many times for each of a mark's events, or at least
# so many. Multiples of the golden ratio spread them evenly, yet in step with no rhythm.
SAMPLES_PER_EVENT, LEAST_SAMPLES, GOLDEN = 5, 20_000, (5**0.5 - 1) / 2


@dataclass(frozen=True, eq=False)
class LagBlocks:
    """The blocks of lags on which kernels are constant: their `edges`, in whole bins of one `width`.

    `rounded` says that the times lie on the bins, and `literal` that the user chose the bins.
    """

    marks: list[str]
    width: float
    edges: np.ndarray
    rounded: bool
    literal: bool

    @classmethod
    def of(
        cls,
        events: list[Events],
        marks: list[str],
        max_lag: float,
        edges: list[float] | None,
        bin_width: float | None,
    ) -> "LagBlocks":
        """The blocks on the user's `edges` or `bin_width`, or else halving from `max_lag`."""
        if (count := sum(part.counted.sum() for part in events)) < MIN_EVENTS:
            raise ValueError(f"Too few events: {count} lie in the window, and {MIN_EVENTS} are needed.")
        longest = max(part.end - part.times.min(initial=part.start) for part in events)
        if max_lag > MAX_RECORDS * longest:
            raise ValueError(
                f"max_lag, {max_lag:g}, is far longer than the record, {longest:g}. Are they in one unit?"
            )
        unit = None if bin_width else resolution(events, max_lag)
        width = bin_width or unit or max_lag / FINE_BINS
        n_bins = int(max_lag / width + ROUNDING)
        if not n_bins:
            cause = "bin_width" if bin_width else "the resolution of the times"
            raise ValueError(f"max_lag, {max_lag:g}, is shorter than {cause}, {width:g}.")
        if edges is not None:
            lags = np.array([0.0, *edges, max_lag])
            if lags.max() > max_lag:
                raise ValueError(f"blocks must end at max_lag, {max_lag:g}; got {lags.max():g}.")
        elif not bin_width:
            lags = halving_edges(events, max_lag)
        elif n_bins * len(marks) > MAX_TERMS:
            raise ValueError(f"bin_width gives {n_bins * len(marks):,} terms; the limit is {MAX_TERMS:,}.")
        else:
            lags = width * np.arange(n_bins + 1)
        return cls(
            marks, width, np.unique((lags / width + ROUNDING).astype(np.int64)), bool(unit), bool(bin_width)
        )

    @property
    def lags(self) -> np.ndarray:
        return self.edges * self.width

    @property
    def unit(self) -> float:
        """The unit to which the times are rounded, or 0 if they are not."""
        return self.width * self.rounded

    def divided(self, chosen: np.ndarray) -> "LagBlocks":
        """The same blocks, with those at the positions `chosen` divided evenly."""
        n_parts = max(2, DELAY_STEPS // len(chosen))
        finer = np.linspace(self.edges[chosen], self.edges[chosen + 1], n_parts + 1, dtype=np.int64)
        return replace(self, edges=np.union1d(self.edges, finer))

    def terms(self, positive: bool) -> Terms:
        """A term for each block and source, with the sources of one block side by side."""
        prefixes = [""] if len(self.marks) == 1 else [f"{mark} " for mark in self.marks]
        names = [
            f"{mark}lag {low:.4g} to {high:.4g}" for low, high in pairwise(self.lags) for mark in prefixes
        ]
        block, source = np.divmod(np.arange(len(names)), len(self.marks))
        return Terms.of(names, Group.LINK, source[:, None], block + 1, positive)

    def windows(self, events: list[Events]) -> list[Events]:
        """The events with windows of whole bins, in the middle of which rounded times lie."""
        bins, _, windows = on_one_axis(events, self.width, 0, self.rounded)
        firsts = np.cumsum([0, *(len(part.times) for part in events)])
        moved = []
        for part, first, (low, high) in zip(events, firsts, windows, strict=False):
            start = part.times[0] + (low - bins[first] - 0.5) * self.width if len(part.times) else part.start
            moved.append(part._replace(start=start, end=start + (high - low) * self.width))
        return moved

    def rows(
        self, events: list[Events], varying: BaselineTerms, keep: Any, signed: bool, common: bool
    ) -> tuple[Record, Cells, Terms]:
        """The data and terms of the exact likelihood. With `common`, all other marks are one more source."""
        edges = np.append(self.edges, 2 * self.edges[-1])
        bins, marks, ends = on_one_axis(events, self.width, int(edges[-1]), self.rounded)
        windows = self.windows(events)
        opened = [low + self._open_bins(part, varying) for part, (low, _) in zip(windows, ends, strict=True)]
        record = Record(
            bins,
            marks,
            np.ones(len(bins)),
            np.concatenate(opened),
            edges,
            self.width,
            len(self.marks),
            common,
        )
        spans = (
            cells_of_each(windows, varying)
            if varying.background.run_levels
            else shared_cells(windows, varying)
        )
        starts = np.array([part.start for part in windows])

        def cell_of(at: np.ndarray) -> np.ndarray:
            window = ends[:, 1].searchsorted(at, "right")
            return spans.cell_at(starts[window] + (at - ends[window, 0] + 0.5) * self.width, window)

        sampled = _sampled_bins(record) if signed else bins[:0]
        cells = Cells(
            spans.columns,
            spans.time,
            cell_of(bins),
            sampled,
            cell_of(sampled),
            varying.knee,
            varying.least_events,
        )
        n_levels = spans.columns.shape[1] - len(varying.terms) - 1
        levels = Terms.of(
            [f"level of realisation {number + 1}" for number in range(n_levels)], Group.BACKGROUND
        )
        pooled = Terms.of([f"common {block}" for block in range(record.n_blocks * common)], Group.BACKGROUND)
        # It must be selected, since heights that are never negative would take from the baseline by chance.
        pooled = replace(pooled, kept=torch.zeros_like(pooled.kept))
        intercept = Terms.of(["intercept"], Group.INTERCEPT)
        terms = (self.terms(not signed) + levels + varying.terms + pooled + intercept).keeping(keep)
        return record, cells, replace(terms, kept=terms.kept | torch.from_numpy(terms.group == Group.EXOG))

    def _open_bins(self, events: Events, varying: BaselineTerms) -> np.ndarray:
        """The ends (count, 2) of the spans of a window that are open, in bins from its start."""
        spans = varying.hours.open_spans(events.start, events.end)
        return ((spans - events.start) / self.width).round().astype(np.int64)

    def design(self, events: list[Events], options: Options) -> Design:
        """The design of the paper's regression on counts in bins, in which every mark is a target."""
        merge = options.lam_rule != "cv"  # Folds need their rows in time order.
        counts, frequency = collapse(events, len(self.marks), self.width, self.edges, self.rounded, merge)
        terms = self.terms(positive=True)
        if options.revise and not self.literal:
            # A burst can hide a mark's own kernel from a penalised fit, so that kernel enters unpenalised.
            terms = replace(terms, kept=terms.own, tentative=terms.own)
        by_column = torch.from_numpy(counts).permute(1, 2, 0).contiguous()
        features = Rows((by_column[1:].flatten(0, 1).T,), Tensor.double)
        rates = by_column[0].squeeze(0).double() / self.width
        return design_of(
            features, rates, terms, options, positive_intercept=True, frequency=torch.from_numpy(frequency)
        )


def described_common_input(ratio: float) -> Finding:
    line = f"a branching ratio of {ratio:.3g} from each other mark, beside the links"
    return Finding("common input", ratio, line)


def _sampled_bins(record: Record) -> np.ndarray:
    """Bins that are spread evenly over the open time."""
    lengths = np.diff(record.windows)[:, 0].cumsum()
    count = max(LEAST_SAMPLES, SAMPLES_PER_EVENT * len(record.bins) // record.n_marks)
    passed = np.sort(np.arange(count) * GOLDEN % 1 * lengths[-1]).astype(np.int64)
    return passed + (record.windows[:, 1] - lengths)[lengths.searchsorted(passed, "right")]
