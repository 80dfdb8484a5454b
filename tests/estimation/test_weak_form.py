"""Equations of motion from paths that no noise drives."""

import numpy as np
import pytest
import torch

import torchsparse_ts as ts
from experiments import drift_designs as designs


@pytest.mark.parametrize("noise", [0.0, 0.05])
@pytest.mark.parametrize("coupled", [False, True])
def test_lorenz_is_recovered_and_covered(noise, coupled, rng, tmp_path):
    path, truth = designs.lorenz63(noise, rng)
    own = {"drift": designs.quadratic_drift} if coupled else {}
    settings = {"theta_init": {"A": 0 * truth}} if coupled else {"basis": designs.QUADRATIC}
    model = ts.Diffusion(**own, **settings).fit(path, dt=designs.LORENZ_STEP)
    assert (model.support_.reshape(truth.shape) == (truth != 0)).all()
    np.testing.assert_allclose(model.coef_.reshape(truth.shape), truth, atol=0.03 * np.linalg.norm(truth))
    lower, upper = model.conf_int().to_numpy()[: truth.size].T
    assert ((lower <= truth.ravel()) & (truth.ravel() <= upper)).mean() > 0.8
    assert "Weak form" in model.summary().facts
    model.save(tmp_path / "model")
    loaded = ts.load(tmp_path / "model", **own)
    np.testing.assert_allclose(loaded.summary().table, model.summary().table)
    np.testing.assert_allclose(loaded.forecast(3, n_paths=20), model.forecast(3, n_paths=20))


def test_gaps_and_uneven_steps(rng):
    times = np.sort(rng.choice(6000, 4000, replace=False)) * 0.02
    path = np.column_stack([np.cos(times), np.sin(times)]) + 0.02 * rng.normal(size=(4000, 2))
    path[500:520, 0] = np.nan
    model = ts.OrnsteinUhlenbeck().fit(path[::1], dt=np.diff(times))
    np.testing.assert_allclose(model.coef_, [[0, -1], [1, 0]], atol=0.03)


def test_a_driven_path_keeps_its_rate_of_reversion(generator):
    path = ts.simulate.ornstein_uhlenbeck(-0.5, 4000, 0.1, generator=generator)
    model = ts.OrnsteinUhlenbeck().fit(path + 0.3 * torch.randn(path.shape, generator=generator), dt=0.1)
    assert "Weak form" not in model.summary().facts
    assert model.coef_.item() == pytest.approx(-0.5, abs=0.2)
