"""What `SparsePCA` reports of its components, in the user's units."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchsparse_ts.blocks.deterministic import Named, deterministic_terms, resolved_terms
from torchsparse_ts.data.panel_times import PanelTimes
from torchsparse_ts.data.periods import calendar_periods
from torchsparse_ts.data.tables import listed
from torchsparse_ts.linalg.power import unit
from torchsparse_ts.pca.baseline import ColumnModel, adjusted_variances
from torchsparse_ts.pca.components import Component
from torchsparse_ts.results.warning import warn

LEAST_CYCLES = 3  # of a calendar's season. With fewer, any slow movement would pass for it.


@dataclass(frozen=True)
class Seasons:
    """The `named` seasons of a panel, whose periods count whole `step`s from the centred time `origin`."""

    named: list[Named]
    origin: float = 0.0
    step: float = 1.0

    @classmethod
    def of(cls, named: list[Named], times: PanelTimes) -> "Seasons":
        """The seasons on the grid of the usual gap between the `times`, on which absent rows count too."""
        gaps = np.diff(np.sort(times.elapsed))
        step = gaps.sum() / (gaps / np.median(gaps)).round().sum()
        return cls(named, float(times.centred.min()), float(step))

    def of_the_calendar(self, times: PanelTimes) -> dict[str, "Seasons"]:
        """The day, week and year, by name, as far as dated `times` resolve them and hold enough of them."""
        position = self._position(np.sort(times.centred))
        periods = calendar_periods(times.clock.labels(np.sort(times.elapsed)), position)
        return {
            name: replace(self, named=resolved_terms(period))
            for period, name in periods.items()
            if LEAST_CYCLES * period <= position[-1] + 1
        }

    def columns(self, time: np.ndarray) -> np.ndarray:
        """The harmonics (n, m) at each centred `time`."""
        waves = deterministic_terms(self.named, self._position(time))
        return np.reshape(list(waves.values()), (len(waves), len(time))).T

    def _position(self, time: np.ndarray) -> np.ndarray:
        return ((time - self.origin) / self.step).round()


def attributes_of(
    found: list[Component], baseline: ColumnModel, values: np.ndarray, time: np.ndarray, seasons: Seasons
) -> tuple[dict[str, Any], np.ndarray]:
    """The estimator's attributes, with a place for the columns that do not vary; and the fitted scores."""
    coef, scale, variances = (part.cpu().numpy() for part in baseline)
    n, p = values.shape
    varies = variances > 0
    beta, center = np.zeros((2, len(found), p))
    refits = np.full((2, len(found), p), np.nan)
    for row, component in enumerate(found):
        if component.refit is not None:
            refits[:, row, varies] = torch.stack(component.refit).cpu().numpy()
        beta[row, varies] = component.beta.cpu().numpy()
        center[row, varies] = component.center.cpu().numpy()
    kinds = {"lam": float, "radius": float, "evidence": float, "converged": bool}
    results: dict[str, Any] = {
        f"{name}_": np.array([getattr(one, name).item() for one in found], kind)
        for name, kind in kinds.items()
    }
    results |= {
        "mean_": coef[0],
        "trend_": coef[1],
        "season_coef_": coef[2:],
        "scale_": scale,
        "components_": unit(torch.from_numpy(beta)).numpy(),
        "_seasons": seasons,
    }
    if empty := [f"sparsepca{row}" for row in np.flatnonzero(~beta.any(axis=1))]:
        warn(f"{listed(empty)} came out all zero: no variance was left, or lam is too large.", UserWarning)
    scores = component_scores(results, values, time)
    explained = adjusted_variances(torch.from_numpy(scores)).numpy()
    results |= {
        "beta_": beta,
        "loading_estimate_": refits[0],
        "loading_stderr_": refits[1],
        "n_samples_": n,
        "center_": center,
        "detected_": results["evidence_"] > 0,
        "n_components_": len(found),
        "n_iter_": max((int(component.n_iter) for component in found), default=0),
        "explained_variance_": explained * n / (n - 1),
        "explained_variance_ratio_": explained / variances.sum(),
        "_varies": varies,
    }
    return results, scores


def baseline_at(results: dict[str, Any], time: np.ndarray, used: Any = slice(None)) -> np.ndarray:
    """The level, trend and seasons of the `used` columns at each centred `time`."""
    seasonal = results["_seasons"].columns(time) @ results["season_coef_"][:, used]
    return results["mean_"][used] + np.outer(time, results["trend_"][used]) + seasonal


def component_scores(results: dict[str, Any], values: np.ndarray, time: np.ndarray) -> np.ndarray:
    """The scores (n, k) of `values` (n, p). One with gaps is fitted to the cells that it has."""
    used = results["components_"].any(axis=0)
    loadings = results["components_"][:, used].T
    residuals = (values[:, used] - baseline_at(results, time, used)) / results["scale_"][used]
    seen = ~np.isnan(residuals) @ np.square(loadings)
    return np.divide(np.nan_to_num(residuals) @ loadings, seen, out=np.zeros_like(seen), where=seen > 0)


def seasonal_scores(scores: np.ndarray, time: np.ndarray, calendar: dict[str, Seasons]) -> str:
    """In words, the components of whose variance a season of the `calendar` explains most (adjusted R²)."""
    found = []
    for name, season in calendar.items():
        waves = np.column_stack([season.columns(time), np.ones(len(time))])
        left = (scores - waves @ np.linalg.lstsq(waves, scores)[0]).var(0, ddof=waves.shape[1])
        total = scores.var(0, ddof=1)
        found += [
            f"sparsepca{row} is {1 - left[row] / total[row]:.0%} the time of {name}"
            for row in np.flatnonzero(left < total / 2)
        ]
    return ", ".join(found)


def largest_loadings(loadings: pd.Series, top: int) -> str:
    ranked = loadings[loadings != 0].sort_values(key=abs, ascending=False)
    shown = [f"{name} {value:+.2f}" for name, value in ranked.iloc[:top].items()]
    return ", ".join(shown) + (f" and {len(ranked) - top} more" if len(ranked) > top else "") or "no loadings"
