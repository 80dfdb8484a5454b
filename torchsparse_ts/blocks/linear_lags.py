"""The past values of the series, each as a term of its own."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from torchsparse_ts.blocks.block import Block
from torchsparse_ts.blocks.past import Past
from torchsparse_ts.core.terms import Group, Terms


@dataclass(frozen=True)
class LinearLags(Block):
    """Lag 1 of every series, then lag 2, and so on. If they are `positive`, no coefficient is negative."""

    positive: bool = False

    def columns(self, past: Past) -> Tensor:
        return past.lags

    def terms(self, past: Past) -> Terms:
        prefixes = [""] if len(past.series) == 1 else [f"{name} " for name in past.series]
        names = [f"{prefix}lag {lag + 1}" for lag in range(past.max_lag) for prefix in prefixes]
        lag, source = np.divmod(np.arange(len(names)), len(past.series))
        return Terms.of(names, Group.LINK, source[:, None], lag + 1, self.positive)


class State(LinearLags):
    """The state of a diffusion at the start of a step. Each term has the name of its series, and no lag."""

    def terms(self, past: Past) -> Terms:
        return Terms.of(past.series, Group.LINK, np.arange(len(past.series))[:, None])
