"""The steps of an INAR process: compiled on a CPU, where torch would spend them on its calls."""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchsparse_ts.linalg.compiler import allocating_entry_point, ready
from torchsparse_ts.linalg.draws import MAX_COUNT, gamma, negative_binomial
from torchsparse_ts.linalg.threads import on_threads

THINNINGS = ("poisson", "binomial", "negative_binomial")
POISSON, BINOMIAL, GEOMETRIC = range(len(THINNINGS))
DRAW_WORK = 1000  # A draw takes as long as this many multiplications in a matrix product.
SIGNATURE = "(f8[::1], i8, i8[::1], i8[::1], f8[::1], f8[::1], i8, f8, npy_rng)"


class Offspring(NamedTuple):
    """Each `alpha` passes one `term` of the last rows, oldest first, on to a `target`. Those are in order.

    `thinning` is a place in `THINNINGS`. A `size` of 0 leaves the Poisson means as they are.
    """

    target: Tensor
    term: Tensor
    alpha: Tensor
    intercept: Tensor
    thinning: int
    size: float


def fill(path: Tensor, max_lag: int, law: Offspring, generator: torch.Generator | None) -> None:
    """Draw `path` (replications, time, series) from row `max_lag` on."""
    if not path.is_cpu:
        for now in range(max_lag, path.shape[1]):
            path[:, now] = _next_row(path[:, now - max_lag : now].flatten(1), law, generator)
        return
    # Each replication has a stream of its own, so that the number of threads plays no part.
    seeds = torch.randint(2**62, (len(path),), generator=generator, device=path.device).tolist()
    arrays = [part.contiguous().numpy() for part in (law.target, law.term, law.alpha, law.intercept)]
    flat = path.flatten(1).numpy()

    def work(span: slice) -> None:
        for own, seed in zip(flat[span], seeds[span], strict=True):
            ready(_draw, SIGNATURE)(
                own, max_lag, *arrays, law.thinning, law.size, np.random.default_rng(seed)
            )

    on_threads(work, len(path), DRAW_WORK * flat.shape[1])


def _next_row(past: Tensor, law: Offspring, generator: torch.Generator | None) -> Tensor:
    """One step of every path: the offspring of the `past` counts, and the newcomers."""
    parents = past[:, law.term]
    mean = law.intercept.repeat(len(past), 1)
    survivors = torch.zeros_like(mean)
    if law.thinning == BINOMIAL:
        survivors.index_add_(1, law.target, torch.binomial(parents, law.alpha.expand_as(parents), generator))
    elif law.thinning == GEOMETRIC:
        mean.index_add_(1, law.target, law.alpha * gamma(parents, generator) * (parents > 0))
    else:
        mean.index_add_(1, law.target, law.alpha * parents)
    size = torch.full_like(mean, law.size) if law.size else None
    return survivors + negative_binomial(mean, size, generator)


@allocating_entry_point
def _draw(
    path: ndarray,
    max_lag: int,
    target: ndarray,
    term: ndarray,
    alpha: ndarray,
    intercept: ndarray,
    thinning: int,
    size: float,
    rng: np.random.Generator,
) -> None:
    """`_next_row` at each time of one flat `path`."""
    width = len(intercept)
    for oldest in range(0, len(path) - max_lag * width, width):
        link = 0
        for series in range(width):
            mean = intercept[series]
            survivors = 0
            while link < len(target) and target[link] == series:
                parents = path[oldest + term[link]]
                if thinning == BINOMIAL:
                    survivors += rng.binomial(int(parents), alpha[link])
                elif thinning == GEOMETRIC:
                    mean += alpha[link] * rng.standard_gamma(parents)
                else:
                    mean += alpha[link] * parents
                link += 1
            if size:
                mean *= rng.standard_gamma(size) / size
            path[oldest + max_lag * width + series] = min(
                survivors + rng.poisson(min(mean, MAX_COUNT)), MAX_COUNT
            )
