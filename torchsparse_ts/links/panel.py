"""The regressions behind the tests of links: each series on its own past and on selected others."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy import special
from scipy.signal import lfilter
from torch import Tensor

from torchsparse_ts.blocks.lags import Lags
from torchsparse_ts.core.run import Run
from torchsparse_ts.core.terms import Group
from torchsparse_ts.core.within_runs import run_means
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.linalg.checks import require_memory
from torchsparse_ts.linalg.devices import CPU
from torchsparse_ts.links.group_tests import Controlled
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
        design = fit.design
        terms = fit.terms
        numbers = design.features.n_rows * design.features.n_columns
        require_memory(2 * numbers, f"Tests of links among {design.features.n_columns:,} terms", CPU)
        columns = design.features.read().T
        # Less any offset and the trapezoid rule's correction, the response is an ordinary regression's.
        responses = design.response - fit.fitted.mean + design.mean(design.features, fit.theta)
        selected = fit.active[:, :-1]
        own = torch.from_numpy(terms.source[:-1] == np.arange(len(responses))[:, None])
        if ROWS_PER_OWN_LAG * own.sum(1).max() > fit.n_rows.min():
            own = own & selected
        weights = design.frequency * design.precision * design.duration / fit.variance**fit.power
        return cls(
            responses=responses.nan_to_num(0.0),
            columns=(columns - columns.mean(1, keepdim=True)).contiguous(),
            selected=selected,
            own=own,
            is_link=torch.from_numpy(terms.group[:-1] < Group.EXOG),
            means=running_means(run.filled(), memory),
            waves=slow_waves(run, memory),
            weights=weights.expand_as(responses).nan_to_num(0.0),
            age=(run.age[memory:] - memory).clamp_min(0),
        )

    @classmethod
    def of_lags(cls, run: Run, max_lag: int, fit: DesignFit) -> "Panel":
        """Unweighted, with no link selected yet. The covariates that `fit` uses are controls."""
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
        columns = Lags(max_lag).features(run).read().T
        is_link = torch.arange(len(columns)) < d * max_lag
        has_covariates = len(fit.terms) > len(columns)
        selected = (
            fit.active[:, : len(columns)] if has_covariates else torch.ones(d, len(columns), dtype=torch.bool)
        )
        return cls(
            responses=run.values[max_lag:].T,
            columns=(columns - columns.mean(1, keepdim=True)).contiguous(),
            selected=selected & ~is_link,
            own=is_link & (torch.arange(len(columns)) % d == torch.arange(d).unsqueeze(1)),
            is_link=is_link,
            means=running_means(run, max_lag),
            waves=slow_waves(run, max_lag),
            weights=usable.double(),
            age=(run.age[max_lag:] - max_lag).clamp_min(0),
        )

    @cached_property
    def own_past(self) -> list[Tensor]:
        """For each series (k, n): a constant, its running means, its echoes and any slow waves."""
        found = []
        for target, means in enumerate(self.means):
            root = self.weights[target].sqrt()
            waves = self.waves if self._wanders(target) else self.waves[:0]
            past = torch.cat([torch.ones_like(self.responses[:1]), waves, means])
            alone = self.own[target] | self.selected[target] & ~self.is_link
            residual = Controlled(
                self.responses[target], torch.cat([past, self.columns[alone]]), root
            ).residual
            found.append(torch.cat([past, echoes(residual, self.age) * torch.where(root > 0, 1 / root, 0.0)]))
        return found

    def _wanders(self, target: int) -> bool:
        """Whether the slow waves hold much of the series. If they do not, they only cost power."""
        response = self.responses[target]
        root = (self.weights[target] > 0).double()
        constant = torch.ones_like(self.responses[:1])
        total = Controlled(response, constant, root).residual.square().sum()
        left = Controlled(response, torch.cat([constant, self.waves]), root).residual.square().sum()
        return bool((total - left) / len(self.waves) > WANDERING * left / root.sum())

    def regression(self, target: int, selected: Tensor) -> tuple[Controlled, Tensor]:
        """On the `selected` (p,) columns and the own past; and each column's place there, or −1."""
        # Of dependent columns the first stays, so no other series takes the place of the own past.
        own = self.own[target]
        order = torch.cat([own.nonzero()[:, 0], (selected & ~own).nonzero()[:, 0]])
        past = self.own_past[target]
        controls = torch.cat([past, self.columns[order]])
        slot = torch.full((len(own),), -1).index_copy(0, order, len(past) + torch.arange(len(order)))
        root = self.weights[target].sqrt()
        residual = Controlled(self.responses[target], controls, root).residual
        return Controlled(self.responses[target], controls, root / _recent_size(residual, root > 0)), slot

    def source_tests(self, groups: Tensor) -> Tensor:
        """F and its degrees of freedom (target, source, 3), for each source's `groups` (d, g) of columns."""
        found = []
        for target, selected in enumerate(self.selected):
            regression, slot = self.regression(target, selected)
            found.append(regression.tests(self.columns, slot, groups))
        return torch.stack(found)

    def term_tests(self, wanted: Tensor) -> Tensor:
        """The same (count, 3) for each column that `wanted` (d, p) marks, alone."""
        found = [self.responses.new_zeros(0, 3)]
        for target in wanted.any(1).nonzero()[:, 0].tolist():
            regression, slot = self.regression(target, self.selected[target])
            found.append(regression.tests(self.columns, slot, wanted[target].nonzero()))
        return torch.cat(found)


def p_values(tests: Tensor) -> np.ndarray:
    statistic, count, freedom = np.moveaxis(tests.numpy(), -1, 0)
    return special.fdtrc(count, freedom, statistic)


def _recent_size(residual: Tensor, used: Tensor) -> Tensor:
    """Noise comes in bursts, as in floods and crises. The calm rows between say most of the links."""
    size = residual.abs() / residual[used].abs().mean()
    excess = (size - 1).where(used, 0.0).nan_to_num(0.0).numpy()
    return 1 + LEAST_SIZE + torch.from_numpy(lfilter([0, FORGETTING], [1, FORGETTING - 1], excess))
