"""Hours in which no event can happen."""

import numpy as np
import pandas as pd
import pytest

import torchsparse_ts as ts
from experiments.two_step import events

MONDAY = pd.Timestamp("2024-01-01")


def dated(days):
    return MONDAY + pd.to_timedelta(days, unit="D")


def closures(model):
    return model.background_.query("kind == 'closure'")


@pytest.fixture(scope="module")
def days():
    return events.working(np.random.default_rng(0), rate=60)


@pytest.fixture(scope="module", params=[False, True], ids=["excitation", "signed"])
def model(request, days):
    return ts.Hawkes("2h", signed=request.param).fit(dated(days), start=MONDAY, end=dated(84))


def test_nights_and_weekends_are_found_and_do_not_bias_the_ratio(model):
    assert model.background_["period"].tolist() == [1, 7]
    np.testing.assert_allclose(model.background_["size"], [16 / 24, 64 / 24], atol=0.01)
    assert (
        model.background_["time"].dt.round("30min").tolist()
        == dated([17 / 24, 4 + 17 / 24]).round("s").tolist()
    )
    row = model.summary().table.loc["branching ratio"]
    assert abs(row["estimate"] - 0.5) < 3 * row["stderr"] < 0.12


def test_the_score_integrates_the_intensity_which_is_nothing_while_closed(model, days):
    grid = np.arange(3.5, 8, 1e-5)
    rates, inside = model.intensity(dated(grid)).to_numpy(), days[(days >= 3.5) & (days < 8)]
    expected = np.log(model.intensity(dated(inside))).mean() - 1e-5 * rates.sum() / len(inside)
    assert model.score(dated(days), start=dated(3.5), end=dated(8)) == pytest.approx(expected, abs=2e-3)
    assert np.mean(rates[~events.is_working(grid)] > 0.1) < 0.005
    assert model.diagnostics().tests["uniform_p"].item() > 0.01


def test_paths_keep_the_hours_and_the_rate(model, days):
    path = (model.simulate("84D", random_state=0)["time"] - MONDAY) / pd.Timedelta("1D")
    assert events.is_working(path).mean() > 0.995
    assert len(path) == pytest.approx(len(days), rel=0.15)


def test_times_as_numbers_in_any_unit(days):
    model = ts.Hawkes(7200).fit(86_400 * days + 1.7e9)
    assert closures(model)["period"].tolist() == [86_400, 604_800]
    assert model.branching_matrix_.item() == pytest.approx(0.5, abs=0.1)


def test_weekends_of_times_rounded_to_days(rng):
    days = events.working(rng, lambda t: t % 7 < 5, rate=2, delay=2, end=1400).astype(int)
    model = ts.Hawkes("10D").fit(dated(days))
    assert closures(model)[["period", "size"]].to_numpy().tolist() == [[7, 2]]
    assert model.n_obs_ == len(days)
    expected, path = model.forecast(14, dt="1D")["mean"], model.simulate("70D", random_state=0)["time"]
    np.testing.assert_array_equal(expected == 0, expected.index.day_of_week >= 5)
    assert set(path.dt.day_of_week) == set(range(5))
    assert (path == path.dt.normalize()).all()


def unrelated(rng, is_open=events.is_working, end=140):
    """Two Poisson marks."""
    days = events.thinned(lambda t: 300 * is_open(t), 300, end, rng)
    return days, rng.integers(0, 2, len(days))


@pytest.mark.parametrize("deterministic", ["auto", ["trend"]])
def test_holidays_are_no_excitation(deterministic, rng):
    days, marks = unrelated(rng, events.is_trading)
    model = ts.Hawkes("1h", deterministic=deterministic).fit(dated(days), marks)
    found = model.background_.query("kind == 'holiday'")
    assert found["time"].dt.normalize().tolist() == dated(events.HOLIDAYS).tolist()
    np.testing.assert_allclose(found["size"], 1 / 3, atol=0.03)
    assert model.edges().empty


@pytest.mark.parametrize("seed", range(3))
def test_calm_months_between_bursts_are_no_holidays(seed):
    rng = np.random.default_rng(seed)
    days = events.working(rng, lambda t: t % 7 < 5, rate=0.03, delay=10, end=6000, ratio=1.2).astype(int)
    model = ts.Hawkes("60D").fit(dated(days))
    assert model.background_["kind"].tolist() == ["closure"]
    # Two sevenths of the children would fall on weekends, so the process is stationary.
    assert model.spectral_radius_ == pytest.approx(1.2 * 5 / 7, abs=0.1)


def test_a_rate_that_varies_within_the_opening_hours(rng):
    found = events.trading(rng)
    assert found["converged"]
    assert found["ratio"] == pytest.approx(0.5, abs=0.1)


def test_stray_events_have_a_rate_of_their_own(rng):
    days, strays = unrelated(rng)[0], rng.uniform(0, 140, 20)
    model = ts.Hawkes("1h").fit(dated(np.append(days, strays)), start=MONDAY, end=dated(140))
    assert model.background_["period"].tolist() == [1, 7]
    assert model.baseline_.item() == pytest.approx(300, rel=0.05)
    assert model.intensity(dated([5.5])).item() == pytest.approx(
        (~events.is_working(strays)).sum() / 106.7, rel=0.2
    )
    assert "came while closed" in model.summary().facts["Events"]


def test_a_realisation_for_each_day_in_hours(rng):
    days = unrelated(rng)[0]
    model = ts.Hawkes(1).fit(
        [24 * (days[days // 1 == day] % 1) for day in range(140) if day % 7 < 5], start=0, end=24
    )
    assert model.background_[["period", "size"]].round().to_numpy().tolist() == [[24, 16]]


def test_utc_across_summer_time_and_unknown_times_of_day_are_refused(rng):
    days = unrelated(rng)[0]
    with pytest.raises(ValueError, match="opening hours move"):
        ts.Hawkes("1h").fit(dated(days).tz_localize("America/New_York").tz_convert("UTC"))
    with pytest.raises(ValueError, match="one and the same time of day"):
        ts.Hawkes("2D").fit(dated(np.where(rng.random(len(days)) < 0.3, days // 1, days)))


def test_a_few_whole_years_are_rounded_times_and_no_closure(rng):
    model = ts.Hawkes("1100D").fit(pd.to_datetime(rng.integers(2000, 2020, 3000).astype(str)))
    assert model.background_.empty
    assert model.baseline_.item() == pytest.approx(150 / 365, rel=0.02)


def test_one_huge_burst_closes_nothing(rng):
    days = np.append(rng.uniform(0, 200, 200), rng.uniform(100.4, 100.5, 30_000))
    assert closures(ts.Hawkes(0.01, deterministic=[]).fit(days)).empty


def test_whole_seconds_are_no_closure(rng):
    assert ts.Hawkes(70_000).fit(rng.integers(0, 3 * 10**6, 40_000).astype(float)).background_.empty


def test_quiet_hours_and_unobserved_ones_are_not_closed(rng):
    quiet = events.thinned(lambda t: 25 * (1 + 0.8 * np.sin(2 * np.pi * t)), 45, 60, rng)
    assert closures(ts.Hawkes("1h").fit(dated(quiet))).empty
    starts = np.arange(30) + 0.25
    watched = [dated(start + rng.uniform(0, 0.5, 50)) for start in starts]
    model = ts.Hawkes("1h").fit(watched, start=list(dated(starts)), end=list(dated(starts + 0.5)))
    assert closures(model).empty
