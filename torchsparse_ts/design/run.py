"""A series or a panel as tensors, and what every design does with its gaps and covariates."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.estimation.terms import Terms
from torchsparse_ts.linalg.following import Following
from torchsparse_ts.linalg.rows import Rows

MIN_ROWS = 5
MAX_NAMED = 5


@dataclass(frozen=True, eq=False)
class Run:
    """Consecutive times, with NaN in gaps: `values` (T, series), `covariates` (T, q) and `steps` (T − 1,)."""

    values: Tensor
    covariates: Tensor
    steps: Tensor
    series: list[str]
    covariate_terms: Terms

    def bridged(self) -> "Run":
        """With gaps filled from a neighbour: their rows get no weight, but must hold usual numbers."""
        return replace(self, values=_bridged(self.values), covariates=_bridged(self.covariates))

    def usable(self, memory: int) -> Tensor:
        """For each target, and each time that has a full history, whether nothing it needs is missing."""
        if len(self.values) < memory + MIN_ROWS:
            raise ValueError(f"Too few rows: {len(self.values)}; at least {memory + MIN_ROWS} are needed.")
        missing = self.values.isnan()
        gaps = torch.nn.functional.pad(missing.any(1).cumsum(0), (1, 0))
        known = (gaps[memory:-1] == gaps[: -memory - 1]) & ~self.covariates[memory:].isnan().any(1)
        usable = known & ~missing[memory:].T
        if (fewest := int(usable.sum(1).min())) < MIN_ROWS:
            counts = torch.cat([missing, self.covariates.isnan()], 1).sum(0).numpy()
            names = np.append(self.series, self.covariate_terms.name)
            worst = names[np.argsort(-counts, kind="stable")[: min(MAX_NAMED, np.count_nonzero(counts))]]
            raise ValueError(
                f"Gaps leave too few rows: {fewest}. Most values are missing from "
                f"{', '.join(map(repr, worst))}; fill or drop those columns, or use fewer lags."
            )
        return usable


def frequency_of(usable: Tensor) -> Tensor:
    """The rows' weights, held once if all targets share them."""
    return (usable[0] if (usable == usable[0]).all() else usable).double()


def features_of(inputs: Rows, basis: Callable[[Tensor], Tensor] | None, covariates: Tensor) -> Rows:
    terms = inputs if basis is None else inputs.map(Following(basis))
    return terms.map(_beside, covariates) if covariates.shape[-1] else terms


def _beside(terms: Tensor, covariates: Tensor) -> Tensor:
    return torch.cat([terms, covariates.expand(len(terms), -1)], -1)


def _bridged(values: Tensor) -> Tensor:
    known = ~values.isnan()
    if known.all():
        return values
    latest = (torch.arange(len(values)).unsqueeze(1) * known).cummax(0).values
    return values.gather(0, latest.maximum(known.to(torch.int8).argmax(0))).nan_to_num(0.0)
