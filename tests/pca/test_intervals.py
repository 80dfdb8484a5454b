"""Errors of loadings, against Anderson's formula and the spread over replications."""

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

import torchsparse_ts as ts
from torchsparse_ts.pca.intervals import refitted

TRUTH = np.r_[0.8, 0.6, np.zeros(4)]


def panel(rng, n, rho=0.0):
    x = 3 * np.outer(rng.normal(size=n), TRUTH) + rng.normal(size=(n, 6))
    x = lfilter([1], [1, -rho], x, axis=0)
    return x - x.mean(0)


def refitted_at_the_truth(x):
    data = torch.from_numpy(x)
    return refitted(data, data.square().mean(0), torch.from_numpy(TRUTH))


def test_errors_of_independent_rows_are_andersons(rng):
    n, x = 40_000, panel(rng, 40_000)
    found = refitted_at_the_truth(x)
    np.testing.assert_allclose(found.stderr, np.sqrt(10 / 9**2 * (1 - TRUTH**2) / n), rtol=0.15)
    np.testing.assert_allclose(found.estimate[:2], np.abs(np.linalg.eigh(x[:, :2].T @ x[:, :2])[1][:, -1]))


def test_errors_allow_for_serial_dependence(rng):
    fits = [refitted_at_the_truth(panel(rng, 1000, 0.7)) for _ in range(200)]
    estimates, errors = np.array(fits).transpose(1, 0, 2)
    np.testing.assert_allclose(errors.mean(0), estimates.std(0), rtol=0.2)


def test_intervals_are_saved_and_drawn(rng, tmp_path):
    model = ts.SparsePCA().fit(np.c_[panel(rng, 500), np.ones(500)])
    table = model.conf_int(0.001)
    assert ((table["lower"][:6] < TRUTH) & (table["upper"][:6] > TRUTH)).all()
    assert table.iloc[6, 1:].isna().all()
    model.save(tmp_path / "model")
    assert ts.load(tmp_path / "model").conf_int(0.001).equals(table)
    assert len(ts.plot.loadings(model).collections) == 1


def test_a_component_that_is_not_detected_has_none(rng):
    with pytest.raises(ValueError, match="not detected"):
        ts.SparsePCA().fit(rng.normal(size=(100, 20))).conf_int()
