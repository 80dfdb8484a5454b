"""The features of a series model: its inputs or their basis, then the covariates, then any factors."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torchsparse_ts.blocks.basis import Columns
from torchsparse_ts.blocks.factors import factor_columns
from torchsparse_ts.linalg.rows import Rows

Basis = Callable[[Tensor], Tensor] | None


def features_of(inputs: Rows, basis: Basis, covariates: Tensor, loadings: Tensor | None) -> Rows:
    if loadings is not None:
        # As one row among the sources, the loadings move to a GPU with them.
        return inputs.map(partial(_with_factors, basis, loadings.shape), covariates, loadings.reshape(1, -1))
    terms = inputs if basis is None else inputs.map(Columns(basis))
    return terms.map(_beside, covariates) if covariates.shape[-1] else terms


def _beside(terms: Tensor, *others: Tensor) -> Tensor:
    """Column by column, as fits store them."""
    return torch.cat([part.expand(len(terms), -1).T for part in (terms, *others)]).T


def _with_factors(
    basis: Basis, shape: torch.Size, inputs: Tensor, covariates: Tensor, loadings: Tensor
) -> Tensor:
    terms = inputs if basis is None else Columns(basis)(inputs)
    factors = factor_columns(inputs, loadings.view(shape))
    return _beside(terms, covariates, factors)
