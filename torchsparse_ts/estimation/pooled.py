"""Regressions of several series whose coefficients are tied together."""

from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from torchsparse_ts.estimation.linearised import Linearised, inverted
from torchsparse_ts.estimation.sandwich import clustered_by_time
from torchsparse_ts.linalg.matrix import weighted_gram, weighted_product
from torchsparse_ts.linalg.rows import Rows


@dataclass(frozen=True, eq=False)
class PooledRegression:
    """A regression for each series, whose k columns each have the coefficient of a `term` (series, k).

    So a term that acts on one series costs only that series' rows. The last column is the last term. It may
    be an intercept, and so stays if others span it; any other term that earlier ones span gets a zero.
    """

    model: Linearised
    term: Tensor

    @cached_property
    def weight(self) -> Tensor:
        return self.model.frequency * self.model.precision

    @cached_property
    def gram(self) -> Tensor:
        return self._joined(weighted_gram(self._instruments, self.weight))

    def score(self, residual: Tensor) -> Tensor:
        """Each term's weighted product with a `residual` (series, n)."""
        return self._by_term(self._instruments.cross(self.weight * residual))

    def residual(self, theta: Tensor) -> Tensor:
        return self.model.response - self.model.slopes.times(theta[self.term])

    def by_time(self, columns: Rows, weight: Tensor) -> Tensor:
        """(terms, n): each term's sum of `columns` over the series, with a `weight` (series, n)."""
        return self._by_term(columns.read().mT * weight.unsqueeze(1))

    @cached_property
    def inverse(self) -> Tensor:
        """The inverse of the score's Jacobian, with zeros for the terms that others span."""
        jacobian = self.gram
        if self.model.instruments:
            jacobian = self._joined(weighted_product(self.model.instruments, self.weight, self.model.slopes))
        # The last term moves to the front, and back again.
        jacobian, gram = (each.roll((1, 1), (0, 1)) for each in (jacobian, self.gram))
        return inverted(jacobian, gram, gram.diagonal() > 0)[0].roll((-1, -1), (0, 1))

    @cached_property
    def theta(self) -> Tensor:
        rough = self.inverse @ self.score(self.model.response)
        # One refinement wins back the digits that the normal equations lose.
        return rough + self.inverse @ self.score(self.residual(rough))

    def covariance(self, theta: Tensor, cov_type: str) -> Tensor:
        """The sandwich of the HC3 residuals at `theta`, clustered by time."""
        inverse = self.inverse[self.term.unsqueeze(2), self.term.unsqueeze(1)] * self.model.n.unsqueeze(-1)
        by_series = replace(self.model.regress(), inverse=inverse, coef=theta[self.term])
        scores = self.by_time(self._instruments, self.weight * by_series.left_out)
        return clustered_by_time(Rows(((self.inverse @ scores).T,)), self.inverse.any(1), cov_type)

    @property
    def _instruments(self) -> Rows:
        return self.model.instruments or self.model.slopes

    def _joined(self, blocks: Tensor) -> Tensor:
        """The matrix (terms, terms) that is the sum of the series' `blocks` (series, k, k)."""
        size = int(self.term[0, -1]) + 1
        pairs = self.term.unsqueeze(2), self.term.unsqueeze(1)
        return blocks.new_zeros(size, size).index_put_(pairs, blocks, accumulate=True)

    def _by_term(self, by_slot: Tensor) -> Tensor:
        sums = by_slot.new_zeros(int(self.term[0, -1]) + 1, *by_slot.shape[2:])
        return sums.index_add_(0, self.term.flatten(), by_slot.flatten(0, 1))
