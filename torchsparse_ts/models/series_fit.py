"""Fit a series model, look for its background, and fit again with what is found."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torchsparse_ts.data.periods import calendar_periods
from torchsparse_ts.data.runs import Runs
from torchsparse_ts.design.background.offers import Setting
from torchsparse_ts.design.background.parts import Background
from torchsparse_ts.design.background.probe import Probe
from torchsparse_ts.design.background.search import settled
from torchsparse_ts.design.run import Run
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.forecast.paths import Process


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
        plain = fit(run, Background({}))
        design = plain.fit.design
        if options.lam_rule != "auto" or not design.has_intercept or not (in_time or factors):
            return cls(plain, plain, {})
        setting, calendar = setting_of(data, run, plain.memory, plain.rows)
        levels = in_time and len(data.parts) > 1 and design.drift.is_linear
        _, process = settled(
            plain,
            lambda found: fit(found.added_to(run), found),
            replace(setting, in_time=in_time, run_levels=levels, factors=factors),
            lambda each, links: Probe.of(each.fit, links),
            lambda each: (each.fit.design.terms, each.fit.theta / each.fit.theta_stderr),
        )
        return cls(process, plain, calendar)


def setting_of(data: Runs, run: Run, memory: int, rows: slice) -> tuple[Setting, dict[float, str]]:
    """For functions of time alone; and the calendar's periods."""
    longest = next(number for number, part in enumerate(data.parts) if part is data.model)
    calendar = calendar_periods(data.model.values.index, run.position[run.home == longest].numpy())
    return Setting(run.position[rows].numpy(), tuple(calendar), run, memory), calendar
