"""A level for each run, without the bias that a dummy for each would give to the lags.

A short run's mean holds its later shocks, so a lag less that mean correlates with the noise (Nickell, 1981).
The lags therefore get instruments that use only earlier rows.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchsparse_ts.blocks.block import Finding
from torchsparse_ts.core.design import Design
from torchsparse_ts.core.run import Run
from torchsparse_ts.core.within_runs import from_earlier_rows, run_means
from torchsparse_ts.linalg.checks import require_memory
from torchsparse_ts.linalg.rows import Rows

COPIES = 8  # of the features, while the instruments are made


@dataclass(frozen=True, eq=False)
class RunLevels:
    """How far each run's mean features (runs, d) and responses (..., runs) lie from those of all runs."""

    features: Tensor
    response: Tensor

    @classmethod
    def absorbed(
        cls, design: Design, run: Run, memory: int, wanted: bool
    ) -> tuple[Design, "RunLevels | None"]:
        """The design within runs, if that is `wanted`. Its rows are those of `run` from `memory` on."""
        if not wanted:
            return design, None
        n = design.features.n_rows
        d = design.features.n_columns
        run_index = run.run_index[memory:]
        require_memory(
            COPIES * n * d, f"A level for each run, with {n:,} × {d:,} features,", run_index.device
        )
        used = (design.frequency.reshape(-1, n) > 0).any(0)
        features = design.features.read()
        levels = cls(
            _departures(features.T, used.double(), run_index).T,
            _departures(design.response, design.frequency * design.duration, run_index),
        )
        within = features - levels.features[run_index]
        older = within if design.instruments is None else design.instruments.read()
        instruments = torch.zeros_like(within)
        instruments[used] = from_earlier_rows(older[used], run_index[used])
        instruments += within.mean(0)
        covariates = slice(design.terms.n_main, design.terms.n_main + run.covariates.shape[1])
        instruments[:, covariates] = within[:, covariates]
        design = replace(
            design,
            features=Rows((within,)),
            end_features=design.end_features and levels.centred(design.end_features, run_index),
            instruments=Rows((instruments,)),
            offset=levels.response[..., run_index],
        )
        return design, levels

    def centred(self, features: Rows, run_index: Tensor) -> Rows:
        return features.map(torch.sub, self.features[run_index])


def described_levels(spread: float) -> Finding:
    return Finding("run levels", spread, f"with a standard deviation of {spread:.3g}")


def _departures(values: Tensor, weight: Tensor, run_index: Tensor) -> Tensor:
    """(..., runs): each run's mean less that of all."""
    centred = values - run_means(values, weight, 0 * run_index)
    return run_means(centred, weight, run_index).nan_to_num(0.0)
