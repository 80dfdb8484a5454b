"""Means within runs, which lie end to end. `run_index` (n,) numbers each row's run, in rising order."""

import torch
from torch import Tensor

from torchsparse_ts.linalg.filters import exponential_means


def run_means(values: Tensor, frequency: Tensor, run_index: Tensor, more: float = 0.0) -> Tensor:
    """The weighted mean of `values` (..., n) in each run, (..., runs), with `more` added to each sum.

    An empty run gets the mean of all.
    """

    n_runs = int(run_index.max()) + 1

    def by_run(rows: Tensor) -> Tensor:
        if n_runs == 1:
            return rows.sum(-1, keepdim=True)
        return rows.new_zeros(*rows.shape[:-1], n_runs).index_add_(-1, run_index, rows)

    sums = by_run(values * frequency)
    sizes = by_run(frequency)
    overall = (sums.sum(-1, keepdim=True) + more) / sizes.sum(-1, keepdim=True)
    return torch.where(sizes > 0, (sums + more) / sizes, overall)


def earlier_means(values: Tensor, run_index: Tensor, more_rows: float = 0.0) -> Tensor:
    """The mean of the rows of `values` (n, q) before each in its run, after `more_rows` of zero."""
    return _earlier_sums(values, run_index) / (_age(run_index) + more_rows).clamp_min(1)


def recent_means(values: Tensor, run_index: Tensor, rate: float) -> Tensor:
    """The mean of the earlier rows of each run, with weights that fall by the share `rate` with each row."""
    sums = exponential_means(values.T, rate).T
    decay = (1 - rate) ** _age(run_index).double()
    return (sums - decay * sums[_first_rows(run_index)]) / (1 - decay).clamp_min(rate)


def from_earlier_rows(values: Tensor, run_index: Tensor) -> Tensor:
    """Instruments that sum to zero in each run, which removes its level, and yet use only earlier rows.

    They are each row less the mean of earlier ones, times the transpose of forward orthogonal deviations
    (Arellano and Bover, 1995).
    """
    ends = torch.searchsorted(run_index, run_index, right=True)
    n_later = (ends - 1 - torch.arange(len(run_index))).unsqueeze(1).double()
    news = (values - earlier_means(values, run_index)) * (_age(run_index) > 0) * n_later / (n_later + 1)
    return news - _earlier_sums(news / n_later.clamp_min(1), run_index)


def _first_rows(run_index: Tensor) -> Tensor:
    return torch.searchsorted(run_index, run_index)


def _age(run_index: Tensor) -> Tensor:
    return (torch.arange(len(run_index), device=run_index.device) - _first_rows(run_index)).unsqueeze(1)


def _earlier_sums(values: Tensor, run_index: Tensor) -> Tensor:
    sums = values.cumsum(0) - values
    return sums - sums[_first_rows(run_index)]
