"""The data that components are extracted from: clipped, deflated, and with its noise levels."""

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.linalg.matrix import nonzero_columns
from torchsparse_ts.linalg.rows import working_numbers

# In standard deviations: it touches 0.3% of Gaussian values, and no single row can make a component.
DEFAULT_CLIP = 3.0
TEMPORARIES = 4  # of a transform, which share the cache
# A column that has shrunk to this share of its size holds rounding error and nothing else.
ROUNDING_SHARE = 1e-12
# Each sweep cuts the error of the noise variances several times over.
NOISE_SWEEPS = 30
# The autocorrelation of a random walk, less one component, falls short of 1 by up to about this over n.
UNIT_ROOT = 20


def rms(data: Tensor) -> Tensor:
    """The root mean square (p,) of each column of data (n, p)."""
    if data.is_cpu:  # NumPy sums the squares without storing them.
        return torch.from_numpy(np.einsum("ij,ij->j", data.numpy(), data.numpy()) / len(data)).sqrt()
    return data.norm(dim=0) / len(data) ** 0.5


def clip_columns(data: Tensor, clip: float) -> None:
    """In place, limit each centred column to ± `clip` times its root mean square, and centre it again."""
    limit = clip * rms(data)
    data.clamp_(-limit, limit)
    data -= data.mean(0)


