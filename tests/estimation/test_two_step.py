import numpy as np
import pytest
import statsmodels.api as sm
import torch

import torchsparse_ts as ts
from experiments import designs
from tests.reference import standardised_dantzig
from torchsparse_ts.core.family import Gaussian
from torchsparse_ts.core.terms import Terms
from torchsparse_ts.estimation import batches
from torchsparse_ts.estimation.designs import design_of
from torchsparse_ts.estimation.engine import fit_design
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.linalg import rows


@pytest.fixture
def counts(generator):
    sample = designs.DESIGNS["case2"](1, generator)
    return sample.features[0], sample.response[0]


@pytest.fixture
def signed(generator):
    sample = designs.heteroskedastic(1, generator, n=200, p=70, rho=0.5)
    return sample.features[0], sample.response[0], sample.coef


def engine_fit(X, y, options, **rest):
    columns = Terms.of([""] * X.shape[1])
    return fit_design(design_of(rows.Rows((X,)), y, columns, options, **rest), Gaussian(), options)


def assert_same_fit(first, second, **tolerance):
    assert torch.equal(first.support, second.support)
    for name in ("coef", "stderr", "intercept", "dantzig_coef"):
        torch.testing.assert_close(getattr(first, name), getattr(second, name), **tolerance)


def test_the_papers_recipe_equals_numpy_and_highs(counts, solver):
    fit = ts.two_step(*counts, lam=0.1, threshold=0.05, variance="mean", solver=solver)
    X, y = (part.numpy() for part in counts)
    intercept, first = standardised_dantzig(X, y, 0.1)
    support = np.abs(first) > 0.05
    design = np.column_stack([X[:, support], np.ones(len(y))])
    weighted = design.T / (intercept + X @ first)
    second = np.linalg.solve(weighted @ design, weighted @ y)
    np.testing.assert_allclose(fit.dantzig_coef, first, atol=1e-8)
    np.testing.assert_array_equal(fit.support, support)
    np.testing.assert_allclose([*fit.coef[support], fit.intercept], second, rtol=1e-8)


def test_cross_validation_equals_a_plain_loop(counts, solver):
    X, y = (part.numpy() for part in counts)
    grid, errors = [0.02, 0.5, 0.08, 0.2], []
    for lam in grid:
        errors.append(0.0)
        for held_out in np.arange(1000).reshape(5, -1):
            intercept, coef = standardised_dantzig(np.delete(X, held_out, 0), np.delete(y, held_out), lam)
            errors[-1] += np.square(y[held_out] - intercept - X[held_out] @ coef).sum()
    fit = ts.two_step(*counts, lam=grid, threshold=0.05, solver=solver)
    np.testing.assert_allclose(fit.lam.numpy() / X.std(0), grid[np.argmin(errors)])


def test_the_automatic_grid_extends_to_where_the_signal_needs_it(generator):
    X = designs.normal((100, 8), generator)
    y = 1e3 * X[:, 0] + 0.1 * X[:, 1] + 1e-3 * designs.normal((100,), generator)
    assert ts.two_step(X, y, lam="cv", threshold=0.05).support.nonzero().flatten().tolist() == [0, 1]


@pytest.mark.parametrize(
    "options", [{}, {"lam": 0.15}, {"threshold": 0.05}, {"lam": "cv"}, {"self_weight": True}]
)
def test_each_way_of_tuning_finds_the_true_terms(signed, options, solver):
    X, y, truth = signed
    fit = ts.two_step(X, y, solver=solver, **options)
    assert fit.converged
    assert torch.equal(fit.support, truth != 0)


@pytest.mark.parametrize("variance", ["constant", "mean", "quadratic", "linear", "sparse", "kernel"])
def test_the_refit_equals_statsmodels_with_hc3_errors(counts, variance):
    fit = ts.two_step(*counts, variance=variance)
    X, y = (part.numpy() for part in counts)
    design = sm.add_constant(X[:, fit.support.numpy()], prepend=False)
    expected = sm.WLS(y, design, weights=1 / fit.variance.numpy()).fit(cov_type="HC3")
    np.testing.assert_allclose(fit.theta[fit.active], expected.params, rtol=1e-8)
    np.testing.assert_allclose(fit.theta_stderr[fit.active], expected.bse, rtol=1e-8)
    assert fit.variance.min() > 0.04 * expected.resid.var()


