"""The fit of all targets of a point process, with its intervals and tests."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from scipy import special
from scipy.optimize import minimize_scalar
from torch import Tensor

from torchsparse_ts.core.estimates import Estimates
from torchsparse_ts.core.fit import Fit, is_papers
from torchsparse_ts.core.terms import Terms
from torchsparse_ts.estimation.events.likelihood import Cells, Evaluation, Target
from torchsparse_ts.estimation.events.record import Record
from torchsparse_ts.estimation.events.scores import Scores
from torchsparse_ts.estimation.events.selection import Selected, Selector
from torchsparse_ts.linalg.devices import CPU

MAX_SIZE_EFFECT = 3.0  # for each standard deviation of the sizes
UNLINKED = (0.1, 0.4)  # quantiles of all pairs, between which none is taken to be linked
SIZE_STEP = 0.02  # of the finite difference that gives its error


@dataclass(frozen=True, eq=False)
class Joint:
    """Estimates of the terms at `index`, and their covariance."""

    index: ndarray
    estimate: ndarray
    covariance: ndarray


@dataclass(frozen=True, eq=False)
class EventModel:
    """The data and terms of all targets' likelihoods.

    `terms` are a record's without its last block, and with any common source's after the baseline's. The last
    one is the baseline's mean over the windows.
    """

    record: Record
    cells: Cells
    terms: Terms
    signed: bool
    solver: str
    device: torch.device

    @cached_property
    def places(self) -> ndarray:
        """Where each term is among a `Target`'s."""
        record = self.record
        rest = np.arange(len(self.terms) - self.n_kernel) + self.record.exposure.size
        kernels = np.arange(self.n_kernel).reshape(record.n_blocks, -1)
        main = kernels[:, : record.n_marks]
        common = kernels[:, record.n_marks :]
        return np.concatenate([main.ravel(), rest[:-1], common.ravel(), rest[-1:]])

    @property
    def n_kernel(self) -> int:
        return self.record.n_blocks * self.record.n_sources

    def selectors(self, marks: list[int] | None = None) -> Iterator[Selector]:
        marks = list(range(self.record.n_marks)) if marks is None else marks
        kept = self.terms.kept.expand(self.record.n_marks, -1).numpy()
        for mark, target in zip(marks, Target.each(self.record, self.cells, marks, self.signed), strict=True):
            yield Selector(target, mark, self.widened(kept[mark]), self.solver, self.device)

    def widened(self, values: ndarray) -> ndarray:
        wide = np.zeros(self.places[-1] + 1, values.dtype)
        wide[self.places] = values
        return wide

    def weighted(self, sizes: ndarray, effect: float) -> "EventModel":
        weights = np.exp(effect * (sizes - sizes.max()))
        return replace(self, record=replace(self.record, weights=weights / weights.mean()))

    def joint(self, point: Evaluation, bounded: bool = False) -> Joint:
        """The estimates at a `point`, with the baseline's mean in place of its constant (delta method)."""
        coef, covariance = (point.coef, point.covariance(point.newton[1])) if bounded else point.unbounded()
        terms = point.terms
        change = np.eye(len(coef))
        change[-1, len(point.heights) :] = (terms.time * point.baseline[1]) @ terms.columns / terms.time.sum()
        at_point = np.append(point.coef[:-1], terms.time @ point.baseline[0] / terms.time.sum())
        estimate = at_point + change @ (coef - point.coef)
        index = self.widened(np.arange(len(self.terms)))[terms.index]
        order = index.argsort()
        return Joint(index[order], estimate[order], change[order] @ covariance @ change[order].T)


