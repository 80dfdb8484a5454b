import numpy as np
import pandas as pd
import pytest
import torch
from scipy import linalg

import torchsparse_ts as ts

MATRIX = np.array([[-1.0, 0.6, 0], [0, -1.5, 0], [0, -0.7, -1]])
NOISE = np.array([[1, 0.8, 0], [0.8, 1, 0], [0, 0, 4]])
MEAN = np.array([5.0, -2, 0])


@pytest.fixture(scope="module")
def path():
    generator = torch.Generator().manual_seed(0)
    return ts.simulate.ornstein_uhlenbeck(
        MATRIX, 8000, 0.25, mean=MEAN, covariance=NOISE, generator=generator
    ).numpy()


def test_drift_mean_and_noise_are_recovered(path, solver):
    model = ts.OrnsteinUhlenbeck(solver=solver).fit(pd.DataFrame(path, columns=list("abc")), 0.25)
    np.testing.assert_array_equal(model.support_, MATRIX != 0)
    assert (np.abs(model.coef_ - MATRIX) <= 3 * model.stderr_).all()
    assert model.stderr_.max() < 0.1
    np.testing.assert_allclose(model.mean_, MEAN, atol=0.15)
    np.testing.assert_allclose(model.noise_covariance_, NOISE, rtol=0.06, atol=0.06)
    np.testing.assert_allclose(model.half_lives_, np.log(2) / -np.diagonal(model.coef_))
    assert ("b", "c") in model.edges().set_index(["source", "target"]).index
    assert (model.diagnostics().tests[["ljung_box_p", "uniform_p"]] > 1e-3).all(axis=None)


@pytest.mark.parametrize(("scheme", "end_share"), [("trapezoid", 0.5), ("euler", 0.0)])
def test_the_second_step_solves_its_estimating_equation(path, scheme, end_share):
    x = path[:, 0]  # slow enough for the plain rule
    model = ts.OrnsteinUhlenbeck(scheme=scheme).fit(x, 0.25)
    instruments = np.column_stack([x[:-1], np.ones(len(x) - 1)])
    slopes = instruments + end_share * np.column_stack([np.diff(x), np.zeros(len(x) - 1)])
    expected = np.linalg.solve(instruments.T @ slopes, instruments.T @ np.diff(x) / 0.25)
    np.testing.assert_allclose([model.coef_.item(), model.intercept_], expected)


def test_forecasts_follow_the_exact_transition_law(path):
    model = ts.OrnsteinUhlenbeck().fit(path, 0.25)
    flow, forecast = linalg.expm(model.coef_), model.forecast(4, n_paths=20_000).loc[8003]
    np.testing.assert_allclose(forecast["mean"], model.mean_ + flow @ (path[-1] - model.mean_), atol=3e-3)
    stationary = linalg.solve_continuous_lyapunov(model.coef_, -model.noise_covariance_)
    spread = np.sqrt(np.diagonal(stationary - flow @ stationary @ flow.T))
    np.testing.assert_allclose(forecast["upper"] - forecast["lower"], 3.92 * spread, rtol=0.04)
    expected = model.mean_ + (path[:-1] - model.mean_) @ linalg.expm(0.25 * model.coef_).T
    np.testing.assert_allclose(model.predict(path)[1:], expected, atol=3e-3)


def test_the_unit_of_time_only_rescales_the_fit(path):
    days = pd.DataFrame(path, pd.date_range("2000-01-01", periods=len(path), freq="6h"))
    model = ts.OrnsteinUhlenbeck().fit(days)
    np.testing.assert_allclose(model.coef_, ts.OrnsteinUhlenbeck().fit(path, 0.25).coef_)
    np.testing.assert_allclose(model.coef_, 86400 * ts.OrnsteinUhlenbeck().fit(days, 21600).coef_)
    np.testing.assert_allclose(model.coef_, ts.OrnsteinUhlenbeck().fit(days[::-1]).coef_)


