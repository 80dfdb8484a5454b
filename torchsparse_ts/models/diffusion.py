"""Diffusions with any drift, observed at discrete times (section 4.1)."""

import math
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchsparse_ts.estimation.score import with_autograd
from torchsparse_ts.linalg.draws import matrix_root
from torchsparse_ts.linalg.rows import Rows
from torchsparse_ts.models import coarse_steps, lagged_data
from torchsparse_ts.models.basis import basis_names
from torchsparse_ts.models.inputs import as_tensor, choose_device, column_names
from torchsparse_ts.models.lagged_data import SeriesData
from torchsparse_ts.models.series_model import CPU, SeriesModel
from torchsparse_ts.models.timeline import Timeline, elapsed
from torchsparse_ts.simulate.arguments import time_steps

SCHEMES = ("trapezoid", "euler")
# A step this many times the median is a gap: no rule for short steps holds over it, yet it would weigh most.
LONGEST_STEP = 10
# A covariate with less autocorrelation is no continuous path. The trapezoid rule would up to double its
# coefficient, so it is held at its value at the start of the step.
CONTINUOUS = 0.5
SUBSTEPS = 4  # of Heun's method, in a median step or a time constant, whichever is shorter
SAMPLED_ROWS = 2000


class Diffusion(SeriesModel):
    """Find the few terms of the drift S in dX = S(φ(X), Z; θ) dt + σ(φ(X), Z) dW.

    Parameters
    ----------
    drift, theta_init
        As in `two_step`. The features are φ(X), then the covariates. None is linear in them.
    basis : callable, optional
        φ, from states (n, series) to terms (n, q); for example `Polynomial(5)`.
    scheme : {"trapezoid", "euler"}
        The second step's score. Euler's is the paper's, and is biased unless steps are very short.
    variance, h_init
        The model of σ², per unit of time. See `two_step`.
    deterministic, keep, lam, threshold, self_weight, solver, folds, device
        As in `Autoregression`.

    Attributes
    ----------
    coef_, stderr_, support_, dantzig_coef_, lam_ : ndarray (p,), or (target, p) for a panel
        Per unit of time, which is a day if the steps come from dates.
    noise_covariance_ : ndarray (series, series)
        Of σ dW, per unit of time, averaged over the data.
    intercept_, exog_coef_, h_, terms_, n_obs_, converged_
    """

    scheme: str

    def __init__(
        self,
        drift: Any = None,
        theta_init: Any = None,
        *,
        basis: Any = None,
        scheme: str = "trapezoid",
        deterministic: Any = None,
        lam: Any = "auto",
        threshold: Any = "auto",
        variance: Any = "auto",
        h_init: Any = None,
        keep: Any = None,
        self_weight: Any = False,
        solver: str = "auto",
        folds: int = 5,
        device: Any = None,
    ) -> None:
        self._store(locals())

    @with_autograd
    def fit(self, x: Any, exog: Any = None, dt: Any = None) -> Self:
        """Fit a path (T,) or (T, series). `dt` is the time between rows: by default, that of the index."""
        if self.scheme not in SCHEMES:
            raise ValueError(f"scheme must be one of {SCHEMES}; got {self.scheme!r}.")
        data = self._data = self._read(x, exog, dt)
        usable, steps = self._usable_rows(data), _steps(data.values.index, dt)
        self._dt, self._usual_step = dt, float(np.median(steps))
        usable &= (steps <= LONGEST_STEP * self._usual_step)[:, None]
        if self.scheme == "trapezoid":
            usable &= pd.concat([data.values, data.exog], axis=1).notna().all(axis=1).to_numpy()[1:, None]

        device, table = choose_device(self.device, x, data.values.size), self._covariates(data.exog)
        states, covariates = (lagged_data.filled(part, device) for part in (data.values, table))
        self._continuous = _is_continuous(covariates.cpu()) | (
            torch.arange(table.shape[1], device=CPU) >= data.exog.shape[1]
        )
        at_end = self._features(states[1:], self._along(covariates[:-1], covariates[1:], 1.0))
        names = basis_names(Rows((states,)), self.basis, column_names(data.values))

        def fit_with(duration: Tensor) -> None:
            self._fit_terms(
                self._features(states[:-1], covariates[:-1]),
                (states.diff(dim=0).T / duration).squeeze(0).contiguous(),
                [*names, *table.columns],
                duration=duration.squeeze(0),
                end_features=at_end if self.scheme == "trapezoid" else None,
                **self._roles(len(names), table.shape[1], usable, device),
            )

        fit_with(as_tensor(steps, device))
        self._rates = self._reversion_rates(states.cpu(), covariates.cpu())
        if self.scheme == "trapezoid" and self._rates.max() * self._usual_step > coarse_steps.COARSE:
            self._rates, durations, widening = coarse_steps.corrected(self._rates, steps, usable)
            fit_with(as_tensor(durations, device))
            self._set_results(self._fit.widened(torch.from_numpy(widening).squeeze(0)))
        mean, variance = self._moments()
        shocks = self._standardised(mean, variance)[usable.all(1)]
        self._mixing = matrix_root(torch.from_numpy(_correlation(shocks)))
        increments = self._standardised(mean, 1 / np.atleast_2d(self._fit.problem.duration.numpy()).T)[
            usable.all(1)
        ]
        self.noise_covariance_ = increments.T @ increments / len(increments)
        return self

    @with_autograd
    def predict(self, X: Any, exog: Any = None, dt: Any = None) -> pd.Series | pd.DataFrame | np.ndarray:
        """Where the drift takes each row's predecessor, row for row with `X`; NaN after a gap."""
        return self._predicted(X, exog, partial(self._one_step_means, dt=dt))

    def _read(self, x: Any, exog: Any, dt: Any = None) -> SeriesData:
        return SeriesData.of(x, exog, self._input_name, free=dt is None or np.ndim(dt) > 0)

    def _one_step_means(self, data: SeriesData, dt: Any = None) -> Tensor:
        steps, table = self._steps_of(data.values.index, data.timeline, dt), self._covariates(data.exog)
        states, covariates = (lagged_data.filled(part, CPU) for part in (data.values, table))
        gap = steps > LONGEST_STEP * self._usual_step
        means = self._advance(states[:-1], covariates[:-1], covariates[1:], steps.masked_fill(gap, 0.0))
        features = self._features(as_tensor(data.values, CPU)[:-1], as_tensor(table, CPU)[:-1])
        missing = self._needs_missing(features) | as_tensor(data.values.isna(), CPU)[:-1].T.bool()
        return means.T.masked_fill(missing | gap, torch.nan)

    def _steps_of(self, index: pd.Index, timeline: Timeline, dt: Any) -> Tensor:
        """The steps between new rows: the fit's usual one, unless both have their times in the index."""
        if dt is None and (self._dt is not None or timeline is not self._data.timeline):
            dt = self._usual_step
        return as_tensor(_steps(index, dt), CPU)

    def _reversion_rates(self, states: Tensor, covariates: Tensor) -> np.ndarray:
        """−∂S/∂x of each series in its own state, by differences, averaged over a sample of the rows."""
        if self._is_plain:
            return -np.nan_to_num(np.diagonal(np.atleast_2d(self.coef_)))
        rows = slice(None, None, max(1, len(states) // SAMPLED_ROWS))
        states, covariates, nudges = states[rows], covariates[rows], 1e-4 * states.std(0)
        changes = [
            torch.atleast_2d(
                self._fit.mean_at(self._features(states, covariates))
                - self._fit.mean_at(self._features(states + nudge, covariates))
            )[series].mean()
            for series, nudge in enumerate(nudges.diag())
        ]
        return (torch.stack(changes) / nudges).nan_to_num(0.0, 0.0, 0.0).numpy()

    def _features(self, states: Tensor, covariates: Tensor) -> Rows:
        return lagged_data.features_of(Rows((states,)), self.basis, covariates)

    def _along(self, start: Tensor, end: Tensor, share: float) -> Tensor:
        """The covariates after this share of a step."""
        return start + share * (end - start) * self._continuous.to(start.device)

    def _advance(
        self,
        states: Tensor,
        start: Tensor,
        end: Tensor,
        steps: Tensor,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """States (n, series) after `steps` (n or 1,), with noise if there is a generator."""
        pace = max(1 / self._usual_step, self._rates.max())
        count, width = max(1, math.ceil(SUBSTEPS * float(steps.max()) * pace - 1e-6)), states.shape[1]
        step = steps.unsqueeze(1) / count
        for part in range(count):
            features = self._features(states, self._along(start, end, part / count))
            drift = self._fit.mean_at(features)
            moved = states + step * drift.reshape(width, -1).T
            if generator is not None:
                spread = (step * self._fit.variance_at(features, drift).reshape(width, -1).T).sqrt()
                moved += spread * (torch.empty_like(states).normal_(generator=generator) @ self._mixing.T)
            ahead = self._fit.mean_at(self._features(moved, self._along(start, end, (part + 1) / count)))
            states = moved + step * (ahead - drift).reshape(width, -1).T / 2
        return states

    def _paths(
        self, steps: Any, n_paths: int, exog: Any, history: Any, generator: torch.Generator
    ) -> tuple[Tensor, pd.DataFrame | pd.Series]:
        known, future, timeline = self._continued(history, steps)
        table = self._covariates(self._future_exog(exog, future, known.index))
        lengths = self._steps_of(known.index, timeline, None)
        covariates, paths = as_tensor(table, CPU), as_tensor(known, CPU).repeat(n_paths, 1, 1)
        centre = paths[:1].clone()
        for now in range(1, len(known)):
            move = covariates[now - 1 : now], covariates[now : now + 1], lengths[now - 1 : now]
            for path, source in ((paths, generator), (centre, None)):
                drawn = self._advance(path[:, now - 1], *move, source)
                path[:, now] = torch.where(path[:, now].isnan(), drawn, path[:, now])
        # With a linear drift, the path without noise is the exact mean.
        mean = (centre if self._is_plain else paths)[:, -len(future) :].mean(0)
        return paths[:, -len(future) :], self._labelled(mean.numpy(), future)

    def edges(self, alpha: float = 0.05, fdr: float | None = None, method: str = "double") -> pd.DataFrame:
        """The selected entries of a linear drift's matrix, by source and target. See `INAR.edges`."""
        return super().edges(alpha, fdr, method).drop(columns="lag")


def _steps(index: pd.Index, dt: Any) -> np.ndarray:
    if dt is None:
        return np.diff(elapsed(index, index[0]))
    if isinstance(dt, str) or np.asarray(dt).dtype.kind not in "iuf":
        raise ValueError(
            f"dt must be a number, or one for each step; got {dt!r}. Without it, dates count in days."
        )
    return time_steps(dt, len(index), CPU).numpy()


def _is_continuous(covariates: Tensor) -> Tensor:
    centred = covariates - covariates.mean(0)
    return (centred[1:] * centred[:-1]).sum(0) >= CONTINUOUS * centred.square().sum(0)


def _correlation(shocks: np.ndarray) -> np.ndarray:
    unit = shocks / np.linalg.norm(shocks, axis=0).clip(np.finfo(float).tiny)
    return unit.T @ unit
