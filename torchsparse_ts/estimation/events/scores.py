"""Score tests of whole kernels. Trying a few likely shapes is far stronger than one test of all blocks."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy import ndarray
from scipy import special

from torchsparse_ts.estimation.events.likelihood import CHUNK_ROWS, Evaluation
from torchsparse_ts.linalg.compiler import entry_point, ready

SIGNATURE = "(f4[:, :, ::1], f8[::1], f8[:, :, ::1])"
SPANNED = 1e-4  # of a column, below which single precision leaves only rounding


def shapes_of(edges: ndarray) -> ndarray:
    """(blocks, shapes): a decay for each block's lag, and each block alone, for a delay."""
    middles = (edges[:-1] + edges[1:]) / 2
    decays = np.exp(-(middles[:, None] - middles[0]) / edges[1:])
    return np.hstack([decays * (decays > 0.01), np.eye(len(middles))])


@dataclass(frozen=True, eq=False)
class Scores:
    """For each source and each of `shapes` (blocks + 1, m): what adding it to the fit at `point` would do."""

    point: Evaluation
    shapes: ndarray
    sources: slice = field(default_factory=lambda: slice(None))

    @cached_property
    def _sums(self) -> tuple[ndarray, ndarray, ndarray]:
        """Σx/λ (blocks, sources), Σxxᵀ/λ² for each source, and the same with the fit's terms."""
        target = self.point.terms.target
        point = self.point
        sums = target.sums.reshape(-1, *target.record.exposure.shape)[..., self.sources]
        _, blocks, count = sums.shape
        unit = target.rate / point.rates
        grams = np.zeros((blocks, blocks, count))
        crossed = np.zeros((len(point.coef) + 1, blocks * count))
        for start in range(0, len(unit), CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            part = np.ascontiguousarray(sums[rows])
            ready(_add_grams, SIGNATURE)(part, unit[rows] ** 2, grams)
            others = np.vstack([point.slopes(rows), np.ones(len(part))]) * unit[rows]
            others[:-1] *= target.rate
            crossed += others.astype(np.float32) @ part.reshape(len(part), -1)
        grams = (grams + grams.transpose(1, 0, 2) * (1 - np.eye(blocks))[..., None]).T / target.rate**2
        crossed = crossed.reshape(-1, blocks, count) / target.rate**2
        return crossed[-1] * target.rate, grams, crossed[:-1]

    @cached_property
    def overlap(self) -> ndarray:
        """(sources, terms, m), for the terms that are not at a bound."""
        return self._sums[2][self.free].transpose(2, 0, 1) @ self.shapes

    @cached_property
    def free(self) -> ndarray:
        return self.point.coef > self.point.terms.lower

    @cached_property
    def inverse(self) -> ndarray:
        information = self.point.newton[1][np.ix_(self.free, self.free)]
        scales = np.sqrt(information.diagonal() * information.diagonal()[:, None])
        return np.linalg.pinv(information / scales, 1e-10, hermitian=True) / scales

    @cached_property
    def standardised(self) -> tuple[ndarray, ndarray]:
        """z and its score's standard deviation, each (sources, m).

        The observed information is too large where there are more events than expected, and too small where
        there are fewer. Moved two thirds of the way to the expected one, it makes z the signed root of the
        likelihood ratio.
        """
        observed, grams, _ = self._sums
        expected = self.point.expected[: self.point.terms.target.sums.shape[1]].reshape(len(observed), -1)
        expected = expected[:, self.sources].T @ self.shapes
        observed = observed.T @ self.shapes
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
        """Šidák's bound over the shapes."""
        return -np.expm1(self.shapes.shape[1] * (1 + signed) * special.log_ndtr(np.abs(z) if signed else z))

    def correlations(self, sources: ndarray, shape: ndarray) -> ndarray:
        """Of the scores of these sources, each with its shape, given the fit's terms."""
        target = self.point.terms.target
        point = self.point
        sums = target.sums.reshape(len(target.sums), len(self.shapes), -1)[..., sources]
        columns = (
            np.einsum("nbs,bs->ns", sums, self.shapes[:, shape].astype(np.float32)) / point.rates[:, None]
        )
        overlap = self.overlap[sources, :, shape]
        left = (
            columns.T @ columns - overlap @ self.inverse @ overlap.T + np.eye(len(sources)) / target.rate**2
        )
        return left / np.sqrt(left.diagonal() * left.diagonal()[:, None])


@entry_point
def _add_grams(sums: ndarray, weights: ndarray, grams: ndarray) -> None:
    """The lower triangle of each source's Σ w xxᵀ, with the sources side by side in vectors."""
    for row in range(len(sums)):
        weight = weights[row]
        for block in range(len(grams)):
            for other in range(block + 1):
                first = sums[row, block]
                second = sums[row, other]
                into = grams[block, other]
                for source in range(len(into)):
                    into[source] += weight * (first[source] * second[source])