class PreparedPanel:
    """Centred data W (n, p), which `deflate` overwrites.

    Regressing out earlier scores turns W into W T, with T = I − weightsᵀ slopes. That correlates even
    independent columns, so `null_variance` follows T.
    """

    def __init__(self, data: Tensor) -> None:
        """Take over the `data`, and measure their variances and spectrum."""
        self.data = data
        self.n, self.p = data.shape
        self._weights = self._slopes = data.new_zeros(0, self.p)
        self._rounding = ROUNDING_SHARE * rms(data)
        # A real transform lists each frequency once for itself and its mirror image, if it has one.
        frequencies = torch.arange(self.n // 2 + 1, device=data.device)
        self._multiplicity = 1 + (2 * frequencies % self.n != 0).to(data.dtype)
        self._measure()

    def scores(self, directions: Tensor) -> Tensor:
        """u = Wv, (..., n), for directions (..., p)."""
        used = nonzero_columns(directions)
        return directions[..., used] @ self.data[:, used].T

    def noise_level(self, scores: Tensor) -> Tensor:
        """The variance s² (...) of the sample covariance between scores (..., n) and an unrelated column.

        It is the overlap of their spectra, so it grows when both are serially dependent.
        """
        power = _power(scores)
        others = (self._spectrum - power).clamp(min=0) / max(self.p - 1, 1)
        return (others * power) @ self._multiplicity / float(self.n) ** 4

    def effective_rows(self, directions: Tensor, scores: Tensor) -> Tensor:
        """How many independent rows (...) would correlate scores (..., n) with noise as much as these do.

        The noise is that of the whole panel or, if it is more persistent, that of the chosen columns:
        a search picks the most persistent ones, because they correlate most by chance.
        """
        power = _power(scores)
        noise = torch.stack([self._spectrum - power, self._residual_spectrum(directions, scores)]).clamp(
            min=0
        )
        totals = (noise @ self._multiplicity) * (power @ self._multiplicity)
        rows = totals / ((noise * power) @ self._multiplicity)
        return rows.nan_to_num(self.n).amin(0).clamp(max=self.n)

    def whitening(self, directions: Tensor, scores: Tensor) -> Tensor:
        """The factor (...) by which prewhitening changes the scores' variance, beside that of their columns.

        The filter is xₜ − ρ xₜ₋₁, where ρ is as high as the autocorrelation of the columns' noise may be.
        """
        weights = directions.square()
        own = _variance_and_steps(scores.movedim(-1, 0))
        columns = torch.stack([weights @ self.variances, weights @ self._steps])
        variance, steps = columns - weights.square().sum(-1) * own
        rho = ((1 - steps / variance / 2) * (1 + UNIT_ROOT / self.n)).nan_to_num(0.0).clamp(0, 1)
        # The variance of xₜ − ρ xₜ₋₁ is (1 − ρ)² times that of x, plus ρ times that of its steps.
        of_scores, of_columns = ((1 - rho) ** 2 + rho * each[1] / each[0] for each in (own, columns))
        return of_scores / of_columns

    def null_variance(self, directions: Tensor) -> Tensor:
        """The variance (...) of the scores if the columns shared nothing but the earlier components."""
        return self._undeflated(directions).square() @ self._noise_variances

    def deflate(self, direction: Tensor) -> None:
        """Regress the scores of `direction` (p,) out of every column: the Schur complement of Σ̂.

        Projecting out the direction instead would leave the part of the factor that the penalty
        shrank away, to be found again as the next component.
        """
        scores = self.scores(direction)
        slopes = (scores @ self.data / scores.square().sum()).nan_to_num(0)
        self._weights = torch.cat([self._weights, self._undeflated(direction)[None]])
        self._slopes = torch.cat([self._slopes, slopes[None]])
        self.data.addr_(scores, slopes, alpha=-1)
        self.data *= rms(self.data) > self._rounding
        self._measure()

    def _residual_spectrum(self, directions: Tensor, scores: Tensor) -> Tensor:
        """Σⱼ vⱼ² |FFT(Wⱼ − vⱼ u)|², expanded so that each column is transformed once for all directions."""
        used = directions.reshape(-1, self.p).any(0).nonzero()[:, 0]
        cross = torch.fft.rfft(self.scores(directions**3)) * torch.fft.rfft(scores).conj()
        shared = (directions**4).sum(-1, keepdim=True) * _power(scores) - 2 * cross.real
        return shared + self._summed_power(directions**2, used)

    def _summed_power(self, weights: Tensor, columns: Tensor) -> Tensor:
        blocks = (
            columns.split(max(1, working_numbers(columns.device) // (TEMPORARIES * self.n)))
            if len(columns)
            else ()
        )
        powers = (weights[..., block] @ _power(self.data.T.index_select(0, block)) for block in blocks)
        return sum(powers, self.data.new_zeros(()))

    def _undeflated(self, directions: Tensor) -> Tensor:
        return directions - directions @ self._slopes.T @ self._weights

    def _measure(self) -> None:
        self.variances, self._steps = _variance_and_steps(self.data)
        every_column = torch.arange(self.p, device=self.data.device)
        self._spectrum = self._summed_power(self.data.new_ones(self.p), every_column)
        self._noise_variances = self._match_noise_variances() if len(self._slopes) else self.variances

    def _match_noise_variances(self) -> Tensor:
        """The variances ψ of independent columns for which diag(Tᵀ diag(ψ) T) is what is observed."""
        own_share = 1 - 2 * (self._weights * self._slopes).sum(0)
        noise = self.variances
        for _ in range(NOISE_SWEEPS):
            shared = (self._weights * noise) @ self._weights.T
            implied = own_share * noise + (self._slopes * (shared @ self._slopes)).sum(0)
            noise = torch.where(implied > 0, noise * (self.variances / implied), noise)
        return noise


def _variance_and_steps(series: Tensor) -> Tensor:
    """The mean squares (2, ...) of centred `series` (n, ...), and of their steps from row to row."""
    squares, lagged = (
        torch.einsum("t...,t...->...", series[lag:], series[: len(series) - lag]) for lag in (0, 1)
    )
    steps = 2 * (squares - lagged) - series[0].square() - series[-1].square()
    return torch.stack([squares, steps.clamp_min(0)]) / len(series)


def _power(series: Tensor) -> Tensor:
    transform = torch.fft.rfft(series)
    return transform.real.square() + transform.imag.square()
