"""The features of a series model: its lags or their basis, the user's blocks, the covariates, any factors."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchsparse_ts.blocks.basis import basis_block
from torchsparse_ts.blocks.block import Block
from torchsparse_ts.blocks.covariates import Covariates
from torchsparse_ts.blocks.factors import Factors
from torchsparse_ts.blocks.linear_lags import LinearLags
from torchsparse_ts.blocks.past import Past
from torchsparse_ts.core.run import Run
from torchsparse_ts.core.terms import Terms
from torchsparse_ts.linalg.rows import Rows


@dataclass(frozen=True, eq=False)
class Blocks(Block):
    """Blocks side by side, each of whose `parts` gives its columns as a matrix."""

    parts: tuple[Any, ...]

    @classmethod
    def of(cls, run: Run, lags: LinearLags, basis: Any, loadings: Tensor | None, *others: Block) -> "Blocks":
        """The `lags` or their `basis`, the `others`, the covariates of the `run`, and any factors."""
        parts = [lags if basis is None else basis_block(basis, lags, run), *others]
        if len(run.covariate_terms):
            parts.append(Covariates())
        if loadings is not None:
            parts.append(Factors(loadings, lags.positive))
        return cls(tuple(parts))

    def columns(self, past: Past) -> Tensor:
        matrices = [part.columns(past) for part in self.parts]
        if len(matrices) == 1:
            return matrices[0]
        # Fits work fastest on a matrix that is stored column by column.
        return torch.cat([matrix.expand(len(past.windows), -1).T for matrix in matrices]).T

    def terms(self, past: Past) -> Terms:
        """The terms of all parts, of which each target prefers those in its own past."""
        terms = sum((part.terms(past) for part in self.parts), Terms.of([]))
        return terms.preferring_own(len(past.series))

    def features(self, past: Past) -> Rows:
        """The columns, as a matrix that is built a chunk of rows at a time."""
        if past.max_lag == 1 and [type(part) for part in self.parts] == [LinearLags]:
            return Rows((past.windows,))  # These columns are the data themselves.
        return past.rows(self.columns)

    def offset(self, past: Past) -> Tensor | float:
        """The part of the mean that has no coefficient."""
        return 0.0
