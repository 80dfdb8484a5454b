"""A drift of the user's own gets no background and no other forecasters unless they are asked for."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from scipy.signal import lfilter

import torchsparse_ts as ts

MONTHS = pd.date_range("1970", periods=240, freq="MS")
ANGLE = 2 * np.pi * np.arange(240) / 12


def log_linear(y, theta):
    return (theta[0] + theta[1] * y[:, 0].log1p() + y[:, 1:] @ theta[2:]).exp()


@pytest.fixture
def counts(rng):
    """Their season has a second harmonic, which the drift lacks."""
    return pd.Series(rng.poisson(np.exp(4 + 0.2 * np.sin(ANGLE) + 0.3 * np.cos(2 * ANGLE))), MONTHS)


def test_a_poisson_drift_is_its_maximum_likelihood_fit_and_the_summary_names_what_it_lacks(counts, tmp_path):
    waves = pd.DataFrame({"sin": np.sin(ANGLE), "cos": np.cos(ANGLE)}, MONTHS)
    settings = {"keep": range(4), "variance": "mean"}
    model = ts.Autoregression(1, log_linear, [4.0, 0, 0, 0], **settings).fit(counts, waves)
    X = np.c_[np.ones(239), np.log1p(counts[:-1]), waves[1:]]
    expected = sm.GLM(counts[1:].to_numpy(), X, sm.families.Poisson()).fit()
    np.testing.assert_allclose(model.coef_, expected.params, atol=0.2 * expected.bse.min())
    assert model.background_.empty
    note = next(note for note in model.summary().notes if "residuals hold" in note)
    assert "season" in note
    assert "deterministic='search'" in note

    model.save(tmp_path / "model")
    assert repr(ts.load(tmp_path / "model", drift=log_linear).summary()) == repr(model.summary())
    searched = model.set_params(deterministic="search").fit(counts, waves)
    assert searched.background_["kind"].tolist() == ["season"]
    assert "residuals hold" not in repr(searched.summary())


def test_forecasts_are_the_drifts_own_unless_combined(counts):
    model = ts.Autoregression(1, lambda y, theta: theta[0] + theta[1] * y[:, 0], [0.0, 0], keep=[0, 1]).fit(
        counts
    )
    pd.testing.assert_frame_equal(model.forecast(6), model.forecast(6, combine=False))
    assert np.ptp(model.forecast(12, combine=True)["mean"]) > 2 * np.ptp(model.forecast(12)["mean"][2:])
    table = ts.backtest(model, counts, train=230, n_paths=50).table
    assert table["model"].equals(table["sparse"])


def test_tests_of_links_allow_for_a_season_that_the_drift_lacks(rng):
    season = 3 * np.sin(2 * np.pi * np.arange(400) / 20)[:, None]
    panel = season + lfilter([1], [1, -0.3], rng.normal(size=(400, 3)), axis=0)
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh(), torch.nn.Linear(2, 1))
    model = ts.Autoregression(1, network).fit(panel)
    assert model.background_.empty
    assert not model.granger(0.01)["significant"].any()
    assert model.set_params(deterministic=None, factors=None).fit(panel).granger(0.01)["significant"].any()
