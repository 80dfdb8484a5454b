"""From selected blocks of lags to whole kernels.

Selecting blocks one by one wrecks a smooth kernel: many are too weak to be found, and none of those is zero.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.core.terms import Terms
from torchsparse_ts.estimation.linearised import Regression
from torchsparse_ts.estimation.sandwich import covariance
from torchsparse_ts.estimation.select.automatic import CONFIRMED
from torchsparse_ts.linalg.rows import apply, place

# Once a kernel is known to exist, cutting it short costs more than a needless block, so its tail stays if
# its t passes Akaike's bound.
LIKELY = 2**0.5


def whole_kernels(fit: Regression, terms: Terms) -> Tensor:
    """The support that `reach_of` gives, and the terms that the user keeps. They end with the intercept."""
    used = (fit.index < terms.n_main) & fit.used
    reached = reach_of(fit.coef, covariance(fit), fit.index, used, len(terms), int(terms.source.max()) + 1)
    return pad(reached, (0, 1)) | terms.kept & ~terms.tentative


def reach_of(
    coef: Tensor, spread: Tensor, index: Tensor, used: Tensor, size: int, n_sources: int, signed: bool = False
) -> Tensor:
    """A mask of each source's blocks up to one beyond its last significant one.

    The slots hold the terms at `index`, of `size` in all: by block and source, and then one more.
    Each block is judged alone, and together with all later ones.
    """
    offset = index.unsqueeze(-2) - index.unsqueeze(-1)
    same_source = (offset % n_sources == 0) & used.unsqueeze(-2)
    tails = (same_source & (offset >= 0)).to(spread.dtype)
    alone = coef / spread.diagonal(dim1=-2, dim2=-1).sqrt()
    together = apply(tails, coef) / torch.linalg.vecdot(tails @ spread, tails).sqrt()
    alone, together = (alone.abs(), together.abs()) if signed else (alone, together)
    found = (alone > CONFIRMED) | (together > CONFIRMED)
    firm = used & (found | (together > LIKELY) & (same_source & found.unsqueeze(-2)).any(-1))
    blocks = place(firm, index, size)[..., :-1].unflatten(-1, (-1, n_sources))
    return (blocks | pad(blocks, (0, 0, 1, -1))).flip(-2).cummax(-2).values.flip(-2).flatten(-2)