def test_uneven_steps_come_from_the_index(rng, generator):
    steps = rng.exponential(0.1, 9999)
    x = pd.Series(
        ts.simulate.ornstein_uhlenbeck(-1.0, 10_000, steps, generator=generator), np.append(0, steps.cumsum())
    )
    model = ts.OrnsteinUhlenbeck().fit(x)
    assert model.coef_.item() == pytest.approx(-1, abs=0.13)
    assert model.noise_covariance_.item() == pytest.approx(1, abs=0.05)
    np.testing.assert_allclose(ts.OrnsteinUhlenbeck().fit(x.to_numpy(), steps).coef_, model.coef_)
    assert 0.92 < ts.backtest(model, x, train=9800, n_paths=200).table.loc[1, "coverage"] < 0.99


def test_a_long_absence_and_a_blank_are_gaps(path):
    x = pd.Series(path[:, 1], 0.25 * np.arange(len(path)))
    absent, blank = x.drop(x.index[1000:5000]), x.mask((x.index >= 250) & (x.index < 1250))
    first, second = (ts.OrnsteinUhlenbeck().fit(data) for data in (absent, blank))
    assert first.n_obs_ == second.n_obs_ == 3998
    np.testing.assert_allclose(first.coef_, second.coef_)
    assert first.predict(absent).isna().sum() == 2


def test_time_enters_as_a_covariate(generator, solver):
    x = ts.simulate.euler_maruyama(
        lambda x, t: np.sin(t) - x, 0.0, 10_000, 0.01, noise=0.2, substeps=1, generator=generator
    )

    def drift(y, theta):
        return theta[0] * y[:, 0] + theta[1] * torch.sin(y[:, 1]) + theta[2] * torch.cos(y[:, 1])

    time = 0.01 * np.arange(10_020)
    model = ts.Diffusion(drift, np.zeros(3), solver=solver).fit(x, time[:10_000], 0.01)
    np.testing.assert_allclose(model.coef_, [-1, 1, 0], atol=0.12)
    assert model.forecast(20, exog=time[10_000:], n_paths=100).shape == (20, 3)


def test_a_covariate_that_jumps_at_every_row_is_held_over_the_step(rng):
    push, x = rng.normal(size=4000), np.zeros(4000)
    for t in range(1, len(x)):
        x[t] = x[t - 1] + 0.05 * (2 * push[t - 1] - x[t - 1]) + 0.05 * rng.normal()
    assert ts.Diffusion().fit(x, push, 0.05).exog_coef_.item() == pytest.approx(2, abs=0.1)


@pytest.mark.filterwarnings("error:Consecutive rows")
@pytest.mark.parametrize("season", [[3, -3], [6, -4, 1, -3]])
def test_a_season_that_turns_at_every_row_is_forecast_and_saved(season, tmp_path):
    level = ts.simulate.ornstein_uhlenbeck(
        np.array([[-0.1]]), 200, 1.0, generator=torch.Generator().manual_seed(0)
    ).numpy()[:200, 0]
    x = level + np.resize(season, 200)
    model = ts.OrnsteinUhlenbeck().fit(x)
    forecast = model.forecast(4)
    best = level[-1] * np.exp(-0.1 * np.arange(1, 5)) + np.resize(season, 4)
    np.testing.assert_allclose(forecast["mean"], best, atol=1)

    model.save(tmp_path / "model")
    pd.testing.assert_frame_equal(ts.load(tmp_path / "model").forecast(4), forecast)


def test_a_double_well_and_its_noise_are_recovered(generator, rng):
    x = ts.simulate.euler_maruyama(
        lambda x, _: x - x**3,
        1.0,
        20_000,
        0.04,
        noise=lambda x, _: (0.5 + 0.25 * x**2).sqrt(),
        substeps=3,
        generator=generator,
    )
    model = ts.Diffusion(
        basis=ts.Polynomial(5), variance=lambda y, h: h[0] + h[1] * y[:, 1], h_init=[1.0, 0.0]
    )
    model.fit(x, rng.normal(size=(20_000, 5)), 0.04)
    np.testing.assert_allclose(model.coef_, [1, 0, -1, 0, 0], atol=0.2)
    np.testing.assert_allclose(model.h_, [0.5, 0.25], atol=0.04)
    assert not model.exog_coef_.any()


