import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy import stats
from scipy.signal import lfilter

import torchsparse_ts as ts
from experiments import designs
from tests.reference import standardised_dantzig


@pytest.mark.parametrize("term", [0, 1, 20])
def test_double_selection_equals_numpy_highs_and_statsmodels(term, solver, generator):
    sample = designs.heteroskedastic(1, generator, n=200, p=60, rho=0.7)
    fit = ts.two_step(sample.features[0], sample.response[0], variance="constant", solver=solver)
    X, y = sample.features[0].numpy(), sample.response[0].numpy()
    others, column = np.delete(np.arange(60), term), X[:, term] / X[:, term].std()
    rate = np.sqrt(np.log(60) / 200)
    _, first = standardised_dantzig(X[:, others], column, rate)
    _, second = standardised_dantzig(X[:, others], column, rate * np.std(column - X[:, others] @ first))
    controls = sorted({*np.flatnonzero(fit.support), *others[second != 0]} - {term})
    refit = sm.OLS(y, sm.add_constant(X[:, [term, *controls]], prepend=False)).fit()
    left_out = sm.OLS(y, sm.add_constant(X[:, fit.support])).fit().get_influence().resid_press
    expected = stats.norm(refit.params[0], np.linalg.norm(refit.model.pinv_wexog[0] * left_out))
    np.testing.assert_allclose(torch.cat(fit.conf_int(0.1, [term])), expected.interval(0.9))
    p_value = 2 * stats.norm.sf(abs(expected.mean()) / expected.std())
    np.testing.assert_allclose(fit.estimates([term]).p_value, p_value, rtol=1e-6)


def test_intervals_hold_where_selection_misses_and_the_papers_do_not(generator):
    sample = designs.DESIGNS["weak"](200, generator)
    fit = ts.two_step(sample.features, sample.response, positive=True)
    truth = designs.vector([0.065, 0.065, 0.065, 0.5], generator)

    def coverage(method):
        lower, upper = fit.conf_int(terms=[1, 2, 3, 20], method=method)
        return ((lower <= truth) & (truth <= upper)).double().mean(0)

    assert (coverage("double") > 0.9).all()
    assert (coverage("paper")[:3] < 0.5).all()


def test_contrasts_with_the_papers_method_equal_statsmodels(generator):
    sample = designs.heteroskedastic(1, generator, n=200, p=15, rho=0.5)
    X, y = sample.features[0] + 3, sample.response[0]
    fit, weights = ts.two_step(X, y), designs.normal((2, 16), generator)
    design = sm.add_constant(X[:, fit.support].numpy(), prepend=False)
    expected = sm.WLS(y.numpy(), design, 1 / fit.variance.numpy()).fit(cov_type="HC3")
    estimate, covariance = fit.contrasts(weights, method="paper")
    np.testing.assert_allclose(estimate, weights[:, fit.active].numpy() @ expected.params)
    np.testing.assert_allclose(covariance, expected.cov_params(weights[:, fit.active].numpy()))


@pytest.mark.parametrize("p", [15, 45, 80])
def test_a_unit_contrast_is_the_terms_own_estimate(p, generator):
    sample = designs.heteroskedastic(2, generator, n=200, p=p, rho=0.7)
    fit = ts.two_step(sample.features, sample.response)
    estimate, covariance = fit.contrasts(torch.eye(p)[1])
    torch.testing.assert_close(estimate, fit.estimates([1]).estimate)
    torch.testing.assert_close(covariance[..., 0].sqrt(), fit.estimates([1]).stderr)


def test_hac_errors_match_the_known_long_run_variance(rng):
    rho, n = 0.7, 2000
    series = torch.from_numpy(lfilter([np.sqrt(1 - rho**2)], [1, -rho], rng.standard_normal((100, 6, n))))
    X, y = series[:, :5].mT, series[:, 0] + series[:, 5]
    hac, hc3 = (ts.two_step(X, y, cov_type=kind, variance="constant") for kind in ("hac", "hc3"))
    assert float(hac.stderr[:, 0].mean()) == pytest.approx(np.sqrt((1 + rho**2) / (1 - rho**2) / n), rel=0.05)
    assert float(hc3.stderr[:, 0].mean()) == pytest.approx(np.sqrt(1 / n), rel=0.05)
    assert hac.support[:, 1:].sum() <= 3 < hc3.support[:, 1:].sum()