def test_support_does_not_depend_on_units(signed, solver, generator):
    X, y, _ = signed
    units = 10.0 ** torch.randint(-1, 2, (70,), generator=generator).double().mul(9)
    plain, scaled = ts.two_step(X, y, solver=solver), ts.two_step((X + 1e4) * units, y * 1e-9, solver=solver)
    assert torch.equal(plain.support, scaled.support)
    torch.testing.assert_close(scaled.coef * units * 1e9, plain.coef)
    torch.testing.assert_close(scaled.stderr * units * 1e9, plain.stderr)


@pytest.mark.parametrize("noise", [0.0, 1e-5])
def test_tiny_coefficients_are_found_beside_huge_ones(noise, solver, generator):
    X = designs.normal((100, 20), generator)
    truth = designs.sparse(20, {2: 1e3, 7: 1e-3}, generator)
    fit = ts.two_step(X, X @ truth + noise * designs.normal((100,), generator), solver=solver)
    assert fit.converged
    torch.testing.assert_close(fit.coef, truth, rtol=0.01, atol=0)


def test_a_fit_does_not_depend_on_its_batch(solver, generator):
    X = designs.correlated_columns((2, 1, 150, 60), 0.6, generator)
    y = (X @ designs.sparse(60, {0: 1, 4: -0.4}, generator)) + designs.normal((2, 3, 150), generator)
    y[0, 1], y[1, 2] = y[0, 1].exp(), designs.normal((150,), generator)
    together = ts.two_step(X, y, solver=solver)
    for i, j in np.ndindex(2, 3):
        alone = ts.two_step(X[i, 0], y[i, j], solver=solver)
        torch.testing.assert_close(together.coef[i, j], alone.coef)
        torch.testing.assert_close(together.stderr[i, j], alone.stderr)


@pytest.mark.parametrize("drift", [None, "exponential", lambda y, theta: torch.exp(y @ theta)])
def test_non_finite_data_spoil_only_their_own_problem(drift, solver, generator):
    X = designs.normal((3, 100, 6), generator)
    y = torch.poisson(X[..., 0].exp(), generator)
    X[1, 5, 2], y[2, 7] = torch.inf, torch.nan
    fit = ts.two_step(X, y, drift, solver=solver)
    assert fit.converged.tolist() == [True, False, False]
    assert fit.coef[1:].isnan().all()
    torch.testing.assert_close(fit.coef[0], ts.two_step(X[0], y[0], drift).coef)


@pytest.mark.parametrize("options", [{}, {"lam": "cv", "threshold": 0.05}])
def test_chunks_of_rows_and_parts_of_a_batch_change_nothing(options, monkeypatch, generator):
    series = ts.simulate.inar([0.4, 0.0, 0.3], 1.0, 400, batch=(2, 2), generator=generator)
    whole = ts.two_step(*ts.lagged(series, 6), **options)
    bounds = whole.conf_int(terms=[0, 5, 6])
    chunks, starts = rows.Rows.chunks, set()

    def watched(matrix):
        for span, chunk in chunks(matrix):
            starts.add(span.start)
            yield span, chunk

    monkeypatch.setattr(rows.Rows, "chunks", watched)
    monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 1000)
    monkeypatch.setattr(rows, "CACHED_ELEMENTS", 1000)
    monkeypatch.setattr(rows, "STORED_ELEMENTS", 0)
    monkeypatch.setattr(batches, "FREE_SHARE", 0)
    chunked = ts.two_step(*ts.lagged(series, 6), **options)
    assert len(starts - {None, 0}) >= 2
    assert_same_fit(chunked, whole)
    torch.testing.assert_close(chunked.conf_int(terms=[0, 5, 6]), bounds)


