"""What a series model looks for beside its links: recording errors, and a background."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch

from torchsparse_ts.data.periods import calendar_periods
from torchsparse_ts.data.runs import Runs
from torchsparse_ts.design.background.offers import Setting
from torchsparse_ts.design.background.parts import Background
from torchsparse_ts.design.background.probe import Probe
from torchsparse_ts.design.background.search import settled
from torchsparse_ts.design.deterministic import Named, resolved_terms
from torchsparse_ts.design.recording_errors import recording_errors
from torchsparse_ts.design.run import Run
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.terms import Group
from torchsparse_ts.forecast.paths import Process
from torchsparse_ts.results.cleaned import CleanedData, WrongCells

AnyProcess = TypeVar("AnyProcess", bound=Process)


def is_auto(value: Any, name: str | None = None) -> bool:
    """If the argument's `name` is given, it must be "auto" or None."""
    auto = isinstance(value, str) and value == "auto"
    if name and not auto and value is not None:
        raise ValueError(f"{name} must be 'auto' or None; got {value!r}.")
    return auto


@dataclass(frozen=True)
class Search:
    """The trends and seasons that the user `named`; and whether to look for others, factors and errors."""

    named: list[Named]
    in_time: bool
    factors: bool
    outliers: bool

    @classmethod
    def of(cls, deterministic: Any, factors: Any, outliers: Any) -> "Search":
        in_time = is_auto(deterministic)
        named = [] if in_time else resolved_terms(deterministic)
        return cls(named, in_time, is_auto(factors, "factors"), is_auto(outliers, "outliers"))

    def cleaned(self, given: Runs, dt: Any = 1.0) -> CleanedData:
        data = CleanedData.of(given, self.named, dt)
        if self.outliers:
            data = data.without(_wrong_cells(data.run))
        return data.filled_with(data.run.guesses())

    def fitted(
        self, fit: Callable[[Run, Background], AnyProcess], data: CleanedData, options: Options
    ) -> tuple[AnyProcess, AnyProcess]:
        """The process with the background that the data show, and the plain one with none."""
        run = data.run
        plain = fit(run, Background({}))
        design = plain.fit.design
        if options.lam_rule != "auto" or plain.fit.joint or not (self.in_time or self.factors):
            return plain, plain
        setting = replace(
            setting_of(data, plain.memory, plain.rows),
            in_time=self.in_time,
            run_levels=self.in_time and len(data.given.parts) > 1 and design.drift.is_linear,
            factors=self.factors,
        )
        _, process = settled(
            plain,
            lambda found: fit(found.added_to(run), found),
            setting,
            lambda each, links: Probe.of(each.fit, links),
            lambda each: (each.fit.design.terms, each.fit.theta / each.fit.theta_stderr),
        )
        return process, plain


def _wrong_cells(run: Run) -> WrongCells:
    values = run.values.numpy()
    exog = run.covariates[:, torch.from_numpy(run.covariate_terms.group == Group.EXOG)].numpy()
    counts = ~((values < 0) | (values > np.floor(values))).any(0)
    expected = recording_errors(values, exog, run.age.numpy(), counts)
    row, column = np.nonzero(~np.isnan(expected))
    return WrongCells(row, column, expected[row, column])


def calendar_of(data: CleanedData) -> dict[float, str]:
    """The periods, in steps, that the dates of the longest run suggest."""
    runs = data.given
    longest = next(number for number, part in enumerate(runs.parts) if part is runs.model)
    return calendar_periods(runs.model.values.index, data.run.position[data.run.home == longest].numpy())


def setting_of(data: CleanedData, memory: int, rows: slice) -> Setting:
    """For a search among functions of time alone."""
    return Setting(data.run.position[rows].numpy(), tuple(calendar_of(data)), data.run, memory)
