"""Fits, forecasts and residuals agree on the kind of response, which no small change of the data alters."""

import numpy as np
import pandas as pd
import pytest
import torch

import torchsparse_ts as ts


@pytest.fixture
def counts(generator):
    return ts.simulate.inar([[[0.5, 0.0], [0.3, 0.3]]], 1.0, 600, generator=generator).numpy()


@pytest.mark.parametrize("shift", [-1e-6, -100.0, 1e12])
def test_the_origin_of_sunspots_changes_no_answer(shift):
    sunspots = ts.datasets.load_sunspots()
    plain, shifted = (ts.Autoregression(12).fit(sunspots + added) for added in (0, shift))
    np.testing.assert_allclose(shifted.coef_, plain.coef_, rtol=1e-3)
    np.testing.assert_allclose(
        shifted.forecast(3, combine=False) - shift, plain.forecast(3, combine=False), atol=0.1
    )


@pytest.mark.parametrize(
    "model", [ts.Autoregression(4), ts.OrnsteinUhlenbeck(), ts.Diffusion(), ts.SparsePCA()]
)
def test_a_signed_panel_far_from_zero_has_the_same_coefficients(model, generator):
    x = ts.simulate.ornstein_uhlenbeck([[-1, 0.0], [1, -1]], 1000, 0.2, generator=generator).numpy()
    name = "components_" if isinstance(model, ts.SparsePCA) else "coef_"
    plain, shifted = (getattr(model.fit(x + added), name) for added in (0, 1e12))
    assert np.count_nonzero(plain) >= 2
    np.testing.assert_allclose(shifted, plain, rtol=1e-3)


@pytest.mark.parametrize("kind", [ts.INAR, ts.Autoregression])
def test_counts_far_from_zero_keep_their_lags(kind, counts):
    np.testing.assert_allclose(kind(3).fit(counts + 1e12).coef_, kind(3).fit(counts).coef_, atol=0.03)


def test_counts_with_a_rounding_error_are_still_counts(counts):
    plain, nudged = (ts.Autoregression(2).fit(counts + added).forecast(3) for added in (0, -1e-6))
    pd.testing.assert_frame_equal(nudged, plain, rtol=1e-3)


@pytest.mark.parametrize("drift", [None, "exponential"])
@pytest.mark.parametrize("basis", [None, torch.log1p])
@pytest.mark.parametrize("keep", [None, "own"])
def test_counts_get_count_paths_from_any_mean(drift, basis, keep, counts):
    model = ts.Autoregression(2, drift, basis=basis, keep=keep).fit(counts)
    forecast, path = model.forecast(30), model.simulate(300, random_state=0)
    assert (forecast >= 0).all(axis=None)
    assert (pd.concat([forecast["lower"], forecast["upper"], path[0], path[1]]) % 1 == 0).all()
    np.testing.assert_allclose(forecast["mean"].iloc[-2:], counts.mean(0), rtol=0.1)
    if keep:
        by_source = model.support_.reshape(2, 2, 2).transpose(1, 0, 2) if basis else model.support_
        assert by_source.diagonal(axis1=1, axis2=2).all()
        assert not by_source[:, 0, 1].any()


def test_each_series_of_a_panel_has_its_own_family(counts, rng):
    panel = pd.DataFrame({"cases": counts[:, 0], "weather": rng.normal(size=len(counts))})
    model = ts.Autoregression(2).fit(panel)
    path = model.simulate(100, random_state=0)
    assert (path["cases"] == path["cases"].round().clip(0)).all()
    assert path["weather"].min() < 0
    assert (model.diagnostics().tests["uniform_p"] > 0.01).all()
    np.testing.assert_allclose(model.coef_[:, 0, 0], ts.Autoregression(2).fit(panel["cases"]).coef_)


def test_residuals_are_the_data_less_the_prediction_where_the_mean_is_cut_off(rng):
    exog = rng.normal(size=500)
    counts = pd.Series(rng.poisson(np.maximum(1 + 2 * exog, 0)))
    model = ts.INAR(2).fit(counts, exog)
    means = model.predict(counts, exog)
    assert (means == means.min()).sum() > 10
    assert 0 < means.min() < 0.1
    np.testing.assert_allclose(model.residuals(), (counts - means)[2:], atol=1e-12)
