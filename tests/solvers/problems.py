"""Problems that the solver tests share, and the check against HiGHS."""

import numpy as np
import pytest
import torch

from experiments import designs
from tests.reference import highs_dantzig


def regression(generator, n, p, rho=0.5):
    X = designs.correlated_columns((n, p), rho, generator)
    return X, X[:, :12:3] @ designs.vector([1, -1, 1, 0.5], generator) + designs.normal((n,), generator)


def paper_case(name):
    def make(generator):
        sample = designs.DESIGNS[name](1, generator)
        X, y = sample.features[0], sample.response[0]
        return (X - X.mean(0)) / X.std(0), y - y.mean()

    return make


def duplicated(generator):
    X, y = regression(generator, 60, 20)
    return torch.cat([X, X[:, :8], -X[:, :3], X[:, :1] + X[:, 3:4], 0 * X[:, :1]], 1), y


def tied(generator):
    X = torch.randint(2, (16, 40), generator=generator).double()
    return X, torch.randint(3, (16,), generator=generator).double()


PROBLEMS = {
    **{name: paper_case(name) for name in ("case1", "case2", "case3", "case4")},
    "wide": lambda generator: regression(generator, 40, 150),
    "duplicates": duplicated,
    "ties": tied,
    "ar99": lambda generator: regression(generator, 150, 60, rho=0.99),
}


def moments(X, y):
    return X.mT @ X / X.shape[-2], (y.unsqueeze(-2) @ X).squeeze(-2) / X.shape[-2]


def assert_optimal(theta, A, b, lam, rtol=1e-6):
    assert float(theta.abs().sum()) == pytest.approx(np.abs(highs_dantzig(A, b, lam)).sum(), rel=rtol)
    assert ((b - A @ theta).abs() <= lam * (1 + rtol) + 1e-3 * rtol * b.abs().max()).all()
