"""The regressions behind the tests of links: each series on its own past and on selected others."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.blocks.lags import Lags
from torchsparse_ts.core.design import column_means
from torchsparse_ts.core.run import Run
from torchsparse_ts.core.terms import Group
from torchsparse_ts.core.within_runs import run_means
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.linalg.checks import require_memory
from torchsparse_ts.linalg.devices import CPU
from torchsparse_ts.linalg.filters import exponential_means
from torchsparse_ts.linalg.kernels import empty
from torchsparse_ts.linalg.matrix import weighted_gram
from torchsparse_ts.linalg.nested import moved
from torchsparse_ts.linalg.rows import Rows, apply, working_numbers
from torchsparse_ts.linalg.small import whitening
from torchsparse_ts.linalg.threads import Found, Part, side_by_side
from torchsparse_ts.links.group_tests import DOUBTFUL, SPANNED, Controlled, Groups
from torchsparse_ts.links.own_past import echoes, running_means, slow_waves

# A row's weight follows a running mean of the residuals' size, which this share of their mean keeps from
# zero.
FORGETTING, LEAST_SIZE = 0.2, 0.25
WANDERING = 6.0  # The F of the slow waves in a series that needs them. An AR(0.7) has about this.
ROWS_PER_OWN_LAG = 5  # With fewer, only the selected lags of a target are controls.


@dataclass(frozen=True, eq=False)
class Panel:
    """The `responses` (d, n), and the centred `columns` (p, n) that each has `selected` (d, p).

    `own` (d, p) marks each series' own lags, and `means` (d, k, n) are its running means. Rows have the
    `weights` (d, n), which are 0 in gaps, and their `age` (n,) counts the fitted rows before them in their
    run.
    """

    responses: Tensor
    columns: Tensor
    selected: Tensor
    own: Tensor
    is_link: Tensor
    means: Tensor
    waves: Tensor
    weights: Tensor
    age: Tensor

    @staticmethod
    def suits(fit: DesignFit) -> bool:
        """Instruments and nonlinear drifts need refits of their own score."""
        return fit.design.drift.is_linear and fit.design.instruments is None

    @classmethod
    def of(cls, fit: DesignFit, run: Run, memory: int) -> "Panel":
        device = fit.work_device
        fit, run = moved((fit, run.filled()), device)
        design = fit.design
        terms = fit.terms
        numbers = design.features.n_rows * design.features.n_columns
        require_memory(2 * numbers, f"Tests of links among {design.features.n_columns:,} terms", device)
        columns = _centred(design.features, design.frequency)
        responses = design.response
        if design.offset is not None or design.end_features is not None:
            # Less any offset and the trapezoid rule's correction, the response is an ordinary regression's.
            responses = responses - fit.fitted.mean + design.mean(design.features, fit.theta)
        selected = fit.active[:, :-1]
        own = torch.as_tensor(terms.source[:-1] == np.arange(len(responses))[:, None], device=device)
        if ROWS_PER_OWN_LAG * own.sum(1).max() > fit.n_rows.min():
            own = own & selected
        weights = design.frequency * design.precision * design.duration / fit.variance**fit.power
        return cls(
            responses=responses.nan_to_num(0.0),
            columns=columns,
            selected=selected,
            own=own,
            is_link=torch.as_tensor(terms.group[:-1] < Group.EXOG, device=device),
            means=running_means(run, memory),
            waves=slow_waves(run, memory),
            weights=weights.expand_as(responses).nan_to_num(0.0),
            age=(run.age[memory:] - memory).clamp_min(0),
        )

    @classmethod
    def of_lags(cls, run: Run, max_lag: int, fit: DesignFit) -> "Panel":
        """With no link selected yet. `fit` gives the weights, and the covariates that are controls."""
        usable = run.usable(max_lag)
        run = run.filled()
        d = len(run.series)
        if fit.design.instruments is not None:  # Runs have levels of their own.
            run = replace(
                run,
                values=run.values
                - run_means(run.values.T, torch.ones(len(run.run_index)).double(), run.run_index).T[
                    run.run_index
                ],
            )
        columns = _centred(Lags(max_lag).features(run), usable)
        is_link = torch.arange(len(columns)) < d * max_lag
        has_covariates = len(fit.terms) > len(columns)
        selected = (
            fit.active[:, : len(columns)] if has_covariates else torch.ones(d, len(columns), dtype=torch.bool)
        )
        panel = cls(
            responses=run.values[max_lag:].T,
            columns=columns,
            selected=selected & ~is_link,
            own=is_link & (torch.arange(len(columns)) % d == torch.arange(d).unsqueeze(1)),
            is_link=is_link,
            means=running_means(run, max_lag),
            waves=slow_waves(run, max_lag),
            weights=usable * (fit.variance**-fit.power).nan_to_num(1.0, 1.0),
            age=(run.age[max_lag:] - max_lag).clamp_min(0),
        )
        return moved(panel, fit.work_device)

    @property
    def device(self) -> torch.device:
        return self.responses.device

    @cached_property
    def used(self) -> Tensor:
        return (self.weights > 0).double()

    @cached_property
    def parts(self) -> list[tuple[slice, Tensor]]:
        """Spans of so few targets that their regressions stay in cache, each with its `own_past`."""
        width = self.means.shape[1] + len(self.waves) + int((self.own | self.selected).sum(1).max())
        step = max(
            1,
            4 * working_numbers(self.device) // (max(1, width) * max(self.columns.shape)),
        )
        spans = [slice(start, start + step) for start in range(0, len(self.responses), step)]
        return list(zip(spans, self.mapped(self._own_past, spans), strict=True))

    def regressed(self, selected: Tensor, work: Callable[[slice, Controlled, Tensor], Tensor]) -> Tensor:
        """`work` on each part's regressions on the own past and the `selected` (d, p) columns, joined.

        It is given the span of targets, their regressions, and each column's place in those, or −1.
        """

        def on_part(part: tuple[slice, Tensor]) -> Tensor:
            span, past = part
            # Of dependent columns the first stays, so no other series takes the place of the own past.
            controls, slot = self.beside(past, 2 * self.own[span] + (selected[span] | self.own[span]))
            root = self.weights[span].sqrt()
            residual = Controlled(self.responses[span], controls, root).residual
            root = root / _recent_size(residual, root > 0)
            return work(span, Controlled(self.responses[span], controls, root), slot)

        return torch.cat(self.mapped(on_part, self.parts)).cpu()

    def unweighted(self, span: slice, past: Tensor) -> Controlled:
        """Ordinary least squares of a part's targets on their own past and their selected columns."""
        controls, _ = self.beside(past, self.own[span] | self.selected[span])
        return Controlled(self.responses[span], controls, self.used[span])

    def mapped(self, work: Callable[[Part], Found], parts: list[Part]) -> list[Found]:
        return side_by_side(work, parts) if self.device == CPU else list(map(work, parts))

    def beside(self, past: Tensor, rank: Tensor) -> tuple[Tensor, Tensor]:
        """The `past` and then the columns of positive `rank` (d, p), highest first; and their places."""
        p = rank.shape[1]
        keys, order = (rank * p + torch.arange(p, 0, -1, device=self.device)).topk(
            int(rank.count_nonzero(1).max())
        )
        filled = keys > p
        places = (past.shape[1] + torch.arange(order.shape[1], device=self.device)).where(filled, -1)
        slot = torch.full(rank.shape, -1, device=self.device).scatter(1, order, places)
        d, k, n = past.shape
        controls = empty((d, k + order.shape[1], n), past)
        controls[:, :k] = past
        torch.mul(self.columns[order], filled.unsqueeze(-1), out=controls[:, k:])
        return controls, slot

    def source_tests(self, groups: Tensor) -> Tensor:
        """F and its degrees of freedom (target, source, 3), for each source's `groups` (d, g) of columns."""
        sources = Groups(self.columns, groups[None].to(self.device))
        doubtful = DOUBTFUL * (1 - torch.eye(len(groups), device=self.device))
        return self.regressed(self.selected, lambda span, fit, slot: fit.tests(sources, slot, doubtful[span]))

    def term_tests(self, wanted: Tensor) -> Tensor:
        """The same (count, 3) for each column that `wanted` (d, p) marks, alone."""
        if not wanted.any():
            return torch.zeros(0, 3, dtype=torch.float64)
        wanted = wanted.to(self.device)
        return self.regressed(
            self.selected, lambda span, fit, slot: single_tests(fit, self.columns, slot, wanted[span])
        )

    def _own_past(self, span: slice) -> Tensor:
        """(targets, k, n): a constant, any slow waves, the running means and the echoes."""
        responses = self.responses[span]
        root = self.weights[span].sqrt()
        wanders = self._wanders(span)
        waves = self.waves[: len(self.waves) * bool(wanders.any())] * wanders.view(-1, 1, 1)
        past = torch.cat([torch.ones_like(responses).unsqueeze(1), waves, self.means[span]], 1)
        alone, _ = self.beside(past, self.own[span] | self.selected[span] & ~self.is_link)
        residual = Controlled(responses, alone, root).residual
        return torch.cat(
            [past, echoes(residual, self.age) * torch.where(root > 0, 1 / root, 0.0).unsqueeze(1)], 1
        )

    def _wanders(self, span: slice) -> Tensor:
        """Whether the slow waves hold much of each series. If they do not, they only cost power."""
        used = self.used[span]
        n = used.sum(1)
        centred = (self.responses[span] - ((self.responses[span] * used).sum(1) / n).unsqueeze(1)) * used
        waves = pad(self.waves, (0, 0, 1, 0), value=1.0)
        gram = weighted_gram(Rows((waves.T,)), used)
        change, _ = whitening(gram, gram.diagonal(dim1=1, dim2=2), SPANNED)
        explained = apply(change, centred @ waves.T).square().sum(1)
        return explained * n > WANDERING * max(1, len(self.waves)) * (centred.square().sum(1) - explained)


def _centred(features: Rows, frequency: Tensor) -> Tensor:
    """The columns (p, n), less their means."""
    columns = empty((features.n_columns, features.n_rows), features.first)
    for span, chunk in features.chunks():
        columns[:, span] = chunk.T
    return columns.sub_(column_means(Rows((columns.T,)), frequency).unsqueeze(1))


def single_tests(fit: Controlled, columns: Tensor, slot: Tensor, wanted: Tensor) -> Tensor:
    """(count, 3): the test of each column that `wanted` (d, p) marks, in the order of that mask."""
    order = wanted.char().argsort(dim=1, descending=True, stable=True)[:, : max(1, int(wanted.sum(1).max()))]
    filled = wanted.gather(1, order)
    return fit.tests(Groups(columns, order.where(filled, -1).unsqueeze(-1)), slot)[filled]


def _recent_size(residual: Tensor, used: Tensor) -> Tensor:
    """Noise comes in bursts, as in floods and crises. The calm rows between say most of the links."""
    size = residual.abs() * used.sum(1, keepdim=True) / residual.abs().sum(1, keepdim=True)
    excess = (size - 1).where(used, 0.0).nan_to_num(0.0)
    return 1 + LEAST_SIZE + exponential_means(excess, FORGETTING)
