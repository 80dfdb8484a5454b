"""Several independent runs of one process."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter

import torchsparse_ts as ts


@pytest.fixture
def runs(rng):
    """Of unequal lengths, and each far from where the last ended."""
    shocks = [rng.normal(size=(n, 2)) + 8 * (np.arange(n) == 0)[:, None] for n in (30, 45, 20, 3, 60, 41)]
    return [pd.DataFrame(lfilter([1], [1, -0.6], part, axis=0), columns=["a", "b"]) for part in shocks]


def test_no_lag_crosses_a_run(runs):
    model = ts.Autoregression(2, variance="constant", outliers=None).fit(runs)
    pairs = pd.concat([pd.concat([run["a"].shift(1), run["a"]], axis=1)[2:] for run in runs]).to_numpy()
    np.testing.assert_allclose([model.coef_[0, 0, 0], model.intercept_[0]], np.polyfit(*pairs.T, 1))
    assert model.n_obs_.tolist() == [len(pairs)] * 2
    assert model.summary().facts["Runs"] == "6"
    assert "Rows lost to gaps" not in model.summary().facts


@pytest.mark.parametrize("model", [ts.Autoregression(1), ts.INAR(1), ts.OrnsteinUhlenbeck(), ts.Diffusion()])
def test_every_form_gives_one_fit_and_gets_its_own_form_back(model, generator):
    cube = ts.simulate.inar([[[0.6, 0], [0.3, 0.4]]], 2.0, 40, batch=(12,), generator=generator)
    frames = [pd.DataFrame(run) for run in cube.numpy()]
    long = pd.concat(frames, keys=range(12)).sample(frac=1, random_state=0).sort_index(level=1)
    coef, means = model.fit(cube).coef_, model.predict(cube)
    assert np.isnan(means).any((0, 2)).tolist() == [True] + [False] * 39
    for form in (cube.numpy(), list(cube), frames, dict(enumerate(frames)), long):
        np.testing.assert_allclose(model.fit(form).coef_, coef)
    np.testing.assert_allclose(model.predict(frames)[5], means[5])
    assert model.predict(long).index.equals(long.index)
    np.testing.assert_allclose(model.predict(long).sort_index(), means.reshape(-1, 2))


def test_results_keep_the_labels_of_runs(runs):
    names = list("uvwxyz")
    table = pd.concat(runs, keys=names, names=["unit", "day"])
    model = ts.Autoregression(2).fit(table)
    pd.testing.assert_frame_equal(model.residuals(), (table - model.predict(table)).query("day >= 2"))
    forecast = model.forecast(2, n_paths=20)
    assert forecast.index.get_level_values("unit").unique().tolist() == names
    pd.testing.assert_series_equal(
        forecast.loc["v", "mean"], model.forecast(2, history=table.loc["v"], n_paths=20)["mean"]
    )
    assert model.simulate(3).loc["w"].index.tolist() == [20, 21, 22]
    assert len(model.diagnostics().tests) == 2


def test_each_run_has_its_covariates_and_a_season_follows_the_calendar(rng):
    days = [pd.date_range(start, periods=90) for start in ("2020-01-01", "2020-06-04", "2021-02-06")]
    exog = [pd.Series(rng.normal(size=90), index, name="z") for index in days]
    runs = [2 * z + 3 * (z.index.day_of_week == 0) + 0.1 * rng.normal(size=90) for z in exog]
    model = ts.Autoregression(1, deterministic=7).fit(runs, exog)
    assert model.residuals().std() < 0.12
    assert model.forecast(1, exog=[[0.0], [0.0], [1.0]])["mean"].round().tolist() == [0, 0, 2]
    with pytest.raises(ValueError, match="each of the 3 runs"):
        model.fit(runs, exog[:2])


def test_a_diffusion_takes_no_step_between_runs(generator):
    paths = ts.simulate.ornstein_uhlenbeck([[-1.0]], 40, 0.1, start=4.0, batch=(30,), generator=generator)
    for dt in (0.1, [np.full(39, 0.1)] * 30, torch.full((30, 39), 0.1)):
        assert ts.OrnsteinUhlenbeck().fit(paths, dt).coef_.item() == pytest.approx(-1, abs=0.1)
    with pytest.raises(ValueError, match="several runs, a series model takes a list"):
        ts.OrnsteinUhlenbeck().fit(pd.concat(map(pd.DataFrame, paths.numpy())), 0.1)


def test_stacked_units_with_their_time_as_a_column_are_refused(runs):
    stacked = pd.concat(run.assign(year=1990 + run.index) for run in runs).reset_index(drop=True)
    with pytest.raises(ValueError, match=r"'year' of x looks like a time that starts over"):
        ts.Autoregression(1).fit(stacked)


def test_a_list_of_rows_is_still_one_panel(runs):
    values = runs[4].to_numpy()
    np.testing.assert_array_equal(*(ts.Autoregression(1).fit(x).coef_ for x in (values, values.tolist())))


def test_each_run_keeps_its_own_step(generator):
    steps = [0.01, 0.5]
    runs = [ts.simulate.ornstein_uhlenbeck([[-0.5]], 4000, dt, generator=generator).numpy() for dt in steps]
    runs[0] = np.vstack([runs[0][:-1], [[2.0]]])
    runs[1] = np.vstack([runs[1][:2000], [[2.0]]])
    model = ts.OrnsteinUhlenbeck(deterministic=None).fit(runs, dt=steps)
    assert model.n_obs_ == 3999 + 2000
    np.testing.assert_allclose(model.forecast(1)["mean"], 2 * np.exp(-0.5 * np.array(steps)), atol=0.1)
    np.testing.assert_array_equal(model.predict(runs[1]), model.predict(runs, dt=steps)[1])
    with pytest.raises(ValueError, match="runs have different steps"):
        model.predict(runs[1][5:])


def test_a_run_that_lacks_a_series_is_forecast_from_the_others(rng):
    runs = rng.normal(size=(8, 50, 2)) + np.array([0, 10])
    runs[2, :, 1] = np.nan
    means = ts.Autoregression(1).fit(runs).forecast(1)["mean"].to_numpy().reshape(8, 2)
    np.testing.assert_allclose(means, np.tile([0, 10], (8, 1)), atol=0.6)
