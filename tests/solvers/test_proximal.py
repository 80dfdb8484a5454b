from itertools import product

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from torchsparse_ts.solvers.proximal import Ball, prox_l0, prox_l1


def tensors(*values):
    return [torch.tensor(np.atleast_1d(value), dtype=torch.float64) for value in values]


def random_case(seed):
    """Centres with zeros and ties, and radii from tight to slack."""
    rng = np.random.default_rng(seed)
    p = rng.integers(1, 8)
    y, center = rng.normal(size=(2, p)).round(rng.choice([0, 6])) * [[2], [1]]
    return y, rng.uniform(0, 2), center * (rng.random(p) < 0.7), rng.uniform(0.1, 2)


def generic_l1(y, tau, center, radius):
    """SLSQP on the smooth form with x = x⁺ − x⁻."""
    split = np.hstack([np.eye(len(y)), -np.eye(len(y))])
    ball = {
        "type": "ineq",
        "fun": lambda z: radius**2 - ((split @ z - center) ** 2).sum(),
        "jac": lambda z: -2 * (split @ z - center) @ split,
    }
    result = minimize(
        lambda z: (((split @ z - y) ** 2).sum() / 2 + tau * z.sum(), (split @ z - y) @ split + tau),
        np.maximum(center @ split, 0),
        jac=True,
        method="SLSQP",
        bounds=[(0, None)] * split.shape[1],
        constraints=ball,
        options={"ftol": 1e-14, "maxiter": 500},
    )
    return split @ result.x


def l0_cost(x, y, tau):
    return ((x - y) ** 2).sum() / 2 + tau * np.count_nonzero(x)


def brute_force_l0(y, tau, center, radius):
    costs = []
    for support in map(np.array, product([False, True], repeat=len(y))):
        room, gap = radius**2 - (center[~support] ** 2).sum(), np.linalg.norm((y - center)[support])
        if room >= 0:
            costs.append((max(gap - room**0.5, 0) ** 2 + (y[~support] ** 2).sum()) / 2 + tau * support.sum())
    return min(costs)


@pytest.mark.parametrize("seed", range(100))
def test_l1_map_equals_a_generic_constrained_solver(seed):
    case = random_case(seed)
    y, tau, center, radius = tensors(*case)
    np.testing.assert_allclose(prox_l1(y, tau, Ball(center, radius)), generic_l1(*case), atol=1e-5)


def test_l1_map_keeps_the_zero_that_thresholding_then_projecting_loses():
    y, tau, center, radius = tensors([3, 0], 1, [1, 0.2], 0.5)
    assert prox_l1(y, tau, Ball(center, radius)).tolist() == [pytest.approx(1 + 0.21**0.5), 0]


@pytest.mark.parametrize("tau", [1e3, 1e12])
def test_a_huge_weight_gives_the_sparsest_corner_of_the_ball(tau):
    y, tau, center, radius = tensors([1, 0.3], tau, [1, 0.3], 0.5)
    assert prox_l1(y, tau, Ball(center, radius)).tolist() == [pytest.approx(0.6), 0]
    assert prox_l0(y, tau, Ball(center, radius), center).tolist() == [1, 0]


def test_l0_map_is_feasible_always_descends_and_is_nearly_always_optimal():
    optimal = []
    for seed in range(300):
        case = random_case(seed)
        y, tau, center, radius = tensors(*case)
        x = prox_l0(y, tau, Ball(center, radius), center).numpy()
        assert np.linalg.norm(x - case[2]) <= case[3] + 1e-12
        assert l0_cost(x, *case[:2]) <= l0_cost(case[2], *case[:2]) + 1e-12
        optimal.append(l0_cost(x, *case[:2]) <= brute_force_l0(*case) + 1e-9)
    assert np.mean(optimal) >= 0.95


@pytest.mark.parametrize("prox", [prox_l1, lambda y, tau, ball: prox_l0(y, tau, ball, ball.center)])
def test_a_batch_gives_each_problem_its_own_answer(prox):
    rng = np.random.default_rng(0)
    y, center, radius = tensors(rng.normal(size=(4, 30)), rng.normal(size=30), [[0], [1], [3], [np.inf]])
    (tau,) = tensors(0.4)
    together = prox(y, tau, Ball(center, radius))
    alone = [prox(row, tau, Ball(center, size)) for row, size in zip(y, radius, strict=True)]
    torch.testing.assert_close(together, torch.stack(alone))
    torch.testing.assert_close(together[0], center)
