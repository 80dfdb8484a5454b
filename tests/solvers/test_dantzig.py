import numpy as np
import pytest
import torch

import torchsparse_ts as ts
from experiments import designs
from tests.reference import highs_dantzig
from tests.solvers.problems import PROBLEMS, assert_optimal, moments, regression
from torchsparse_ts.linalg.matrix import Dense, Gram, Reduced, weighted_product
from torchsparse_ts.linalg.rows import CACHED_ELEMENTS, Rows
from torchsparse_ts.solvers.dantzig import solve
from torchsparse_ts.solvers.pivots import batch


@pytest.mark.parametrize("name", PROBLEMS)
def test_path_matches_highs(name, solver, generator):
    X, y = PROBLEMS[name](generator)
    A, b = moments(X, y)
    lams = b.abs().max() * designs.vector([0.9, 0.3, 0.05, 0.01], generator)
    path = ts.dantzig_path(X, y, lams, method=solver)
    assert path.converged.all()
    for theta, lam in zip(path.theta, lams, strict=True):
        assert_optimal(theta, A, b, lam)


@pytest.mark.parametrize("name", ["wide", "duplicates", "ties", "ar99"])
def test_zero_lambda_is_certified(name, solver, generator):
    A, b = moments(*PROBLEMS[name](generator))
    solution = ts.dantzig(A, b, 0.0, method=solver)
    assert solution.converged
    torch.testing.assert_close(A @ solution.theta, b)


@pytest.mark.parametrize("count", [1, 12])
def test_a_problem_at_the_limit_of_precision_is_not_called_infeasible(count, generator):
    X, y = regression(generator, 50, 70, rho=0.998)
    A, b = moments(X, y + designs.normal((count, 50), generator))
    solution = ts.dantzig(A, b, 0.0, method="pivot")
    assert (solution.status <= ts.Status.UNFINISHED).all()
    torch.testing.assert_close(solution.theta @ A, b, atol=1e-6, rtol=0)


@pytest.mark.parametrize("integers", [False, True])
def test_unsymmetric_matrices_with_a_lambda_per_row(integers, solver, generator):
    A, b = designs.normal((30, 8, 8), generator), designs.normal((30, 8), generator)
    lam = 0.5 * designs.normal((30, 8), generator).abs()
    lam[::3, 2] = torch.inf
    if integers:
        A, b, lam = (0.7 * A).round(), (2 * b).round(), lam.round()
    solution = ts.dantzig(A, b, lam, method=solver)
    for i in range(30):
        if highs_dantzig(A[i], b[i], lam[i]) is None:
            assert solution.status[i] == ts.Status.INFEASIBLE
        else:
            assert solution.converged[i]
            assert_optimal(solution.theta[i], A[i], b[i], lam[i])


def test_identity_matrix_gives_soft_thresholding(solver, generator):
    b = designs.normal((3, 700), generator)
    solution = ts.dantzig(torch.eye(700, dtype=torch.float64), b, 2.0, method=solver)
    torch.testing.assert_close(solution.theta, torch.nn.functional.softshrink(b, 2.0))
    assert torch.equal(solution.theta != 0, b.abs() > 2)


def test_leading_dimensions_broadcast_and_do_not_interact(solver, generator):
    X = designs.correlated_columns((3, 50, 12), 0.7, generator)
    y = designs.normal((4, 3, 50), generator)
    A, b = moments(X, y)
    lam = designs.vector([0.2, 0.02], generator).view(2, 1, 1, 1)
    together = ts.dantzig(A, b, lam, method=solver)
    assert together.theta.shape == (2, 4, 3, 12)
    assert together.n_iter.shape == together.gap.shape == together.violation.shape == (2, 4, 3)
    for i, j, k in np.ndindex(2, 4, 3):
        torch.testing.assert_close(together.theta[i, j, k], ts.dantzig(A[k], b[j, k], lam[i, 0, 0]).theta)


