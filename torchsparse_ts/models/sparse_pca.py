"""Sparse principal components of a panel of time series, with no tuning."""

from dataclasses import KW_ONLY, asdict, dataclass, replace
from itertools import islice, takewhile
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy import special
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from torchsparse_ts.background.codes import coded_cells
from torchsparse_ts.blocks.deterministic import resolved_terms
from torchsparse_ts.core.estimates import require_alpha
from torchsparse_ts.data.clock import Clock
from torchsparse_ts.data.foreign import as_timed
from torchsparse_ts.data.panel_times import PanelTimes
from torchsparse_ts.data.tables import (
    as_features,
    as_table,
    as_tensor,
    column_names,
    features_seen,
    listed,
    refuse_extreme_units,
    require_columns,
)
from torchsparse_ts.linalg.devices import choose_device
from torchsparse_ts.models.estimator import Estimator
from torchsparse_ts.pca.baseline import remove_baseline
from torchsparse_ts.pca.components import Component, Settings, components, with_rotation
from torchsparse_ts.pca.gaps import fill_gaps
from torchsparse_ts.pca.intervals import freedom
from torchsparse_ts.pca.panel import DEFAULT_CLIP, clip_columns
from torchsparse_ts.pca.penalised import MAX_ITER, PENALTIES
from torchsparse_ts.report.summary import Summary
from torchsparse_ts.results.components import (
    Seasons,
    attributes_of,
    baseline_at,
    component_scores,
    largest_loadings,
    seasonal_scores,
)
from torchsparse_ts.results.warning import warn

STORED = {"columns": "_fitted_columns", "names": "_names", "varies": "_varies", "facts": "_settings"}


