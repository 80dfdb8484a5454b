import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate

import torchsparse_ts as ts
from torchsparse_ts.blocks.events.bins import Events, collapse

BRANCHING = np.array([[0.4, 0.0], [0.5, 0.0]])


@pytest.fixture(scope="module")
def times():
    return ts.simulate.hawkes(0.5, 0.6, 2000.0, generator=torch.Generator().manual_seed(0))[0].numpy()


@pytest.fixture(scope="module")
def marked():
    times, marks = ts.simulate.hawkes(
        [0.3, 0.1], BRANCHING, 3000.0, generator=torch.Generator().manual_seed(0)
    )
    return times.numpy(), np.array(["first", "second"])[marks]


@pytest.mark.parametrize("merge", [False, True])
def test_collapsed_rows_are_the_bins_written_out(rng, merge):
    bins, marks, edges = np.sort(rng.integers(0, 200, 90)), rng.integers(0, 2, 90), np.array([0, 1, 3, 8])
    counts, frequency = collapse(
        [Events(bins * 0.1, marks, 0.0 * marks, 2.0, 20.0)], 2, 0.1, edges, False, merge
    )
    lags = np.arange(20, 200)[:, None] - bins
    rows = [
        ((lags > low) & (lags <= high) & (marks == mark)).sum(1)
        for low, high in zip([-1, 0, 1, 3], edges, strict=True)
        for mark in (0, 1)
    ]
    found = counts.reshape(-1, 8).repeat(frequency.astype(int), 0)
    assert sorted(found.tolist()) == sorted(np.transpose(rows).tolist())
    assert merge or np.array_equal(found, np.transpose(rows))


def test_one_kernel_is_recovered(times, solver):
    model = ts.Hawkes(8, solver=solver).fit(times)
    assert model.branching_matrix_.item() == pytest.approx(0.6, abs=0.08)
    assert model.baseline_.item() == pytest.approx(0.5, abs=0.1)
    np.testing.assert_allclose(
        model.kernel([-1, 0, 0.7, 9])[:, 0, 0], [0, 0, 0.6 * np.exp(-0.75), 0], atol=0.1
    )
    assert (model.diagnostics().tests[["ljung_box_p", "uniform_p"]] > 0.01).all(axis=None)
    steps = model.kernels()
    assert steps["estimate"] @ (steps["end"] - steps["start"]) == pytest.approx(
        model.edges()["estimate"].item()
    )
    assert ((steps["lower"] < steps["estimate"]) & (steps["estimate"] < steps["upper"])).all()


def test_the_unit_origin_and_order_of_times_do_not_matter(times, rng):
    ratio = ts.Hawkes(8).fit(times).branching_matrix_
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(times, unit="h")
    for max_lag, same in [
        (8 * 3600, 3600 * times + 1.7e9),
        (8, rng.permutation(times)),
        ("8h", dates),
        ("8h", dates.astype(str)),
    ]:
        np.testing.assert_allclose(ts.Hawkes(max_lag).fit(same).branching_matrix_, ratio, rtol=1e-3)


def test_a_network_is_named_by_its_marks(marked, solver):
    model = ts.Hawkes(8, solver=solver).fit(*marked)
    np.testing.assert_allclose(model.branching_matrix_, BRANCHING, atol=0.08)
    assert model.edges(fdr=0.05)[["source", "target"]].to_numpy().tolist() == [
        ["first", "first"],
        ["first", "second"],
    ]
    assert ("second", "first") in model.summary().table.index
    assert len(model.conf_int(method="paper")) == model.coef_.size + 2


def test_keep_adds_the_named_terms_and_no_others(rng):
    events = rng.uniform(0, 2000, 2000), rng.integers(2, size=2000)
    nothing, own = (ts.Hawkes(8, keep=keep).fit(*events) for keep in ([], "own"))
    assert not nothing.coef_.any()
    np.testing.assert_array_equal(own.branching_matrix_ > 0, np.eye(2))
    block = own.coef_[:, 0, 0].argmax()
    named = ts.Hawkes(8, keep=[own.terms_[2 * block]]).fit(*events)
    assert np.argwhere(named.support_[:, 0]).tolist() == [[block, 0]]


def test_the_score_is_the_log_likelihood(marked):
    times, marks = marked
    model = ts.Hawkes(8).fit(times, marks, end=2000)
    codes = (marks == "second").astype(int)

    def rate(t):
        return model.baseline_ + model.kernel(t - times)[np.arange(len(times)), :, codes].sum(0)

    held_out = np.flatnonzero((times >= 2000) & (times < 2030))
    grid = np.linspace(2000, 2030, 30_001)
    np.testing.assert_allclose(model.intensity(grid[::3000], times, marks), [rate(t) for t in grid[::3000]])
    exposure = integrate.trapezoid(model.intensity(grid, times, marks).sum(axis=1), grid)
    expected = (sum(np.log(rate(times[i])[codes[i]]) for i in held_out) - exposure) / len(held_out)
    assert model.score(times, marks, start=2000, end=2030) == pytest.approx(expected, rel=1e-3)


