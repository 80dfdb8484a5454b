"""A summary fits on a screen, and says what its columns are."""

import numpy as np
import pandas as pd
import pytest

import torchsparse_ts as ts
from torchsparse_ts.fitting import engine


@pytest.fixture(scope="module")
def wide():
    """Sixty series with long names, whose own lags grow stronger from the first to the last."""
    x = np.random.default_rng(0).normal(size=(400, 60))
    for t in range(1, len(x)):
        x[t] += 5 + np.linspace(0.3, 0.8, 60) * (x[t - 1] - 5)
    names = [f"A long name of an industry, with its <subdivision> and its number {j}" for j in range(60)]
    return ts.Autoregression(1).fit(pd.DataFrame(x, columns=names))


def test_a_wide_panel_fits_on_a_screen_and_keeps_its_whole_table(wide):
    summary = wide.summary()
    lines = repr(summary).splitlines()
    assert len(lines) <= 50
    assert max(map(len, lines)) <= 130
    assert len(summary.table) == wide.support_.sum() + 60
    assert f"20 of the {len(summary.table)} rows" in repr(summary)
    assert "intercept" not in repr(summary)
    assert "number 59 lag 1" in repr(summary)
    assert "number 0 lag 1" not in repr(summary)
    assert len(repr(wide.diagnostics()).splitlines()) <= 50


def test_the_two_estimates_and_the_level_are_labelled():
    model = ts.Autoregression(12).fit(ts.datasets.load_sunspots())
    for text in repr(model.summary(0.1)), model.summary(0.1)._repr_html_():
        assert text.index("sparse fit") < text.index("adjusted") < text.index("5%") < text.index("95%")
    assert "adjusted" not in repr(model.summary(method="paper"))


def test_kept_terms_are_counted_apart(rng):
    model = ts.Autoregression(3, keep="lag 2").fit(rng.normal(size=200))
    assert model.summary().facts["Selected"] == "0 of 2 candidate terms, beside 1 always kept"


def test_no_progress_bar_is_left_in_a_log(rng, monkeypatch, capsys):
    monkeypatch.setattr(engine, "SILENT_SECONDS", 0.0)
    ts.Autoregression(2).fit(rng.normal(size=(100, 3)))
    assert "Fitting" not in capsys.readouterr().err
