"""The regressions behind the tests of links: each series on its own past and on selected others."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.blocks.features import Blocks
from torchsparse_ts.blocks.linear_lags import LinearLags
from torchsparse_ts.blocks.past import Past
from torchsparse_ts.core.design import shift_intercept
from torchsparse_ts.core.run import Run
from torchsparse_ts.core.terms import Group
from torchsparse_ts.core.within_runs import from_earlier_rows, run_means
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.estimation.linearised import Linearised, Regression
from torchsparse_ts.estimation.objectives.score import scores_of
from torchsparse_ts.linalg.checks import require_memory
from torchsparse_ts.linalg.devices import CPU
from torchsparse_ts.linalg.filters import exponential_means
from torchsparse_ts.linalg.nested import Matrices, cut, moved
from torchsparse_ts.linalg.rows import Rows, apply, working_numbers
from torchsparse_ts.linalg.threads import Found, side_by_side
from torchsparse_ts.links.controls import Controls
from torchsparse_ts.links.factors import HiddenFactors
from torchsparse_ts.links.group_tests import DOUBTFUL, Groups, group_tests
from torchsparse_ts.links.own_past import echoes, running_means, slow_waves

# A row's weight follows a running mean of the residuals' size, which this share of their mean keeps from
# zero.
FORGETTING, LEAST_SIZE = 0.2, 0.25
CACHES = 4  # A part of the panel fills the nearest cache so many times.
ROWS_PER_OWN_LAG = 5  # With fewer, only the selected lags of a target are controls.


@dataclass(frozen=True, eq=False)
class Panel:
    """The `responses` (d, n) of the series `targets` (d, 1), and the centred `columns` (d or 1, p, n).

    Each target has `selected` (d, p) some columns, and `own` (d, p) marks its own lags. Its `past`
    holds its other controls, of which the first are `n_waves` slow waves. Rows have the `weights` (d, n),
    which are 0 in gaps.
    """

    targets: Tensor
    responses: Tensor
    columns: Matrices
    selected: Tensor
    own: Tensor
    is_link: Tensor
    past: Controls
    weights: Tensor
    n_waves: int = 0

    @classmethod
    def of(cls, fit: DesignFit, run: Run, memory: int, factors: HiddenFactors) -> "Panel":
        """The weighted regression that has the `fit`'s score near its estimate, whatever its drift."""
        device = fit.work_device
        fit = fit.to(device)
        _, score, origin = scores_of(fit.design)
        theta = shift_intercept(fit.theta, origin).nan_to_num(0.0)
        copies = 2 * (1 if fit.design.drift.is_linear else len(theta))
        require_memory(copies * fit.variance.shape[1] * theta.shape[1], "A test of so many links", device)
        # A linear drift is tested without its variance model, which is a choice that a few rows can flip.
        power = 0 if fit.design.drift.is_linear and fit.design.drift.loss.is_quasi_likelihood else fit.power
        model = score.weighted(fit.variance**power, theta).linearised(theta)
        weights = model.weight.expand_as(model.response).nan_to_num(0.0)
        columns = _centred(model.instruments or model.slopes, weights)
        responses = model.response
        if model.instruments:
            # Each instrument takes its column's place, scaled by the slope of that column on it.
            slopes = _centred(model.slopes, weights)
            scale = ((slopes * columns).sum(-1) / columns.square().sum(-1)).nan_to_num(0.0)
            responses = responses - model.slopes.times(theta) + apply(columns.mT, scale * theta)
        own = torch.as_tensor(fit.terms.source == np.arange(len(theta))[:, None], device=device)
        if ROWS_PER_OWN_LAG * own.sum(1).max() > fit.n_rows.min():
            own = own & fit.active
        is_link = torch.as_tensor(fit.terms.group < Group.EXOG, device=device)
        # The first of a law's outputs is its location.
        rows = slice(weights.shape[1] // model.outputs)
        responses = responses[:, rows].nan_to_num(0.0)
        panel = cls._bare(responses, columns[..., rows], fit.active, own, is_link, weights[:, rows])
        return panel._with_own_past(run, memory, factors, model.instruments is not None)

    @classmethod
    def of_lags(cls, run: Run, max_lag: int, fit: DesignFit, factors: HiddenFactors) -> "Panel":
        """With no link selected yet. `fit` gives the covariates to hold."""
        weights = run.usable(max_lag).double()
        run = run.filled()
        d = len(run.series)
        if fit.design.instruments is not None:  # Runs have levels of their own.
            levels = run_means(run.values.T, torch.ones_like(run.position), run.run_index)
            run = replace(run, values=run.values - levels.T[run.run_index])
        columns = _centred(Blocks.of(run, LinearLags(), None, None).features(Past.of(run, max_lag)), weights)
        place = torch.arange(columns.shape[1])
        is_link = place < d * max_lag
        held = fit.active[:, place] if len(fit.terms) > len(place) else torch.tensor(True)
        own = is_link & (place % d == torch.arange(d).unsqueeze(1))
        selected = (held & ~is_link).expand_as(own)
        panel = cls._bare(run.values[max_lag:].T, columns, selected, own, is_link, weights)
        return moved(panel, fit.work_device)._with_own_past(run, max_lag, factors, False)

    @classmethod
    def _bare(
        cls,
        responses: Tensor,
        columns: Tensor,
        selected: Tensor,
        own: Tensor,
        is_link: Tensor,
        weights: Tensor,
    ) -> "Panel":
        targets = torch.arange(len(responses), device=responses.device).unsqueeze(1)
        none = Controls(responses[:, None][:, :0], responses[:, :0])
        return cls(targets, responses, columns, selected, own, is_link, none, weights)

    def _with_own_past(self, run: Run, memory: int, factors: HiddenFactors, has_instruments: bool) -> "Panel":
        """With slow waves, running means, echoes and the factors' lags as each target's `past`."""
        run = moved(run.filled(), self.device)
        waves = slow_waves(run, memory, self.responses, self.used)
        past = Controls.joined(waves, running_means(run, memory))

        def own_residuals(part: Panel) -> Tensor:
            return part.regression(part.selected & ~part.is_link, part.weights)[0].residual

        residuals = torch.cat(replace(self, past=past).mapped(own_residuals))
        weights = self.weights / self._size_by_level(residuals).square()
        root = weights.sqrt()
        repeats = echoes(root * residuals, (run.age[memory:] - memory).clamp_min(0))
        repeats.columns.mul_(root.reciprocal().nan_to_num(0.0, 0.0).unsqueeze(1))
        past = Controls.joined(past, repeats, factors.lags(run.values, memory))
        if has_instruments and run.run_index.any():
            # Like the lags, these controls correlate with the mean noise of a run that has its own level.
            used = self.used.any(0)
            rows = past.columns[..., used].flatten(0, 1).T
            news = from_earlier_rows(*moved((rows, run.run_index[memory:][used]), CPU))
            past.columns[..., used] = news.T.unflatten(0, past.shares.shape).to(self.device)
        return replace(self, past=past, weights=weights, n_waves=len(waves))

    def _size_by_level(self, residuals: Tensor) -> Tensor:
        """The relative size of the `residuals`, as a line in the fitted values. Counts need it most."""
        size = self._relative_size(residuals)
        fitted = self.responses - residuals
        fitted = fitted - (fitted * self.used).sum(1, keepdim=True) / self.used.sum(1, keepdim=True)
        line = Linearised.of(torch.stack([torch.ones_like(fitted), fitted], 1), size, self.used).regress()
        return LEAST_SIZE + (size - line.residual).clamp_min(0)

    def _relative_size(self, residuals: Tensor) -> Tensor:
        """The absolute weighted `residuals`, over their mean."""
        size = residuals.abs() * self.weights.sqrt()
        return (size * self.used.sum(1, keepdim=True) / size.sum(1, keepdim=True)).nan_to_num(1.0)

    @property
    def device(self) -> torch.device:
        return self.responses.device

    @cached_property
    def used(self) -> Tensor:
        return (self.weights > 0).double()

    def mapped(self, work: Callable[["Panel"], Found]) -> list[Found]:
        """`work` on parts of the panel, each of so few targets that their regressions stay in cache."""
        width = 1 + len(self.past) + int((self.own | self.selected).sum(1).max())
        step = max(1, CACHES * working_numbers(self.device) // (width * max(self.columns.shape[1:])))
        parts = [cut(self, -1, slice(start, start + step)) for start in range(0, len(self.own), step)]
        return side_by_side(work, parts) if self.responses.is_cpu else list(map(work, parts))

    def regression(self, selected: Tensor, weights: Tensor) -> tuple[Regression, Tensor]:
        """Each target on its past, own lags and `selected` (d, p) columns; and each column's slot, or −1."""
        # Of dependent columns the first stays, so no other series takes the place of the own past.
        rank = 2 * self.own + (selected | self.own)
        keys, order = rank.sort(dim=1, descending=True, stable=True)
        width = int(rank.count_nonzero(1).max())
        chosen = Groups(self.columns, order[:, :width, None]).values[:, :, 0] * (keys[:, :width, None] > 0)
        past = self.past.columns * (self.past.shares > 0).unsqueeze(2)
        controls = torch.cat([torch.ones_like(self.responses).unsqueeze(1), past, chosen], 1)
        ridge = pad((1 / self.past.shares - 1).nan_to_num(posinf=0.0), (1, width))
        fit = replace(Linearised.of(controls, self.responses, weights), ridge=ridge).regress()
        return fit, (1 + len(self.past) + order.argsort()).where(rank > 0, -1)

    def reweighted(self) -> tuple[Regression, Tensor]:
        """The `regression` on the selected columns, with less weight where recent residuals were large.

        Noise comes in bursts, as in floods and crises. The calm rows between say most of the links.
        """
        fit, slot = self.regression(self.selected, self.weights)
        excess = (self._relative_size(fit.residual) - 1) * self.used
        recent = 1 + LEAST_SIZE + exponential_means(excess, FORGETTING)
        return replace(fit.model, precision=fit.model.precision / recent.square()).regress(), slot

    def source_tests(self, groups: Tensor) -> Tensor:
        """F and its degrees of freedom (target, source, 3), for each source's `groups` (d, g) of columns."""
        shared = Groups(self.columns, groups[None].to(self.device))
        sources = torch.arange(len(groups), device=self.device)

        def work(part: Panel) -> Tensor:
            fit, slot = part.reweighted()
            own = shared if part.columns is self.columns else replace(shared, columns=part.columns)
            return group_tests(fit, own, slot, DOUBTFUL * (sources != part.targets))

        return torch.cat(self.mapped(work)).cpu()

    def term_tests(self, wanted: Tensor) -> Tensor:
        """The same (count, 3) for each column that `wanted` (d, p) marks, alone."""
        wanted = wanted.to(self.device)
        tests = self.mapped(lambda part: part.single_tests(*part.reweighted(), wanted[part.targets[:, 0]]))
        return torch.cat(tests).cpu()

    def single_tests(self, fit: Regression, slot: Tensor, wanted: Tensor) -> Tensor:
        """(count, 3): the test beside `fit` of each column that `wanted` (d, p) marks, in its order."""
        order = wanted.char().argsort(dim=1, descending=True, stable=True)[
            :, : max(1, int(wanted.sum(1).max()))
        ]
        filled = wanted.gather(1, order)
        return group_tests(fit, Groups(self.columns, order.where(filled, -1).unsqueeze(-1)), slot)[filled]


def _centred(rows: Rows, weights: Tensor) -> Tensor:
    """The columns (d or 1, p, n), less their means over the rows that any target uses."""
    columns = rows.rowwise(lambda _, chunk: chunk.mT).reshape(-1, rows.n_columns, rows.n_rows)
    used = weights.any(0).double()
    return (columns - (columns @ used / used.sum()).unsqueeze(-1)).contiguous()