def test_a_frequency_is_a_repeated_row(signed, generator):
    X, y, _ = signed
    frequency = torch.randint(3, (200,), generator=generator)
    repeated = ts.two_step(X.repeat_interleave(frequency, 0), y.repeat_interleave(frequency))
    assert_same_fit(engine_fit(X, y, Options(), frequency=frequency.double()), repeated)


def test_instruments_need_not_be_the_slopes(generator):
    X, noise = designs.normal((300, 2), generator), designs.normal((300,), generator)
    at_end = X + 0.5 * X.flip(1) * designs.vector([1, 0], generator) + noise.unsqueeze(1)
    y = (X + at_end).sum(1) / 2 + noise
    fit = engine_fit(X, y, Options(variance="constant"), end_features=rows.Rows((at_end,)))
    Z, M = (sm.add_constant(part.numpy(), prepend=False) for part in (X, (X + at_end) / 2))

    def estimate(used):
        return np.linalg.solve(Z[used].T @ M[used], Z[used].T @ y.numpy()[used])

    whole = estimate(np.arange(300))
    jackknife = np.array([estimate(np.arange(300) != i) - whole for i in range(300)])
    np.testing.assert_allclose(fit.theta, whole, rtol=1e-8)
    np.testing.assert_allclose(fit.theta_stderr, np.linalg.norm(jackknife, axis=0), rtol=1e-8)


def test_kept_terms_are_never_dropped_or_penalised(signed, solver):
    X, y, truth = signed
    fit = ts.two_step(X, y, keep=[0, 50], lam=0.2, solver=solver)
    assert fit.support.nonzero().flatten().tolist() == [*truth.nonzero().flatten().tolist(), 50]
    score = X.T @ (y - X @ fit.dantzig_coef - fit.dantzig_intercept) / 200
    assert (score.abs() <= fit.lam * (1 + 1e-6) + 1e-12).all()
    assert not fit.lam[[0, 50]].any()


def test_positive_fits_have_no_negative_coefficient(signed):
    X, y, truth = signed
    fit = ts.two_step(X, y, positive=True, keep=[3])
    assert (fit.coef >= 0).all()
    assert fit.coef[6] > 0
    assert not fit.support[truth < 0].any()


def test_float32_and_integer_data_are_fitted_in_float64(counts):
    X, y = counts
    exact, single = ts.two_step(X, y), ts.two_step(X.float(), y.float())
    assert single.coef.dtype == torch.float32
    assert torch.equal(single.coef, exact.coef.float())
    assert torch.equal(ts.two_step(X.long(), y.long()).coef, exact.coef)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lam": -1}, "lam must be"),
        ({"lam": "best"}, "lam must be"),
        ({"threshold": float("nan")}, "threshold must be"),
        ({"variance": "garch"}, "variance must be"),
        ({"variance": lambda y, h: h[0]}, "needs h_init"),
        ({"solver": "simplex"}, "solver must be"),
        ({"folds": 1}, "folds must be"),
        ({"keep": [71]}, "keep names 71"),
        ({"drift": "cubic"}, "drift must be"),
        ({"drift": "exponential"}, "never negative"),
        ({"drift": "logistic"}, "between 0 and 1"),
        ({"self_weight": lambda y: y[:, 0]}, "positive"),
    ],
)
def test_bad_options_are_named(signed, options, cause):
    with pytest.raises(ValueError, match=cause):
        ts.two_step(*signed[:2], **options)


def test_chance_terms_do_not_confirm_each_other_in_a_small_sample(generator):
    X = designs.normal((40, 40, 300), generator)
    support = ts.two_step(X, 3 * X[..., 0] + designs.normal((40, 40), generator)).support
    assert support[:, 0].all()
    assert support[:, 1:].sum() <= 2


def test_a_wide_fit_does_not_depend_on_its_batch(generator):
    X = designs.correlated_columns((8, 80, 1200), 0.5, generator)
    y = X[..., [0, 3, 6]] @ designs.vector([1.5, -0.8, 0.6], generator) + designs.normal((8, 80), generator)
    alone = torch.stack([ts.two_step(*data).coef for data in zip(X, y, strict=True)])
    torch.testing.assert_close(ts.two_step(X, y).coef, alone)
