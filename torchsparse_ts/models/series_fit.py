"""Fit a series model, look for its background, and fit again with what is found."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchsparse_ts.data.periods import calendar_periods
from torchsparse_ts.data.runs import Runs
from torchsparse_ts.design.background.offers import Setting
from torchsparse_ts.design.background.parts import Background
from torchsparse_ts.design.background.search import extended, pruned
from torchsparse_ts.design.run import Run
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.forecast.paths import Process

MAX_REFITS = 3


def is_auto(value: Any, name: str | None = None) -> bool:
    """If the argument's `name` is given, it must be "auto" or None."""
    auto = isinstance(value, str) and value == "auto"
    if name and not auto and value is not None:
        raise ValueError(f"{name} must be 'auto' or None; got {value!r}.")
    return auto


@dataclass(frozen=True, eq=False)
class SeriesFit:
    """The `process`, and the `plain` one with no background, for rows whose time is not known.

    `calendar` names the periods that the data's dates suggest.
    """

    process: Process
    plain: Process
    calendar: dict[float, str]

    @classmethod
    def of(
        cls, fit: Callable[[Run, Background], Process], data: Runs, run: Run, model: Any, options: Options
    ) -> "SeriesFit":
        in_time, factors = is_auto(model.deterministic), is_auto(model.factors, "factors")
        process = plain = fit(run, Background({}))
        design = plain.fit.design
        if options.lam_rule != "auto" or not design.has_intercept or not (in_time or factors):
            return cls(plain, plain, {})
        longest = next(number for number, part in enumerate(data.parts) if part is data.model)
        calendar = calendar_periods(data.model.values.index, run.position[run.home == longest].numpy())
        levels = in_time and len(data.parts) > 1 and design.drift.is_linear
        position = run.position[plain.rows].numpy()
        setting = Setting(run, plain.memory, position, tuple(calendar), in_time, levels, factors)
        for _ in range(MAX_REFITS):
            with torch.no_grad():
                found = extended(pruned(process.background, process.fit), process.fit, setting)
            if found is process.background:
                break
            process = fit(found.added_to(run), found) if found else plain
        return cls(process, plain, calendar)
