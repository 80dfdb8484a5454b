"""Scenarios and nowcasts, against the exact conditional law of a Gaussian VAR."""

import numpy as np
import pandas as pd
import pytest

import torchsparse_ts as ts

A = np.array([[0.9, 0.0], [0.0, 0.9]])
LINKED = np.array([[0.7, 0.0], [0.5, 0.4]])
NOISE = np.array([[1.0, 0.9], [0.9, 1.0]])


def simulated(matrix, rng, n=1500):
    x = rng.multivariate_normal([0, 0], NOISE, n)
    for now in range(1, n):
        x[now] += matrix @ x[now - 1]
    return pd.DataFrame(x, pd.date_range("2020", periods=n), ["a", "b"])


def exact(matrix, last, known):
    """The mean and standard deviation (steps, 2) after the row `last`, given the cells that are not NaN."""
    steps = len(known)
    power = np.linalg.matrix_power
    response = np.block(
        [[power(matrix, max(i - j, 0)) * (i >= j) for j in range(steps)] for i in range(steps)]
    )
    covariance = response @ np.kron(np.eye(steps), NOISE) @ response.T
    mean = np.concatenate([power(matrix, step + 1) @ last for step in range(steps)])
    seen = ~np.isnan(known.ravel())
    gain = np.linalg.solve(covariance[seen][:, seen], covariance[seen])
    variance = (covariance - covariance[:, seen] @ gain).diagonal().clip(0)
    return (mean + (known.ravel() - mean)[seen] @ gain).reshape(-1, 2), np.sqrt(variance).reshape(-1, 2)


@pytest.mark.parametrize("combine", [True, False])
def test_a_scenario_has_the_exact_conditional_law(combine, rng):
    gaps, ratios = [], []
    for _ in range(20):
        x = simulated(LINKED, rng)
        model = ts.Autoregression(1).fit(x)
        known = np.full((4, 2), np.nan)
        known[:2, 0] = x["a"].iloc[-1] * np.array([0.7, 0.49]) + np.array([2.0, 3.0])
        given = pd.DataFrame({"a": known[:2, 0]}, pd.date_range(x.index[-1], periods=3)[1:])
        paths = model.forecast_paths(4, given=given, combine=combine)
        found = model.forecast(4, given=given, combine=combine)["mean"].to_numpy().reshape(4, 2)
        mean, spread = exact(LINKED, x.iloc[-1], known)
        free = np.isnan(known)
        assert (paths.to_numpy()[~free.ravel()] == known[~free, None]).all()
        np.testing.assert_array_equal(found[~free], known[~free])
        gaps.append(found[free] - mean[free])
        ratios.append(paths.std(axis=1).to_numpy()[free.ravel()] / spread[free])
    # The scenario moves these cells by 1.5 to 3.
    assert np.abs(np.mean(gaps, 0)).max() < 0.25
    np.testing.assert_allclose(np.mean(ratios, 0), 1, atol=0.3 if combine else 0.1)


def test_a_late_series_follows_the_others_last_shocks(rng):
    gaps, ratios = [], []
    for _ in range(8):
        x = simulated(A, rng)
        for now in range(-3, 0):
            x.iloc[now] = A @ x.iloc[now - 1] + 1.5
        x.iloc[-3:, 1] = np.nan
        mean, spread = exact(A, x.iloc[-4], np.vstack([x.iloc[-3:], [np.nan, np.nan]]))
        found = ts.Autoregression(1).fit(x).forecast(1, 0.8).iloc[1]
        gaps.append(found["mean"] - mean[-1, 1])
        ratios.append((found["upper"] - found["lower"]) / 2.56 / spread[-1, 1])
    # To ignore those shocks would miss by 3.3.
    assert abs(np.mean(gaps)) < 0.35
    assert np.mean(ratios) == pytest.approx(1, abs=0.2)


def test_given_as_users_write_it(rng):
    x = simulated(LINKED, rng, 200)
    model = ts.Autoregression(1).fit(x)
    day = x.index[-1] + pd.Timedelta(days=2)
    expected = model.forecast(3, given=pd.DataFrame({"b": [4.0]}, [day]))
    for given in (
        {"b": [np.nan, 4]},
        {"b": {str(day.date()): 4}},
        pd.Series([4], [day], name="b"),
        np.array([[np.nan, np.nan], [np.nan, 4]]),
    ):
        pd.testing.assert_frame_equal(model.forecast(3, given=given), expected)
    pd.testing.assert_frame_equal(model.forecast(3, given={"a": [np.nan]}), model.forecast(3))
    for given, cause in [
        ({"c": [1]}, "given has 'c', but the series are"),
        ({"a": [1, 2, 3, 4]}, "4 rows, but the forecast has 3 steps"),
        (x.tail(1), "pass earlier rows as history"),
        (np.ones(2), "a column for each of the 2 series"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.forecast(3, given=given)


@pytest.mark.parametrize("combine", [True, False])
def test_counts_stay_counts_and_each_run_has_its_own_scenario(combine, rng):
    runs = {name: pd.DataFrame(rng.poisson(4 * rng.gamma(3, 1 / 3, (150, 1)), (150, 2))) for name in "xy"}
    given = {"x": pd.DataFrame({0: [14]}), "y": pd.DataFrame({0: [0]})}
    paths = ts.INAR(1).fit(runs).forecast_paths(1, given=given, combine=combine)
    assert ((paths >= 0) & (paths % 1 == 0)).all(axis=None)
    assert paths.iloc[1].mean() > paths.iloc[3].mean() + 3


def test_a_diffusion_is_pinned_as_a_bridge(generator):
    path = ts.simulate.ornstein_uhlenbeck(-0.01, 2000, 1.0, generator=generator)
    end = float(path[-1]) + 4
    found = ts.OrnsteinUhlenbeck().fit(path).forecast(4, given=[np.nan, np.nan, np.nan, end])
    np.testing.assert_allclose(found["mean"], end + np.arange(-3, 1), atol=0.2)
    assert (found["upper"] - found["lower"]).iloc[1] == pytest.approx(3.92, rel=0.1)


def test_a_closed_day_is_no_news(rng):
    days = pd.date_range("2020-01-01", periods=300)
    sales = pd.DataFrame(rng.poisson(50 * rng.gamma(20, 0.05, (300, 1)), (300, 2)), days)
    model = ts.Autoregression(7).fit(sales.mul(days.day_of_week != 6, axis=0))
    pd.testing.assert_frame_equal(model.forecast(8, given={0: {"2020-11-01": 0}}), model.forecast(8))
    with pytest.raises(ValueError, match="always closed"):
        model.forecast(8, given={0: {"2020-11-01": 50}})


def test_an_extreme_scenario_leaves_other_counts_some_noise(rng):
    counts = rng.poisson(rng.gamma(4, 0.25, (400, 1)) * [50, 20, 1])
    others = ts.INAR(2).fit(counts).forecast(1, given={0: [0]})[1:]
    assert (others["mean"] > 0).all()
    assert (others["upper"] > 0).all()
