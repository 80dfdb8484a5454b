"""A level for each run, without the bias that a dummy for each would give to the lags.

A short run's mean holds its later shocks, so a lag less that mean correlates with the noise (Nickell, 1981).
The lags therefore get instruments that use only earlier rows.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchsparse_ts.blocks.features import Blocks
from torchsparse_ts.blocks.findings import Finding
from torchsparse_ts.blocks.past import Past
from torchsparse_ts.core.design import Design
from torchsparse_ts.core.run import Run
from torchsparse_ts.core.terms import Group
from torchsparse_ts.core.within_runs import from_earlier_rows, run_means
from torchsparse_ts.linalg.checks import require_memory
from torchsparse_ts.linalg.rows import Rows

COPIES = 8  # of the features, while the instruments are made


@dataclass(frozen=True, eq=False)
class RunLevels(Blocks):
    """Blocks whose columns are measured from each run's own mean, with that run's level as their offset.

    `of_columns` (runs, d) and `of_response` (..., runs) are each run's means less those of all runs.
    """

    of_columns: Tensor
    of_response: Tensor

    def columns(self, past: Past) -> Tensor:
        return super().columns(past) - self.of_columns.to(past.windows.device)[past.run_index[:, 0]]

    def features(self, past: Past) -> Rows:
        return past.rows(self.columns)

    def offset(self, past: Past) -> Tensor:
        return self.of_response[..., past.run_index[:, 0]]


def within_runs(blocks: Blocks, design: Design, run: Run, memory: int) -> tuple[RunLevels, Design]:
    """The `blocks` and their `design` with a level for each run. Its rows start at row `memory`."""
    n = design.features.n_rows
    d = design.features.n_columns
    run_index = run.run_index[memory:]
    require_memory(COPIES * n * d, f"A level for each run, with {n:,} × {d:,} features,", run_index.device)
    used = (design.frequency.reshape(-1, n) > 0).any(0)
    features = design.features.read()
    of_columns = _departures(features.T, used.double(), run_index).T
    of_response = _departures(design.response, design.frequency * design.duration, run_index)
    within = features - of_columns[run_index]

    older = within if design.instruments is None else design.instruments.read()
    instruments = torch.zeros_like(within)
    instruments[used] = from_earlier_rows(older[used], run_index[used])
    instruments += within.mean(0)
    # Covariates do not depend on the noise, and so are their own instruments.
    first = int((design.terms.group < Group.EXOG).sum())
    covariates = slice(first, first + run.covariates.shape[1])
    instruments[:, covariates] = within[:, covariates]
    design = replace(
        design,
        features=Rows((within,)),
        end_features=design.end_features and design.end_features.map(torch.sub, of_columns[run_index]),
        instruments=Rows((instruments,)),
        offset=of_response[..., run_index],
    )
    return RunLevels(blocks.parts, of_columns, of_response), design


def described_levels(spread: float) -> Finding:
    return Finding("run levels", spread, f"with a standard deviation of {spread:.3g}")


def _departures(values: Tensor, weight: Tensor, run_index: Tensor) -> Tensor:
    """Each run's weighted mean of the `values` (..., n) less that of all runs, (..., runs)."""
    centred = values - run_means(values, weight, 0 * run_index)
    return run_means(centred, weight, run_index).nan_to_num(0.0)
