"""What a block may read: the rows before each time, and what is known in advance of that time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from torchsparse_ts.core.run import RowIndex, Run
from torchsparse_ts.core.terms import Terms
from torchsparse_ts.linalg.rows import Rows


@dataclass(frozen=True, eq=False)
class Past:
    """What is known just before each of n times, which are rows of the fit or paths of a forecast.

    A block reads it through `lag`, `lags`, `covariate` and `time`.

    Attributes
    ----------
    series, covariate_terms : list of str, Terms
        The names of the series, and the terms of the covariates.
    windows : Tensor (n, max_lag × series)
        The rows before each time, oldest first, so that they can be a view of the data.
    covariates : Tensor (n or 1, covariates)
    position, run_index : Tensor (n or 1, 1)
        The steps since the first fitted time, and the number of the run.
    exposure : Tensor (n or 1, series or 1)
        The size of each series' population, or 1.
    """

    series: list[str]
    covariate_terms: Terms
    windows: Tensor
    covariates: Tensor
    position: Tensor
    run_index: Tensor
    exposure: Tensor

    @classmethod
    def of(cls, run: Run, max_lag: int) -> "Past":
        """The past of every row of the `run` after its first `max_lag`."""
        width = len(run.series)
        windows = run.values.flatten()[:-width].unfold(0, max_lag * width, width)
        return cls.at(run, slice(max_lag, None), windows)

    @classmethod
    def at(cls, run: Run, rows: RowIndex, windows: Tensor) -> "Past":
        """The past of these `rows` of the `run`, if the `windows` had come before them."""
        places = run.position[rows, None], run.run_index[rows, None]
        exposure = torch.ones_like(places[0]) if run.exposure is None else run.exposure[rows]
        return cls(run.series, run.covariate_terms, windows, run.covariates[rows], *places, exposure)

    def __getitem__(self, rows: RowIndex) -> "Past":
        return Past(self.series, self.covariate_terms, *(part[rows] for part in self._tensors))

    @property
    def _tensors(self) -> tuple[Tensor, ...]:
        return self.windows, self.covariates, self.position, self.run_index, self.exposure

    @property
    def max_lag(self) -> int:
        return self.windows.shape[1] // len(self.series)

    @property
    def time(self) -> Tensor:
        """The number of steps since the first fitted time, (n,)."""
        return self.position[:, 0].expand(len(self.windows))

    @cached_property
    def lags(self) -> Tensor:
        """Lag 1 of every series, then lag 2, and so on: (n, max_lag × series)."""
        if self.max_lag == 1:
            return self.windows
        places = torch.arange(self.windows.shape[1], device=self.windows.device).view(self.max_lag, -1)
        return self.windows.T.index_select(0, places.flip(0).flatten()).T

    def lag(self, lag: int, series: Any = None) -> Tensor:
        """The values (n,) of the named `series`, `lag` steps back. A lone series needs no name."""
        if lag not in range(1, self.max_lag + 1):
            raise ValueError(f"A block asks for lag {lag!r}, but the lags are 1 to max_lag={self.max_lag}.")
        column = 0 if series is None and len(self.series) == 1 else _place(series, self.series, "series")
        return self.windows[:, column - lag * len(self.series)]

    def covariate(self, name: Any) -> Tensor:
        """The values (n,) of the named column of `exog`, at the time that is predicted."""
        column = _place(name, list(self.covariate_terms.name), "covariate")
        return self.covariates[:, column].expand(len(self.windows))

    def rows(self, build: Callable[["Past"], Tensor]) -> Rows:
        """The matrix `build(past)`, which is worked out for a chunk of rows at a time."""
        return Rows(self._tensors, partial(_built, build, self.series, self.covariate_terms))


def _built(build: Callable[[Past], Tensor], *fields: Any) -> Tensor:
    return build(Past(*fields))


def _place(name: Any, names: list[str], kind: str) -> int:
    if str(name) not in names:
        raise ValueError(
            f"A block asks for the {kind} {name!r}, which is not among those such as {names[:3]}."
        )
    return names.index(str(name))
