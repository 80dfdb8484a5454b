"""Dense predictors of each series from its own lags, to set beside the sparse model.

Selection drops weak terms that together predict well. These keep them all, shrunk.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchsparse_ts.estimation.linearised import DEPENDENT
from torchsparse_ts.linalg.small import lower_inverse, whitening

PRIOR_SPREADS = torch.logspace(-3, 0.5, 15, dtype=torch.float64)  # of lag 1


class Member(NamedTuple):
    """Coefficients (series, 2 × lags) on own lags and on the panel's mean, and each row's leverage."""

    coef: Tensor
    leverage: Tensor


@dataclass(frozen=True, eq=False)
class Samples:
    """For each series, with rows that are zero where `used` (series, n) is.

    `lags` (series, n, 2 × lags) are its own, then those of the panel's mean. Every member fits the `carried`
    columns (series, n, c) with no penalty.
    """

    response: Tensor
    lags: Tensor
    carried: Tensor
    used: Tensor

    @cached_property
    def whitening(self) -> Tensor:
        """(series, c, c), which makes the carried columns orthonormal or zero."""
        gram = self.carried.mT @ self.carried
        return whitening(gram, gram.diagonal(dim1=1, dim2=2), DEPENDENT)[0].mT

    @cached_property
    def basis(self) -> Tensor:
        return self.carried @ self.whitening

    @cached_property
    def left(self) -> tuple[Tensor, Tensor]:
        """What the carried columns leave of the response and of the lags."""
        response, lags = (
            part - self.basis @ (self.basis.mT @ part) for part in (self.response.unsqueeze(-1), self.lags)
        )
        return response, lags

    @cached_property
    def leverage(self) -> Tensor:
        return self.basis.square().sum(-1)

    def residuals(self, coef: Tensor) -> Tensor:
        return (self.left[0] - self.left[1] @ coef.unsqueeze(-1))[..., 0]

    def on_carried(self, coef: Tensor, share: Tensor) -> Tensor:
        """Those (series, c) that go with `coef`, a sum of members whose weights add to `share`."""
        rest = (share * self.response).unsqueeze(-1) - self.lags @ coef.unsqueeze(-1)
        return (self.whitening @ (self.basis.mT @ rest))[..., 0]

    def ridge(self, spread: Tensor) -> tuple[Member, Tensor]:
        """Own lags with priors of this relative `spread` (lags,); and a root of their covariance.

        The priors' size, and whether lag 1 is centred on 0 or on 1, are averaged by marginal likelihood.
        """
        response = self.left[0]
        lags = self.left[1][..., : len(spread)]
        values, vectors = torch.linalg.eigh((lags.mT @ lags * spread * spread.unsqueeze(1)).nan_to_num(0.0))
        vectors = vectors * spread.unsqueeze(1)
        values = values.clamp_min(0).unsqueeze(1)
        rotated = lags @ vectors
        targets = torch.cat([response, response - lags[..., :1]], -1)
        scores = (targets.mT @ rotated).unsqueeze(1)
        squares = targets.square().sum(1).unsqueeze(1)
        # The lags have no unit, so their prior is set against the noise that least squares leaves.
        freedom = (self.used - self.leverage).sum(1).view(-1, 1, 1)
        explained = (scores[:, :, 0].square() / values).nan_to_num(0.0, 0.0) * (
            values > DEPENDENT * values[..., -1:]
        )
        noise = (squares[..., :1] - explained.sum(-1, keepdim=True)) / (freedom - len(spread)).clamp_min(1)
        noise = noise.maximum(squares.amin(-1, keepdim=True) * (len(spread) / freedom).clamp_max(1) ** 2)
        penalty = (noise.maximum(DEPENDENT * squares[..., :1]) / PRIOR_SPREADS.unsqueeze(1) ** 2).clamp_min(
            1e-150
        )
        shrunk = 1 / (values + penalty)
        unexplained = (squares - (scores.square() * shrunk.unsqueeze(2)).sum(-1)).maximum(
            DEPENDENT * squares[..., :1]
        )
        evidence = (shrunk * penalty).log().sum(-1, keepdim=True) - freedom * unexplained.clamp_min(
            1e-300
        ).log()
        belief = (evidence / 2).flatten(1).softmax(1).view_as(evidence)
        coef = (vectors @ (belief.unsqueeze(-1) * shrunk.unsqueeze(2) * scores).sum((1, 2)).unsqueeze(-1))[
            ..., 0
        ]
        coef[:, 0] += belief[..., 1].sum(1)
        variances = (belief.sum(2, keepdim=True) * shrunk).sum(1, keepdim=True)
        leverage = self.leverage + (rotated.square() * variances).sum(-1)
        whole = torch.nn.functional.pad(coef, (0, self.lags.shape[-1] - len(spread)))
        return Member(whole, leverage), vectors * variances.sqrt()

    def pooled(self) -> Member:
        """One least-squares fit for all series, which are in units of their standard deviations."""
        response, lags = (part.flatten(0, 1) for part in self.left)
        gram = lags.T @ lags + torch.eye(lags.shape[1])
        root = lower_inverse(torch.linalg.cholesky(gram))
        coef = root.T @ root @ (lags.T @ response)
        leverage = (lags @ root.T).square().sum(1).view_as(self.used)
        return Member(coef.T.expand(len(self.used), -1), self.leverage + leverage)

    def error_root(self, root: Tensor) -> Tensor:
        """A root of the covariance of all coefficients, from a `root` for the own lags: (series, m, m)."""
        through = -self.whitening @ (self.basis.mT @ self.lags[..., : root.shape[1]]) @ root
        lags = torch.nn.functional.pad(root, (0, self.whitening.shape[1]))
        return torch.cat([lags, torch.cat([through, self.whitening], 2)], 1)
