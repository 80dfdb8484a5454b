"""A regression that is held series by series, against statsmodels on the same columns in full."""

import numpy as np
import pytest
import statsmodels.api as sm
import torch

from torchsparse_ts.estimation.linearised import Linearised
from torchsparse_ts.estimation.pooled import PooledRegression

SERIES, TIMES = 5, 60


@pytest.mark.parametrize("targets", [[], [3], [0, 4, 0, 2, 0]])
def test_estimates_and_clustered_errors(rng, targets):
    links = rng.normal(size=(len(targets), TIMES))
    own = rng.normal(size=(2, SERIES, TIMES))
    common = np.stack([rng.normal(size=(1, TIMES)), np.ones((1, TIMES))])
    response = rng.normal(size=(SERIES, TIMES)) + rng.normal(size=TIMES)
    precision = rng.uniform(0.5, 2, size=response.shape)
    used = rng.random(response.shape) > 0.1
    count = len(targets)
    columns = np.concatenate([np.zeros((3, SERIES, TIMES)), own, common.repeat(SERIES, 1)]).transpose(1, 0, 2)
    term = np.tile(np.r_[0, 0, 0, count : count + 4], (SERIES, 1))
    for link, target in enumerate(targets):
        slot = targets[:link].count(target)
        columns[target, slot], term[target, slot] = links[link], link
    model = Linearised.of(*map(torch.from_numpy, (columns, response, used * precision)))
    fit = PooledRegression(model, torch.from_numpy(term))

    single = links[:, None] * (np.array(targets)[:, None] == np.arange(SERIES))[..., None]
    X = np.concatenate([single, own, common.repeat(SERIES, 1)])[:, used].T
    root = np.sqrt(precision[used])
    expected = sm.OLS(response[used] * root, X * root[:, None]).fit()
    np.testing.assert_allclose(fit.theta, expected.params)
    left_out = expected.resid / (1 - expected.get_influence().hat_matrix_diag)
    scores = np.zeros((TIMES, X.shape[1]))
    np.add.at(scores, np.nonzero(used)[1], expected.model.exog * left_out[:, None])
    influence = scores @ expected.normalized_cov_params
    np.testing.assert_allclose(fit.covariance(fit.theta, "hc3"), influence.T @ influence)
