"""One target's log-likelihood: Σ log λ over its events, less ∫λ, which is linear in the kernels' heights."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from scipy.optimize import nnls

from torchsparse_ts.estimation.events.record import Record

MAX_STEPS, MAX_HALVINGS = 100, 40
# A fit ends once a step gains less log-likelihood than this. Its next step would gain about the square.
TOLERANCE, ROUGH = 1e-3, 0.1
RIDGE, FAR = 1e-10, 1e5  # in standard errors, the bound of a term that has none
FLAT = 1e-8  # of the largest curvature
CHUNK_ROWS, PASS_ELEMENTS = 2**16, 2**24
# One event may lower a rate by at most this many times its mean. Nothing else bounds a silence.
DEEPEST = 2.0


class Cells(NamedTuple):
    """The spans of `time` (G,) in which the baseline's `columns` (G, r) are constant. The last is ones.

    Each event of the record lies in the cell `of_event`. A signed rate is cut off at zero, and the part that
    is cut off is measured at some `sampled` bins, which lie in the cells `of_sample`.
    A varying baseline bends below the share `knee` of the mean rate. None has under `least_events` in all.
    """

    columns: ndarray
    time: ndarray
    of_event: ndarray
    sampled: ndarray
    of_sample: ndarray
    knee: float
    least_events: float


def diagonal_scales(matrix: ndarray) -> ndarray:
    """The divisors that give a matrix a unit diagonal."""
    scale = np.sqrt(matrix.diagonal())
    return scale * scale[:, None]


def bent(linear: ndarray, knee: ndarray | float) -> tuple[ndarray, ndarray]:
    """The baseline, which is `linear` above the knee and exponential below; and its slope."""
    depth = linear / knee - 1
    slope = np.exp(depth, out=np.ones_like(depth), where=depth < 0)
    return np.maximum(linear, knee * slope), slope


@dataclass(frozen=True, eq=False)
class Target:
    """The data of one mark's likelihood.

    `sums` (n, q) counts the earlier events in each block of lags at its own events, and `sampled` at the
    sampled bins if its kernels are signed. `exposure` is their integral over time. Its terms are the q sums,
    by block and then source, and then the r columns of the baseline.
    """

    record: Record
    cells: Cells
    sums: ndarray
    cell: ndarray
    bins: ndarray
    sampled: ndarray | None
    exposure: ndarray

    @classmethod
    def each(cls, record: Record, cells: Cells, marks: list[int], signed: bool) -> Iterator["Target"]:
        """The target of each of the `marks`. As many as memory allows share one pass over the record."""
        size = record.exposure.size
        sampled = record.sums(cells.sampled) if signed and marks else None
        at_once = max(1, PASS_ELEMENTS * record.n_marks // (size * len(record.bins)))
        for first in range(0, len(marks), at_once):
            some = marks[first : first + at_once]
            events = [np.flatnonzero((record.marks == mark) & record.inside) for mark in some]
            sums = record.sums(record.bins[np.concatenate(events)])
            parts = np.split(sums, np.cumsum([len(own) for own in events]))
            for mark, own, rows in zip(some, events, parts, strict=False):
                flat = partial(_flat, mark=mark, common=record.common)
                # A target that fills in its own common source cannot share the samples.
                samples = None if sampled is None else flat(sampled.copy() if record.common else sampled)
                exposure = record.exposure.copy()
                yield cls(
                    record, cells, flat(rows), cells.of_event[own], record.bins[own], samples, flat(exposure)
                )

    @cached_property
    def rate(self) -> float:
        return max(len(self.sums), self.cells.least_events) / self.cells.time.sum()

    @property
    def n_terms(self) -> int:
        return self.sums.shape[1] + self.cells.columns.shape[1]

    def at(self, used: ndarray, theta: ndarray) -> "Evaluation":
        return Evaluation(UsedTerms(self, np.flatnonzero(used)), theta[used])

    def fitted(self, used: ndarray, theta: ndarray, tolerance: float = TOLERANCE) -> "Evaluation":
        """The likeliest θ on the `used` terms, by Newton's method within the bounds."""
        terms = UsedTerms(self, np.flatnonzero(used))
        point = Evaluation(terms, theta[terms.index])
        if not np.isfinite(point.value):
            point = Evaluation(terms, np.append(np.zeros(len(terms.index) - 1), self.rate))
        for _ in range(MAX_STEPS):
            step = point.step()
            trials = (Evaluation(terms, point.coef + step / 2**halved) for halved in range(MAX_HALVINGS))
            last = point
            point = next((trial for trial in trials if trial.value >= point.value), point)
            if point.value - last.value < tolerance:
                return point
        return Evaluation(terms, point.coef, converged=False)


