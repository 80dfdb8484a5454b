"""Select one target's kernels: the Dantzig selector screens the sources, and each must then pass its test."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy import ndarray
from scipy import special

from torchsparse_ts.estimation.events.likelihood import ROUGH, Evaluation, Target
from torchsparse_ts.estimation.events.scores import Scores, shapes_of
from torchsparse_ts.estimation.select.kernels import reach_of
from torchsparse_ts.linalg.matrix import Dense
from torchsparse_ts.solvers.dantzig import solve

# The bound on the chance of a false kernel on one target. Shapes correlate, so the chance is under half that.
FALSE_KERNEL = 0.05
# A mark's own kernel needs only this p-value, times the share of marks that have one. Rare marks gain by it.
OWN_DISCOVERY_RATE = 0.1
OBVIOUS = 6.0  # A kernel whose integral or one of whose blocks has this t needs no refit without it.
SHAPE_ENDS = 0.1  # A kernel runs at least as far as its best shape keeps this share of its height.


@dataclass(frozen=True, eq=False)
class Selected:
    """A selection: the fit `point` on its `sources`, and the first Dantzig solution with its bound."""

    point: Evaluation
    sources: ndarray
    first: ndarray
    bound: ndarray
    solved: bool


@dataclass(frozen=True, eq=False)
class Selector:
    """The selection of one target's kernels.

    `kept` is a mask of the target's terms. The share `usual` of all marks is known to excite itself.
    """

    target: Target
    mark: int
    kept: ndarray
    solver: str
    device: torch.device
    usual: float = 0.0

    @property
    def signed(self) -> bool:
        return self.target.sampled is not None

    @cached_property
    def shapes(self) -> ndarray:
        return np.pad(shapes_of(self.target.record.edges[:-1]), ((0, 1), (0, 0)))

    @cached_property
    def cutoffs(self) -> ndarray:
        """The z that each source needs. Where most marks excite themselves, one more is easily believed."""
        n_sources = self.target.record.n_sources
        chances = np.full(n_sources, FALSE_KERNEL / n_sources)
        chances[self.mark] = max(chances[self.mark], OWN_DISCOVERY_RATE * self.usual)
        return -special.ndtri(chances / self.shapes.shape[1] / (1 + self.signed))

    def used(self, sources: ndarray) -> ndarray:
        """The mask of the kept terms and of all blocks of these `sources`."""
        used = self.kept.copy()
        used[: self.target.record.n_blocks * len(sources)] |= np.tile(sources, self.target.record.n_blocks)
        return used

    def selected(self) -> Selected:
        """The kernels that are left when screening and pruning, in turn, change nothing any more."""
        # A burst can hide a mark's own kernel, so that one starts in the fit.
        sources = np.arange(self.target.record.n_sources) == self.mark
        point = self.target.fitted(self.used(sources), np.zeros(self.target.n_terms), ROUGH)
        shape = np.zeros(len(sources), int)
        seen = {sources.tobytes()}
        screens = []
        while True:
            scores = Scores(point, self.shapes)
            z, best = scores.best(self.signed)
            screens.append(self._screened(scores, z * ~sources, best))
            offered = (screens[-1][0] != 0).any(0)
            if screens[1:] and not (offered & (np.abs(z) > self.cutoffs)).any():
                break
            shape[offered] = best[offered]
            sources = sources | offered
            point, sources = self._pruned(
                self.target.fitted(self.used(sources), point.theta, ROUGH), sources, shape
            )
            if sources.tobytes() in seen:
                break
            seen.add(sources.tobytes())
        first, bound, _ = screens[0]
        point = self.target.fitted(self._trimmed(point, sources, shape), point.theta)
        return Selected(point, sources, first, bound, all(screen[2] for screen in screens))

    def tested(self, point: Evaluation, sources: ndarray, source: int) -> tuple[Evaluation, float, int]:
        """The fit without one of its `sources`, and that one's z and shape."""
        used = self.used(sources)
        used[source : self.target.sums.shape[1] : len(sources)] = False
        without = self.target.fitted(used, point.theta, ROUGH)
        z, shape = Scores(without, self.shapes, slice(source, source + 1)).best(self.signed)
        return without, z[0], shape[0]

    def _screened(self, scores: Scores, z: ndarray, shape: ndarray) -> tuple[ndarray, ndarray, bool]:
        """The Dantzig solution (blocks + 1, sources), its bound, and whether it is certified.

        Each source is one column of the problem: its blocks, weighted by its best `shape`.
        """
        lam = self.cutoffs.max()
        spread = scores.standardised[1][np.arange(len(z)), shape]
        strong = np.flatnonzero((np.abs(z) if self.signed else z) > lam)
        solution = np.zeros(len(z))
        solved = True
        if len(strong):
            matrix, b = (
                torch.from_numpy(part).to(self.device)
                for part in (scores.correlations(strong, shape[strong]), z[strong])
            )
            found = solve(Dense(matrix), b, b.new_tensor(lam), self.solver)
            solution[strong] = found.theta.nan_to_num(0.0).cpu().numpy()
            solved = bool(found.converged)
        solution = solution if self.signed else solution.clip(0)
        bound = np.tile(lam * spread / self.target.cells.time.sum(), (len(self.shapes), 1))
        return self.shapes[:, shape] * solution * scores.point.dispersion / spread, bound, solved

    def _pruned(self, point: Evaluation, sources: ndarray, shape: ndarray) -> tuple[Evaluation, ndarray]:
        """The fit and its sources after dropping, weakest first, those that fail. `shape` is updated."""
        sources, doubtful = sources.copy(), sources.copy()
        while doubtful.any():
            t = self._wald(point)
            doubtful &= t < OBVIOUS
            if not doubtful.any():
                break
            source = int(np.where(doubtful, t, np.inf).argmin())
            without, z, shape[source] = self.tested(point, sources, source)
            doubtful[source] = False
            sources[source] = (abs(z) if self.signed else z) > self.cutoffs[source]
            point = point if sources[source] else self.target.fitted(self.used(sources), without.theta, ROUGH)
        return point, sources

    def _wald(self, point: Evaluation) -> ndarray:
        """For each source, the larger t of its integral and of its best block."""
        record = self.target.record
        coef, covariance = point.unbounded()
        block, source = np.divmod(point.terms.index[: len(point.heights)], record.n_sources)
        own = source == np.arange(record.n_sources)[:, None]
        coef = coef[: len(block)]
        covariance = covariance[: len(block), : len(block)]
        weights = own * np.diff(record.edges)[block]
        whole = weights @ coef / np.sqrt((weights @ covariance * weights).sum(1).clip(1e-300))
        t = np.column_stack([whole, own * coef / np.sqrt(covariance.diagonal())])
        return (np.abs(t) if self.signed else t).max(1)

    def _trimmed(self, point: Evaluation, sources: ndarray, shape: ndarray) -> ndarray:
        """The mask of the terms that are left when each kernel ends where its evidence does."""
        record = self.target.record
        count = len(point.heights)
        coef, covariance = (torch.from_numpy(part) for part in point.unbounded())
        index = torch.from_numpy(point.terms.index[:count])
        size = record.n_blocks * record.n_sources
        slots = coef[:count], covariance[:count, :count], index, index >= 0
        reached = (
            reach_of(*slots, size + 1, record.n_sources, self.signed).numpy().reshape(record.n_blocks, -1)
        )
        least = np.maximum.accumulate(self.shapes[-2::-1, shape] >= SHAPE_ENDS)[::-1]
        used = self.kept.copy()
        used[:size] |= ((reached | least) & sources).ravel()
        return used
