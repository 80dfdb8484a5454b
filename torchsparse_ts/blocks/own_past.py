"""The features of a batch of series that are fitted apart, each on its own lags and its own background."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.blocks.features import Blocks
from torchsparse_ts.blocks.linear_lags import LinearLags
from torchsparse_ts.blocks.past import Past
from torchsparse_ts.core.run import Run
from torchsparse_ts.core.terms import Group, Terms
from torchsparse_ts.linalg.nested import Matrices
from torchsparse_ts.linalg.rows import Rows


@dataclass(frozen=True, eq=False)
class OwnPast(Blocks):
    """Each series' lags and covariates, as a matrix (series, n, terms) for each.

    A run's covariates hold the user's, and then the backgrounds of all series. `places` (series, 1, slots)
    lists those that each series has. A spare slot has the place −1, and a column of zeros.
    """

    places: Matrices

    @classmethod
    def in_run(cls, run: Run, lags: LinearLags) -> "OwnPast":
        terms = run.covariate_terms
        is_own = (terms.kept | torch.from_numpy(terms.group != Group.BACKGROUND)).expand(len(run.series), -1)
        is_used, places = is_own.char().sort(descending=True, stable=True)
        return cls((lags,), places.masked_fill(is_used == 0, -1)[:, None, : is_own.sum(1).max()].clone())

    def columns(self, past: Past) -> Tensor:
        return self.features(past).read()

    def terms(self, past: Past) -> Terms:
        """The terms of a lone series, and then the slots of the background."""
        lone = replace(past, series=past.series[:1], windows=past.windows[:, : past.max_lag])
        given = past.covariate_terms[past.covariate_terms.group != Group.BACKGROUND]
        given = replace(given, kept=torch.atleast_2d(given.kept)[0])
        is_used = self.places[:, 0, len(given) :] >= 0
        slots = Terms.of([f"background {slot}" for slot in range(is_used.shape[1])], Group.BACKGROUND)
        return self.parts[0].terms(lone) + given + replace(slots, kept=is_used, barred=~is_used)

    def features(self, past: Past) -> Rows:
        windows = past.windows.unflatten(1, (past.max_lag, -1)).permute(2, 0, 1)
        return Rows((windows, pad(past.covariates, (0, 1)), self.places), _side_by_side)


def _side_by_side(windows: Tensor, covariates: Tensor, places: Tensor) -> Tensor:
    """Each series' lags from lag 1 up, and then the covariates at its `places`, stored column by column."""
    own = covariates.T[places[:, 0]].expand(-1, -1, windows.shape[1])
    return torch.cat([windows.mT.flip(1), own], 1).mT