def _flat(sums: ndarray, mark: int, common: bool) -> ndarray:
    """The `sums` (..., blocks + 1, sources) as terms. A `common` source is all marks but the target."""
    if common:
        others = (np.arange(sums.shape[-1]) != mark).astype(sums.dtype)
        sums[..., -1] = (sums.reshape(-1, len(others)) @ others).reshape(sums.shape[:-1])
    return sums.reshape(*sums.shape[:-2], sums.shape[-2] * sums.shape[-1])


class UsedTerms:
    """The columns of the terms at `index`, which end with the constant."""

    def __init__(self, target: Target, index: ndarray) -> None:
        """Pick the columns, and set the baseline's prior and the terms' lower bounds."""
        self.target = target
        self.index = index
        count = target.sums.shape[1]
        kernel = index[index < count]
        others = index[index >= count] - count
        self.sums = target.sums.T[kernel].astype(float)
        self.columns = target.cells.columns.take(others, 1)
        self.exposure = target.exposure[kernel]
        self.sampled = None if target.sampled is None else target.sampled[:, kernel].astype(float)
        self.cell = target.cell
        self.time = target.cells.time
        self.of_sample = target.cells.of_sample
        least = target.cells.least_events / self.time.sum()
        varies = len(others) > 1
        if not varies:
            self.columns = self.columns[:1]
            self.time = self.time.sum(keepdims=True)
            self.cell = 0 * self.cell
            self.of_sample = 0 * self.of_sample
        # As if that many events had been spread evenly, so that hours with none do not drive θ without bound.
        self.prior: float = least * varies
        self.knee: float = target.cells.knee * target.rate if varies else least
        deepest = 0.0 if self.sampled is None else -DEEPEST * target.rate
        self.lower = np.append(
            np.full(len(kernel), deepest), np.full(len(others), -np.inf if varies else least)
        )


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The log-likelihood and its derivatives at the coefficients `coef` of some `terms`."""

    terms: UsedTerms
    coef: ndarray
    converged: bool = True

    @property
    def heights(self) -> ndarray:
        return self.coef[: len(self.terms.exposure)]

    @property
    def theta(self) -> ndarray:
        theta = np.zeros(self.terms.target.n_terms)
        theta[self.terms.index] = self.coef
        return theta

    @cached_property
    def baseline(self) -> tuple[ndarray, ndarray]:
        return bent(self.terms.columns @ self.coef[len(self.heights) :], self.terms.knee)

    @cached_property
    def rates(self) -> ndarray:
        return self.heights @ self.terms.sums + self.baseline[0][self.terms.cell]

    @cached_property
    def cut_off(self) -> tuple[ndarray, ndarray]:
        """The sampled bins at which the sum is below zero, and the area that each stands for."""
        terms = self.terms
        if terms.sampled is None:
            return np.zeros(0, dtype=int), np.zeros(0)
        rates = terms.sampled @ self.heights + self.baseline[0][terms.of_sample]
        return np.flatnonzero(rates < 0), -rates[rates < 0] * terms.time.sum() / len(rates)

    @cached_property
    def value(self) -> float:
        """The log-likelihood, with the baseline's prior. It is −∞ if an event's rate is not positive."""
        if not (self.rates > 0).all():
            return -np.inf
        integral = self.terms.exposure @ self.heights + self.terms.time @ self.baseline[0]
        linear = self.terms.columns @ self.coef[len(self.heights) :] / self.terms.knee
        prior = self.terms.prior * self.terms.time @ (np.log(linear.clip(1)) + (linear - 1).clip(max=0))
        return float(np.log(self.rates).sum() + prior - integral - self.cut_off[1].sum())

    def slopes(self, rows: slice = slice(None)) -> ndarray:
        """The derivatives (k, n) of log λ at the events."""
        terms = self.terms
        count = len(self.heights)
        unit = 1 / self.rates[rows]
        slopes = np.empty((len(self.coef), len(unit)))
        cell = terms.cell[rows]
        np.multiply(terms.sums[:, rows], unit, out=slopes[:count])
        np.multiply(terms.columns[cell].T, self.baseline[1][cell] * unit, out=slopes[count:])
        return slopes

    @cached_property
    def expected(self) -> ndarray:
        """The derivatives of ∫λ in all q sums, and then in the baseline's own terms."""
        terms = self.terms
        below, _ = self.cut_off
        sums = terms.target.exposure
        columns = (terms.time * self.baseline[1]) @ terms.columns
        if terms.target.sampled is not None and len(below):
            share = terms.time.sum() / len(terms.of_sample)
            cell = terms.of_sample[below]
            sums = (sums - share * terms.target.sampled[below].sum(0)).clip(0)
            columns = columns - share * self.baseline[1][cell] @ terms.columns[cell]
        return np.append(sums, columns)

    @cached_property
    def newton(self) -> tuple[ndarray, ndarray]:
        """The score and the information. A block that no event fell in counts as if one had."""
        terms = self.terms
        count = len(self.heights)
        score = -np.append(self.expected[terms.index[:count]], self.expected[terms.target.sums.shape[1] :])
        information = np.zeros((len(score), len(score)))
        for start in range(0, len(self.rates), CHUNK_ROWS):
            slopes = self.slopes(slice(start, start + CHUNK_ROWS))
            score = score + slopes.sum(1)
            information = information + slopes @ slopes.T
        if terms.prior:
            score[count:] += terms.prior * terms.time / self.baseline[0].clip(terms.knee) @ terms.columns
        low = np.flatnonzero(self.baseline[1] < 1)
        bent_columns = (
            terms.columns[low] * np.sqrt(terms.time[low] * self.baseline[1][low] / terms.knee)[:, None]
        )
        information[count:, count:] += bent_columns.T @ bent_columns
        return score, information + np.diag((information.diagonal() == 0) / terms.target.rate**2)

    def step(self) -> ndarray:
        """Newton's step within the lower bounds, which is a problem of non-negative least squares."""
        score, information = self.newton
        scale = np.sqrt(information.diagonal())
        root = np.linalg.cholesky(information / scale / scale[:, None] + RIDGE * np.eye(len(scale))).T
        room = ((self.coef - self.terms.lower) * scale).clip(0, FAR)
        beyond = nnls(root, np.linalg.solve(root.T, score / scale) + root @ room, maxiter=50 * len(room))[0]
        return np.where((beyond > 0) | (room == FAR), (beyond - room) / scale, self.terms.lower - self.coef)

    @cached_property
    def dispersion(self) -> float:
        """The variance of the counts in bins over their mean, if that is above 1, as ties make it."""
        counts = np.diff(np.flatnonzero(np.diff(self.terms.target.bins, prepend=-1, append=-1)))
        excess = counts @ counts - self.rates.sum() * self.terms.target.record.width
        return max(1.0, float(excess) / max(len(self.rates), 1))

    def freed(self, used: ndarray) -> "Evaluation":
        """The same θ, with more terms `used`."""
        return self.terms.target.at(used | np.isin(np.arange(len(used)), self.terms.index), self.theta)

    def unbounded(self) -> tuple[ndarray, ndarray]:
        """The estimates after one Newton step with no bounds, and their covariance.

        Unlike the bounded ones, they are normal even if a height is truly zero.
        """
        score, information = self.newton
        information = information + np.diag(self._missing_information())
        scales = diagonal_scales(information)
        # With fewer events than terms the likelihood is flat in some directions, and a step there has no end.
        curved = np.linalg.pinv(information / scales, FLAT, hermitian=True) / scales
        return self.coef + curved @ score, self.covariance(information)

    def covariance(self, information: ndarray) -> ndarray:
        """The inverse of an `information`, times any excess dispersion."""
        scales = diagonal_scales(information)
        return self.dispersion * np.linalg.inv(information / scales + RIDGE * np.eye(len(scales))) / scales

    def _missing_information(self) -> ndarray:
        """For each height at zero, the information of the events that its block lacks, as in Fisher scoring.

        The observed information of a nearly empty block is too small, and its step would take the rate far
        below zero. A missing event counts like those in the block, or like one that came at a random time.
        """
        score, information = self.newton
        count = len(self.heights)
        rate = self.terms.target.rate
        waits = 1 / np.append(self.rates, rate)
        at_random = np.average(waits, weights=waits)
        observed = score[:count] + self.expected[self.terms.index[:count]]
        each_event = (rate * information.diagonal()[:count] + at_random) / (rate * observed + 1)
        shortfall = (-score[:count]).clip(0) * (self.heights == 0)
        return np.pad(each_event * shortfall, (0, len(score) - count))
