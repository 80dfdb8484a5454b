"""A series' own past beyond its fitted lags.

Real series remember more than a few steps. Unless that memory is in the fit, any other smooth or seasonal
series stands in for it, and looks like a cause.
"""

import torch
from torch import Tensor

from torchsparse_ts.core.run import Run
from torchsparse_ts.core.within_runs import recent_means
from torchsparse_ts.estimation.linearised import Linearised
from torchsparse_ts.linalg.filters import lagged_products
from torchsparse_ts.linalg.rows import take
from torchsparse_ts.links.controls import Controls, fading_in

SPANS = (2, 4, 8, 24, 72)  # of the running means, in steps
SPANS_IN_RUN = 12  # A running mean must be this much shorter than a run, or it only shows the run's level.
ECHO_T = 2.5, 4.0  # An echo fades in as the t of its autocorrelation rises over this range.
MAX_ECHOES, LONGEST_ECHO = 16, 400
ROWS_PER_ECHO = 20
# A run of at least so many rows gets this many slow waves for each cube root of its length.
LEAST_ROWS, WAVES = 100, 2
WANDERING = 3.0, 9.0  # They fade in as their F rises over this range. An AR(0.7) has about 6.


def running_means(run: Run, memory: int) -> Controls:
    """For each row from `memory` on, means of each series' values before its lags."""
    values = run.values - run.values.mean(0)
    spans = [span for span in SPANS if SPANS_IN_RUN * span < _typical_length(run)]
    means = [recent_means(values, run.run_index, 1 / span) for span in spans]
    columns = torch.stack([values, *means])[1:, :-memory].permute(2, 0, 1)
    return Controls(columns, columns.new_ones(columns.shape[:2]))


def slow_waves(run: Run, memory: int, responses: Tensor, used: Tensor) -> Controls:
    """Cosines of the lowest frequencies, which any two series share by chance.

    They would only cost power in a series of which they hold little.
    """
    position = run.position[memory:]
    length = _typical_length(run)
    count = int(WAVES * length ** (1 / 3)) if length >= LEAST_ROWS else 0
    elapsed = (position - position.min()) / (position.max() - position.min()).clamp_min(1)
    waves = torch.cos(torch.pi * torch.arange(1 + count, device=elapsed.device).unsqueeze(1) * elapsed)
    flat, wavy = (Linearised.of(some, responses, used).regress() for some in (waves[:1], waves))
    shares = fading_in((flat.mean_square / wavy.mean_square - 1) * wavy.model.n / count, WANDERING)
    count *= bool(shares.any())
    return Controls(waves[1 : 1 + count].expand(len(shares), -1, -1), shares.expand(-1, count))


def echoes(residual: Tensor, age: Tensor) -> Controls:
    """Each `residual` (d, n) of the own past, at the far lags where it correlates with itself.

    They stand for seasonal lags, as in Hannan and Rissanen (1982), and cost no rows.
    """
    n = residual.shape[1]
    longest = min(LONGEST_ECHO, int(age.max()) // 4)
    products = lagged_products(residual, longest)
    t = (products[:, 1:] / products[:, :1] * n**0.5).abs().nan_to_num(0.0)
    shares = fading_in(t, ECHO_T)
    count = min(int(shares.count_nonzero(1).max()), MAX_ECHOES, n // ROWS_PER_ECHO)
    strongest = t.topk(count).indices
    lags = 1 + strongest.unsqueeze(-1)
    rows = torch.arange(n, device=lags.device) - lags
    columns = take(residual.unsqueeze(1), rows.clamp_min(0)) * ((rows >= 0) & (age >= lags))
    return Controls(columns, shares.gather(1, strongest))


def _typical_length(run: Run) -> float:
    return len(run.values) / int((run.age == 0).sum())