@dataclass(eq=False, repr=False)
class SparsePCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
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
    deterministic : None, "auto" or list
        Seasons to remove from each column. "auto" takes out the day, week and year of dated rows. Or name
        "trend", a period in steps, a pair (period, harmonics), or a list of them.
    rotate : bool
        Replace the detected components by the sparsest directions in their span. Use it with
        `n_components="auto"` where a broad component would hide groups of columns.
    max_iter : int
        The most proximal steps for one component.
    device : str or torch.device, optional
        By default the input tensor's, else CUDA for large data, else the CPU.

    Attributes
    ----------
    components_ : ndarray, shape (k, p)
        Unit loadings. The largest is positive, unless `center` sets the sign.
    beta_ : ndarray, shape (k, p)
        The paper's β, whose squared length is the component's variance less the penalty's shrinkage.
    explained_variance_, explained_variance_ratio_ : ndarray, shape (k,)
        The variance that each score adds to those before it, in the unclipped data.
    loading_estimate_, loading_stderr_ : ndarray, shape (k, p)
        Behind `conf_int`. NaN for a component that is not detected.
    detected_, evidence_ : ndarray, shape (k,)
        Whether the columns move together more than independent series would: `evidence_ > 0`.
    lam_, radius_, converged_ : ndarray, shape (k,)
    center_ : ndarray, shape (k, p)
    mean_, trend_, scale_ : ndarray, shape (p,)
        `trend_` is per day for dates, and otherwise per unit of the index.
    season_coef_ : ndarray, shape (harmonics, p)
        The cosine and sine terms of the seasons that were removed.
    outliers_ : DataFrame
        Codes such as −9999, which were treated as missing unless `clip` is None: `time`, `series`, `value`
        and `expected`.
    n_components_, n_iter_, n_samples_ : int
    n_features_in_, feature_names_in_ : int, ndarray
        As in scikit-learn.

    Examples
    --------
    >>> import torchsparse_ts as ts
    >>> changes = ts.datasets.load_macro().diff().dropna()
    >>> model = ts.SparsePCA(n_nonzero=3, standardize=True).fit(changes)
    >>> model.loadings().query("sparsepca0 != 0").index.tolist()
    ['realgdp', 'realcons', 'unemp']
    """

    n_components: Any = 1
    penalty: str = "l1"
    _: KW_ONLY
    lam: float | str = "auto"
    center: Any = None
    radius: float | str = "auto"
    n_nonzero: int | None = None
    clip: float | None = DEFAULT_CLIP
    standardize: bool = False
    detrend: bool = False
    deterministic: Any = None
    rotate: bool = False
    max_iter: int = MAX_ITER
    device: str | torch.device | None = None

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components of X (n, p), whose rows are in time order or dated. NaN is a gap."""
        X = as_timed(X)
        table = as_table(X, "X", allow_missing=True, min_rows=2)
        refuse_extreme_units(table, "X")
        self._check_parameters(*table.shape)
        seen = features_seen(table, isinstance(X, pd.DataFrame))
        has_trend, times, seasons, calendar = self._in_time(table.index)
        time = times.centred
        device = choose_device(self.device, X, table.size)
        order = time.argsort()
        table, outliers = _without_codes(table, self.clip is not None)
        data = torch.from_numpy(table.to_numpy().take(order, 0)).to(device)
        terms = np.column_stack([np.ones(len(time)), has_trend * time, seasons.columns(time)])
        if terms.shape[1] - 2 > len(time) / 2:
            raise ValueError(f"The seasons have {terms.shape[1] - 2} terms, too many for {len(time)} rows.")
        columns = as_tensor(terms[order]).to(device)
        if missing := int(data.isnan().sum()) if data.sum().isnan() else 0:
            fill_gaps(data, columns)
        baseline = remove_baseline(data, columns, bool(self.standardize))
        varies = baseline.variance > 0
        centers = self._centers(table.shape[1], seen["_fitted_columns"], varies)
        found = self._extract(data if varies.all() else data[:, varies], centers)
        results, scores = attributes_of(found, baseline, table.to_numpy(), time, seasons)
        if not results["converged_"].all():
            warn(
                f"Sparse PCA did not converge in max_iter={self.max_iter} steps: raise it.",
                ConvergenceWarning,
            )
        counts = {"Missing cells": missing - len(outliers), "Recording errors": len(outliers)}
        facts = {name: f"{count:,}" for name, count in counts.items() if count}
        if seasonal := seasonal_scores(scores, time, calendar):
            facts["Seasonal scores"] = f'{seasonal}; deterministic="auto" takes that out'
        results |= {
            "_settings": self._described(len(table), table.shape[1], has_trend, seasons) | facts,
            "_names": column_names(table),
            "_times": times if has_trend or seasons.named else None,
            "outliers_": outliers,
        }
        return self._replace_results(seen | results)

    def transform(self, X: Any, time: Any = None) -> np.ndarray:
        """The scores (n, k) of X (n, p), which is not clipped.

        With a trend or seasons, a row's time is its entry of `time` (n,), else its label, else its position:
        row i of an array is taken to lie at the time of fitted row i.
        """
        X = as_timed(X)
        values = as_features(self, X, allow_missing=True).to_numpy()
        return component_scores(self.__dict__, values, self._time_of(X, len(values), time))

    def inverse_transform(self, X: Any, time: Any = None) -> np.ndarray:
        """The rows (n, p) in the span of the components that have the scores X (n, k), in user units."""
        check_is_fitted(self)
        X = as_timed(X)
        table = as_table(X, "X") if np.shape(X)[1:] != (0,) else pd.DataFrame(X, dtype=float)
        if table.shape[1] != self.n_components_:
            raise ValueError(f"X has {table.shape[1]} columns of scores for {self.n_components_} components.")
        # Sparse components are not orthogonal, so the transpose would not undo `transform`.
        residuals = table.to_numpy() @ np.linalg.pinv(self.components_.T)
        return residuals * self.scale_ + baseline_at(self.__dict__, self._time_of(X, len(table), time))

    def loadings(self) -> pd.DataFrame:
        """The unit loadings, with a named row per column of X and a column per component."""
        check_is_fitted(self)
        index = self._names if self._fitted_columns is None else self._fitted_columns
        return pd.DataFrame(self.components_.T, index=index, columns=self.get_feature_names_out())

    def conf_int(self, alpha: float = 0.05, component: int = 0) -> pd.DataFrame:
        """Intervals for every loading of a detected `component`, selected or not.

        They allow for serial dependence, and take the components before this one as known. With `rotate`,
        they allow for the error of the whole span, and of the direction in it.

        Returns
        -------
        DataFrame
            A row for each column of X: its sparse `loading`, and the `estimate`, `stderr`, `lower` and
            `upper` of plain PCA on that column and the selected ones; with `rotate`, of the direction.
        """
        loadings = self.loadings()
        _require("component", component, Integral, 0, self.n_components_ - 1)
        require_alpha(alpha)
        if not self.detected_[component]:
            raise ValueError(
                f"Component {component} is not detected: it could arise from independent columns, and then "
                "there are no loadings to cover."
            )
        if not hasattr(self, "loading_stderr_"):
            raise ValueError("This model was saved by a release that kept no errors. Fit it again.")
        estimate = self.loading_estimate_[component]
        stderr = self.loading_stderr_[component]
        reach = stderr * special.stdtrit(freedom(self.n_samples_), 1 - alpha / 2)
        bounds = {"lower": (estimate - reach).clip(-1, 1), "upper": (estimate + reach).clip(-1, 1)}
        table = {"loading": self.components_[component], "estimate": estimate, "stderr": stderr}
        return pd.DataFrame(table | bounds, loadings.index)

    def summary(self, top: int = 8) -> Summary:
        """What each component explains, whether it is detected, and its `top` largest loadings by name."""
        check_is_fitted(self)
        columns = {
            "non-zero": np.count_nonzero(self.components_, axis=1),
            "variance": self.explained_variance_,
            "share": self.explained_variance_ratio_,
            "cumulative": self.explained_variance_ratio_.cumsum(),
            "lam": self.lam_,
            "detected": self.detected_,
        }
        table = pd.DataFrame(columns, index=self.get_feature_names_out())
        largest = [f"{name}: {largest_loadings(loadings, top)}" for name, loadings in self.loadings().items()]
        headings = {"non-zero": "loadings", "share": "of variance", "lam": "penalty"}
        return Summary("Sparse PCA", self._settings, table, (*largest, *self._caveats()), headings=headings)

    def _stored(self) -> dict[str, Any]:
        times = self._times and [self._times.clock.origin, self._times.elapsed, self._times.labelled]
        results = {name: value for name, value in vars(self).items() if name.endswith("_")}
        stored = {"results": results, "times": times, "seasons": asdict(self._seasons)}
        return stored | {name: vars(self)[own] for name, own in STORED.items()}

    def _restore(self, stored: dict[str, Any]) -> Self:
        times = stored["times"] and PanelTimes(Clock(stored["times"][0]), *stored["times"][1:])
        # Files of earlier releases have no seasons.
        results = {"season_coef_": np.zeros((0, len(stored["names"])))} | stored["results"]
        results |= {"_times": times, "_seasons": Seasons(**stored.get("seasons", {"named": []}))}
        return self._replace_results(results | {own: stored[name] for name, own in STORED.items()})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def _time_of(self, X: Any, n: int, time: Any) -> np.ndarray:
        if self._times is None:
            return np.zeros(n)
        times = self._times.centred_at(X, time)
        if time is None and not isinstance(X, pd.DataFrame) and n != len(self._times.elapsed):
            warn("X's rows are taken to start where the fitted ones do. If not, pass time=.", UserWarning)
        return times

    def _in_time(self, index: pd.Index) -> tuple[bool, PanelTimes, Seasons, dict[str, Seasons]]:
        """Whether a trend is removed, the rows' times, the seasons that are removed, and the calendar's."""
        is_auto = isinstance(self.deterministic, str) and self.deterministic == "auto"
        named = [] if is_auto else resolved_terms(self.deterministic)
        times = PanelTimes.of(index, self.detrend or bool(named))
        seasons = Seasons.of([item for item in named if item != "trend"], times)
        calendar = seasons.of_the_calendar(times)
        if is_auto:
            seasons = replace(seasons, named=[season.named[0] for season in calendar.values()])
        return self.detrend or "trend" in named, times, seasons, calendar

    def _described(self, n: int, p: int, has_trend: bool, seasons: Seasons) -> dict[str, object]:
        """The first lines of the summary."""
        facts: dict[str, object] = {
            "Rows × columns": f"{n} × {p}",
            "Penalty": self.penalty if self.n_nonzero is None else f"{self.n_nonzero} loadings",
            "Standardised": "yes" if self.standardize else "no",
            "Detrended": "yes" if has_trend else "no",
            "Clipped": "no" if self.clip is None else f"at {self.clip:g} standard deviations",
        }
        if self.deterministic is not None:
            periods = ", ".join(f"every {float(season[0]):g} steps" for season in seasons.named)
            facts["Seasons removed"] = periods or "none"
        if self.rotate:
            facts["Rotation"] = "to the sparsest directions"
        return facts

    def _check_parameters(self, n: int, p: int) -> None:
        """Refuse settings that are out of range for n rows and p columns, or that contradict each other."""
        _require("n_components", self.n_components, Integral, 1, min(n, p), "auto")
        _require("n_nonzero", self.n_nonzero, Integral, 1, p, None)
        _require("lam", self.lam, Real, 0, np.inf, "auto")
        _require("radius", self.radius, Real, 0, np.inf, "auto")
        _require("clip", self.clip, Real, 1, np.inf, None)
        _require("max_iter", self.max_iter, Integral, 1, np.inf)
        for name in ("standardize", "detrend", "rotate"):
            if getattr(self, name) not in (True, False):
                raise ValueError(f"{name} must be True or False, got {getattr(self, name)!r}.")
        if self.penalty not in PENALTIES:
            raise ValueError(f"penalty must be 'l1' or 'l0', got {self.penalty!r}.")
        automatic = self.lam == self.radius == "auto" and self.center is None
        if self.n_nonzero is not None and not automatic:
            raise ValueError("n_nonzero replaces the penalty and the ball: leave out lam, center and radius.")
        if self.rotate and not (self.n_nonzero is None and self.center is None):
            raise ValueError("rotate chooses the loadings itself: leave out n_nonzero and center.")

    def _extract(self, data: torch.Tensor, centers: torch.Tensor | None) -> list[Component]:
        """The components of centred `data`, which are clipped and overwritten."""
        if self.clip is not None:
            clip_columns(data, self.clip)
        settings = Settings(
            penalty=self.penalty,
            lam=None if isinstance(self.lam, str) else float(self.lam),
            centers=centers,
            radius=None if isinstance(self.radius, str) else float(self.radius),
            n_nonzero=self.n_nonzero,
            max_iter=self.max_iter,
        )
        each = components(data.clone() if self.rotate else data, settings)
        if isinstance(self.n_components, str):
            found = list(takewhile(lambda component: component.evidence > 0, islice(each, min(data.shape))))
        else:
            found = list(islice(each, self.n_components))
        return with_rotation(data, found) if self.rotate else found

    def _centers(self, p: int, columns: pd.Index | None, varies: torch.Tensor) -> torch.Tensor | None:
        """The user's centres (k, columns that vary), checked; None if the pilots are to serve."""
        if self.center is None:
            return None
        table = as_table(self.center, "center", allow_1d=True)
        table = table.T if np.ndim(self.center) == 1 else table
        if isinstance(self.center, pd.Series | pd.DataFrame) and columns is not None:
            require_columns(table.columns, columns, "center")
        if table.shape != (self.n_components, p):
            wanted = f"(n_components, p) = ({self.n_components}, {p})"
            raise ValueError(f"center must have shape {wanted}, got {table.shape}.")
        centers = as_tensor(table).to(varies.device)[:, varies]
        if not centers.any(1).all():
            raise ValueError(
                "center must be a guess at beta_, and cannot be zero on every column that varies."
            )
        return centers

    def _caveats(self) -> list[str]:
        """The notes that end the summary."""
        notes = []
        if not self._varies.all():
            notes.append(f"Left out for having no variance: {listed(pd.Index(self._names)[~self._varies])}.")
        if not self.converged_.all():
            notes.append("The fit did not converge: raise max_iter.")
        if self.n_components_ == 0:
            notes.append(
                "No component was detected: the leading direction could arise from independent columns."
            )
        if "Rotation" in self._settings and self.detected_.sum() < 2:
            notes.append("Nothing was rotated, since the fit has fewer than two detected components.")
        if not self.detected_.all():
            notes.append("A component that is not detected could arise from independent columns.")
        if (self.scale_ == 1).all() and not (self.n_components_ and self.detected_.all()):
            notes.append("If the columns have different units, set standardize=True.")
        return notes


def _without_codes(table: pd.DataFrame, wanted: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The table with NaN for values such as −9999, which would defeat clipping; and a list of those."""
    values = table.to_numpy()
    codes = coded_cells(values) if wanted else np.zeros((0, 0), dtype=bool)
    row, column = np.nonzero(codes) if codes.any() else np.zeros((2, 0), dtype=int)
    cleaned = table.mask(codes) if len(row) else table
    cells = {
        "time": table.index[row].to_flat_index(),
        "series": table.columns[column].to_flat_index(),
        "value": values[row, column],
    }
    return cleaned, pd.DataFrame(cells | {"expected": cleaned.iloc[:, column].mean().to_numpy()})


def _require(name: str, value: Any, kind: type, low: float, high: float, *keywords: str | None) -> None:
    is_keyword = isinstance(value, str | None) and value in keywords
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if not (is_keyword or (is_number and low <= float(value) <= high)):  # type: ignore[arg-type]
        number = f"{'an integer' if kind is Integral else 'a number'} from {low} to {high}"
        raise ValueError(f"{name} must be {' or '.join([number, *map(repr, keywords)])}, got {value!r}.")