def test_bin_width_gives_the_inar_approximation(times):
    options = {"lam": 0.05, "threshold": 0.02, "variance": "mean"}
    hundredths = (100 * (times - times[0])).astype(int)
    times, counts = hundredths / 100, np.bincount(hundredths // 50)
    hawkes, inar = (
        ts.Hawkes(4, bin_width=0.5, **(options | {"lam": 0.1, "threshold": 0.04})),
        ts.INAR(8, **options),
    )
    np.testing.assert_allclose(0.5 * hawkes.fit(times).coef_.ravel(), inar.fit(np.pad(counts, (8, 0))).coef_)


def test_rounded_times_make_no_false_kernel(rng):
    days = pd.Timestamp("2000-01-01") + pd.to_timedelta(rng.integers(0, 4000, 3000), unit="D")
    model = ts.Hawkes("30D").fit(days)
    assert model.blocks_.tolist() == [0, 1, 3, 7, 15, 30]
    assert not model.coef_.any()
    assert model.baseline_.item() == pytest.approx(0.75, abs=0.01)
    assert model.edges().empty
    assert model.kernels().empty
    assert "share their time" in repr(model.summary())
    assert model.diagnostics().tests["uniform_p"].item() > 0.01


def test_an_event_excites_only_later_ones(rng):
    lone = rng.uniform(0, 2000, 1000)
    assert not ts.Hawkes(8).fit(np.tile(lone, 2)).branching_matrix_.any()


def test_a_mark_with_one_event(times):
    marks = np.arange(len(times)) == 100
    model = ts.Hawkes(8).fit(times, marks)
    assert model.marks_.tolist() == [False, True]
    assert np.flatnonzero(model.branching_matrix_).tolist() == [0]
    assert np.isfinite(model.score(times, marks))
    assert len(model.summary().table) == 3
    assert len(model.diagnostics().tests) == 2


def test_realisations_are_pooled(generator):
    times, marks = ts.simulate.hawkes(0.5, 0.6, 50.0, batch=(60,), generator=generator)
    padded = ts.Hawkes(8).fit(times, marks, 50, start=0)
    listed = ts.Hawkes(8).fit([row[~row.isnan()].numpy() for row in times], end=50, start=0)
    np.testing.assert_allclose(padded.coef_, listed.coef_)
    assert listed.branching_matrix_.item() == pytest.approx(0.6, abs=0.08)


def test_forecasts_and_simulations_have_the_stationary_rate(marked):
    model = ts.Hawkes(8).fit(*marked)
    rates = np.linalg.solve(np.eye(2) - model.branching_matrix_, model.baseline_)
    forecast = model.forecast(2, dt=50)
    np.testing.assert_allclose(forecast["mean"].iloc[2:], 50 * rates, rtol=0.03)
    assert (forecast[["lower", "upper"]] % 1 == 0).all(axis=None)
    events = model.simulate(20_000, random_state=0)
    assert events["time"].min() > marked[0].max()
    np.testing.assert_allclose(events["mark"].value_counts().sort_index() / 20_000, rates, rtol=0.05)


def test_a_growing_rate_is_not_stationary_and_its_simulation_ends(rng):
    with pytest.warns(ts.NonStationaryWarning):
        model = ts.Hawkes(2).fit(np.log(rng.uniform(1, np.exp(10), 3000)))
    with pytest.raises(ValueError, match="not stationary"):
        model.simulate(1000, random_state=0)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda t: ts.Hawkes("30D").fit(t), "times are numbers"),
        (lambda t: ts.Hawkes(30).fit(pd.to_datetime(t, unit="D")), "needs a unit"),
        (lambda t: ts.Hawkes(-1).fit(t), "positive"),
        (lambda t: ts.Hawkes(0.5).fit(t.round()), "shorter than the resolution"),
        (lambda t: ts.Hawkes(8, bin_width=1e-7).fit(t), "the limit is"),
        (lambda t: ts.Hawkes(8).fit(t[:3]), "Too few events"),
        (lambda t: ts.Hawkes(8).fit([]), "no events"),
        (lambda t: ts.Hawkes(8).fit([*t[:9], np.nan]), "no value in row 9"),
        (lambda t: ts.Hawkes(8).fit([*t[:9], np.inf]), "row 9: infinity"),
        (lambda t: ts.Hawkes("8D").fit(["01/02/2020"] * 9), "unambiguous date"),
        (lambda t: ts.Hawkes(8).fit(t, ["a"]), "marks has 1"),
        (lambda t: ts.Hawkes(8).fit(t, end=-5), "no time"),
        (lambda t: ts.Hawkes(8).fit(t[:50]).score(t, ["new"] * len(t)), "did not see"),
    ],
)
def test_bad_input_is_named(times, call, cause):
    with pytest.raises(ValueError, match=cause):
        call(times)


