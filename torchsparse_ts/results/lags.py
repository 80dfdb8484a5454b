"""What `INAR` and `Autoregression` report of their fit."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchsparse_ts.blocks.past import Past
from torchsparse_ts.blocks.user_block import UserBlock
from torchsparse_ts.core.terms import Group
from torchsparse_ts.forecast.combined import Combined
from torchsparse_ts.forecast.lags import LagProcess
from torchsparse_ts.forecast.paths import Process, is_plain
from torchsparse_ts.forecast.seasons import seasonal_columns
from torchsparse_ts.links.graph import Graph, graph_of
from torchsparse_ts.links.panel import Panel
from torchsparse_ts.results.result import Facts
from torchsparse_ts.results.series import SeriesResult

EXPLOSIVE = 4.0  # the logarithm of what a root would make a shock grow to over the record


@dataclass(frozen=True, eq=False)
class LagResult(SeriesResult):
    """The result of a lag model, whose forecasts may be combined."""

    process: LagProcess
    plain: LagProcess

    def facts(self) -> Facts:
        facts = super().facts() | {"Response": self.fit.response_name}
        if not np.isnan(radius := self.process.spectral_radius):
            facts["Spectral radius"] = f"{radius:.4g} (stationary if below 1)"
        return facts

    @property
    def instability(self) -> str:
        return instability_of("The fit", self.process.spectral_radius, len(self.data.run.values))

    def attributes(self) -> dict[str, Any]:
        return super().attributes() | {
            "spectral_radius_": self.process.spectral_radius,
            "block_coef_": self.fit.theta.numpy()[..., self.terms.group == Group.BLOCK],
        }

    @property
    def has_named_times(self) -> bool:
        past = Past.of(self.fitted_run(self.process).filled(), self.process.memory)
        written = [part for part in getattr(self.process.blocks, "parts", ()) if isinstance(part, UserBlock)]
        return super().has_named_times or any(block.reads_time(past) for block in written)

    def graph(self) -> Graph:
        """It starts from the data and the functions of time. Factors would swallow links within a step."""
        process = self.process
        run = self.fitted_run(process)
        if not is_plain(process.fit):
            raise ValueError(
                "graph() finds bends by itself. Call it on a fit with no drift, basis or blocks."
            )
        panel = Panel.of_lags(run, process.memory, process.fit, self.hidden_factors)
        lagged, now, is_directed = graph_of(
            panel, process.memory, self.allowed_links, self.n_factors, self.fit.solver
        )
        return Graph(lagged * ~self.twins, now, is_directed)

    def effects(self, alpha: float) -> pd.DataFrame:
        raise ValueError("effects() needs shared=True, and a covariate that differs by series.")

    def combined(self, process: Process, in_time: bool = True) -> Process:
        """The combination of `process` with dense members, which is fitted on first use."""
        assert isinstance(process, LagProcess)
        if not process.fit.theta.isfinite().all():
            return process
        key = process is self.process, in_time
        if key not in self._combinations:
            run = self.fitted_run(process)
            period = self.period if in_time else 1
            waves = seasonal_columns(run, process.background, period, process.n_apart > 1)
            with torch.no_grad():
                self._combinations[key] = Combined.of(process, run, waves, period)
        return self._combinations[key]

    @cached_property
    def _combinations(self) -> dict[tuple[bool, bool], Process]:
        return {}


def instability_of(fit: str, radius: float, n_rows: int) -> str:
    """A warning if the `fit` to so many rows has an explosive root of this `radius`, else nothing."""
    # A root near 1 is a trend or a random walk, which forecasts and tests of links allow for.
    if not (radius - 1) * n_rows >= EXPLOSIVE:
        return ""
    return (
        f"{fit} is not stationary: its spectral radius is {radius:.6g}. Intervals "
        "may not hold and the model alone forecasts growth without bound. Try logarithms or differences."
    )
