"""Autograd through a Dantzig solution, against finite differences."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import torchsparse_ts as ts
from experiments import designs
from tests.solvers.problems import moments, regression


def leaves(*values):
    return tuple(value.clone().requires_grad_() for value in values)


@pytest.mark.parametrize("lam_shape", [(), (3, 1), (6,)])
def test_a_batch_on_one_unsymmetric_matrix(lam_shape, generator):
    A = torch.eye(6) + 0.2 * designs.normal((6, 6), generator)
    b = designs.normal((3, 6), generator) * designs.vector([[1], [0.4], [0.01]], generator)
    data = leaves(A, b, 0.3 + 0.1 * designs.normal(lam_shape, generator).abs())
    assert ts.dantzig(*data).theta.count_nonzero(-1).unique().numel() == 3
    assert gradcheck(lambda *given: ts.dantzig(*given).pair, data)
    assert gradgradcheck(lambda *given: ts.dantzig(*given).theta, data, fast_mode=True)


@pytest.mark.parametrize(("n", "p"), [(20, 12), (12, 70)])
def test_a_path_in_any_order(n, p, generator):
    data = leaves(*regression(generator, n, p), designs.vector([0.1, 50.0, 0.4], generator))
    assert gradcheck(lambda *given: ts.dantzig_path(*given).pair, data, fast_mode=True)
    assert torch.equal(ts.dantzig_path(*data).theta, ts.dantzig_path(*(x.detach() for x in data)).theta)


def test_the_dual_is_the_slope_of_the_norm_in_any_units(generator):
    X, y = regression(generator, 80, 12)
    A, b = moments(X * torch.logspace(-4, 4, 12, dtype=X.dtype), y)
    solution = ts.dantzig(A, b.requires_grad_(), 0.01 * A.diagonal().sqrt())
    solution.theta.abs().sum().backward()
    torch.testing.assert_close(b.grad, solution.dual)


def test_a_bad_problem_and_a_free_row_spoil_no_gradient():
    (b,) = leaves(torch.tensor([[3.0, -2.0, 0.2], [torch.nan, 0.0, 0.0]]))
    ts.dantzig(torch.eye(3), b, torch.tensor([0.5, torch.inf, 0.5])).theta[0].sum().backward()
    assert b.grad.tolist() == [[1, 0, 0], [0, 0, 0]]
