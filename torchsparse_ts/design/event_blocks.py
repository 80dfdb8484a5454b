"""A Hawkes process as a regression of the rate on the counts in blocks of lags (section 3.3)."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.design import event_bins
from torchsparse_ts.design.event_bins import Events
from torchsparse_ts.estimation.design import Design
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.terms import Group, Terms
from torchsparse_ts.linalg.rows import Rows

MIN_EVENTS = 5
MAX_TERMS = 100_000


@dataclass(frozen=True, eq=False)
class Blocks:
    """Bins of one `width`, and the blocks' `edges` in whole bins.

    `rounded` says that the times lie on the bins, and `literal` that the user chose them.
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
    ) -> "Blocks":
        if (count := sum(part.counted.sum() for part in events)) < MIN_EVENTS:
            raise ValueError(f"Too few events: {count} lie in the window, and {MIN_EVENTS} are needed.")
        unit = None if bin_width else event_bins.resolution(events, max_lag)
        width = bin_width or unit or max_lag / event_bins.FINE_BINS
        n_bins = int(max_lag / width + 1e-6)
        if not n_bins:
            cause = "bin_width" if bin_width else "the resolution of the times"
            raise ValueError(f"max_lag, {max_lag:g}, is shorter than {cause}, {width:g}.")
        if edges is not None:
            lags = np.array([0.0, *edges, max_lag])
            if lags.max() > max_lag:
                raise ValueError(f"blocks must end at max_lag, {max_lag:g}; got {lags.max():g}.")
        elif not bin_width:
            lags = event_bins.halving_edges(events, max_lag)
        elif n_bins * len(marks) > MAX_TERMS:
            raise ValueError(f"bin_width gives {n_bins * len(marks):,} terms; the limit is {MAX_TERMS:,}.")
        else:
            lags = width * np.arange(n_bins + 1)
        return cls(
            marks, width, np.unique((lags / width + 1e-6).astype(np.int64)), bool(unit), bool(bin_width)
        )

    @property
    def lags(self) -> np.ndarray:
        return self.edges * self.width

    def design(self, events: list[Events], options: Options) -> Design:
        """Terms run over blocks, then sources. Every mark is a target."""
        n_marks, merge = len(self.marks), options.lam_rule != "cv"
        bins = event_bins.collapse(events, n_marks, self.width, self.edges, self.rounded, merge)
        prefixes = [""] if n_marks == 1 else [f"{mark} " for mark in self.marks]
        names = [
            f"{mark}lag {low:.4g} to {high:.4g}" for low, high in pairwise(self.lags) for mark in prefixes
        ]
        block, source = np.divmod(np.arange(len(names)), n_marks)
        terms = Terms.of(names, Group.LINK, source[:, None], block + 1, positive=True)
        if options.revise and not self.literal:
            # A burst can hide a mark's own kernel from a penalised fit, so that kernel enters unpenalised.
            terms = replace(terms, kept=terms.own, tentative=terms.own)
        counts, frequency = torch.from_numpy(bins.counts), torch.from_numpy(bins.frequency)
        features, rates = (
            Rows((counts[1:].flatten(0, 1).T,), Tensor.double),
            counts[0].squeeze(0).double() / self.width,
        )
        return Design.of(features, rates, terms, options, positive_intercept=True, frequency=frequency)
