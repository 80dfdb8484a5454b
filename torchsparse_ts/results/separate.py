"""What a fit with `links=False` reports: the answers of its batches of series, side by side."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchsparse_ts.core.fit import Fit
from torchsparse_ts.core.terms import Group, Terms
from torchsparse_ts.data.runs import Runs
from torchsparse_ts.linalg.nested import changed
from torchsparse_ts.results.background import background_table
from torchsparse_ts.results.lags import LagResult, instability_of
from torchsparse_ts.results.progress import in_turn
from torchsparse_ts.results.result import Contrasts, Facts, Result, rows_used, weight_rows
from torchsparse_ts.results.series import Request, Tabulate

BY_TERM = "theta", "theta_stderr", "active", "dantzig_theta", "bound"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class JoinedFit(Fit):
    """The coefficients of several `fits`, with a row for each series and without their backgrounds."""

    fits: tuple[Fit, ...]

    @classmethod
    def of(cls, *fits: Fit) -> "JoinedFit":
        """The `fits` as one. Where variance models differ in size, `h` is padded with NaN."""
        by_term: dict[str, Any] = {
            name: torch.vstack([getattr(fit, name)[..., fit.terms.shown] for fit in fits]) for name in BY_TERM
        }
        return cls(
            fits=fits,
            h=pad_sequence([row for fit in fits for row in torch.atleast_2d(fit.h)], True, torch.nan),
            power=torch.vstack([fit.power for fit in fits]),
            steps_converged=torch.vstack([fit.steps_converged for fit in fits]),
            workplace=fits[0].workplace,
            **by_term,
        )

    @cached_property
    def terms(self) -> Terms:
        """The terms of any one series, but for its background."""
        terms = self.fits[0].terms
        return changed(terms[terms.group != Group.BACKGROUND], lambda mask, _: torch.atleast_2d(mask)[0])

    @property
    def n_rows(self) -> Tensor:
        return torch.hstack([fit.n_rows for fit in self.fits])

    @property
    def variance_name(self) -> str:
        return ", ".join(sorted({fit.variance_name for fit in self.fits}))

    @property
    def errors(self) -> str:
        return self.fits[0].errors


@dataclass(frozen=True, eq=False)
class SeparateResult(Result):
    """The `given` data, whose series were fitted apart in consecutive `batches`."""

    given: Runs
    batches: list[LagResult]
    searched = None  # No drift of the user's own is fitted in this way.

    @cached_property
    def fit(self) -> JoinedFit:
        return JoinedFit.of(*(batch.fit for batch in self.batches))

    @property
    def targets(self) -> pd.Index:
        return self.given.values.columns

    @property
    def instability(self) -> str:
        worst = self._radii.argmax()
        return instability_of(
            f"The fit of '{self.targets[worst]}'", self._radii[worst], len(self.given.values)
        )

    def facts(self) -> Facts:
        """The summary's first lines, which count the series that have each kind of background."""
        facts: Facts = {"Series": f"{len(self.targets):,}, each fitted on its own past"}
        for kind, series in self._background.explode("series").groupby("kind")["series"]:
            facts[kind.capitalize()] = f"in {series.nunique():,} series, listed in background_"
        return facts | rows_used(self.fit)

    def arranged(self, values: Any) -> np.ndarray:
        """The `values` (series, terms) as (lag, series); those of a basis stay as they are."""
        found = super().arranged(values)
        return found.squeeze(2) if found.ndim == 3 else found

    def attributes(self) -> dict[str, Any]:
        return super().attributes() | {
            "background_": self._background,
            "outliers_": pd.concat([batch.data.errors for batch in self.batches], ignore_index=True),
            "inputs_": np.vstack([batch.inputs() for batch in self.batches]),
            "spectral_radius_": self._radii,
            "block_coef_": self.fit.theta.numpy()[:, self.terms.group == Group.BLOCK],
        }

    def combines(self, asked: bool | None = None) -> bool:
        return self.batches[0].combines(asked)

    def drawn(
        self,
        steps: Any,
        n_paths: int,
        request: Request,
        history: Any,
        random_state: int | None,
        tabulate: Tabulate,
    ) -> Any:
        """The batches' tables as one, with the rows of each time together. See `SeriesResult.drawn`."""
        runs = None if history is None else self.given.like(history, "history")
        request = replace(request, series=self.targets)
        # With one seed all batches draw on the same past errors, which keeps their correlation.
        seed = int(np.random.default_rng().integers(2**63)) if random_state is None else random_state

        def by_series(paths: Tensor, mean: Any) -> pd.DataFrame:
            return tabulate(paths, pd.DataFrame(mean))  # A batch of one series keeps its name too.

        tables = [
            batch.drawn(steps, n_paths, request, runs and runs.columns(span), seed, by_series)
            for batch, span in self.spans("Forecasting")
        ]
        if "series" not in tables[0].index.names:
            return pd.concat(tables, axis=1)
        n_times = len(tables[0]) // len(self.batches[0].series)
        times = np.hstack([np.arange(n_times).repeat(len(batch.series)) for batch in self.batches])
        return pd.concat(tables).iloc[times.argsort(stable=True)]

    def predicted(self, X: Any, request: Request, densities: bool = False) -> Any:
        data = self.given.like(X, "X")
        tables = [
            each.one_step(data.columns(span), request, densities) for each, span in self.spans("Predicting")
        ]
        return data.as_given(np.hstack(tables), X)

    def contrasts(self, weights: Any, method: str) -> Contrasts:
        rows = weight_rows(weights, self.terms, has_intercept=True)
        found = [batch.contrasts(rows, method) for batch in self.batches]
        estimate = torch.vstack([each.estimate for each in found])
        covariance = torch.cat([each.covariance.view(-1, len(rows), len(rows)) for each in found])
        return Contrasts(rows, estimate, covariance, self.targets)

    def spans(self, title: str) -> Iterator[tuple[LagResult, slice]]:
        """Each batch with the places of its series, under a progress bar with this `title`.

        One of several batches is a copy, so that what it works out is not kept in memory.
        """
        start = 0
        for batch in in_turn(self.batches, title):
            span = slice(start, start := start + len(batch.series))
            yield batch if len(self.batches) == 1 else replace(batch), span

    def _table(self, cells: np.ndarray, alpha: float, method: str) -> pd.DataFrame:
        """The estimates of the `cells`, each from the batch of its series."""
        target, term = np.divmod(cells, len(self.terms))
        tables = []
        for batch, span in self.spans("Testing"):
            rows = np.flatnonzero((span.start <= target) & (target < span.stop))
            own = (target[rows] - span.start) * len(batch.terms) + batch.terms.shown[term[rows]]
            tables.append(batch._table(own, alpha, method).set_axis(rows))
        labels = [self.targets[target], self.terms.name[term].tolist()]
        return (
            pd.concat(tables)
            .sort_index()
            .set_axis(pd.MultiIndex.from_arrays(labels, names=["target", "term"]))
        )

    @cached_property
    def _radii(self) -> np.ndarray:
        return np.hstack([batch.process.spectral_radius for batch in self.batches])

    @cached_property
    def _background(self) -> pd.DataFrame:
        return background_table([found for batch in self.batches for found in batch.background.by_series()])
