"""The default choice of λ and of the support, which depends on no units and needs no folds."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from torchsparse_ts.core.terms import Terms
from torchsparse_ts.estimation.linearised import Regression
from torchsparse_ts.estimation.newton import ROUGH
from torchsparse_ts.estimation.objectives.score import WeightedScore
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.profile import Profile
from torchsparse_ts.estimation.refit import refit
from torchsparse_ts.estimation.sandwich import classical_covariance, covariance
from torchsparse_ts.estimation.select.candidates import Starts, candidates
from torchsparse_ts.estimation.select.pruning import Rule, prune, ranked
from torchsparse_ts.estimation.standardised import Standardised
from torchsparse_ts.linalg.nested import Remainder, concatenated, cut
from torchsparse_ts.linalg.threads import side_by_side, spans_for_workers
from torchsparse_ts.solvers.dantzig import solve

# The chance that any term without an effect has a score beyond the full λ.
FALSE_ALARM = 0.005
# The t that a term needs if the full λ found it. One that needed a smaller λ must pass the stricter z.
CONFIRMED = 2.8
# With many candidates that t is raised for the others, until about this many pass it by chance. More
# would keep the support from settling.
CHANCE_TERMS = 2.5
MAX_PASSES = 12


@dataclass(frozen=True, eq=False)
class Selection:
    """The support (kept terms too), θ refitted on it, and the last Dantzig problem, λ and solution."""

    support: Tensor
    theta: Tensor
    problem: Standardised
    lam: Tensor
    solution: Tensor
    converged: Tensor


def cutoff_among(count: Tensor) -> Tensor:
    """The |z| that any of so many passes by chance at the rate `FALSE_ALARM`."""
    return -torch.special.ndtri(FALSE_ALARM / (2 * count))


def strict_cutoff(problem: Standardised) -> Tensor:
    return cutoff_among(problem.n_candidates)


def _for_small_samples(z: Tensor, freedom: Tensor) -> Tensor:
    """The t whose likelihood ratio is that of `z`, which is close to Student's quantile."""
    return (freedom * (z.square() / freedom).expm1()).sqrt()


@dataclass(frozen=True, eq=False)
class _Search:
    """A support, the supports that came before it, and the fit and the Dantzig problem at its θ."""

    score: WeightedScore
    keep: Tensor
    positive: Tensor
    preferred: Tensor
    barred: Tensor
    seen: tuple[Tensor, ...]
    theta: Tensor
    fit: Regression
    problem: Standardised
    lam: Tensor
    solution: Tensor
    converged: Tensor
    starts: Starts | None = None

    def lam_from(self, fit: Regression) -> Tensor:
        return strict_cutoff(self.problem) * self.problem.score_spread(fit)

    def pruned(self, fit: Regression, cutoff: Tensor, options: Options, roughly: bool = False) -> Regression:
        rule = Rule(self.keep, self.positive, self.preferred, cutoff.expand_as(self.theta))
        # A robust loss ignores an outlier, but one step of its working regression leaves it a huge residual.
        # So the sandwich waits for the real refit.
        waits = roughly and not self.score.drift.loss.is_quasi_likelihood
        pruned = prune(fit, rule, "classical" if waits else options.cov_type, roughly)
        drift = self.score.drift
        doubts_t = drift.saturates or (drift.is_curved and not roughly)
        if doubts_t and (needed := self._needed(fit, pruned, options.cov_type)).any():
            return prune(fit, replace(rule, kept=self.keep | needed), options.cov_type, roughly)
        return pruned

    def _needed(self, fit: Regression, pruned: Regression, cov_type: str) -> Tensor:
        """The fitted terms that were dropped for a small t, though their likelihood ratio is strong.

        So it goes with a term that saturates its rows, and with an amplitude whose shape is in doubt.
        """
        fitted = self.theta != 0
        doubted = fitted & fit.support & ~pruned.support
        if not doubted.any():
            return doubted
        classical = classical_covariance(fit).diagonal(dim1=-2, dim2=-1)
        # Uneven noise inflates a likelihood ratio as much as it does a classical t².
        inflation = fit.spread(covariance(fit, cov_type).diagonal(dim1=-2, dim2=-1) / classical).clamp_min(1)
        cost = Profile(self.score, self.theta, fitted | self.keep).cost(doubted, 0 * self.theta)
        return cost > strict_cutoff(self.problem).square() * inflation

    def refitted(self, support: Tensor, fit: Regression | None = None) -> "_Search":
        """At `support`, whose `fit` may be known. A nonlinear drift is linearised anew."""
        seen = (*self.seen, support)
        if self.score.drift.is_linear:
            return replace(self, seen=seen, fit=fit or self.fit.model.regress(ranked(support, self.keep)))
        if len(self.seen) > 1 and torch.equal(support, self.seen[-1]):
            return replace(self, seen=seen)
        new = refit(self.score, ranked(support, self.keep), self.theta * support, ROUGH)
        problem = Standardised.of(new.regression.model, self.keep, barred=self.barred)
        return replace(self, seen=seen, theta=new.theta, fit=new.regression, problem=problem)


