"""How much wider a likelihood's errors are by its observed Hessian than by Fisher's information.

The sandwich of Bollerslev and Wooldridge (1992) has the information for its bread, and holds if only the
law's shape is wrong. That of White (1982) has the observed Hessian, and holds if its dynamics are wrong too.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchsparse_ts.estimation.infer.double_selection import Local
from torchsparse_ts.estimation.sandwich import covariance
from torchsparse_ts.linalg.lu import inverse_of
from torchsparse_ts.linalg.matrix import padded
from torchsparse_ts.linalg.nested import Matrices
from torchsparse_ts.linalg.rows import place

# In standard errors. So long a difference also finds the curvature of a law with a kink, as Laplace's has.
STEP = 0.5


@dataclass(frozen=True, eq=False)
class Sandwiches:
    """The two covariances (..., p, p) of the second step, which are zero off its support."""

    expected: Matrices
    observed: Matrices

    @classmethod
    def of(cls, local: Local) -> "Sandwiches":
        """The Hessian comes from central differences of the score, along axes of unit information."""
        fit = local.whole.regress(local.fit.active)
        axes = fit.whitening
        length = STEP * local.score.n.rsqrt()

        def score_at(step: Tensor) -> Tensor:
            theta = local.theta + fit.spread(step)
            mean = local.score.mean(theta)
            score = local.score.normal_equations(theta, mean, fit.index)[1]
            return score.where(local.score.loss_at(theta, mean).isfinite(), torch.nan)

        changes = [score_at(-length * axis) - score_at(length * axis) for axis in axes.unbind(-2)]
        hessian = axes @ torch.stack(changes, -1) / (2 * length.unsqueeze(-1))
        to_observed = axes.mT @ inverse_of(padded(hessian, fit.used)) @ axes @ fit.gram
        slots = torch.eye(fit.index.shape[-1], dtype=axes.dtype, device=axes.device) * fit.used.unsqueeze(-1)
        to_terms = place(slots, fit.index.unsqueeze(-2), local.theta.shape[-1]).mT
        expected = covariance(fit, local.fit.cov_type)
        return cls(*(maps @ expected @ maps.mT for maps in (to_terms, to_terms @ to_observed)))

    def inflation(self, weights: Tensor) -> Tensor:
        """The factor (..., q) that makes the error of each combination `weights` (q, p) the larger one.

        It is 1 where a step left the law's domain, and for terms off the support.
        """
        expected, observed = ((weights @ each * weights).sum(-1) for each in (self.expected, self.observed))
        return (observed / expected).nan_to_num(1.0, 1.0).clamp_min(1).sqrt()
