"""The pivots, with the second attempt that could hide their faults turned off."""

import threading

import numpy as np
import pytest
import torch

import torchsparse_ts as ts
from experiments import designs
from tests.solvers.problems import PROBLEMS, assert_optimal, moments, regression
from torchsparse_ts.linalg.matrix import Dense
from torchsparse_ts.solvers import stored
from torchsparse_ts.solvers.dantzig import solve
from torchsparse_ts.solvers.growing_set import GrowingSet
from torchsparse_ts.solvers.pivots import batch


@pytest.fixture(autouse=True)
def _no_second_attempt(monkeypatch):
    def second_attempt(*_):
        raise AssertionError("The first attempt was not certified.")

    monkeypatch.setattr(stored, "_pivot_again", second_attempt)


def responses(X, y, generator, count=5):
    return torch.cat([y[None], y + designs.normal((count - 1, len(X)), generator).round()])


@pytest.mark.parametrize("name", ["case2", "wide", "duplicates", "ties", "ar99"])
def test_paths_match_highs(name, generator):
    X, y = PROBLEMS[name](generator)
    y = responses(X, y, generator)
    A, b = moments(X, y)
    lams = b.abs().amax(1, keepdim=True) * designs.vector([2, 0.9, 0.3, 0.3, 0.05, 0.003], generator)
    path = ts.dantzig_path(X, y, lams, method="pivot")
    assert path.converged.all()
    for problem, level in [(0, 1), (1, 3), (2, 4), (3, 5), (4, 5)]:
        assert_optimal(path.theta[problem, level], A, b[problem], lams[problem, level])
    assert (path.n_iter.sum(1) >= path.theta[:, -1].count_nonzero(1)).all()
    assert not path.n_iter[:, [0, 3]].any()


@pytest.mark.parametrize("p", [12, 70])
def test_a_start_with_wrong_values_and_prices_is_repaired(p, generator):
    X, y = regression(generator, 100, p, rho=0.9)
    A, b = moments(X, responses(X, y, generator))
    lam = 0.01 + 0.01 * designs.normal((5, p), generator).abs()
    elsewhere = solve(Dense(A + 0.1 * designs.normal((p, p), generator)), b.flip(0), 2 * lam, "pivot")
    warm = solve(Dense(A), b, lam, "pivot", start=elsewhere.pair)
    for theta, *problem in zip(warm.theta, b, lam, strict=True):
        assert_optimal(theta, A, *problem)
    assert not solve(Dense(A), b, lam, "pivot", start=warm.pair).n_iter.any()


def test_threads_change_no_pivot(monkeypatch, generator):
    # Both runs form XᵀX in torch. On one thread NumPy would, which rounds differently.
    monkeypatch.setattr("torchsparse_ts.linalg.kernels.is_alone", lambda: False)
    X = designs.correlated_columns((37, 60, 10), 0.5, generator)
    y = designs.normal((37, 60), generator)
    alone = ts.dantzig_path(X, y, [0.1, 0.01])
    threads, solve_part = set(), batch.Workspace.solve

    def watched(*arguments):
        threads.add(threading.get_ident())
        solve_part(*arguments)

    monkeypatch.setattr(batch.Workspace, "solve", watched)
    monkeypatch.setattr("torchsparse_ts.linalg.threads.PART_WORK", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert torch.equal(ts.dantzig_path(X, y, [0.1, 0.01]).theta, alone.theta)
    assert threads - {threading.get_ident()}


@pytest.mark.parametrize("seed", range(10))
def test_any_start_serves_even_a_singular_one(seed):
    generator = torch.Generator().manual_seed(seed)
    A, b = moments(*PROBLEMS[["duplicates", "ties"][seed % 2]](generator))
    lam = 0.05 * b.abs().max()
    theta, dual = designs.normal((2, len(b)), generator).round()
    start = theta, dual
    assert_optimal(solve(Dense(A), b, lam, start=start).theta, A, b, lam)


@pytest.mark.parametrize("seed", range(5))
def test_the_vertex_that_is_kept_holds_the_inverse_of_its_block(seed):
    X, y = regression(torch.Generator().manual_seed(seed), 50, 40, rho=0.9)
    X = X / X.square().mean(0).sqrt()
    A, b = moments(X, y)
    columns = GrowingSet(X, b, 40)
    for new in np.split(np.arange(40), 4):
        columns.add(new)
        theta = columns.solve(np.array([0.1, 0.005]))[0][0, -1]
    assert_optimal(theta, A, b, 0.005)
    k = int(theta.count_nonzero())
    support, tight = columns.workspace.slots[:, 0, :k]
    np.testing.assert_allclose(columns.workspace.inverse[:k, :k], A[tight][:, support].inverse(), atol=1e-8)


@pytest.mark.parametrize("seed", range(8))
def test_lags_of_a_twice_integrated_series_are_solved_deep_in_their_path(seed, monkeypatch):
    monkeypatch.undo()
    generator = torch.Generator().manual_seed(seed)
    X = ts.lagged(designs.normal((120,), generator).cumsum(0).cumsum(0), 50)[0]
    y = X[:, 0] + designs.normal((70,), generator)
    assert ts.dantzig_path(X, y, [1e-7 * float(moments(X, y)[1].abs().max())]).converged.all()
