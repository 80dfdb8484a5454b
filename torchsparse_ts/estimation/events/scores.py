"""Score tests of whole kernels. Trying a few likely shapes is far stronger than one test of all blocks."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy import ndarray
from scipy import special

from torchsparse_ts.estimation.events.likelihood import RIDGE, Evaluation, diagonal_scales
from torchsparse_ts.linalg.rows import CACHED_ELEMENTS

SPANNED = 1e-4  # of a column, below which single precision leaves only rounding


def shapes_of(edges: ndarray) -> ndarray:
    """Likely shapes (blocks, shapes) of a kernel: a decay at each lag, and each block alone, for a delay."""
    middles = (edges[:-1] + edges[1:]) / 2
    decays = np.exp(-(middles[:, None] - middles[0]) / edges[1:])
    return np.hstack([decays * (decays > 0.01), np.eye(len(middles))])


@dataclass(frozen=True, eq=False)
class Scores:
    """The score tests of adding each source, in each of the `shapes` (blocks + 1, m), to the fit `point`."""

    point: Evaluation
    shapes: ndarray
    sources: slice = field(default_factory=lambda: slice(None))

    @cached_property
    def _sums(self) -> tuple[ndarray, ndarray, ndarray]:
        """Sums over the events of x/λ, xxᵀ/λ² and ∂log λ xᵀ/λ, for the counts x in each source's blocks.

        They are (sources, blocks), (sources, blocks, blocks) and (sources, terms, blocks).
        """
        point = self.point
        rate = point.terms.target.rate
        counts = self.counts[..., self.sources]
        _, n_blocks, n_sources = counts.shape
        observed, grams, crossed = (
            np.zeros((n_sources, size, n_blocks)) for size in (1, n_blocks, len(point.coef))
        )
        length = CACHED_ELEMENTS // (n_blocks * n_sources) + 1
        for start in range(0, len(counts), length):
            rows = slice(start, start + length)
            # In units of the mean rate, the products stay within the range of single precision.
            unit = (rate / point.rates[rows]).astype(np.float32)
            scaled = np.multiply(counts[rows].T, unit, order="C")
            observed[:, 0] += scaled.sum(-1)
            grams += scaled @ scaled.mT
            crossed += (rate * point.slopes(rows)).astype(np.float32) @ scaled.mT
        return observed[:, 0] / rate, grams / rate**2, crossed / rate**2

    @property
    def counts(self) -> ndarray:
        """The earlier events (events, blocks + 1, sources) in each block, at each event of the target."""
        target = self.point.terms.target
        return target.sums.reshape(-1, *target.record.exposure.shape)

    @cached_property
    def overlap(self) -> ndarray:
        """The information (sources, terms, m) that each score shares with the terms that are free."""
        return self._sums[2][:, self.free] @ self.shapes

    @cached_property
    def free(self) -> ndarray:
        return self.point.coef > self.point.terms.lower

    @cached_property
    def inverse(self) -> ndarray:
        information = self.point.newton[1][np.ix_(self.free, self.free)]
        scales = diagonal_scales(information)
        return np.linalg.pinv(information / scales, RIDGE, hermitian=True) / scales

    @cached_property
    def standardised(self) -> tuple[ndarray, ndarray]:
        """z and its score's standard deviation, each (sources, m).

        The observed information is too large where there are more events than expected, and too small where
        there are fewer. Moved two thirds of the way to the expected one, it makes z the signed root of the
        likelihood ratio.
        """
        observed, grams, _ = self._sums
        expected = self.point.expected[: self.point.terms.target.sums.shape[1]].reshape(len(self.shapes), -1)
        expected = expected[:, self.sources].T @ self.shapes
        observed = observed @ self.shapes
        one = 1 / self.point.terms.target.rate
        whole = (grams @ self.shapes * self.shapes).sum(1)
        left = whole - (self.inverse @ self.overlap * self.overlap).sum(1)
        usable = left >= SPANNED * whole
        jump = np.divide(whole, observed, out=np.full_like(whole, one), where=observed > 0)
        variance = (left + jump**2 / 3) * ((expected + jump / 3) / (observed + jump / 3)) ** (2 / 3)
        spread = np.sqrt(self.point.dispersion * np.where(usable, variance, np.inf))
        return (observed - expected) / spread, spread

    def best(self, signed: bool) -> tuple[ndarray, ndarray]:
        """Each source's strongest z, and the number of its shape."""
        z = self.standardised[0]
        shape = (np.abs(z) if signed else z).argmax(1)
        return z[np.arange(len(z)), shape], shape

    def p_value(self, z: ndarray, signed: bool) -> ndarray:
        """The p-value of the best shape's `z`, by Šidák's bound over the shapes."""
        return -np.expm1(self.shapes.shape[1] * (1 + signed) * special.log_ndtr(np.abs(z) if signed else z))

    def correlations(self, sources: ndarray, shape: ndarray) -> ndarray:
        """The correlations of the scores of these sources, each in its `shape`, given the fit's terms."""
        columns = np.einsum("nbs,bs->sn", self.counts[..., sources], self.shapes[:, shape].astype(np.float32))
        columns = columns / self.point.rates
        overlap = self.overlap[sources, :, shape]
        one_event = np.eye(len(sources)) / self.point.terms.target.rate**2
        covariance = columns @ columns.T - overlap @ self.inverse @ overlap.T + one_event
        return covariance / diagonal_scales(covariance)
