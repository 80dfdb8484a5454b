"""What `SparsePCA` reports of its components, in the user's units."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from torchsparse_ts.data.panel_times import PanelTimes
from torchsparse_ts.data.tables import (
    column_names,
    listed,
)
from torchsparse_ts.linalg.power import unit
from torchsparse_ts.pca.baseline import ColumnModel, adjusted_variances
from torchsparse_ts.pca.components import Component
from torchsparse_ts.results.warning import warn


def attributes_of(
    found: list[Component], baseline: ColumnModel, table: pd.DataFrame, times: PanelTimes | None
) -> dict[str, Any]:
    mean, trend, scale, variances = (part.cpu().numpy() for part in baseline)
    n, p = table.shape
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
        "mean_": mean,
        "trend_": trend,
        "scale_": scale,
        "components_": unit(torch.from_numpy(beta)).numpy(),
    }
    if empty := [f"sparsepca{row}" for row in np.flatnonzero(~beta.any(axis=1))]:
        warn(f"{listed(empty)} came out all zero: no variance was left, or lam is too large.", UserWarning)
    scores = component_scores(results, table.to_numpy(), times.centred if times else np.zeros(n))
    explained = adjusted_variances(torch.from_numpy(scores)).numpy()
    return results | {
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
        "_names": column_names(table),
        "_varies": varies,
        "_times": times,
    }


def component_scores(results: dict[str, Any], values: np.ndarray, time: np.ndarray) -> np.ndarray:
    used = results["components_"].any(axis=0)
    loadings = results["components_"][:, used].T
    residuals = values[:, used] - results["mean_"][used] - np.outer(time, results["trend_"][used])
    known = ~np.isnan(residuals)
    scores = np.nan_to_num(residuals / results["scale_"][used]) @ loadings
    if known.all():
        return scores
    # A row with gaps gets the least-squares score of its other cells; with none of them, the mean, zero.
    seen = known @ np.square(loadings)
    return np.divide(scores, seen, out=np.zeros_like(scores), where=seen > 0)


def largest_loadings(loadings: pd.Series, top: int) -> str:
    ranked = loadings[loadings != 0].sort_values(key=abs, ascending=False)
    shown = [f"{name} {value:+.2f}" for name, value in ranked.iloc[:top].items()]
    return ", ".join(shown) + (f" and {len(ranked) - top} more" if len(ranked) > top else "") or "no loadings"
