"""From selected blocks of lags to whole kernels.

Selecting blocks one by one wrecks a smooth kernel: many are too weak to be found, and none of those is zero.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.estimation.linearised import Regression
from torchsparse_ts.estimation.sandwich import covariance
from torchsparse_ts.estimation.select.automatic import CONFIRMED
from torchsparse_ts.estimation.terms import Terms
from torchsparse_ts.linalg.rows import apply

# Once a kernel is known to exist, cutting it short costs more than a needless block, so its tail stays if
# its t passes Akaike's bound.
LIKELY = 2**0.5


def whole_kernels(fit: Regression, terms: Terms) -> Tensor:
    """Each source's blocks up to one beyond its last significant one in `fit`, and those that the user keeps.

    Terms run over blocks, then sources, and end with the intercept. Each block is judged alone, and
    together with all later ones.
    """
    n_sources, index, spread = int(terms.source.max()) + 1, fit.index, covariance(fit)
    offset = index.unsqueeze(-2) - index.unsqueeze(-1)
    same_source = (offset % n_sources == 0) & ((index < terms.n_main) & fit.used).unsqueeze(-2)
    tails = (same_source & (offset >= 0)).to(spread.dtype)
    alone = fit.coef / spread.diagonal(dim1=-2, dim2=-1).sqrt()
    together = apply(tails, fit.coef) / torch.linalg.vecdot(tails @ spread, tails).sqrt()
    found = (alone > CONFIRMED) | (together > CONFIRMED)
    firm = fit.used & (found | (together > LIKELY) & (same_source & found.unsqueeze(-2)).any(-1))
    blocks = fit.spread(firm)[..., :-1].unflatten(-1, (-1, n_sources))
    reached = (blocks | pad(blocks, (0, 0, 1, -1))).flip(-2).cummax(-2).values.flip(-2)
    return pad(reached.flatten(-2), (0, 1)) | terms.kept & ~terms.tentative
