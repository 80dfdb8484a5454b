"""Many runs in one batch get the forecasts that each would get alone."""

import numpy as np
import pandas as pd
import pytest

import torchsparse_ts as ts
from experiments.two_step.background import filtered


def panels(rng, lengths):
    runs = [pd.DataFrame(20 + filtered([0.7], (length, 2), rng), columns=["a", "b"]) for length in lengths]
    runs[1].iloc[-1, 0] = np.nan
    runs[2].iloc[[-2, -4], 1] = np.nan
    return runs


@pytest.mark.parametrize("combine", [False, True])
def test_runs_of_unequal_lengths_and_with_late_gaps(combine, rng):
    runs = panels(rng, [300, 40, 90, 5])
    model = ts.Autoregression(2).fit(runs)
    together = model.forecast(4, combine=combine)
    for number, run in enumerate(runs):
        alone = model.forecast(4, combine=combine, history=run, random_state=1)
        np.testing.assert_allclose(together.loc[number, "mean"], alone["mean"])
        np.testing.assert_allclose(
            together.loc[number, ["lower", "upper"]], alone[["lower", "upper"]], atol=0.6
        )


def test_each_run_has_its_own_covariates_and_level(rng):
    exog = [pd.Series(rng.normal(size=63), name="z") for _ in range(6)]
    runs = [10 * number + 3 * own.iloc[:60] + 0.1 * rng.normal(size=60) for number, own in enumerate(exog)]
    model = ts.Autoregression(1).fit(runs, [own.iloc[:60] for own in exog])
    found = model.forecast(3, exog=[own.iloc[60:] for own in exog])["mean"]
    expected = np.concatenate([10 * number + 3 * own.iloc[60:] for number, own in enumerate(exog)])
    np.testing.assert_allclose(found, expected, atol=0.2)


def test_each_run_has_its_own_present_noise(rng):
    sizes = np.ones((2, 600))
    sizes[0, 300:] = sizes[1, :300] = 5
    forecast = ts.Autoregression(1).fit((sizes * rng.normal(size=(2, 600)))[..., None]).forecast(1)
    loud, quiet = forecast["upper"] - forecast["lower"]
    assert loud > 3 * quiet


def test_diffusions_keep_each_runs_step(generator):
    steps = [0.1, 0.4]
    runs = [pd.Series(ts.simulate.ornstein_uhlenbeck(-1.0, 500, step, generator=generator)) for step in steps]
    for run in runs:
        run.iloc[-1] = 2.0
    model = ts.OrnsteinUhlenbeck().fit(runs, steps)
    expected = model.mean_ + (2 - model.mean_) * np.exp(model.coef_.item() * np.array(steps))
    np.testing.assert_allclose(model.forecast(1)["mean"], expected, atol=0.01)


def test_a_forecast_from_a_closed_day_starts_from_the_last_open_one(rng):
    days = pd.date_range("2024-01-01", periods=7 * 60)
    sales = pd.Series(200 + 20 * filtered([0.6], (len(days),), rng), days).where(days.day_of_week < 6, 0.0)
    model = ts.Autoregression(1).fit(sales)
    expected = model.intercept_ + model.coef_[0] * sales.iloc[-2]
    assert model.forecast(1, combine=False)["mean"].item() == pytest.approx(expected)
