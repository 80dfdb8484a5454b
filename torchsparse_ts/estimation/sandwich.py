"""Covariances of a refit that hold when the variance model is wrong."""

import math

import torch
from torch import Tensor

from torchsparse_ts.estimation.linearised import Regression
from torchsparse_ts.linalg.matrix import weighted_gram
from torchsparse_ts.linalg.picked import whitened
from torchsparse_ts.linalg.rows import Rows, take

COV_TYPES = ("hc3", "hac")
FULL_LEVERAGE = 1 - 1e-8
# Andrews (1991) bounds the autocorrelation so, and gives this constant for the Bartlett kernel.
MAX_AUTOCORRELATION, BARTLETT = 0.97, 1.1447


def covariance(fit: Regression, cov_type: str = "hc3", wanted: Tensor | None = None) -> Tensor:
    """The covariance of `fit.coef`, (..., k, k): HC3, or HC3 with its autocovariances added.

    If only the slots in the mask `wanted` matter, the entries of others may be zero.
    """
    if cov_type in fit.covariances:
        return fit.covariances[cov_type]
    in_place = cov_type == "hc3" and fit.model.outputs == 1 and fit.reads_in_place
    if in_place and wanted is not None:
        key = wanted.numpy().tobytes()
        if key not in fit.covariances:
            fit.covariances[key] = _hc3_in_place(fit, wanted)
        return fit.covariances[key]
    fit.covariances[cov_type] = _hc3_in_place(fit, fit.used) if in_place else _covariance(fit, cov_type)
    return fit.covariances[cov_type]


def _covariance(fit: Regression, cov_type: str) -> Tensor:
    if cov_type == "hac" or fit.model.outputs > 1:
        influence = fit.instruments.rowwise(lambda *chunk: _influence(fit, *chunk), dim=-2)
        by_time = influence.unflatten(-2, (fit.model.outputs, -1)).sum(-3)
        return clustered_by_time(by_time, fit.used, cov_type)

    def outer(span: slice, chunk: Tensor) -> Tensor:
        influence = _influence(fit, span, chunk)
        return influence.mT @ influence

    return fit.instruments.total(outer)


def clustered_by_time(influence: Tensor, used: Tensor, cov_type: str) -> Tensor:
    """The covariance (..., k, k) from the `influence` (..., n, k) of all rows of each time together."""
    return _long_run(influence, used) if cov_type == "hac" else influence.mT @ influence


def _hc3_in_place(fit: Regression, wanted: Tensor) -> Tensor:
    """HC3 for the `wanted` slots alone: a background may keep a hundred terms beside the few tested."""
    k = wanted.shape[-1]
    slots = torch.arange(k)
    # A coefficient depends only on the orthonormal columns from its own slot on. So each problem needs those
    # from its first wanted slot to its last used one, and all take as many as the widest.
    first = slots.where(wanted, k).amin(-1, keepdim=True)
    last = slots.where(fit.used, 0).amax(-1, keepdim=True)
    count = max(1, int((last - first).max()) + 1)
    start = first.clamp_max(k - count)
    basis, squares = whitened(fit.model.slopes.read(), fit.index, fit.whitening, start, count)
    weight = _row_scales(fit, slice(None), squares).square_()
    maps = take(fit.whitening.mT, (start + slots[:count]).unsqueeze(-2)) * wanted.unsqueeze(-1)
    return maps @ weighted_gram(Rows((basis.mT,)), weight) @ maps.mT


def classical_covariance(fit: Regression) -> Tensor:
    """The covariance of `fit.coef` if the weights are right."""
    return fit.inverse @ fit.gram @ fit.inverse.mT * (fit.mean_square / fit.degrees_of_freedom).unsqueeze(-1)


def variances(fit: Regression, cov_type: str) -> Tensor:
    return covariance(fit, cov_type).diagonal(dim1=-2, dim2=-1)


def bartlett_window(lags: Tensor, bandwidth: Tensor | float) -> Tensor:
    return (1 - lags / bandwidth).clamp_min(0)


def left_out(residual: Tensor, leverage: Tensor, typical: Tensor) -> Tensor:
    """HC3's residual, from a fit without its row. A row that a term fits exactly gets a `typical` one."""
    return torch.where(leverage < FULL_LEVERAGE, residual / (1 - leverage), typical)


def _influence(fit: Regression, span: slice, instruments: Tensor) -> Tensor:
    """How far leaving out one observation of each row moves the estimate, times √frequency."""
    pull = (fit.inverse @ instruments.mT).mT
    slopes = instruments if fit.model.instruments is None else fit.slopes.read(span)
    return pull.mul_(_row_scales(fit, span, torch.linalg.vecdot(pull.mT, slopes.mT, dim=-2)).unsqueeze(-1))


def _row_scales(fit: Regression, span: slice, distance: Tensor) -> Tensor:
    """What multiplies each row's pull A⁻¹z in its influence, given its `distance` xᵀA⁻¹z."""
    model = fit.model
    precision = model.precision if model.precision.shape[-1] == 1 else model.precision[..., span]
    weight = precision / model.n
    residual = left_out(fit.error[..., span], distance * weight, (fit.mean_square / precision).sqrt())
    scale = model.frequency[..., span].sqrt() * weight
    return torch.where(scale > 0, scale * residual, 0.0)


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
    ratio = (series[..., 1:, :] * series[..., :-1, :]).sum(-2) / series.square().sum(-2)
    return ratio.nan_to_num(0.0).clamp(-MAX_AUTOCORRELATION, MAX_AUTOCORRELATION)
