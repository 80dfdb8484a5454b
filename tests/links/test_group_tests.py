"""The three Fs, each against a direct computation."""

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy.signal import lfilter

from torchsparse_ts.estimation.linearised import Linearised
from torchsparse_ts.links.group_tests import Groups, group_tests


def over_all_shifts(group, controls, y):
    left, residual = (sm.OLS(each, controls).fit().resid for each in (group, y))
    scores = np.array([np.roll(left, shift, 0).T @ residual for shift in range(len(y))])
    return scores[0] @ np.linalg.solve(scores.T @ scores / len(y), scores[0]) / group.shape[1]


@pytest.mark.parametrize("seed", range(6))
def test_a_selected_group_gets_the_least_of_three(seed):
    rng = np.random.default_rng(seed)
    X = np.c_[np.ones(225), lfilter([1], [1, -0.7], rng.normal(size=(225, 4)), axis=0)]
    y = 0.3 * X[:, 3] + lfilter([1], [1, 0.5 * (seed % 3 - 1)], rng.normal(size=225)) * (
        1 + seed % 2 * abs(X[:, 4])
    )
    fits = [sm.OLS(y, X).fit(cov_type=kind) for kind in ("HC3", "nonrobust")]
    three = [*(fit.f_test(np.eye(5)[3:]).fvalue for fit in fits), over_all_shifts(X[:, 3:], X[:, :3], y)]
    columns = torch.from_numpy(X.T)
    regression = Linearised.of(
        columns[None], torch.from_numpy(y)[None], torch.ones(1, 225).double()
    ).regress()
    found = group_tests(
        regression, Groups(columns[None], torch.tensor([[[3, 4, -1]]])), torch.arange(5)[None]
    )[0]
    np.testing.assert_allclose(found[0], [min(three), 2, 220], rtol=1e-6)


def test_a_group_outside_the_controls_is_no_more_significant_than_least_squares_says(rng):
    X, y = np.c_[np.ones(300), rng.normal(size=(300, 3))], rng.normal(size=300)
    y += 0.2 * X[:, 2]
    columns = torch.from_numpy(np.c_[X, X[:, 1]].T)
    regression = Linearised.of(
        columns[None, :2], torch.from_numpy(y)[None], torch.ones(1, 300).double()
    ).regress()
    groups = Groups(columns[None], torch.tensor([[[2, 3], [4, -1]]]))
    found = group_tests(regression, groups, torch.tensor([[0, 1, -1, -1, -1]]))[0]
    classical = sm.OLS(y, X).fit().f_test(np.eye(4)[2:]).fvalue
    assert 0 < found[0, 0] <= classical * (1 + 1e-6)
    assert found[0, 0] <= over_all_shifts(X[:, 2:], X[:, :2], y) * (1 + 1e-6)
    assert found[1, 0].isnan()
