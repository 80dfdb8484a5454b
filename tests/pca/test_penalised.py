import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchsparse_ts.pca import sparse_pca

both_penalties = pytest.mark.parametrize("penalty", ["l1", "l0"])


def spiked(seed, n=60, p=12, batch=()):
    """Data and their β⁰, which has three loadings."""
    rng = np.random.default_rng(seed)
    truth = np.r_[2.0, -1.5, 1, np.zeros(p - 3)]
    data = rng.normal(size=(*batch, n, p)) + rng.normal(size=(*batch, n, 1)) * truth
    return torch.tensor(data), torch.tensor(truth)


def paper_objective(X, beta, lam, penalty):
    """Definition 2.1, less its constant term."""
    S = X.T @ X / len(X)
    size = beta.abs().sum() if penalty == "l1" else int(beta.count_nonzero())
    return float((S - beta.outer(beta)).square().sum() / 4 - S.square().sum() / 4 + lam * size)


class LargestTensor(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for leaf in filter(torch.is_tensor, tree_leaves(result)):
            self.numbers = max(self.numbers, leaf.untyped_storage().nbytes() // leaf.element_size())
        return result


@both_penalties
@pytest.mark.parametrize(("n", "p"), [(60, 12), (10, 40)])
@pytest.mark.parametrize("start", [None, "ones"])
def test_no_penalty_gives_pca(penalty, n, p, start):
    X, truth = spiked(0, n, p)
    _, singular, vectors = np.linalg.svd(X.numpy())
    beta = sparse_pca(X, 0, penalty, start=start and torch.ones_like(truth)).beta.numpy()
    np.testing.assert_allclose(
        beta * np.sign(beta @ vectors[0]), singular[0] / n**0.5 * vectors[0], atol=1e-6
    )


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("radius", [0.2, 0.8])
def test_l1_equals_a_generic_constrained_solver(seed, radius):
    X, center = spiked(seed, p=8)
    S, lam, split = (X.T @ X / len(X)).numpy(), 0.3 * (1 + seed), np.hstack([np.eye(8), -np.eye(8)])
    generic = minimize(
        lambda z: ((S - np.outer(split @ z, split @ z)) ** 2).sum() / 4 + lam * z.sum(),
        np.maximum(center.numpy() @ split, 0),
        method="SLSQP",
        bounds=[(0, None)] * 16,
        constraints={"type": "ineq", "fun": lambda z: radius**2 - ((split @ z - center.numpy()) ** 2).sum()},
        options={"ftol": 1e-13, "maxiter": 500},
    )
    solution = sparse_pca(X, lam, center=center, radius=radius)
    assert solution.converged
    np.testing.assert_allclose(solution.beta, split @ generic.x, atol=1e-4)


def test_l0_is_pca_on_the_true_support():
    X, _ = spiked(1, n=200)
    beta = sparse_pca(X, 0.5, "l0").beta
    values, vectors = np.linalg.eigh(X[:, :3].T @ X[:, :3] / len(X))
    np.testing.assert_allclose(
        beta.abs(), np.r_[abs(vectors[:, -1]) * values[-1] ** 0.5, np.zeros(9)], atol=1e-6
    )


@both_penalties
@pytest.mark.parametrize("seed", range(3))
def test_every_step_is_feasible_and_lowers_the_papers_objective(penalty, seed):
    X, truth = spiked(seed, n=20, p=30)
    center, objectives = truth + 0.2, []
    for steps in range(12):
        solution = sparse_pca(X, 0.3, penalty, center, 0.9, max_iter=steps)
        objectives.append(paper_objective(X, solution.beta, 0.3, penalty))
        assert solution.objective == pytest.approx(objectives[-1])
        assert (solution.beta - center).norm() <= 0.9 + 1e-12
    assert np.diff(objectives).max() <= 1e-10
    assert objectives[-1] < objectives[0]


def test_stationarity_bounds_the_error_in_the_optimality_conditions():
    X, _ = spiked(0, n=30, p=50)
    for tol in (1e-2, 1e-4, 1e-9):
        solution = sparse_pca(X, 0.5, tol=tol)
        beta = solution.beta
        gradient = beta.norm() ** 2 * beta - X.T @ (X @ beta) / len(X)
        error = torch.where(beta != 0, gradient + 0.5 * beta.sign(), (gradient.abs() - 0.5).clamp(min=0))
        assert error.norm() / beta.norm() ** 3 <= 3 * solution.stationarity <= 3 * tol
    assert not sparse_pca(X, 0.5, max_iter=2).converged


@both_penalties
def test_data_sets_and_penalties_broadcast_and_a_bad_one_spoils_nothing(penalty):
    X, center = spiked(0, batch=(3,))
    X[1, 0, 0] = torch.nan
    lams = torch.tensor([[0.05], [0.5]], dtype=torch.float64)
    for ball in ({}, {"center": center, "radius": 0.3}):
        together = sparse_pca(X, lams, penalty, **ball)
        assert together.converged.tolist() == [[True, False, True]] * 2
        assert together.n_iter.max() < 200
        for level, sample in [(0, 0), (1, 0), (1, 2)]:
            alone = sparse_pca(X[sample], lams[level, 0], penalty, **ball)
            torch.testing.assert_close(together.beta[level, sample], alone.beta)


@both_penalties
def test_a_covariance_matrix_gives_the_answer_of_its_data(penalty):
    X, _ = spiked(0, n=20, p=30)
    given = sparse_pca(X.T @ X / len(X), 0.3, penalty, covariance=True)
    torch.testing.assert_close(given.beta, sparse_pca(X, 0.3, penalty).beta)


def test_wide_data_are_neither_squared_nor_copied_for_each_penalty():
    X, _ = spiked(0, n=40, p=300, batch=(2,))
    with LargestTensor() as largest:
        sparse_pca(X, torch.linspace(0.5, 1, 5)[:, None], max_iter=3)
    assert largest.numbers == X.numel()


@pytest.mark.parametrize(("penalty", "power"), [("l1", 3), ("l0", 4)])
@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_answer_follows_the_unit_and_keeps_the_dtype(penalty, power, unit, dtype):
    X, center = spiked(0)
    expected = sparse_pca(X, 0.4, penalty, center, 0.3).beta.to(dtype)
    scaled = (unit * X).to(dtype).requires_grad_()
    solution = sparse_pca(scaled, 0.4 * unit**power, penalty, unit * center, 0.3 * unit)
    assert solution.converged
    torch.testing.assert_close(solution.beta / unit, expected, rtol=0, atol=2e-3)


@both_penalties
@pytest.mark.parametrize("lam", [30, 1e9, np.inf])
def test_a_large_penalty_gives_zero(penalty, lam):
    solution = sparse_pca(spiked(0)[0], lam, penalty)
    assert solution.converged
    assert not solution.beta.any()


def test_zero_data_give_zero_and_a_ball_around_zero_does_not():
    X, truth = spiked(0)
    assert sparse_pca(0 * X, 0.1).converged
    bounded = sparse_pca(X, 0, center=0 * truth, radius=1).beta
    torch.testing.assert_close(bounded, torch.nn.functional.normalize(sparse_pca(X, 0).beta, dim=0))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"lam": -1}, "lam must be non-negative"),
        ({"lam": np.nan}, "lam must be non-negative"),
        ({"penalty": "l2"}, "'l2'"),
        ({"radius": 1}, "needs a center"),
        ({"center": torch.ones(5)}, "center must have shape"),
        ({"covariance": True}, "square"),
        ({"X": torch.ones(2, 5, 3), "lam": torch.ones(3)}, "do not broadcast"),
        ({"X": torch.ones(5)}, "shape"),
        ({"X": np.ones((5, 3))}, "tensor"),
    ],
)
def test_bad_arguments_are_named(change, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        sparse_pca(**{"X": spiked(0)[0], "lam": 0.1} | change)