def select(
    score: WeightedScore, terms: Terms, options: Options, theta: Tensor, support: Tensor | None = None
) -> Selection:
    """Alternate between λ, set from the residuals on `support`, and the support that this λ gives.

    By default the search starts from the kept terms.
    """
    model = score.linearised(theta).summarised()
    keep = terms.kept
    problem = Standardised.of(model, keep, barred=terms.barred).for_many_rounds(terms)
    converged = torch.ones_like(theta[..., :1], dtype=torch.bool)
    fit = problem.kept if support is None else model.regress(support)
    lam = torch.zeros_like(theta)
    seen = (keep.expand_as(theta) if support is None else support,)
    search = _Search(
        score,
        keep,
        terms.positive,
        terms.preferred,
        terms.barred,
        seen,
        theta,
        fit,
        problem,
        lam,
        lam,
        converged,
    )
    parts = _shared_out(search)
    if len(parts) == 1:
        return _finished(search, options)
    ends = side_by_side(partial(_finished, options=options), parts)
    vectors = [(end.support, end.theta, end.lam, end.solution, end.converged) for end in ends]
    support, theta, lam, solution, converged = concatenated(vectors, -1)
    return Selection(support, theta, problem, lam, solution, converged)


def _shared_out(search: _Search) -> list[_Search]:
    """A part of the batch for each worker. A user's drift is never run on two threads at once."""
    theta = search.theta
    if not (theta.is_cpu and theta.ndim == 2 and search.score.drift.is_linear):
        return [search]
    spans = spans_for_workers(len(theta), search.score.features.n_rows * theta.shape[1])
    return [cut(search, -1, span) for span in spans]


def _finished(search: _Search, options: Options) -> Selection:
    score = search.score
    search = _settled(search, torch.zeros_like(search.converged), options)
    search = _confirmed(search, options)
    support = search.fit.support | search.keep
    theta = search.fit.theta if score.drift.is_linear else refit(score, support, search.theta * support).theta
    return Selection(support, theta, search.problem, search.lam, search.solution, search.converged)


def _settled(search: _Search, done: Tensor, options: Options) -> _Search:
    """Repeat until each problem's support recurs, or a pass gains less than one more term would have to."""
    while len(search.seen) <= MAX_PASSES:
        problem = search.problem
        before = search.seen[-1]
        lam = torch.where(done, search.lam, search.lam_from(search.fit))
        offered, starts, solved = candidates(
            problem,
            lam.masked_fill(done, torch.inf),
            before,
            search.positive,
            search.preferred,
            options.solver,
            search.starts,
        )
        solution = starts[0][0]
        lenient = -torch.special.ndtri((CHANCE_TERMS / 2 / problem.n_candidates).clamp_max(0.5))
        cutoff = torch.where(done | (solution.abs() > 0), CONFIRMED, lenient.clamp_min(CONFIRMED))
        fit = search.fit.model.regress(ranked(torch.where(done, before, offered) | search.keep, search.keep))
        fit = search.pruned(fit, cutoff, options, roughly=True)
        support = torch.where(done, before, fit.support | search.keep)
        search = replace(search, lam=lam, solution=search.solution.where(done, solution), starts=starts)
        recurs = (support == torch.stack(search.seen)).all(-1, keepdim=True)
        # A nonlinear drift was first linearised at its start, which says nothing of the fit on any support.
        done = done | recurs[0 if search.score.drift.is_linear else 1 :].any(0)
        if search.score.drift.is_linear and len(search.seen) > 1:
            done = done | (_criterion(fit) > _criterion(search.fit) - CONFIRMED**2)
        search = replace(search, converged=search.converged & solved).refitted(support, fit)
        if done.all():
            break
        if rest := Remainder.of(~done):
            end = _settled(*rest.take((search, done)), options)
            search = replace(
                search,
                theta=rest.put(search.theta, end.theta),
                lam=rest.put(search.lam, end.lam),
                solution=rest.put(search.solution, end.solution),
                converged=rest.put(search.converged, end.converged),
            )
            return search.refitted(rest.put(support, end.seen[-1]))
    return search


def _criterion(fit: Regression) -> Tensor:
    """The deviance, and for each term what it must save."""
    return fit.model.n * fit.mean_square.log() + CONFIRMED**2 * fit.used.sum(-1, keepdim=True)


def _confirmed(search: _Search, options: Options) -> _Search:
    """With the final fit and λ.

    Chance terms shrink the residuals, and so λ, until it finds them. So a term that falls short of the strict
    cutoff must be found by the λ of a fit without any such term.
    """
    lenient = search.fit
    lam = search.lam
    strict = _for_small_samples(strict_cutoff(search.problem), lenient.degrees_of_freedom).clamp_min(
        CONFIRMED
    )
    fit = search.pruned(lenient, strict, options)
    doubtful = search.seen[-1] & ~search.keep & ~fit.support
    # λ takes no account of serial dependence, so with it the full λ confirms nothing.
    if options.cov_type == "hac" or fit.model.outputs > 1 or not doubtful.any():
        return replace(search, fit=fit)
    again = doubtful.any(-1, keepdim=True)
    lam = torch.where(again, search.lam_from(fit), lam)
    problem = search.problem.matrix, search.problem.b, lam
    rest = Remainder.of(again)
    found = solve(*(rest.take(problem) if rest else problem), options.solver)
    solution = found.theta
    solved = found.converged.unsqueeze(-1)
    if rest:
        solution = rest.put(search.solution, solution)
        solved = rest.put(search.converged, solved)
    firm = solution.abs() > 0
    if (doubtful & firm).any():
        fit = lenient.model.regress(ranked(fit.support | doubtful & firm, search.keep), within=lenient)
        fit = search.pruned(fit, torch.where(firm, CONFIRMED, strict), options)
    return replace(search, fit=fit, lam=lam, solution=solution, converged=search.converged & solved)
