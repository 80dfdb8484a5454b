import numpy as np
import pytest
import torch
from scipy.signal import lfilter

from torchsparse_ts.linalg.power import unit
from torchsparse_ts.pca.panel import PreparedPanel


def autoregressive(rho, n, p):
    shocks = np.random.default_rng(0).normal(size=(n + 100, p)) * (1 - rho**2) ** 0.5
    series = lfilter([1], [1, -rho], shocks, axis=0)[100:]
    return torch.tensor(series - series.mean(0))


@pytest.mark.parametrize("rho", [0, 0.8])
@pytest.mark.parametrize("n", [400, 401])
def test_noise_level_is_the_spread_of_covariances_with_unrelated_columns(rho, n):
    data = autoregressive(rho, n, 2000)
    covariances = data[:, 0] @ data[:, 1:] / n
    assert PreparedPanel(data).noise_level(data[:, 0]) == pytest.approx(
        covariances.square().mean().item(), rel=0.1
    )


@pytest.mark.parametrize("rho", [0, 0.8])
def test_effective_rows_follow_bartletts_formula_for_the_chosen_columns(rho):
    data = torch.cat([autoregressive(rho, 4000, 10), autoregressive(0, 4000, 90)], dim=1)
    panel, direction = PreparedPanel(data), unit((torch.arange(100) < 10).double())
    rows = panel.effective_rows(direction, panel.scores(direction))
    assert rows == pytest.approx(4000 * (1 - rho**2) / (1 + rho**2), rel=0.1)


def test_null_variance_stays_right_for_independent_columns_after_deflation():
    panel = PreparedPanel(autoregressive(0, 50_000, 8) * torch.linspace(1, 2, 8))
    directions = unit(torch.tensor(np.random.default_rng(1).normal(size=(12, 8))))
    for direction in directions[:2]:
        panel.deflate(direction)
    observed = panel.scores(directions[2:]).square().mean(-1)
    np.testing.assert_allclose(panel.null_variance(directions[2:]), observed, rtol=0.03)
