"""Covariances of a regression's coefficients that hold when its weights are wrong."""

import math

import torch
from torch import Tensor

from torchsparse_ts.estimation.linearised import Linearised, Regression, combinations
from torchsparse_ts.linalg.kernels import product
from torchsparse_ts.linalg.rows import Rows

COV_TYPES = ("hc3", "hac")
# Andrews (1991) bounds the autocorrelation so, and gives this constant for the Bartlett kernel.
MAX_AUTOCORRELATION, BARTLETT = 0.97, 1.1447


def covariance(fit: Regression, cov_type: str = "hc3", maps: Tensor | None = None) -> Tensor:
    """The covariance of `fit.coef` (..., k, k), or of its combinations `maps` (..., q, k).

    It is HC3, or HC3 with its autocovariances added. If the rows lie in clusters, it is Liang and Zeger's
    (1986), with the usual factor for a small sample.
    """
    if cov_type == "classical":
        return classical_covariance(fit, maps)
    if maps is None:
        return covariance_from(fit.pulls, fit, cov_type)
    if cov_type == "hac":  # Its bandwidth is chosen for all coefficients together.
        return maps @ covariance(fit, cov_type) @ maps.mT
    return covariance_from(combinations(fit.instruments, maps @ fit.inverse), fit, cov_type)


def covariance_from(pulls: Rows, fit: Regression, cov_type: str) -> Tensor:
    """That of estimates on which the rows have these `pulls` (..., n, q), given the residuals of `fit`."""
    model = fit.model
    if model.clusters is not None:
        sums = cluster_sums(influences(pulls, model.weight * fit.residual, model).read(), model)
        count = sums.shape[-2]
        return sums.mT @ sums * (count / (count - 1) * (model.n - 1) / fit.degrees_of_freedom).unsqueeze(-1)
    scores = model.frequency.sqrt() * model.precision / model.n * fit.left_out
    return clustered_by_time(
        influences(pulls, scores.where(model.weight > 0, 0.0), model), fit.used, cov_type
    )


def cluster_sums(by_time: Tensor, model: Linearised) -> Tensor:
    """Values `by_time` (..., times, k), summed within any clusters of the `model`."""
    if model.clusters is None:
        return by_time
    sums = by_time.new_zeros(*by_time.shape[:-2], int(model.clusters.max()) + 1, by_time.shape[-1])
    return sums.index_add_(-2, model.clusters, by_time)


def classical_covariance(fit: Regression, maps: Tensor | None = None) -> Tensor:
    """The covariance of `fit.coef`, or of its combinations `maps`, if the weights are right."""
    pulls = fit.inverse if maps is None else maps @ fit.inverse
    return pulls @ fit.gram @ pulls.mT * (fit.mean_square / fit.degrees_of_freedom).unsqueeze(-1)


def influences(pulls: Rows, scores: Tensor, model: Linearised) -> Rows:
    """(..., times, q): how far each time's weighted residuals `scores` move estimates with these `pulls`."""
    by_row = pulls.map(torch.mul, scores.unsqueeze(-1))
    if model.outputs == 1:
        return by_row
    return Rows((by_row.read().unflatten(-2, (model.outputs, -1)).sum(-3),))


def clustered_by_time(influence: Rows, used: Tensor, cov_type: str) -> Tensor:
    """The covariance (..., k, k) from the `influence` (..., times, k) of all rows of each time together."""
    if cov_type == "hac":
        return _long_run(influence.read(), used)
    return influence.total(lambda _, chunk: product(chunk.mT, chunk))


def bartlett_window(lags: Tensor, bandwidth: Tensor | float) -> Tensor:
    return (1 - lags / bandwidth).clamp_min(0)


def _long_run(influence: Tensor, used: Tensor) -> Tensor:
    """Bartlett's estimate after prewhitening each term by an AR(1), as in Andrews and Monahan (1992)."""
    n = influence.shape[-2]
    rho = autocorrelation(influence).unsqueeze(-2)
    whitened = influence - rho * torch.nn.functional.pad(influence, (0, 0, 1, -1))
    left = autocorrelation(whitened)
    dependence = ((2 * left / (1 - left**2)).square() * used).amax(-1, keepdim=True)
    bandwidth = 1 + BARTLETT * (dependence * n) ** (1 / 3)
    size = 2 ** math.ceil(math.log2(2 * n))
    lags = torch.arange(size, dtype=influence.dtype, device=influence.device)
    window = torch.fft.rfft(bartlett_window(torch.minimum(lags, size - lags), bandwidth))
    recoloured = whitened / (1 - rho)
    smoothed = torch.fft.irfft(torch.fft.rfft(recoloured, size, -2) * window.unsqueeze(-1), size, -2)
    # A term absorbs (1 + ρ) / (1 − ρ) rows' worth of dependent errors, of which HC3 gives back one.
    absorbed = (2 * rho.clamp_min(0) / (1 - rho) * used.unsqueeze(-2)).sum(-1, keepdim=True)
    return recoloured.mT @ smoothed[..., :n, :] * (1 + absorbed / n)


def autocorrelation(series: Tensor) -> Tensor:
    """The autocorrelation at lag 1 of each column of `series` (..., n, k), kept away from ±1."""
    ratio = (series[..., 1:, :] * series[..., :-1, :]).sum(-2) / series.square().sum(-2)
    return ratio.nan_to_num(0.0).clamp(-MAX_AUTOCORRELATION, MAX_AUTOCORRELATION)
