"""The dense members and the weights, against independent code."""

import numpy as np
import pytest
import torch
from statsmodels.tsa.holtwinters import SimpleExpSmoothing

import torchsparse_ts as ts
from torchsparse_ts.forecast import members, track_record


def past_of(x):
    values = torch.from_numpy(x).view(len(x), 1, -1)
    return members.History(values, torch.ones_like(values, dtype=torch.bool), torch.arange(len(x)))


def test_a_ridge_is_the_posterior_mean_of_the_rows_up_to_its_stop(rng):
    x = rng.normal(size=100)
    ridge = members.Ridge.of(past_of(x), 3, torch.tensor([59, 99]))
    rows = np.lib.stride_tricks.sliding_window_view(np.r_[np.full(3, x[0]), x[:60]], 4)
    X = np.c_[rows[:, :3], np.ones(60)]
    penalty = np.diag([*np.square(np.diff(x)).sum() / 100 * np.array([9, 4, 1]), 1])
    coef = np.linalg.solve(X.T @ X + penalty, X.T @ rows[:, 3])
    first = np.r_[x[68:71], 1] @ coef
    found = ridge.ahead(past_of(x), torch.tensor([70]), torch.tensor([0]), 2).flatten()
    np.testing.assert_allclose(found, [first, np.r_[x[69:71], first, 1] @ coef])


def test_a_smoother_with_one_rate_and_no_drift_is_statsmodels(rng):
    x = rng.normal(size=77).cumsum()
    belief = torch.eye(len(members.RATES)).double()[5].view(1, -1, 1, 1)
    smoother = members.Smoother(torch.zeros(1, 1, 1).double(), belief)
    peer = SimpleExpSmoothing(x, initialization_method="known", initial_level=x[0])
    expected = peer.fit(smoothing_level=float(members.RATES[5]), optimized=False).forecast(1)
    assert smoother.ahead(past_of(x), torch.tensor([76]), torch.tensor([0]), 1).item() == pytest.approx(
        expected[0]
    )


def test_weights_use_only_the_errors_that_were_known(generator):
    errors = torch.randn(3, 4, 50, 2, generator=generator).double()
    later = errors.clone()
    for step in range(4):
        later[0, step, 30 - step :] *= 0.1  # These are known from origin 31 on.
    delays, flags = torch.arange(1, 5), torch.zeros(2, dtype=torch.bool)
    before, after = (track_record._weights(each, delays, flags) for each in (errors, later))
    torch.testing.assert_close(before[:, :, :31], after[:, :, :31], atol=1e-5, rtol=0)
    assert (after[0, :, -1] > 0.8).all()


def test_predictions_read_no_later_row(rng):
    x = 20 + np.tile([3.0, -1, 0, -2], 75) + rng.normal(size=300)
    model = ts.Autoregression(4).fit(x[:200])
    changed = np.r_[x[:250], 2 * x[250:]]
    np.testing.assert_array_equal(*(model.predict(each, combine=True)[:251] for each in (x, changed)))
