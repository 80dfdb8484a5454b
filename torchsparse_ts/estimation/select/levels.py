"""The levels of a categorical covariate are selected together."""

import numpy as np
import torch
from scipy import special
from torch import Tensor

from torchsparse_ts.estimation.digests import wald
from torchsparse_ts.estimation.linearised import Regression
from torchsparse_ts.estimation.sandwich import classical_covariance, covariance
from torchsparse_ts.estimation.select.automatic import FALSE_ALARM
from torchsparse_ts.estimation.terms import Terms
from torchsparse_ts.linalg.rows import take


def whole_blocks(cov_type: str, fit: Regression, terms: Terms) -> Tensor:
    """The support of `fit`, less each block of tentative terms that fails its F-test."""
    covariances = torch.stack([covariance(fit, cov_type), classical_covariance(fit)], -3)
    support = fit.support | terms.kept
    for block in np.unique(terms.block[terms.block >= 0]):
        members = torch.as_tensor(terms.block == block, device=support.device) & terms.tentative
        estimate = fit.coef.masked_fill(~(take(members, fit.index) & fit.used), torch.nan)
        statistic, count, freedom = (
            wald(estimate, covariances, fit.degrees_of_freedom[..., 0]).cpu().movedim(-1, 0)
        )
        passes = special.fdtrc(count.numpy(), freedom.numpy(), statistic.numpy()) < FALSE_ALARM
        support = support & (~members | torch.as_tensor(passes, device=support.device).unsqueeze(-1))
    return support
