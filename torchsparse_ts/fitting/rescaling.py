"""Choose the scale on which a series is fitted, for the settings `log` and `holidays`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torchsparse_ts.background.codes import coded_cells
from torchsparse_ts.background.holiday_effects import holiday_effects
from torchsparse_ts.background.recording_errors import WrongCells
from torchsparse_ts.blocks.holidays import Holidays, indicators
from torchsparse_ts.core.calendar import WEEK
from torchsparse_ts.core.terms import Group
from torchsparse_ts.data.holidays import holiday_days, wall_hours
from torchsparse_ts.data.tables import listed
from torchsparse_ts.fitting.search import Search, calendar_of
from torchsparse_ts.results.cleaned import CleanedData, as_run
from torchsparse_ts.results.scale import Scale


@dataclass(frozen=True, kw_only=True)
class RescalingSearch(Search):
    """A search whose cleaned data also lose their `holidays`, and become logarithms if `log` is true."""

    log: bool
    holidays: Any

    def cleaned(self, *arguments: Any, **options: Any) -> CleanedData:
        """The cleaned data on the new scale. Errors are found first, since a code may be negative."""
        data = super().cleaned(*arguments, **options)
        scale = Scale(self.log)
        if self.holidays is not None:
            hours = wall_hours(data.given.values.index)
            days = holiday_days(self.holidays, data.given.values.index.get_level_values(-1))
            data = _with_spikes_kept(data, indicators(days, hours).sum(1) > 0)
            values = data.run.observed.numpy()
            is_whole = ~((values < 0) | (values % 1 > 0)).any(0) & (not self.log)
            scale = Scale(self.log, _effects(data, days, hours), is_whole)
        layout = replace(data.layout, scale=scale)
        as_run(data.history, layout)  # A spike that has no weight in the fit needs a logarithm in a forecast.
        run = as_run(data.clean, layout)
        return replace(data, layout=layout, run=run).filled_with(run.guesses())


def _with_spikes_kept(data: CleanedData, near_holiday: np.ndarray) -> CleanedData:
    """The `data`, in whose rows `near_holiday` only a code counts as a recording error."""
    wrong = data.wrong
    is_code = coded_cells(data.given.values.to_numpy())[wrong.row, wrong.column]
    is_zero = data.given.values.to_numpy()[wrong.row, wrong.column] == 0  # as in a shop that is closed
    is_error = ~near_holiday[wrong.row] | (is_code & ~is_zero)
    wrong = WrongCells(*(part[is_error] for part in wrong))
    return CleanedData.of(data.given, data.layout, wrong=wrong, cleans=data.cleans)


def _effects(data: CleanedData, days: dict[str, np.ndarray], hours: np.ndarray) -> Holidays:
    """The effects of the `days`, with errors that depend on the last steps, days and weeks."""
    steps = {name: round(period) for period, name in calendar_of(data).items()}
    if "week" not in steps:
        raise ValueError("holidays needs rows that are a day apart or less. Else pass their number as exog.")
    if not indicators(days, hours).nnz:
        raise ValueError("None of the holidays falls within the data, so their effects cannot be learnt.")
    table = data.clean.values
    if (is_binary := (table.isin([0, 1]) | table.isna()).all() & (table == 1).any()).any():
        raise ValueError(
            f"holidays cannot scale {listed(table.columns[is_binary])}, of 0 and 1. Pass them as exog."
        )
    cycles = [
        *(steps.get("day", 1) * day for day in range(WEEK)),
        *(steps["week"] * week for week in (1, 2, 3)),
    ]
    lags = sorted({cycle + step for cycle in cycles for step in (0, 1, 2)} - {0})
    lags = [lag for lag in lags if lag <= max(1, int(data.run.age.max()) // 3)]
    exog = data.run.filled().covariates.numpy()[:, data.run.covariate_terms.group == Group.EXOG]
    return holiday_effects(days, data.run.observed.numpy(), exog, hours, data.run.age.numpy(), lags)
