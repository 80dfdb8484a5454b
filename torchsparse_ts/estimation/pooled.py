"""A regression on all series of a panel at once, in which a term may act on only some of them."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torchsparse_ts.estimation.linearised import FULL_LEVERAGE, inverted, rounding
from torchsparse_ts.estimation.sandwich import clustered_by_time
from torchsparse_ts.linalg.kernels import empty, product
from torchsparse_ts.linalg.matrix import weighted_gram
from torchsparse_ts.linalg.rows import Rows, apply


@dataclass(frozen=True, eq=False)
class SeriesColumns:
    """Each series' own k columns, `values` (series, k, n), and the `term` (series, k) that each belongs to.

    The first slots hold a series' links, and then zeros. The `n_shared` last hold the terms of all series.
    """

    values: Tensor
    term: Tensor
    n_shared: int

    @classmethod
    def of(cls, links: Tensor, targets: Tensor, *shared: Tensor) -> "SeriesColumns":
        """From `links` (count, n), each for one of its `targets`; and blocks (terms, series or 1, n)."""
        d, n = shared[0].shape[1:]
        count = len(links)
        slot = one_hot(targets, d).cumsum(0)[torch.arange(count), targets] - 1
        width = int(slot.max()) + 1 if count else 0
        sizes = [len(block) for block in shared]
        values = empty((d, width + sum(sizes), n), links)
        values[:, :width] = 0.0
        values[targets, slot] = links
        for part, block in zip(values[:, width:].split(sizes, 1), shared, strict=True):
            part.copy_(block.transpose(0, 1))
        # A spare slot holds zeros, so it may name any term.
        term = torch.arange(count - width, count + sum(sizes)).repeat(d, 1)
        term[targets, slot] = torch.arange(count)
        return cls(values, term, sum(sizes))

    @property
    def shared(self) -> Tensor:
        return self.values[:, -self.n_shared :]

    @property
    def n_terms(self) -> int:
        return int(self.term[0, -1]) + 1

    def times(self, theta: Tensor) -> Tensor:
        """Xθ, (series, n)."""
        return apply(self.values.mT, theta[self.term])

    def cross(self, values: Tensor) -> Tensor:
        """Xᵀv, (p,), for `values` (series, n)."""
        return self._by_term(apply(self.values, values))

    def by_time(self, weight: Tensor) -> Tensor:
        """(p, n): each term's sum over the series, with a `weight` (series, n)."""
        width = self.values.shape[1] - self.n_shared
        sums = self._by_term(self.values[:, :width] * weight.unsqueeze(1))
        for columns, own in zip(self.shared, weight, strict=True):
            sums[-self.n_shared :].addcmul_(columns, own)
        return sums

    def products(self, weight: Tensor, right: "SeriesColumns | None" = None) -> Tensor:
        """XᵀWX, or XᵀW times the `right` columns of the same terms: (p, p)."""
        if right is None:
            blocks = weighted_gram(Rows((self.values.mT,)), weight)
        else:
            blocks = product(self.values * weight.unsqueeze(1), right.values.mT)
        pairs = self.term.unsqueeze(2), self.term.unsqueeze(1)
        return blocks.new_zeros(self.n_terms, self.n_terms).index_put_(pairs, blocks, accumulate=True)

    def _by_term(self, by_slot: Tensor) -> Tensor:
        term = self.term[:, : by_slot.shape[1]].flatten()
        return by_slot.new_zeros(self.n_terms, *by_slot.shape[2:]).index_add_(0, term, by_slot.flatten(0, 1))


@dataclass(frozen=True, eq=False)
class PooledRegression:
    """Weighted least squares, or with `instruments`. The rest are (series, n), as in `Linearised`.

    A term that earlier ones span gets a zero. The last term, which may be an intercept, counts as the first.
    """

    slopes: SeriesColumns
    response: Tensor
    frequency: Tensor
    precision: Tensor
    instruments: SeriesColumns | None = None

    @cached_property
    def weight(self) -> Tensor:
        return self.frequency * self.precision

    @cached_property
    def inverse(self) -> Tensor:
        gram = self._instruments.products(self.weight)
        matrix = gram if self.instruments is None else self.instruments.products(self.weight, self.slopes)
        every = torch.ones(len(gram), dtype=torch.bool)
        # The last term moves to the front, and back again.
        inverse, _ = inverted(matrix.roll((1, 1), (0, 1)), gram.roll((1, 1), (0, 1)), every)
        return inverse.roll((-1, -1), (0, 1))

    @property
    def support(self) -> Tensor:
        return self.inverse.any(1)

    @cached_property
    def theta(self) -> Tensor:
        rough = self._solved(self.response)
        # One refinement wins back the digits that the normal equations lose.
        return rough + self._solved(self.response - self.slopes.times(rough))

    @cached_property
    def residual(self) -> Tensor:
        return self.response - self.slopes.times(self.theta)

    def covariance(self, theta: Tensor, cov_type: str) -> Tensor:
        """From the HC3 residuals at `theta`, clustered by time."""
        residual = self.response - self.slopes.times(theta)
        term = self.slopes.term
        pull = product(self.inverse[term.unsqueeze(2), term.unsqueeze(1)], self._instruments.values)
        leverage = pull.mul_(self.slopes.values).sum(1) * self.precision
        share = self.weight / self.frequency.sum()
        least = rounding(self.response.flatten(), share.flatten())
        mean_square = (share * residual.square()).sum().maximum(least)
        residual = torch.where(
            leverage < FULL_LEVERAGE, residual / (1 - leverage), (mean_square / self.precision).sqrt()
        )
        scores = self._instruments.by_time(torch.where(self.weight > 0, self.weight * residual, 0.0))
        return clustered_by_time(Rows(((self.inverse @ scores).T,)), self.support, cov_type)

    @property
    def _instruments(self) -> SeriesColumns:
        return self.instruments or self.slopes

    def _solved(self, values: Tensor) -> Tensor:
        return self.inverse @ self._instruments.cross(self.weight * values)
