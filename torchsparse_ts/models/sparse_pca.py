"""Sparse principal components of a panel of time series, with no tuning."""

from itertools import islice, takewhile
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from torchsparse_ts.models.inputs import (
    as_features,
    as_table,
    as_tensor,
    choose_device,
    column_names,
    listed,
    require_columns,
)
from torchsparse_ts.models.row_clock import RowClock
from torchsparse_ts.models.warning import warn
from torchsparse_ts.pca.baseline import adjusted_variances, remove_baseline
from torchsparse_ts.pca.components import Component, Settings, components
from torchsparse_ts.pca.panel import DEFAULT_CLIP, clip_columns
from torchsparse_ts.pca.penalised import MAX_ITER, PENALTIES
from torchsparse_ts.report.summary import Summary


class SparsePCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Sparse principal components of serially dependent, perhaps heavy-tailed data.

    Each component solves equation 2.2 or 2.3 on a ball around a pilot estimate. Its scores are then
    regressed out of the data, and the next component is sought in what is left.

    Parameters
    ----------
    n_components : int or "auto"
        "auto" stops before the first component that is not detected, so it may give none.
    penalty : {"l1", "l0"}
    lam, radius : float or "auto"
        The penalty's weight and the ball's radius, in the units of the (standardised) data. With `lam=0`
        and neither `center` nor `radius` there is no ball, and the result is PCA of the clipped data.
    center : array of shape (p,) or (n_components, p), optional
        The ball's centre: a guess at `beta_`, length and sign included. By default, the pilot.
    n_nonzero : int, optional
        The number of loadings in each component, in place of a penalty and a ball.
    clip : float or None
        While fitting, limit each column to this many standard deviations. None gives the paper's Σ̂.
    standardize : bool
        Divide each column by its standard deviation. Use it when the columns have different units.
    detrend : bool
        Remove from each column a straight line in time: the index of a DataFrame, or the row number.
    max_iter : int
    device : str or torch.device, optional

    Attributes
    ----------
    components_ : ndarray, shape (k, p)
        Unit loadings. The largest is positive, unless `center` sets the sign.
    beta_ : ndarray, shape (k, p)
        The paper's β, whose squared length is the component's variance less the penalty's shrinkage.
    explained_variance_, explained_variance_ratio_ : ndarray, shape (k,)
        The variance that each score adds to those before it, in the unclipped data.
    detected_, evidence_ : ndarray, shape (k,)
        Whether the columns move together more than independent series would: `evidence_ > 0`.
    lam_, radius_, converged_ : ndarray, shape (k,)
    center_ : ndarray, shape (k, p)
    mean_, trend_, scale_ : ndarray, shape (p,)
        `trend_` is per day for dates, and otherwise per unit of the index.
    n_components_, n_iter_ : int
    """

    def __init__(
        self,
        n_components: int | str = 1,
        penalty: str = "l1",
        *,
        lam: float | str = "auto",
        center: Any = None,
        radius: float | str = "auto",
        n_nonzero: int | None = None,
        clip: float | None = DEFAULT_CLIP,
        standardize: bool = False,
        detrend: bool = False,
        max_iter: int = MAX_ITER,
        device: str | torch.device | None = None,
    ) -> None:
        self.n_components = n_components
        self.penalty = penalty
        self.lam = lam
        self.center = center
        self.radius = radius
        self.n_nonzero = n_nonzero
        self.clip = clip
        self.standardize = standardize
        self.detrend = detrend
        self.max_iter = max_iter
        self.device = device

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components of X (n, p), whose rows are in time order or dated. `y` is ignored."""
        table = as_features(self, X, reset=True, min_rows=2)
        self._check_parameters(*table.shape)
        self._names, self._n_rows = column_names(table), len(table)
        self._clock = RowClock(table.index, self.detrend)
        device = choose_device(self.device, X, table.size)
        order = self._clock.order
        data = as_tensor(table.to_numpy()[order], device)
        time = as_tensor(self._clock.time[order], device) if self.detrend else None
        baseline = remove_baseline(data, time, bool(self.standardize))
        self.mean_, self.trend_, self.scale_, variances = (part.cpu().numpy() for part in baseline)
        self._varies = variances > 0
        if not self._varies.all():
            data = data[:, baseline.variance > 0]
        self._set_results(self._extract(data))
        scores = self._scores(table.to_numpy(), self._clock.time)
        self._clock.remember(table.to_numpy(), scores)
        explained = adjusted_variances(torch.from_numpy(scores)).numpy()
        self.explained_variance_ = explained * len(table) / (len(table) - 1)
        self.explained_variance_ratio_ = explained / variances.sum()
        self._warn()
        return self

    def transform(self, X: Any, time: Any = None) -> np.ndarray:
        """The scores (n, k) of X (n, p), which is not clipped.

        After `detrend=True`, new rows need their time: the index of X, or else `time` (n,).
        """
        check_is_fitted(self)
        table = as_features(self, X, reset=False)
        return self._scores(table.to_numpy(), self._clock.read(X, table, time))

    def inverse_transform(self, X: Any, time: Any = None) -> np.ndarray:
        """The rows (n, p) in the span of the components that have the scores X (n, k), in user units."""
        check_is_fitted(self)
        table = as_table(X, "X") if np.shape(X)[1:] != (0,) else pd.DataFrame(X, dtype=float)
        if table.shape[1] != self.n_components_:
            raise ValueError(f"X has {table.shape[1]} columns of scores for {self.n_components_} components.")
        # Sparse components are not orthogonal, so the transpose would not undo `transform`.
        residuals = table.to_numpy() @ np.linalg.pinv(self.components_.T)
        return residuals * self.scale_ + self.mean_ + np.outer(self._clock.read(X, table, time), self.trend_)

    def loadings(self) -> pd.DataFrame:
        """The unit loadings, with a named row per column of X and a column per component."""
        check_is_fitted(self)
        index = self._names if self._fitted_columns is None else self._fitted_columns
        return pd.DataFrame(self.components_.T, index=index, columns=self.get_feature_names_out())

    def summary(self, top: int = 8) -> Summary:
        """What each component explains, whether it is detected, and its `top` largest loadings by name."""
        check_is_fitted(self)
        facts: dict[str, object] = {
            "Rows × columns": f"{self._n_rows} × {self.n_features_in_}",
            "Penalty": self.penalty if self.n_nonzero is None else f"{self.n_nonzero} loadings",
            "Standardised": "yes" if self.standardize else "no",
            "Detrended": "yes" if self.detrend else "no",
            "Clipped": "no" if self.clip is None else f"at {self.clip:g} standard deviations",
        }
        columns = {
            "non-zero": np.count_nonzero(self.components_, axis=1),
            "variance": self.explained_variance_,
            "share": self.explained_variance_ratio_,
            "cumulative": self.explained_variance_ratio_.cumsum(),
            "lam": self.lam_,
            "detected": self.detected_,
        }
        table = pd.DataFrame(columns, index=self.get_feature_names_out())
        largest = [f"{name}: {_largest(loadings, top)}" for name, loadings in self.loadings().items()]
        return Summary("Sparse PCA", facts, table, (*largest, *self._caveats()))

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def _check_parameters(self, n: int, p: int) -> None:
        _require("n_components", self.n_components, Integral, 1, min(n, p), "auto")
        _require("n_nonzero", self.n_nonzero, Integral, 1, p, None)
        _require("lam", self.lam, Real, 0, np.inf, "auto")
        _require("radius", self.radius, Real, 0, np.inf, "auto")
        _require("clip", self.clip, Real, 1, np.inf, None)
        _require("max_iter", self.max_iter, Integral, 1, np.inf)
        for name in ("standardize", "detrend"):
            if getattr(self, name) not in (True, False):
                raise ValueError(f"{name} must be True or False, got {getattr(self, name)!r}.")
        if self.penalty not in PENALTIES:
            raise ValueError(f"penalty must be 'l1' or 'l0', got {self.penalty!r}.")
        automatic = self.lam == self.radius == "auto" and self.center is None
        if self.n_nonzero is not None and not automatic:
            raise ValueError("n_nonzero replaces the penalty and the ball: leave out lam, center and radius.")

    def _extract(self, data: torch.Tensor) -> list[Component]:
        if self.clip is not None:
            clip_columns(data, self.clip)
        settings = Settings(
            penalty=self.penalty,
            lam=None if isinstance(self.lam, str) else float(self.lam),
            centers=None if self.center is None else as_tensor(self._centers(), data.device),
            radius=None if isinstance(self.radius, str) else float(self.radius),
            n_nonzero=self.n_nonzero,
            max_iter=self.max_iter,
        )
        found = components(data, settings)
        if isinstance(self.n_components, str):
            return list(takewhile(lambda component: component.evidence > 0, islice(found, min(data.shape))))
        return list(islice(found, self.n_components))

    def _centers(self) -> np.ndarray:
        table = as_table(self.center, "center", allow_1d=True)
        table = table.T if np.ndim(self.center) == 1 else table
        if isinstance(self.center, pd.Series | pd.DataFrame) and self._fitted_columns is not None:
            require_columns(table.columns, self._fitted_columns, "center")
        centers = table.to_numpy()
        if centers.shape != (self.n_components, self.n_features_in_):
            wanted = f"(n_components, p) = ({self.n_components}, {self.n_features_in_})"
            raise ValueError(f"center must have shape {wanted}, got {centers.shape}.")
        if not centers[:, self._varies].any(axis=1).all():
            raise ValueError(
                "center must be a guess at beta_, and cannot be zero on every column that varies."
            )
        return centers[:, self._varies]

    def _set_results(self, found: list[Component]) -> None:
        self.n_components_ = len(found)
        self.beta_, self.center_ = np.zeros((2, len(found), self.n_features_in_))
        for row, component in enumerate(found):
            self.beta_[row, self._varies] = component.beta.cpu().numpy()
            self.center_[row, self._varies] = component.center.cpu().numpy()
        lengths = np.linalg.norm(self.beta_, axis=1, keepdims=True)
        self.components_ = self.beta_ / np.where(lengths > 0, lengths, 1)
        self.lam_ = np.array([float(component.lam) for component in found])
        self.radius_ = np.array([float(component.radius) for component in found])
        self.evidence_ = np.array([float(component.evidence) for component in found])
        self.detected_ = self.evidence_ > 0
        self.converged_ = np.array([bool(component.converged) for component in found], dtype=bool)
        self.n_iter_ = max((int(component.n_iter) for component in found), default=0)

    def _scores(self, values: np.ndarray, time: np.ndarray) -> np.ndarray:
        used = self.components_.any(axis=0)
        residuals = values[:, used]
        residuals -= self.mean_[used]
        weights = (self.components_ / self.scale_)[:, used].T
        return residuals @ weights - np.outer(time, self.trend_[used] @ weights)

    def _warn(self) -> None:
        if not self.converged_.all():
            message = f"Sparse PCA did not converge in max_iter={self.max_iter} steps: raise it."
            warn(message, ConvergenceWarning)
        empty = self.get_feature_names_out()[~self.components_.any(axis=1)]
        if len(empty):
            message = f"{listed(empty)} came out all zero: no variance was left, or lam is too large."
            warn(message, UserWarning)

    def _caveats(self) -> list[str]:
        notes = []
        if not self._varies.all():
            notes.append(f"Left out for having no variance: {listed(pd.Index(self._names)[~self._varies])}.")
        if not self.converged_.all():
            notes.append("The fit did not converge: raise max_iter.")
        if self.n_components_ == 0:
            notes.append(
                "No component was detected: the leading direction could arise from independent columns."
            )
        if not self.detected_.all():
            notes.append("A component that is not detected could arise from independent columns.")
        if not self.standardize and not (self.n_components_ and self.detected_.all()):
            notes.append("If the columns have different units, set standardize=True.")
        return notes


def _largest(loadings: pd.Series, top: int) -> str:
    ranked = loadings[loadings != 0].sort_values(key=abs, ascending=False)
    shown = [f"{name} {value:+.2f}" for name, value in ranked.iloc[:top].items()]
    return ", ".join(shown) + (f" and {len(ranked) - top} more" if len(ranked) > top else "") or "no loadings"


def _require(name: str, value: Any, kind: type, low: float, high: float, *keywords: str | None) -> None:
    is_keyword = isinstance(value, str | None) and value in keywords
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if not (is_keyword or (is_number and low <= float(value) <= high)):  # type: ignore[arg-type]
        number = f"{'an integer' if kind is Integral else 'a number'} from {low} to {high}"
        raise ValueError(f"{name} must be {' or '.join([number, *map(repr, keywords)])}, got {value!r}.")
