import io

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.text import Text

import torchsparse_ts as ts

NAMES = ["$a_$", "_<b>x</b>"]


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture
def panel(generator):
    counts = ts.simulate.inar([[[0.6, 0], [0.5, 0]]], 2.0, 400, generator=generator)
    return pd.DataFrame(counts.numpy(), pd.date_range("2020-01-01", periods=400), NAMES)


def shown(ax):
    """All the text of a plot, once it is rendered; markup that was parsed would fail to render."""
    ax.figure.savefig(io.BytesIO())
    return [text.get_text() for text in ax.figure.findobj(Text)]


def test_path(panel, ax):
    X, y, lams = torch.tensor(panel.to_numpy()[:-1]), torch.tensor(panel.to_numpy()[1:, 1]), [0.01, 5.0, 1.0]
    solution = ts.dantzig_path(X, y, lams)
    assert ts.plot.path(solution, lams, NAMES, ax) is ax
    assert set(NAMES) <= set(shown(ax))
    assert sorted(line.get_ydata()[0] for line in ax.lines) == sorted(solution.theta[0].tolist())


def test_coefficients_and_network(panel, ax):
    model = ts.INAR(1).fit(panel)
    assert f"$a_$ lag 1 → {NAMES[1]}" in shown(ts.plot.coefficients(model, ax))
    np.testing.assert_allclose(ax.lines[-1].get_xdata(), model.edges()["estimate"])
    ax.clear()
    assert set(NAMES) <= set(shown(ts.plot.network(model.edges(), ax)))
    assert sum(getattr(text, "arrow_patch", None) is not None for text in ax.texts) == 1


def test_forecast_and_diagnostics(panel, ax):
    model = ts.INAR(1).fit(panel)
    forecast = model.forecast(5)
    assert NAMES[0] in shown(ts.plot.forecast([model.forecast(5, 0.5), forecast], panel, NAMES[0], ax))
    np.testing.assert_allclose(ax.lines[0].get_ydata(), forecast["mean"].iloc[::2])
    with pytest.raises(ValueError, match="series="):
        ts.plot.forecast(forecast, ax=ax)
    assert len(ts.plot.autocorrelation(model, Figure().subplots()).lines) == 2
    bars = ts.plot.uniformity(model.diagnostics(), Figure().subplots()).patches
    np.testing.assert_allclose([bar.get_height() for bar in bars], 1, atol=0.35)


def test_kernels(generator, ax):
    times, marks = ts.simulate.hawkes(0.3, 0.6 * np.eye(2), 600.0, generator=generator)
    model = ts.Hawkes(8).fit(times, np.array(NAMES)[marks])
    assert "$a_$ → $a_$" in shown(ts.plot.kernels(model, ax))
    assert len(ax.figure.axes) == 2
    assert (
        max(panel.lines[-1].get_ydata().max() for panel in ax.figure.axes)
        == model.kernels()["estimate"].max()
    )


def test_loadings(panel, ax):
    assert set(NAMES) <= set(shown(ts.plot.loadings(ts.SparsePCA(lam=0).fit(panel), ax=ax)))


def test_an_empty_model_gives_empty_plots(rng):
    series, events = ts.INAR(2).fit(rng.poisson(3, (100, 2))), ts.Hawkes(1).fit(rng.uniform(0, 100, 100))
    for plot, model in [(ts.plot.coefficients, series), (ts.plot.network, series), (ts.plot.kernels, events)]:
        ax = plot(model, Figure().subplots())
        assert not any("lag 1" in text or "→" in text for text in shown(ax))


def test_loadings_are_sorted_and_long_names_fit_in_the_figure(rng):
    names = [f"A very long name of an industry, with its subdivision and its number {j}" for j in range(80)]
    table = pd.DataFrame({"first": rng.normal(size=80)}, names)
    ax = ts.plot.loadings(table)
    ax.figure.draw_without_rendering()
    expected = table["first"][table["first"].abs().nlargest(50).index].sort_values(ascending=False)
    assert [bar.get_width() for bar in ax.patches] == expected.tolist()
    assert [label.get_text() for label in ax.get_yticklabels()] == expected.index.tolist()
    assert min(label.get_window_extent().x0 for label in ax.get_yticklabels()) >= 0
    assert ax.get_position().width > 0.3
    assert "50 largest of 80" in ax.get_xlabel()


def test_scree(rng, ax):
    model = ts.SparsePCA(3).fit(rng.normal(size=(200, 10)) + rng.normal(size=(200, 1)))
    assert {"detected", "not detected"} <= set(shown(ts.plot.scree(model, ax)))
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], model.explained_variance_ratio_)


def test_every_row_of_many_coefficients_has_its_label(rng, ax):
    estimate = pd.Series(rng.permutation(120), [f"term {j}" for j in range(120)])
    table = pd.DataFrame({"estimate": estimate, "lower": estimate - 1, "upper": estimate + 1})
    labels = [label.get_text() for label in ts.plot.coefficients(table, ax).get_yticklabels()]
    assert labels == estimate.index[estimate >= 70].tolist()


def test_small_coefficients_stay_apart_beside_one_in_another_unit(ax):
    estimate = pd.Series([0.2, 0.4, 0.6, 900.0])
    table = pd.DataFrame({"estimate": estimate, "lower": 0.9 * estimate, "upper": 1.1 * estimate})
    shown(ts.plot.coefficients(table, ax))
    pixels = ax.transData.transform([[0.2, 0], [0.4, 0]])[:, 0]
    assert pixels[1] - pixels[0] > 10


@pytest.mark.parametrize("name", ["forecast", "impulse_response", "connectedness"])
def test_a_model_in_place_of_a_table_is_told_the_call(name, panel):
    with pytest.raises(TypeError, match=rf"model\.{name}\(.*steps\)"):
        getattr(ts.plot, name)(ts.INAR(1).fit(panel))


def test_a_network_shows_marks_with_no_link(generator, ax):
    times, marks = ts.simulate.hawkes(0.3, np.diag([0.6, 0.0, 0.0]), 600.0, generator=generator)
    model = ts.Hawkes(8).fit(times, np.array(["first", *NAMES])[marks])
    assert set(NAMES) <= set(shown(ts.plot.network(model, ax)))
