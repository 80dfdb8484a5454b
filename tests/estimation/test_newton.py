"""The one Newton loop and the test of groups, against SciPy."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy import optimize, stats

import torchsparse_ts as ts
from torchsparse_ts.estimation.newton import descended
from torchsparse_ts.estimation.objectives.objective import Objective
from torchsparse_ts.estimation.select.groups import equivalent_z, group_wald


@dataclass
class Squares(Objective):
    X: torch.Tensor
    y: torch.Tensor
    bounds: tuple

    def mean(self, theta):
        return self.X @ theta

    def loss_at(self, theta, mean):
        return (self.y - mean).square().sum(0, keepdim=True) / 2

    def normal_equations(self, theta, mean, index):
        return self.X[:, index].T @ self.X[:, index], self.X[:, index].T @ (self.y - mean)


@pytest.mark.parametrize("seed", range(10))
def test_bounded_least_squares_on_correlated_columns(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(60, 8)) + 3 * rng.normal(size=(60, 1))
    y = X @ rng.normal(size=8) + rng.normal(size=60)
    bounds = torch.zeros(8).double(), torch.full((8,), 0.7).double()
    objective = Squares(torch.from_numpy(X), torch.from_numpy(y), bounds)
    found = descended(objective, torch.full((8,), 0.3).double(), torch.ones(8, dtype=torch.bool))
    assert found.converged
    np.testing.assert_allclose(found.theta, optimize.lsq_linear(X, y, (0, 0.7), "bvls").x, atol=1e-4)


def test_a_group_is_judged_by_the_p_value_of_its_f(rng):
    root = rng.normal(size=(5, 9))
    coef = 9 * rng.normal(size=5)
    covariance = root @ root.T
    leader = torch.tensor([0, 1, 0, 0, 1])
    wald, size = group_wald(torch.from_numpy(coef), torch.from_numpy(covariance), leader, leader >= 0)
    own = [0, 2, 3]
    assert size.tolist() == [3, 2, 3, 3, 2]
    assert wald[0] == pytest.approx(coef[own] @ np.linalg.solve(covariance[np.ix_(own, own)], coef[own]))
    cutoffs = 3 * stats.f.isf([0.05, 0.005], 3, 80)
    z = equivalent_z(torch.from_numpy(cutoffs), torch.tensor(3), torch.tensor(80))
    np.testing.assert_allclose(z, stats.norm.isf([0.025, 0.0025]), atol=0.02)


@pytest.mark.parametrize("start", [-300.0, -360.0])
def test_a_weight_that_fades_to_nothing_does_not_overflow(start, rng):
    X = rng.normal(size=(200, 2))
    y = 0.5 * X[:, 0] - 0.1 * X[:, 1] + 0.1 * rng.normal(size=200)
    model = ts.TwoStepRegressor(lambda x, theta: x @ theta.exp(), [0.0, start], keep=[0, 1]).fit(X, y)
    assert np.exp(model.coef_) == pytest.approx([0.5, 0], abs=0.03)
    assert np.abs(model.coef_).max() < 1e60