@dataclass(frozen=True, eq=False)
class TargetFit:
    """One target's fit. `latent` is a `Target`'s θ, and `whole` has every block of the `sources`."""

    latent: ndarray
    used: ndarray
    knee: float
    sources: ndarray
    support: Joint
    whole: Joint
    first: ndarray
    bound: ndarray
    converged: tuple[bool, bool]
    dispersion: float
    count: int
    beyond: float  # the z of its kernels in the block after the last

    @classmethod
    def of(cls, problem: EventModel, selector: Selector, found: Selected) -> "TargetFit":
        """The fit of a selection, with the estimates of its support and of its whole kernels."""
        point = found.point
        count = len(found.point.heights)
        record = problem.record
        active = point.theta != 0
        active[point.terms.index[count:]] = True
        whole = point.freed(selector.used(found.sources))
        later = np.zeros(len(active), dtype=bool)
        later[problem.n_kernel :][: record.n_sources] = found.sources
        wider = whole.freed(later)
        coef, covariance = wider.unbounded()
        asked = later[wider.terms.index]
        return cls(
            point.theta,
            np.isin(np.arange(len(active)), point.terms.index),
            point.terms.knee,
            found.sources,
            problem.joint(selector.target.at(active | selector.kept, point.theta), bounded=True),
            problem.joint(whole),
            found.first,
            found.bound,
            (found.solved, point.converged),
            point.dispersion,
            len(point.rates),
            asked @ coef / np.sqrt(asked @ covariance @ asked) if asked.any() else 0.0,
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class EventFit(Fit):
    """The fits of all targets. `size_effect` is an estimate and its error."""

    advice = "Look for times that are heaped or recorded twice, or name fewer terms in deterministic."

    problem: EventModel
    targets: list[TargetFit]
    size_effect: tuple[float, float]

    @classmethod
    def of(cls, problem: EventModel, sizes: ndarray) -> "EventFit":
        """Select and fit every target. If `sizes` vary, do so again with their estimated effect."""
        targets = _selected(problem)
        effect = np.nan, np.nan
        if np.ptp(sizes):
            effect = _size_effect(problem, targets, sizes)
            problem = problem.weighted(sizes, np.nan_to_num(effect[0]))
            targets = _selected(problem)
        return cls.joining(problem, targets, effect)

    @classmethod
    def joining(
        cls, problem: EventModel, targets: list[TargetFit], size_effect: tuple[float, float]
    ) -> "EventFit":
        """The `targets`' fits as one batch, which has no batch dimension if there is one mark."""
        theta, stderr, active, first, bound = np.zeros((5, len(targets), len(problem.terms)))
        for mark, each in enumerate(targets):
            theta[mark, each.support.index] = each.support.estimate
            stderr[mark, each.support.index] = np.sqrt(each.support.covariance.diagonal())
            active[mark, each.support.index] = 1.0
            first[mark, : problem.terms.n_main] = each.first[:-1, : len(targets)].ravel()
            bound[mark, : problem.terms.n_main] = each.bound[:-1, : len(targets)].ravel()
        return cls(
            problem=problem,
            targets=targets,
            size_effect=size_effect,
            theta=_stacked(theta),
            theta_stderr=_stacked(stderr),
            active=_stacked(active) > 0,
            dantzig_theta=_stacked(first),
            bound=_stacked(bound),
            h=_stacked([[each.dispersion] for each in targets]),
            power=torch.ones(1),
            steps_converged=_stacked([each.converged for each in targets]),
            workplace=None if problem.device == CPU else problem.device,
        )

    @property
    def terms(self) -> Terms:
        return self.problem.terms

    @property
    def n_rows(self) -> Tensor:
        return _stacked([each.count for each in self.targets])

    @property
    def variance_name(self) -> str:
        return "proportional to the rate"

    @property
    def errors(self) -> str:
        return "from the likelihood, widened for any over-dispersion"

    def refitted(self, index: Tensor) -> Estimates:
        """The estimates of the terms at `index`, each with all the blocks of its kernel set free."""
        asked = index.expand(len(self.targets), -1).numpy()
        estimate, stderr = np.zeros((2, *asked.shape))
        for mark, terms in enumerate(asked):
            source_of = np.where(terms < self.terms.n_main, terms % len(self.targets), -1)
            masks = source_of == np.unique(source_of)[:, None]
            for own, joint in zip(masks, self._joints(mark, [terms[own] for own in masks]), strict=True):
                at = joint.index.searchsorted(terms[own])
                estimate[mark, own] = joint.estimate[at]
                stderr[mark, own] = np.sqrt(joint.covariance.diagonal()[at])
        return Estimates(_stacked(estimate), _stacked(stderr))

    def contrasts(self, weights: Any, method: str = "double") -> tuple[Tensor, Tensor]:
        """The estimates of `weights` (q, p) or (targets, q, p) times θ, and their covariance."""
        rows = np.broadcast_to(weights, (len(self.targets), *np.shape(weights)[-2:]))
        parts = []
        for mark, each in enumerate(self.targets):
            involved = np.flatnonzero(rows[mark].any(0))
            joint = each.support if is_papers(method) else next(self._joints(mark, [involved]))
            own = rows[mark][:, joint.index]
            parts.append((own @ joint.estimate, own @ joint.covariance @ own.T))
        estimate, covariance = map(_stacked, zip(*parts, strict=True))
        return estimate, covariance

    @cached_property
    def kernel_tests(self) -> tuple[ndarray, ndarray]:
        """z and the p-value (target, source) of each kernel, given all that were selected beside it."""
        z, p_value = np.zeros((2, len(self.targets), len(self.targets)))
        for selector, each, row, chances in zip(
            self.problem.selectors(), self.targets, z, p_value, strict=True
        ):
            point = selector.target.fitted(selector.used(each.sources), each.latent)
            scores = Scores(point, selector.shapes)
            row[:] = scores.best(selector.signed)[0][: len(z)]
            kept = selector.kept[: self.problem.n_kernel].reshape(-1, len(each.sources)).any(0)
            for source in np.flatnonzero((each.sources | kept)[: len(z)]):
                row[source] = selector.tested(point, each.sources, int(source))[1]
            chances[:] = scores.p_value(row, selector.signed)
        return z, _against_the_weakest(p_value) if self.problem.record.common else p_value

    @property
    def common(self) -> ndarray:
        """The heights (blocks, targets) that every other mark adds to a target's rate, beside its links."""
        record = self.problem.record
        kernels = np.stack([each.latent[: self.problem.n_kernel] for each in self.targets], 1)
        return kernels.reshape(record.n_blocks, record.n_sources, -1)[:, record.n_marks :].sum(1)

    def _joints(self, mark: int, groups: list[ndarray]) -> Iterator[Joint]:
        """For each group of terms, a target's estimates with those terms and their whole kernels set free."""
        each = self.targets[mark]
        point = None
        for group in groups:
            if np.isin(group, each.whole.index).all():
                yield each.whole
                continue
            if point is None:
                selector = next(self.problem.selectors([mark]))
                point = selector.target.at(selector.used(each.sources), each.latent)
            more = np.isin(np.arange(len(self.terms)), group)
            n_main = self.terms.n_main
            more[:n_main] = np.isin(self.terms.source[:n_main], self.terms.source[group])
            yield self.problem.joint(point.freed(self.problem.widened(more)))


def _against_the_weakest(p_value: ndarray) -> ndarray:
    """The p-values under Efron's (2004) empirical null, whose spread is that of the weakest pairs.

    Input that reaches the marks unequally spreads the z of unlinked pairs.
    """
    z = -special.ndtri(p_value.clip(np.finfo(float).tiny, 1 - 1e-12))
    low, high = np.quantile(z[~np.eye(len(z), dtype=bool)], UNLINKED)
    spread = max(1.0, (high - low) / np.ptp(special.ndtri(UNLINKED)))
    return np.maximum(p_value, special.ndtr(-z / spread)) if spread > 1 else p_value


def _stacked(parts: Any) -> Tensor:
    return torch.from_numpy(np.array(parts)).squeeze(0)


def _selected(problem: EventModel) -> list[TargetFit]:
    """The fit of each target. Marks with no kernel of their own are tried again if others have one."""
    targets = [TargetFit.of(problem, selector, selector.selected()) for selector in problem.selectors()]
    own = np.array([each.sources[mark] for mark, each in enumerate(targets)])
    for selector in problem.selectors(np.flatnonzero(~own & own.any()).tolist()):
        targets[selector.mark] = TargetFit.of(
            problem, selector, replace(selector, usual=own.mean()).selected()
        )
    return targets


def _size_effect(problem: EventModel, targets: list[TargetFit], sizes: ndarray) -> tuple[float, float]:
    """The effect of sizes by the profile likelihood, and its error. NaN if no event triggers any."""
    if not any(each.latent[: problem.n_kernel].any() for each in targets):
        return np.nan, np.nan

    def loss(effect: float) -> float:
        pairs = zip(problem.weighted(sizes, effect / sizes.std()).selectors(), targets, strict=True)
        points = (one.target.fitted(one.used(each.sources), each.latent) for one, each in pairs)
        return -sum(point.value / each.dispersion for point, each in zip(points, targets, strict=True))

    best = minimize_scalar(loss, bounds=(-MAX_SIZE_EFFECT, MAX_SIZE_EFFECT), options={"xatol": 1e-3})
    curvature = (loss(best.x - SIZE_STEP) + loss(best.x + SIZE_STEP) - 2 * best.fun) / SIZE_STEP**2
    return best.x / sizes.std(), (curvature**-0.5 if curvature > 0 else np.inf) / sizes.std()