def test_iranian_earthquakes(outside_data):
    quakes = outside_data("quakes_iran.csv")
    model = ts.Hawkes("30D").fit(quakes.index, quakes["zone"], end="2007-05-22")
    assert model.score(quakes.index, quakes["zone"], start="2007-05-22", end="2015-12-25") >= -2.34
    assert model.spectral_radius_ < 1


@pytest.mark.parametrize(
    ("disguise", "max_lag"),
    [
        (lambda days: days.tz_localize("America/New_York"), "30D"),
        (lambda days: days.tz_localize("America/New_York").astype(str), "30D"),
        (lambda days: days.append(pd.DatetimeIndex(["2005-05-05 13:27:11"])), "30D"),
        (lambda days: days.to_period("M"), "365D"),
    ],
)
def test_roughly_rounded_times_make_no_false_kernel(rng, disguise, max_lag):
    days = pd.Timestamp("2000-01-01") + pd.to_timedelta(rng.integers(0, 3650, 4000), unit="D")
    model = ts.Hawkes(max_lag).fit(disguise(days))
    assert not model.coef_.any()
    assert model.baseline_.item() == pytest.approx(4000 / 3650, rel=0.02)
    assert model.kernel(pd.Timedelta("1D")).shape == (1, 1)


def test_an_array_for_each_mark(marked, rng):
    times, marks = marked
    sizes = rng.exponential(size=len(times))
    by_name, own_sizes = ({name: part[marks == name] for name in set(marks)} for part in (times, sizes))
    expected = ts.Hawkes(8).fit(times, marks, sizes=sizes)
    model = ts.Hawkes(8).fit(by_name, sizes=dict(reversed(own_sizes.items())))
    assert model.marks_.tolist() == ["first", "second"]
    np.testing.assert_allclose(model.coef_, expected.coef_)
    assert model.score(by_name, sizes=own_sizes) == pytest.approx(expected.score(times, marks, sizes=sizes))

    arrays = [by_name["first"], by_name["second"]]
    nested = ts.Hawkes(8).fit([arrays, [arrays[0].tolist(), torch.tensor(arrays[1])]])
    assert nested.summary().facts["Realisations"] == "2"
    np.testing.assert_allclose(nested.branching_matrix_, BRANCHING, atol=0.08)
    assert "separate realisations of one mark" in "".join(ts.Hawkes(8).fit(arrays).summary().notes)
    dated = {name: pd.to_datetime(part, unit="h", utc=True) for name, part in by_name.items()}
    assert ts.Hawkes("8h").fit(dated | {"never": []}).n_events_ == len(times)
    with pytest.raises(ValueError, match="leave marks out"):
        ts.Hawkes(8).fit(by_name, marks)
    with pytest.raises(ValueError, match="same marks and lengths"):
        ts.Hawkes(8).fit(by_name, sizes={"first": own_sizes["first"]})
    with pytest.raises(ValueError, match="same marks and lengths"):
        ts.Hawkes(8).fit(by_name, sizes=sizes)


@pytest.mark.parametrize(("count", "end"), [(300, 3000), (2000, 4000)])
def test_the_children_of_a_delayed_parent_do_not_trigger_each_other(count, end, rng):
    parents = rng.uniform(0, end, count)
    children = parents.repeat(rng.poisson(0.5, count))
    children = np.append(children + 5 + rng.exponential(0.2, len(children)), rng.uniform(0, end, count // 5))
    model = ts.Hawkes(10).fit({"A": parents, "B": children})
    (edge,) = model.edges().itertuples()
    assert (edge.source, edge.target) == ("A", "B")
    assert abs(edge.estimate - 0.5) < 3 * edge.stderr < 0.2
    assert model.kernel(5.1)[1, 0] > 1

    coarse = ts.Hawkes(10, blocks=[0.3, 1, 2.5, 5]).fit({"A": parents, "B": children})
    assert len(coarse.blocks_) == 6
    assert (coarse.edges()["estimate"] > 0).all()


def test_the_longest_of_a_few_waits_is_no_outage(rng):
    assert all(ts.Hawkes(0.5).fit(rng.uniform(0, 30, 30)).background_.empty for _ in range(30))
