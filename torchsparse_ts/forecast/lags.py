"""A fitted autoregression, run forward."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.past import Past
from torchsparse_ts.blocks.shared_lags import SharedMean
from torchsparse_ts.core.drift import Exponential
from torchsparse_ts.core.run import RowIndex, Run
from torchsparse_ts.core.terms import Group
from torchsparse_ts.forecast.noise import Noise
from torchsparse_ts.forecast.paths import Process, is_plain
from torchsparse_ts.forecast.stability import spectral_radius
from torchsparse_ts.linalg.rows import Rows


@dataclass(frozen=True, eq=False)
class LagProcess(Process):
    """A fitted autoregression. If it `has_law`, its noise follows the family's law, else the residuals."""

    has_law: bool

    @cached_property
    def spectral_radius(self) -> float:
        return spectral_radius(self.feedback()) if is_plain(self.fit) else np.nan

    @cached_property
    def noise(self) -> Noise:
        return Noise.of(self.fit.family, self.fit.design.response, *self.fit.moments(), self.has_law)

    @cached_property
    def ceiling(self) -> Tensor | None:
        """Each series' greatest value, at which the lags of an exponential mean stop, lest it explode."""
        feeds = isinstance(self.fit.design.drift, Exponential) and self.fit.terms.group[0] == Group.LINK
        return torch.atleast_2d(self.fit.design.response).amax(1) if feeds else None

    def expected(self, windows: Tensor, run: Run, rows: RowIndex) -> tuple[Tensor, Rows]:
        """The mean (..., n) at the `rows` after the `windows` of `Past`, and the features of its variance."""
        return self.mean_at(Past.at(run, rows, windows))

    @cached_property
    def uses_covariates(self) -> bool:
        """Whether the mean may depend on the user's covariates, directly or through a block."""
        groups = self.fit.terms.group
        may_read = np.isin(groups, (Group.BLOCK, Group.EXOG, Group.EXOG_LAG))
        return Group.EXOG in groups and bool((self.fit.active.cpu().numpy() & may_read).any())

    def variance(self, features: Rows, mean: Tensor) -> Tensor:
        return self.fit.variance_at(features, mean)

    def unknown(self, run: Run) -> Tensor:
        """A mask (series, time) of the means that need a missing value."""
        return self.needs_missing(Past.of(run, self.memory))

    def one_step_means(self, run: Run) -> Tensor:
        return torch.atleast_2d(self._one_step(run)[0]).masked_fill(self.unknown(run), torch.nan)

    def one_step_variances(self, run: Run, mean: Tensor) -> Tensor:
        return self.variance(self._one_step(run)[1], mean)

    def step(
        self, past: Tensor, run: Run, now: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        """The means of the rows `now` after each `past`, and draws with noise. See `Process.step`."""
        if self.ceiling is not None:
            seen = run.values[now.unsqueeze(1) + torch.arange(-self.memory, 0, device=now.device)]
            past = past.minimum(self.ceiling.fmax(seen))
        mean, features = self.expected(past.flatten(1), run, now)
        mean = mean + self.fit.mean_residual
        drawn = (
            mean if generator is None else self.noise.added(mean, self.variance(features, mean), generator)
        )
        return torch.atleast_2d(mean).T, torch.atleast_2d(drawn).T

    def _one_step(self, run: Run) -> tuple[Tensor, Rows]:
        run = run.filled()
        return self.expected(Past.of(run, self.memory).windows, run, self.rows)


@dataclass(frozen=True, eq=False)
class SharedProcess(LagProcess):
    """The fit holds the links of single pairs, on top of a mean that all series `share`."""

    blocks: SharedMean
    has_covariates: bool

    @property
    def uses_covariates(self) -> bool:
        return self.has_covariates

    def unknown(self, run: Run) -> Tensor:
        return self.blocks.sharing.lacking(run)

    def feedback(self) -> np.ndarray:
        return super().feedback() + self.blocks.feedback()

    @property
    def background_in_use(self) -> Background:
        every = np.ones(len(self.fit.theta), dtype=bool)
        return replace(self.background, parts=dict.fromkeys(self.background.parts, every))


@dataclass(frozen=True, eq=False)
class ApartProcess(LagProcess):
    """A batch of series, each of which has only its own lags and its own background."""

    @property
    def n_apart(self) -> int:
        return len(self.fit.theta)

    @cached_property
    def spectral_radius(self) -> Any:
        """That of each series' companion matrix."""
        coef = self.fit.theta[:, None, : self.memory].nan_to_num(0.0)
        shift = torch.eye(self.memory, dtype=coef.dtype)[:-1].expand(len(coef), -1, -1)
        return torch.linalg.eigvals(torch.cat([coef, shift], 1)).abs().amax(1).numpy()

    @property
    def background_in_use(self) -> Background:
        return self.background
