"""Equations of motion from paths that no noise drives."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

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


def test_an_exact_chaotic_path_gives_its_seven_terms():
    def rossler(t, x):
        return [-x[1] - x[2], x[0] + 0.2 * x[1], 0.2 + x[2] * (x[0] - 5.7)]

    times = np.arange(5000) * 0.02
    path = solve_ivp(rossler, (0, 100), [1.0, 1, 0], t_eval=times, rtol=1e-10, atol=1e-10).y.T
    model = ts.Diffusion(basis=designs.QUADRATIC).fit(path, dt=0.02)
    np.testing.assert_allclose(np.sort(model.coef_[model.support_]), [-5.7, -1, -1, 0.2, 1, 1], rtol=0.01)
    assert model.intercept_[2] == pytest.approx(0.2, abs=0.02)


def test_one_slow_epidemic_that_is_measured_with_noise_gives_its_three_terms(rng):
    def epidemic(t, x):
        return [-0.5 * x[0] * x[1], 0.5 * x[0] * x[1] - 0.1 * x[1]]

    path = solve_ivp(epidemic, (0, 100), [0.99, 0.01], t_eval=np.arange(1000) * 0.1, rtol=1e-9).y.T
    model = ts.Diffusion(basis=designs.QUADRATIC).fit(path + 0.002 * rng.normal(size=path.shape), dt=0.1)
    np.testing.assert_allclose(np.sort(model.coef_[model.support_]), [-0.5, -0.1, 0.5], rtol=0.05)
