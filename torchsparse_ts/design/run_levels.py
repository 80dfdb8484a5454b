"""A level for each run, without the bias that a dummy for each would give to the lags.

A short run's mean holds its later shocks, so a lag less that mean correlates with the noise (Nickell, 1981).
The instruments here sum to zero in each run, which removes its level, and yet use only earlier rows.
"""

from dataclasses import dataclass, replace

import torch
from scipy.signal import lfilter
from torch import Tensor

from torchsparse_ts.design.run import Run
from torchsparse_ts.estimation.design import Design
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
        n, d, home = design.features.n_rows, design.features.n_columns, run.home[memory:]
        first = design.terms.n_main
        outside = (torch.arange(d) >= first) & (torch.arange(d) < first + run.covariates.shape[1])
        require_memory(COPIES * n * d, f"A level for each run, with {n:,} × {d:,} features,", home.device)
        used = (design.frequency.reshape(-1, n) > 0).any(0)
        features, weight = design.features.read(), design.frequency * design.duration
        levels = cls(
            _departures(features.T, used.double(), home).T,
            _departures(design.response, weight, home),
        )
        within = features - levels.features[home]
        older = within if design.instruments is None else design.instruments.read()
        instruments, mean = torch.zeros_like(within), within.mean(0)
        instruments[used] = from_earlier_rows(older[used], home[used])
        design = replace(
            design,
            features=Rows((within,)),
            end_features=design.end_features and levels.centred(design.end_features, home),
            instruments=Rows((torch.where(outside, within, instruments + mean),)),
            offset=levels.response[..., home],
        )
        return design, levels

    def centred(self, features: Rows, home: Tensor) -> Rows:
        return features.map(torch.sub, self.features[home])


def earlier_means(values: Tensor, home: Tensor, more_rows: float = 0.0) -> Tensor:
    """The mean of the rows of `values` (n, q) before each in its run, after `more_rows` of zero."""
    age = torch.arange(len(home)) - torch.searchsorted(home, home)
    return _earlier_sums(values, home) / (age + more_rows).clamp_min(1).unsqueeze(1)


def recent_means(values: Tensor, home: Tensor, rate: float) -> Tensor:
    """The same with weights that fall by the share `rate` with each row back."""
    first = torch.searchsorted(home, home)
    sums = torch.from_numpy(lfilter([0, rate], [1, rate - 1], values.numpy(), 0))
    decay = (1 - rate) ** (torch.arange(len(home)) - first).double().unsqueeze(1)
    return (sums - decay * sums[first]) / (1 - decay).clamp_min(rate)


def _earlier_sums(values: Tensor, home: Tensor) -> Tensor:
    sums = values.cumsum(0) - values
    return sums - sums[torch.searchsorted(home, home)]


def from_earlier_rows(values: Tensor, home: Tensor) -> Tensor:
    """Each row less the mean of earlier ones, times the transpose of forward orthogonal deviations."""
    rows = torch.arange(len(home))
    age = (rows - torch.searchsorted(home, home)).unsqueeze(1)
    later = (torch.searchsorted(home, home, right=True) - 1 - rows).unsqueeze(1).double()
    news = (values - earlier_means(values, home)) * (age > 0) * later / (later + 1)
    return news - _earlier_sums(news / later.clamp_min(1), home)


def run_means(values: Tensor, frequency: Tensor, home: Tensor, more: float = 0.0) -> Tensor:
    """Of rows (..., n), as (..., runs), with `more` added to each sum. An empty run gets the mean of all."""
    sums, sizes = (
        part.new_zeros(*part.shape[:-1], int(home.max()) + 1).index_add_(-1, home, part)
        for part in (values * frequency, frequency)
    )
    return torch.where(sizes > 0, (sums + more) / sizes, (sums.sum(-1, True) + more) / sizes.sum(-1, True))


def _departures(values: Tensor, weight: Tensor, home: Tensor) -> Tensor:
    """(..., runs): each run's mean less that of all."""
    centred = values - run_means(values, weight, 0 * home)
    return run_means(centred, weight, home).nan_to_num(0.0)
