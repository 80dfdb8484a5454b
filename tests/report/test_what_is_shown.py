"""Plots and messages say what they show."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import torchsparse_ts as ts


def test_a_hawkes_baseline_is_drawn_over_its_rate():
    model = ts.Hawkes(1).fit(ts.datasets.load_coal())
    table = model.decompose()
    assert table["value"].mean() * np.ptp(table.index) == pytest.approx(model.n_events_, rel=0.02)
    assert table["background"].iloc[0] > 2 * table["background"].iloc[-1]
    assert len(ts.plot.background(model, ax=Figure().subplots()).lines) == 2


def test_the_branching_ratio_has_its_interval(generator):
    model = ts.Hawkes(5).fit(ts.simulate.hawkes(1.0, 0.5, 500, generator=generator)[0])
    expected = model.summary().table.loc[["branching ratio"], ["lower", "upper"]]
    np.testing.assert_allclose(model.conf_int(terms="branching ratio"), expected)


def test_a_zoned_axis_shows_local_midnights(rng):
    times = pd.date_range("2021", periods=8760, freq="h", tz="America/New_York")
    table = pd.DataFrame({"value": rng.normal(size=8760), "background": 0.0}, times)
    ax = ts.plot.background(table, ax=Figure().subplots())
    assert not any(":" in label.get_text() for label in ax.get_xticklabels())


def test_responses_include_the_shocked_series_and_say_how_many_are_shown(rng):
    table = ts.Autoregression(1).fit(rng.normal(size=(200, 12))).impulse_response(11, 3)
    figure = ts.plot.impulse_response(table).figure
    assert len(figure.axes) == 6
    assert figure.axes[0].get_title() == "11"
    assert "6 clearest responses of 12" in figure.get_suptitle().replace("\n", " ")

    left, _ = Figure().subplots(1, 2)
    assert ts.plot.impulse_response(table, [3, 4], left) is left
    np.testing.assert_array_equal(left.lines[-1].get_ydata(), table.query("response == 3")["estimate"])
    assert left.figure.axes[-1].get_position().x1 < 0.5
