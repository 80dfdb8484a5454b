"""Profile likelihoods, for terms that push a logistic or exponential mean to the end of its range.

If y = 1 in every row that has some flag, the flag's best coefficient is infinite. Its Wald statistic then
tends to zero, however strong the evidence (Hauck and Donner, 1977). The likelihood ratio does not.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchsparse_ts.core.design import Design, with_intercept
from torchsparse_ts.core.estimates import Estimates, require_alpha
from torchsparse_ts.estimation.newton import ROUGH, descended
from torchsparse_ts.estimation.objectives.score import WeightedScore, scores_of
from torchsparse_ts.linalg.rows import place, take

NO_LOSS = 1e-3  # of deviance
BISECTIONS = 16


@dataclass(frozen=True, eq=False)
class Profile:
    """The deviance around the fit `theta` (..., p), with the terms of the `support` free to move."""

    score: WeightedScore
    theta: Tensor
    support: Tensor

    @classmethod
    def of(cls, design: Design, theta: Tensor, support: Tensor) -> "Profile":
        """With the user's own intercept, which may be infinite too."""
        score, _, _ = scores_of(design)
        features = design.features.map(with_intercept, theta.new_zeros(1, 1))
        return cls(replace(score, features=features), theta, support)

    def cost(self, terms: Tensor, values: Tensor) -> Tensor:
        """(..., p): the rise in deviance if each of the `terms` (a mask) alone is held at its `values`."""
        best = self.score.loss(self.theta)
        model = self.score.linearised(self.theta)
        dispersion = model.mean_square(model.response - model.slopes.times(self.theta))  # Pearson's
        costs = torch.zeros_like(self.theta)
        for term in _one_at_a_time(terms.expand_as(self.theta)):
            others = self.support & ~term
            move = (values - self.theta) * term
            # The others start by making up for the move, or the descent would begin on a plateau.
            offset = replace(model, response=model.slopes.times(move)).regress(others).theta
            found = descended(self.score, self.theta + move - offset, others, tolerance=ROUGH)
            costs = (2 * model.n * (self.score.loss(found.theta) - best) / dispersion).where(term, costs)
        return costs

    def unbounded(self) -> Tensor:
        """A mask of the terms that lose no fit at twice their value, since their rows are saturated."""
        is_saturated = self.score.is_saturated(self.theta) & (self.score.frequency > 0)
        terms = self.support & is_saturated.any(-1, keepdim=True)
        if not terms.any():
            return terms
        # A term of no effect loses nothing either, but nor does it at zero.
        is_needed = self.cost(terms, 0 * self.theta) > NO_LOSS
        return terms & is_needed & (self.cost(terms, 2 * self.theta) < NO_LOSS)


@dataclass(frozen=True, eq=False, kw_only=True)
class OneSidedEstimates(Estimates):
    """Estimates of the terms at `index`, of which those in the mask `unbounded` (..., p) are infinite.

    The chance that all of such a term's rows lie at the end of the range is exp(−deviance / 2). Its finite
    bound and its p-value come from that, as in Clopper and Pearson's interval.
    """

    profile: Profile
    unbounded: Tensor
    index: Tensor

    @classmethod
    def of(cls, found: Estimates, profile: Profile, unbounded: Tensor, index: Tensor) -> "OneSidedEstimates":
        """From estimates that were `found` with no regard to infinite ones."""
        is_infinite = take(unbounded, index)
        estimate = (
            (take(profile.theta, index) * torch.inf)
            .to(found.estimate.dtype)
            .where(is_infinite, found.estimate)
        )
        stderr = found.stderr.masked_fill(is_infinite, torch.inf)
        return cls(estimate, stderr, profile=profile, unbounded=unbounded, index=index)

    def conf_int(self, alpha: float = 0.05) -> tuple[Tensor, Tensor]:
        """The bounds at level 1 − `alpha`. An infinite term's one finite bound is found by bisection."""
        require_alpha(alpha)
        theta = self.profile.theta
        accepted, rejected = theta, -theta
        for _ in range(BISECTIONS):
            middle = (accepted + rejected) / 2
            passes = self.profile.cost(self.unbounded, middle) < 2 * math.log(2 / alpha)
            accepted, rejected = middle.where(passes, accepted), rejected.where(passes, middle)
        bound = take(rejected, self.index).to(self.estimate.dtype)
        lower, upper = super().conf_int(alpha)
        rises, falls = self.estimate == torch.inf, self.estimate == -torch.inf
        lower = bound.where(rises, lower.masked_fill(falls, -torch.inf))
        upper = bound.where(falls, upper.masked_fill(rises, torch.inf))
        return lower, upper

    @property
    def p_value(self) -> Tensor:
        exact = (2 * (-self.profile.cost(self.unbounded, 0 * self.profile.theta) / 2).exp()).clamp_max(1)
        return take(exact, self.index).to(self.estimate.dtype).where(self.estimate.isinf(), super().p_value)


def _one_at_a_time(terms: Tensor) -> Iterator[Tensor]:
    """Masks with at most one of the `terms` (..., p) for each problem."""
    is_term, index = terms.char().topk(int(terms.sum(-1).max()))
    for slot in range(index.shape[-1]):
        yield place(is_term[..., slot, None].bool(), index[..., slot, None], terms.shape[-1])
