import pytest
import torch

import torchsparse_ts as ts
from experiments import designs
from tests.solvers.problems import assert_optimal, moments, regression
from torchsparse_ts.linalg.matrix import Gram
from torchsparse_ts.linalg.rows import Rows
from torchsparse_ts.solvers import attempts, wide_path
from torchsparse_ts.solvers.dantzig import solve_path
from torchsparse_ts.solvers.growing_set import spanning


@pytest.fixture
def retries(monkeypatch):
    """The number of λ in each call of the general route, which takes over what the wide path leaves."""
    general, calls = attempts.solve_on_working_sets, []

    def counted(matrix, b, lams, *rest):
        calls.append(lams.shape[-2])
        return general(matrix, b, lams, *rest)

    monkeypatch.setattr(attempts, "solve_on_working_sets", counted)
    return calls


def grid(X, y, depth):
    return depth ** torch.linspace(0.02, 1, 12, dtype=X.dtype) * (y @ X).abs().max() / len(X)


def assert_proved_by_duality(path, X, y, lams):
    n, theta, dual = len(X), path.theta, path.dual
    assert path.converged.all()
    assert (((y - theta @ X.T) @ X / n).abs().amax(1) <= lams * (1 + 1e-6)).all()
    assert (dual @ X.T @ X / n).abs().max() <= 1 + 1e-6
    torch.testing.assert_close(theta.abs().sum(1), dual @ (y @ X / n) - lams * dual.abs().sum(1))


@pytest.mark.parametrize("seed", range(6))
def test_a_deep_path_needs_no_second_attempt(seed, retries):
    generator = torch.Generator().manual_seed(seed)
    X, y = regression(generator, 70, 500, rho=[0.0, 0.5, 0.95][seed % 3])
    X = X * designs.normal((500,), generator).div(2).exp()
    X[:, 20:30], X[:, 30] = X[:, :10], 0.0
    lams = grid(X, y, 0.005)
    path = ts.dantzig_path(X, y, lams)
    assert_proved_by_duality(path, X, y, lams)
    assert path.theta[-1].count_nonzero() > 50
    assert not retries


def test_it_matches_highs(generator):
    X, y = regression(generator, 40, 150)
    lams = grid(X, y, 0.02)
    for theta, lam in zip(ts.dantzig_path(X, y, lams).theta[3::4], lams[3::4], strict=True):
        assert_optimal(theta, *moments(X, y), lam)


def test_a_weighted_matrix_is_solved_and_certified_with_its_weights(generator):
    X, y = regression(generator, 40, 150)
    weight = designs.normal((40,), generator).exp() / 40
    b, lams = (weight * y) @ X, grid(X, y, 0.05)
    path = solve_path(Gram(Rows((X,)), weight), b, lams[:, None])
    assert path.converged.all()
    for theta, lam in zip(path.theta[3::4], lams[3::4], strict=True):
        assert_optimal(theta, X.T @ (weight[:, None] * X), b, lam)


@pytest.mark.parametrize("pool", [1, 3])
@pytest.mark.parametrize("depth", [0.45, 0.15, 0.02])
def test_columns_that_the_pool_misses_are_found(depth, pool, monkeypatch, retries, generator):
    monkeypatch.setattr(wide_path, "POOL_PER_ROW", pool)
    X, y = regression(generator, 200, 4000)
    lams = grid(X, y, depth)
    assert_proved_by_duality(ts.dantzig_path(X, y, lams), X, y, lams)
    assert not retries


def test_a_set_that_is_full_hands_over_its_path(monkeypatch, retries, generator):
    monkeypatch.setattr(wide_path, "MAX_WORKING_SET", 30)
    X, y = regression(generator, 70, 500)
    lams = grid(X, y, 0.01)
    assert_proved_by_duality(ts.dantzig_path(X, y, lams), X, y, lams)
    assert retries


@pytest.mark.parametrize(("dtype", "depth"), [(torch.float32, 1e-7), (torch.float64, 1e-14)])
def test_a_path_down_to_rounding_ends_in_few_pivots(dtype, depth, generator):
    X, y = (part.to(dtype) for part in regression(generator, 40, 600))
    path = ts.dantzig_path(X, y, grid(X, y, depth))
    assert path.converged.all()
    assert path.n_iter.sum() < 5000


@pytest.mark.parametrize("batch", [(), (2,)])
def test_results_are_ordinary_tensors_of_their_own(batch, generator):
    X, y = regression(generator, 40, 600)
    path = ts.dantzig_path(X, y.expand(*batch, -1), [0.5, 0.2])
    assert path.theta.untyped_storage().nbytes() == path.theta.nbytes
    weight = torch.ones(600, dtype=X.dtype, requires_grad=True)
    expected = path.theta.flatten(0, -2).sum(0)
    path.theta.mul_(weight).sum().backward()
    torch.testing.assert_close(weight.grad, expected)


@pytest.mark.parametrize("p", [300, 3000])
def test_layout_dtype_and_odd_lambdas_change_nothing(p, generator):
    X, y = regression(generator, 50, p)
    expected = ts.dantzig_path(X, y, [0.5, 0.2]).theta
    torch.testing.assert_close(ts.dantzig_path(X.T.contiguous().T, y[None], [0.5, 0.2]).theta[0], expected)
    single = ts.dantzig_path(X.float(), y.float(), [0.5, 0.2])
    torch.testing.assert_close(single.theta, expected.float(), atol=1e-3, rtol=0)
    odd = ts.dantzig_path(X, y, [0.2, -1.0, torch.inf, torch.nan, 0.5])
    assert odd.converged.tolist() == [True, False, True, False, True]
    torch.testing.assert_close(odd.theta[[4, 0]], expected)


@pytest.mark.parametrize("seed", range(5))
def test_spanning_vectors_are_fewer_and_give_back_all(seed):
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.tensor([0, 1, 2, 2, 3, 3, 3, 3, 30, 40])[torch.randperm(10, generator=generator)]
    vectors = designs.normal((10, 40), generator) * (torch.arange(40) < sizes[:, None])
    few, mixtures = spanning(vectors)
    assert len(few) == 5
    torch.testing.assert_close(mixtures @ few, vectors)