def test_an_explosive_path_says_so(generator):
    x = ts.simulate.ornstein_uhlenbeck(0.3, 200, 0.1, start=5.0, generator=generator)
    with pytest.warns(ts.NonStationaryWarning):
        model = ts.OrnsteinUhlenbeck().fit(x, 0.1)
    assert np.isnan(model.mean_).all()
    assert np.isinf(model.half_lives_).all()


def test_a_constant_series_changes_nothing_else(path):
    model = ts.OrnsteinUhlenbeck().fit(np.column_stack([path, np.full(len(path), 7.0)]), 0.25)
    np.testing.assert_allclose(model.coef_[:3, :3], ts.OrnsteinUhlenbeck().fit(path, 0.25).coef_)
    assert model.mean_[3] == 7
    np.testing.assert_allclose(model.forecast(2).xs(3, level="series"), 7)


@pytest.mark.parametrize(
    ("dt", "cause"), [(0, "positive"), ([1, 2], "one between"), ("1D", "must be a number")]
)
def test_a_bad_step_is_named(path, dt, cause):
    with pytest.raises(ValueError, match=cause):
        ts.OrnsteinUhlenbeck().fit(path, dt)


def test_treasury_yields_fit_as_pandas_reads_them(outside_data):
    yields = outside_data("treasury_yields_daily.csv")
    model = ts.OrnsteinUhlenbeck().fit(yields)
    assert model.summary().facts["Rows lost to gaps"].endswith("most in '2m'")
    assert model.forecast(2).index.levels[0].day_of_week.max() < 5


@pytest.mark.parametrize("basis", [None, ts.Polynomial(1)])
def test_coarse_steps_give_the_exact_likelihoods_rate_and_error(generator, basis):
    x = ts.simulate.ornstein_uhlenbeck(-2.0, 5000, 1.0, generator=generator).numpy()
    model = ts.Diffusion(basis=basis, variance="constant").fit(x, dt=1)
    kept = np.polyfit(x[:-1], x[1:], 1)[0]
    assert model.coef_.item() == pytest.approx(np.log(kept), rel=1e-4)
    assert model.stderr_.item() == pytest.approx(np.sqrt((1 - kept**2) / 5000) / kept, rel=0.1)
    assert np.ptp(model.conf_int(terms=[0])) == pytest.approx(3.92 * model.stderr_.item(), rel=0.01)
    assert model.noise_covariance_.item() == pytest.approx(-2 * np.log(kept) * x.var(), rel=0.01)
    np.testing.assert_allclose(
        model.predict(x)[1:], np.polyval(np.polyfit(x[:-1], x[1:], 1), x[:-1]), atol=0.01
    )


def test_independent_rows_have_no_measurable_rate(rng):
    with pytest.warns(UserWarning, match="all but independent"):
        ts.OrnsteinUhlenbeck().fit(np.diff(rng.normal(size=500)))


def test_a_product_of_parameters_is_found_from_a_poor_start(path):
    model = ts.Diffusion(lambda y, theta: theta[0] * (theta[1] - y[:, 0]), [1.0, 0.0]).fit(
        path[:, 1] + 12, dt=0.25
    )
    np.testing.assert_allclose(model.coef_, [1.5, 10], atol=0.15)


def test_an_array_takes_the_fitted_step(path):
    x = pd.Series(path[:, 1], 0.25 * np.arange(len(path)))
    model = ts.OrnsteinUhlenbeck().fit(x)
    np.testing.assert_allclose(model.predict(x.to_numpy()), model.predict(x))
    np.testing.assert_allclose(model.forecast(2, history=x.to_numpy()), model.forecast(2))
