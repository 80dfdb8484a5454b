"""From selected blocks of lags to whole kernels.

Selecting blocks one by one wrecks a smooth kernel: many are too weak to be found, and none of those is zero.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.estimation.linearised import Regression
from torchsparse_ts.estimation.sandwich import covariance
from torchsparse_ts.estimation.select.automatic import CONFIRMED
from torchsparse_ts.linalg.rows import apply

# Once a kernel is known to exist, cutting it short costs more than a needless block, so its tail stays if
# its t passes Akaike's bound.
LIKELY = 2**0.5


def whole_kernels(n_sources: int, trim: bool, fit: Regression) -> Tensor:
    """Each source's blocks up to one beyond its last in `fit`; with `trim`, its last significant one.

    Terms run over blocks, then sources, and end with the intercept. Each block is judged alone, and
    together with all later ones.
    """
    firm = fit.used
    if trim:
        index, spread = fit.index, covariance(fit)
        is_block = index < fit.model.slopes.n_columns - 1
        offset = index.unsqueeze(-2) - index.unsqueeze(-1)
        same_source = (offset % n_sources == 0) & is_block.unsqueeze(-2) & fit.used.unsqueeze(-2)
        tails = (same_source & (offset >= 0)).to(spread.dtype)
        alone = fit.coef / spread.diagonal(dim1=-2, dim2=-1).sqrt()
        together = apply(tails, fit.coef) / torch.linalg.vecdot(tails @ spread, tails).sqrt()
        found = (alone > CONFIRMED) | (together > CONFIRMED)
        firm = firm & (found | (together > LIKELY) & (same_source & found.unsqueeze(-2)).any(-1))
    blocks = fit.spread(firm)[..., :-1].unflatten(-1, (-1, n_sources))
    reached = (blocks | pad(blocks, (0, 0, 1, -1))).flip(-2).cummax(-2).values.flip(-2)
    return pad(reached.flatten(-2), (0, 1), value=True)