def test_bad_problems_say_so_and_leave_their_batch_alone(solver, generator):
    A, b = moments(*regression(generator, 50, 12))
    As, bs, lam = A.repeat(6, 1, 1), b.repeat(6, 1), torch.full((6, 1), 0.1, dtype=torch.float64)
    As[1, 2, 3], bs[2, 0], As[3], lam[4], lam[5] = torch.nan, torch.inf, 0.0, -1.0, torch.nan
    solution = ts.dantzig(As, bs, lam, method=solver)
    names = [ts.Status(code).name for code in solution.status.tolist()]
    assert names == ["CONVERGED", "NON_FINITE", "NON_FINITE", "INFEASIBLE", "INFEASIBLE", "NON_FINITE"]
    assert solution.theta[1:].isnan().all()
    assert_optimal(solution.theta[0], A, b, 0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_rows_that_disagree_are_infeasible(dtype, generator):
    A, b = designs.normal((20, 40, 40), generator).to(dtype), designs.normal((20, 40), generator).to(dtype)
    A[:, 1], b[:, 1] = A[:, 0], b[:, 0] + 1
    assert (ts.dantzig(A, b, 0.01).status == ts.Status.INFEASIBLE).all()


def test_an_unfinished_problem_says_so(monkeypatch, generator):
    monkeypatch.setattr(batch, "MAX_STEPS_PER_COLUMN", 0)
    A, b = moments(*regression(generator, 50, 12))
    solution = ts.dantzig(A, b, designs.vector([[100.0], [1e-3]], generator))
    assert solution.status.tolist() == [ts.Status.CONVERGED, ts.Status.UNFINISHED]
    assert solution.violation[1] > 1e-6


@pytest.mark.parametrize("name", ["case2", "wide", "duplicates", "ar99"])
def test_float32_reaches_its_tolerance(name, solver, generator):
    X, y = PROBLEMS[name](generator)
    A, b = moments(X, y)
    lam = 0.02 * b.abs().max()
    path = ts.dantzig_path(X.float(), y.float(), [float(lam)], method=solver)
    assert path.theta.dtype == torch.float32
    assert path.converged.all()
    assert_optimal(path.theta[0].double(), A, b, lam, rtol=1e-3)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_common_units_do_not_matter(unit, solver, generator):
    A, b = moments(*regression(generator, 50, 12))
    scaled = ts.dantzig(A * unit**2, b * unit, 0.05 * unit, method=solver)
    assert scaled.converged
    torch.testing.assert_close(scaled.theta * unit, ts.dantzig(A, b, 0.05).theta)


@pytest.mark.parametrize(("dtype", "tiny"), [(torch.float32, 1e-30), (torch.float64, 1e-300)])
def test_a_tiny_diagonal_does_not_overflow_the_scaling(dtype, tiny, solver):
    A, b = torch.tensor([[tiny, 1e10], [1e10, tiny]], dtype=dtype), torch.tensor([2e10, -3e10], dtype=dtype)
    solution = ts.dantzig(A, b, 1e10, method=solver)
    torch.testing.assert_close(solution.theta, torch.tensor([-2.0, 1.0], dtype=dtype))


def test_columns_in_very_different_units(solver, generator):
    X, y = regression(generator, 80, 12)
    A, b = moments(X * torch.logspace(-2, 2, 12, dtype=torch.float64), y)
    solution = ts.dantzig(A, b, 0.01, method=solver)
    assert solution.converged
    assert_optimal(solution.theta, A, b, 0.01)


def test_grids_may_be_unsorted_or_single(generator):
    X, y = regression(generator, 50, 12)
    path = ts.dantzig_path(X, y, [0.05, 100.0, 0.3])
    for theta, lam in zip(path.theta, [0.05, 100.0, 0.3], strict=True):
        torch.testing.assert_close(theta, ts.dantzig_path(X, y, [lam]).theta[0])
    assert not path.theta[1].any()


def test_a_very_wide_path_is_certified_without_its_matrix(solver, generator):
    X = designs.normal((60, 50_000), generator)  # its Gram matrix would take 20 GB
    y = X[:, [5, 40_000]].sum(1) + 0.1 * designs.normal((60,), generator)
    lams = designs.vector([0.6, 0.3, 0.1], generator)
    path = ts.dantzig_path(X, y, lams, method=solver)
    assert path.converged.all()
    # Weak duality, recomputed here, proves each answer optimal.
    b = y @ X / 60
    assert ((b - path.theta @ X.T @ X / 60).abs().amax(1) <= lams * (1 + 1e-6)).all()
    assert (path.dual @ X.T @ X / 60).abs().max() <= 1 + 1e-6
    torch.testing.assert_close(path.theta.abs().sum(1), path.dual @ b - lams * path.dual.abs().sum(1))


def test_any_start_leads_to_the_same_answer(solver, generator):
    A, b = moments(*regression(generator, 60, 30, rho=0.9))
    b = b + 0.1 * designs.normal((20, 30), generator)
    lam = designs.vector(0.1, generator)
    elsewhere = solve(Dense(A + 0.3 * torch.eye(30)), b.flip(0), lam / 2)
    warm = solve(Dense(A), b, lam, solver, start=elsewhere.pair)
    assert warm.converged.all()
    torch.testing.assert_close(warm.theta, ts.dantzig(A, b, lam).theta)


def test_implicit_matrices_equal_their_dense_forms(generator):
    windows = ts.lagged(designs.normal((90,), generator), 9)[0]
    weight, scale = designs.normal((3, 81), generator).abs(), designs.normal((3, 9), generator)
    left, right = designs.normal((3, 9, 2), generator), designs.normal((3, 2, 9), generator)
    dense = (windows.T @ (weight.unsqueeze(-1) * windows) - left @ right) * scale[:, None] * scale[..., None]
    matrix = Reduced(Gram(Rows((windows,)), weight), left, right, scale)
    theta, dual = designs.normal((2, 3, 9), generator)
    torch.testing.assert_close(matrix.products(theta, dual), Dense(dense).products(theta, dual))
    rows, columns = torch.tensor([[4, 0], [1, 2], [8, 3]]), torch.tensor([7, 1, 2])
    expected = torch.stack([dense[i][rows[i]][:, columns] for i in range(3)])
    torch.testing.assert_close(matrix.block(rows, columns), expected)


def test_admm_alone_solves_the_papers_case(monkeypatch, generator):
    X, y = PROBLEMS["case2"](generator)
    monkeypatch.setattr("torchsparse_ts.solvers.admm.driver.MAX_ITERATIONS", 20_000)
    monkeypatch.setattr("torchsparse_ts.solvers.stored._pivot_again", lambda *args, **kwargs: None)
    assert ts.dantzig_path(X, y, [1.0, 0.3, 0.1], method="admm").converged.all()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ts.dantzig(torch.ones(2, 3), torch.ones(3), 0.1), "A must be"),
        (lambda: ts.dantzig(torch.ones(4, 3, 3), torch.ones(5, 3), 0.1), "do not broadcast"),
        (lambda: ts.dantzig(torch.eye(3), torch.ones(3), 0.1, method="simplex"), "must be one of"),
        (lambda: ts.dantzig(torch.eye(3), torch.ones(3), 0.1, tol=0.0), "tol must be positive"),
        (lambda: ts.dantzig_path(torch.ones(5, 3), torch.ones(4), [0.1]), "X must be"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_a_batch_beyond_memory_is_refused_at_once():
    with pytest.raises(MemoryError, match="GB"):
        ts.dantzig(torch.eye(100), torch.ones(100).expand(10**10, -1), 0.1)


def test_admm_is_not_slowed_by_one_large_eigenvalue(generator):
    X, y = PROBLEMS["case2"](generator)
    lams = moments(X, y)[1].abs().max() * torch.logspace(0, -2.3, 20, dtype=torch.float64)
    assert ts.dantzig_path(X, y, lams, method="admm").n_iter.median() <= 200


def test_a_lag_matrix_is_read_in_small_chunks_beside_a_narrow_one(generator):
    windows, sizes = ts.lagged(designs.normal((20_100,), generator), 100)[0], []

    def read(chunk):
        sizes.append(chunk.numel())
        return chunk

    weight, narrow = designs.normal((20_000,), generator), designs.normal((20_000, 1), generator)
    found = weighted_product(Rows((windows,), read), weight, Rows((narrow,)))
    torch.testing.assert_close(found, windows.T @ (weight[:, None] * narrow))
    assert max(sizes) <= CACHED_ELEMENTS


def test_a_batch_of_small_paths_equals_its_matrices_solved_directly(generator):
    X, y = designs.normal((23, 700, 20), generator), designs.normal((23, 700), generator)
    path = ts.dantzig_path(X, y, [0.02])
    torch.testing.assert_close(path.theta[:, 0], ts.dantzig(*moments(X, y), 0.02).theta)
