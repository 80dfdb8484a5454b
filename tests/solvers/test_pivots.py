"""The pivots in each of their forms, with the second attempt that could hide their faults turned off."""

import pytest
import torch

import torchsparse_ts as ts
from experiments import designs
from tests.device_safety import explicit_devices_only
from tests.solvers.problems import PROBLEMS, assert_optimal, moments, regression
from torchsparse_ts.linalg.matrix import Dense
from torchsparse_ts.solvers import arrays, pivot, stored, walk
from torchsparse_ts.solvers.basis import Basis
from torchsparse_ts.solvers.dantzig import solve
from torchsparse_ts.solvers.scaling import Scaled
from torchsparse_ts.solvers.tableau import Tableau


@pytest.fixture(
    autouse=True, params=["one by one", "batch", "batch, then one by one", "tensors, as on a GPU"]
)
def form(request, monkeypatch):
    def second_attempt(*_):
        raise AssertionError("The first attempt was not certified.")

    monkeypatch.setattr(stored, "_finish", second_attempt)
    few = {"one by one": 100, "batch": 0}.get(request.param, 2)
    monkeypatch.setattr(walk, "FEW_PROBLEMS", few)
    if "tensors" in request.param:
        monkeypatch.setattr(arrays, "NUMPY_DEVICES", set())
    return request.param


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
    with explicit_devices_only():
        warm = solve(Dense(A), b, lam, "pivot", start=elsewhere)
    for theta, *problem in zip(warm.theta, b, lam, strict=True):
        assert_optimal(theta, A, *problem)
    assert not solve(Dense(A), b, lam, "pivot", start=warm).n_iter.any()


def test_a_batch_solved_in_parts_keeps_its_order(monkeypatch, generator):
    X = designs.correlated_columns((7, 60, 10), 0.5, generator)
    y = designs.normal((7, 60), generator)
    whole = ts.dantzig_path(X, y, [0.1, 0.01], method="pivot")
    monkeypatch.setitem(pivot.MAX_TABLEAUX, "cpu", 3000)
    torch.testing.assert_close(ts.dantzig_path(X, y, [0.1, 0.01], method="pivot").theta, whole.theta)


def test_the_tableau_of_a_basis_holds_its_inverse_and_its_schur_complement(generator):
    A = torch.eye(6) + 0.2 * designs.normal((6, 6), generator).fill_diagonal_(0)
    one = torch.ones(6, dtype=A.dtype)
    stack = Scaled(A, one, one[None], one).programme.stack
    theta, dual = designs.vector([[[0, 2, 0, 1, 0, 0, 0]], [[0, 0, 0, 0, 0, 2, 1]]], generator)
    tableau = Tableau(stack, Basis.near(stack, theta, dual))
    tableau.fold()
    found, inverse = arrays.tensor(tableau.base)[0, 1:, 1:], A[4:, [0, 2]].inverse()
    torch.testing.assert_close(found[4:, [0, 2]], inverse)
    others = [1, 3, 4, 5]
    torch.testing.assert_close(found[:4, others], (A[:4] - A[:4, [0, 2]] @ inverse @ A[4:])[:, others])
