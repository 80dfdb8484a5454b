"""Selection for a user's drift, with every step checked by the real loss.

The Dantzig selector and the t-statistics see a drift only through its linearisation, which can promise that a
term is not needed where the real fit then falls apart.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchsparse_ts.core.terms import Terms
from torchsparse_ts.estimation.newton import ROUGH, descended
from torchsparse_ts.estimation.objectives.score import WeightedScore
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.select.automatic import Selection, cutoff_among, select, strict_cutoff
from torchsparse_ts.estimation.select.groups import group_wald
from torchsparse_ts.estimation.standardised import Standardised
from torchsparse_ts.linalg.lu import inverse_of
from torchsparse_ts.linalg.matrix import padded
from torchsparse_ts.linalg.rows import apply, place, take
from torchsparse_ts.solvers.dantzig import solve

TRIAL_STEPS = 12
SINGLE_TRIALS = 4  # of the weakest groups are each tried alone
RIDGE = 1e-8


@dataclass(frozen=True, eq=False)
class _Model:
    """A support (..., p), θ refitted on it, and its deviance (..., 1)."""

    support: Tensor
    theta: Tensor
    deviance: Tensor

    @classmethod
    def fitted(
        cls, score: WeightedScore, support: Tensor, theta: Tensor, steps: int = TRIAL_STEPS
    ) -> "_Model":
        found = descended(score, theta * support, support, steps=steps, tolerance=ROUGH)
        return cls(support.expand_as(found.theta), found.theta, found.deviance)

    def where(self, condition: Tensor, other: "_Model") -> "_Model":
        return _Model(
            *(
                mine.where(condition, theirs)
                for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)
            )
        )


def checked_selection(
    score: WeightedScore, terms: Terms, options: Options, theta: Tensor, support: Tensor | None
) -> Selection:
    """Select from a `theta` that fits well, and from any earlier `support`."""
    present = (theta != 0) | terms.kept
    # With every term in, a refit with no penalty would chase the noise.
    current = _Model.fitted(score, present, theta, steps=0)
    if terms.selects_inputs:
        return _by_refits(score, terms, options, current, torch.ones_like(current.deviance, dtype=torch.bool))
    proposed = select(score, terms, options, current.theta, support)
    deviance = _Model.fitted(score, proposed.support, proposed.theta, steps=0).deviance
    dropped = (current.support & ~proposed.support).sum(-1, keepdim=True)
    misled = ~(deviance - current.deviance <= _chance_gain(dropped, terms)) & current.deviance.isfinite()
    if not misled.any():
        return proposed
    checked = _by_refits(score, terms, options, current, misled)
    if misled.all():
        return checked
    names = "support", "theta", "lam", "solution", "converged"
    found = {name: getattr(checked, name).where(misled, getattr(proposed, name)) for name in names}
    # The problem is that of the fit which was chosen.
    return replace(proposed, **found, problem=Standardised.of(score.linearised(found["theta"]), terms.kept))


def _chance_gain(count: Tensor, terms: Terms) -> Tensor:
    """The most deviance that `count` needless terms save: a χ² bound (Laurent and Massart, 2000)."""
    z = cutoff_among(terms.n_groups.double())
    return (count.double().clamp_min(1).sqrt() - 1 + z).square() + (count - 1).clamp_min(0) / 2


def _by_refits(
    score: WeightedScore, terms: Terms, options: Options, model: _Model, wanted: Tensor
) -> Selection:
    """Drop groups by real refits, let the Dantzig selector offer others at that fit, and drop again."""
    model = _eliminated(score, terms, model, wanted)
    linearised = score.linearised(model.theta)
    problem = Standardised.of(linearised, terms.kept, barred=terms.barred)
    lam = strict_cutoff(problem) * problem.score_spread(linearised.regress(model.support))
    found = solve(problem.matrix, problem.b, lam, options.solver)
    offered = (apply(terms.groups.double(), found.theta.abs().nan_to_num(0.0)) > 0) & ~model.support
    if (wanted := wanted & offered.any(-1, keepdim=True)).any():
        wider = _eliminated(score, terms, _Model.fitted(score, model.support | offered, model.theta), wanted)
        model = wider.where(wanted & (_criterion(wider, terms) < _criterion(model, terms)), model)
    return Selection(model.support, model.theta, problem, lam, found.theta, torch.ones_like(wanted))


def _penalties(terms: Terms) -> Tensor:
    """Each term's share of the deviance that its group must save."""
    members = terms.groups.sum(-1)
    return (members > 0) * _chance_gain(members, terms) / members.clamp_min(1)


def _criterion(model: _Model, terms: Terms) -> Tensor:
    return model.deviance + (_penalties(terms) * model.support).sum(-1, keepdim=True)


def _eliminated(score: WeightedScore, terms: Terms, model: _Model, wanted: Tensor) -> _Model:
    """Backward elimination. Each round refits without the weakest 1, 2, 4, … groups, as one batch."""
    while (wanted := wanted & (model.support & ~terms.kept).any(-1, keepdim=True)).any():
        rank = _ranks(score, terms, model)
        most = int(rank.masked_fill(~model.support | terms.kept, 0).max()) + 1
        drops = [rank < 2**power for power in range(most.bit_length())]
        drops += [rank == single for single in range(1, min(most, SINGLE_TRIALS))]
        dropped = torch.stack(drops) & model.support & ~terms.kept
        trials = _Model.fitted(score, model.support & ~dropped, model.theta)
        count = dropped.sum(-1, keepdim=True)
        harmless = (trials.deviance - model.deviance <= _chance_gain(count, terms)) & (count > 0)
        best = _criterion(trials, terms).masked_fill(~harmless, torch.inf).argmin(0, keepdim=True)
        chosen = _Model(
            *(part.gather(0, best.expand(1, *part.shape[1:]))[0] for part in vars(trials).values())
        )
        wanted = wanted & harmless.any(0)
        model = chosen.where(wanted, model)
    return model


def _ranks(score: WeightedScore, terms: Terms, model: _Model) -> Tensor:
    """For each term, how many groups of the support have a smaller Wald statistic than its own."""
    p = model.theta.shape[-1]
    filled, index = model.support.char().topk(int(model.support.sum(-1).max()))
    gram, _ = score.normal_equations(model.theta, score.mean(model.theta), index)
    size = gram.diagonal(dim1=-2, dim2=-1).sqrt()
    used = filled.bool() & (size > 0)
    correlation = (gram / size.unsqueeze(-1) / size.unsqueeze(-2)).nan_to_num(0.0)
    inverse = inverse_of(padded(correlation, used, RIDGE))
    wald, _ = group_wald(take(model.theta, index) * size, inverse, take(terms.leader, index), used)
    wald = place(wald, index, p)
    # The first term of each group stands for it.
    stands = model.support & ~terms.kept & (terms.leader == torch.arange(p, device=index.device))
    order = wald.masked_fill(~stands, torch.inf).argsort(dim=-1, stable=True).argsort(-1)
    return take(order, terms.leader)
