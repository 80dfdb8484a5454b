"""Estimate the effects of holidays, by a regression with autoregressive errors for each series.

Cochrane and Orcutt's iteration fits the errors' autoregression, filters the series and the holidays'
indicators by it, and regresses again. That regression is an adaptive ridge (Frommlet and Nuel, 2016), which
drops the terms that noise could explain and hardly shrinks the large ones.
"""

import numpy as np
import torch
from scipy import sparse

from torchsparse_ts.blocks.holidays import NEIGHBOURS, Holidays, indicators
from torchsparse_ts.core.calendar import HOURS, WEEK
from torchsparse_ts.core.run import held

ROUNDS, RIDGE_STEPS = 3, 25
LEAST_T = 3.0  # The ridge keeps a term with a greater t. Of a hundred idle terms, a quarter of one has that.
NEGLIGIBLE = 1e-6  # of the noise, below which a shrinking coefficient is zero


def holiday_effects(
    days: dict[str, np.ndarray],
    values: np.ndarray,
    exog: np.ndarray,
    hours: np.ndarray,
    age: np.ndarray,
    lags: list[int],
) -> Holidays:
    """The effects of the named `days` on `values` (T, series), beside the covariates `exog` (T, q).

    The errors depend on these `lags`. The rows are at `hours`, and `age` counts them since their run began. A
    series that is never negative gets ratios. With zeros, it is first raised by its least positive value.
    """
    least = np.where(values > 0, values, np.inf).min(0)
    is_ratio = ~(values < 0).any(0) & np.isfinite(least)
    shift = np.where(is_ratio & (values == 0).any(0), least, 0.0)
    scaled = np.log(values + shift, out=values.copy(), where=is_ratio)

    marks = indicators(days, hours)
    is_holiday = marks @ np.tile(NEIGHBOURS == 0, len(days)) > 0
    slot = hours % (WEEK * HOURS)
    profile, slack = _weekly_profile(np.where(is_holiday[:, None], np.nan, scaled), slot)
    spread = np.nanstd(exog, 0)
    controls = (exog - np.nanmean(exog, 0)) / np.where(spread > 0, spread, 1.0)
    fits = [
        _regression(own, marks, own_slack, controls, age, lags)
        for own, own_slack in zip((scaled - profile[slot]).T, slack[slot].T, strict=True)
    ]
    coef, doubt = (np.stack(part, -1) for part in zip(*fits, strict=True))
    return Holidays(days, coef, slack, is_ratio, shift, doubt)


def _weekly_profile(values: np.ndarray, slot: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each series' mean in each hour of the week, and how far that of the quietest day lies from it."""
    sums, counts = np.zeros((2, WEEK * HOURS, values.shape[1]))
    np.add.at(sums, slot, np.nan_to_num(values))
    np.add.at(counts, slot, ~np.isnan(values))
    profile = torch.from_numpy(sums) / torch.from_numpy(counts)
    by_day = profile.view(WEEK, HOURS, -1)
    quietest = by_day.nanmean(1, keepdim=True).nan_to_num(torch.inf).argmin(0, keepdim=True)
    slack = by_day.take_along_dim(quietest, 0) - by_day
    return profile.numpy(), slack.flatten(0, 1).nan_to_num(0.0).numpy()


def _regression(
    series: np.ndarray,
    marks: sparse.csr_array,
    slack: np.ndarray,
    controls: np.ndarray,
    age: np.ndarray,
    lags: list[int],
) -> tuple[np.ndarray, float]:
    """One series' coefficients (2, terms) on the `marks` and on those times the `slack`; and their doubt.

    The `controls` keep a heat wave or a promotion from being credited to a holiday.
    """
    columns = sparse.hstack([marks, marks * slack[:, None], controls], format="csr")
    of_holidays = slice(2 * marks.shape[1])
    coef = np.zeros(columns.shape[1])
    rows = np.flatnonzero(~np.isnan(series) & (age >= max(lags)))
    if len(rows) <= 2 * len(lags):
        return coef[of_holidays].reshape(2, -1), 0.0
    for _ in range(ROUNDS):
        effects = columns @ coef
        errors = held(torch.from_numpy(series - effects)[:, None]).numpy()[:, 0]
        earlier = np.column_stack([errors[rows - lag] for lag in lags])
        slopes = np.linalg.lstsq(earlier - earlier.mean(0), errors[rows])[0]
        bands = sparse.diags_array(
            [1.0, *-slopes], offsets=[0, *(-lag for lag in lags)], shape=(len(age),) * 2
        )
        whitening = bands.tocsr()[rows]
        shocks = whitening @ errors
        mean, noise = shocks.mean(), shocks.std()
        if not noise > 0:
            return coef[of_holidays].reshape(2, -1), 0.0
        # Where both would do, the ridge settles on the slack if the weekly cycle exceeds the noise.
        unit = np.repeat([noise, 1.0, noise], [marks.shape[1], marks.shape[1], controls.shape[1]])
        filtered = whitening @ columns * (unit / noise)
        coef = unit * _adaptive_ridge(filtered.tocsc(), (shocks + whitening @ effects - mean) / noise)

    # What the shocks of the affected days have beyond those of others is the effects' own variation.
    shocks = shocks + whitening @ (effects - columns @ coef) - mean
    effects = (columns[:, of_holidays] @ coef[of_holidays])[rows]
    is_affected = effects != 0
    freedom = is_affected.sum() - np.count_nonzero(coef[of_holidays])
    if freedom <= 0 or is_affected.all():
        return coef[of_holidays].reshape(2, -1), 0.0
    excess = np.square(shocks[is_affected]).sum() / freedom - shocks[~is_affected].var()
    return coef[of_holidays].reshape(2, -1), np.sqrt(max(excess, 0) / np.square(effects[is_affected]).mean())


def _adaptive_ridge(columns: sparse.csc_array, response: np.ndarray) -> np.ndarray:
    """A ridge regression with noise of size 1, whose penalties are inverse to the coefficients' squares."""
    gram = (columns.T @ columns).toarray()
    cross = columns.T @ response
    coef = np.full(len(cross), np.abs(response).max())
    for _ in range(RIDGE_STEPS):
        coef[np.abs(coef) < NEGLIGIBLE] = 0.0
        used = np.flatnonzero(coef)
        penalty = np.diag((LEAST_T / 2 / coef[used]) ** 2)
        coef[used] = np.linalg.solve(gram[np.ix_(used, used)] + penalty, cross[used])
    return coef
