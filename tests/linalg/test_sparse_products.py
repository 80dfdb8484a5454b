"""Products that skip work, against the plain ones."""

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

from experiments import designs
from torchsparse_ts.linalg.filters import exponential_means
from torchsparse_ts.linalg.matrix import Dense
from torchsparse_ts.linalg.picked import can_pick, picked_products, whitened
from torchsparse_ts.linalg.rows import Rows, is_sparse_product


@pytest.mark.parametrize("own_matrices", [(), (30,)])
@pytest.mark.parametrize(("n", "k", "m"), [(80, 17, 1), (333, 9, 6), (1001, 4, 4)])
def test_picked_columns(n, k, m, own_matrices, generator):
    X = designs.normal((*own_matrices, 20, n), generator).mT
    index = designs.normal((30, 20), generator).topk(k).indices
    used = torch.arange(k) < torch.randint(k + 1, (30, 1, 1), generator=generator)
    maps = designs.normal((30, m, k), generator) * used
    lower = designs.normal((30, k, k), generator).tril() * used * used.mT
    assert can_pick(Rows((X,)), index)
    picked = X.expand(30, -1, -1).take_along_dim(index.unsqueeze(1), 2).mT
    torch.testing.assert_close(picked_products(X, index, maps), maps @ picked)
    start = torch.randint(k - m + 1, (30, 1), generator=generator)
    lines, squares = whitened(X, index, lower, start, m)
    rows = (start + torch.arange(m)).unsqueeze(2)
    torch.testing.assert_close(lines, (lower @ picked).take_along_dim(rows, 1))
    torch.testing.assert_close(squares, (lower @ picked).square().sum(1))


@pytest.mark.parametrize("is_symmetric", [False, True])
def test_sparse_coefficients(is_symmetric, generator):
    matrix = designs.normal((600, 600), generator)
    matrix = matrix + matrix.T if is_symmetric else matrix
    theta, dual = designs.normal((2, 3, 20, 600), generator).hardshrink(2.5)
    assert is_sparse_product(matrix, theta, 600)
    torch.testing.assert_close(Rows((matrix,)).times(theta), theta @ matrix.T)
    torch.testing.assert_close(Rows((matrix,), torch.neg).times(theta), -theta @ matrix.T)
    torch.testing.assert_close(Dense(matrix).products(theta, dual), (theta @ matrix.T, dual @ matrix))


@pytest.mark.parametrize("rate", [0.01, 0.4, 1.0])
def test_exponential_means(rate, generator):
    values = designs.normal((3, 5000), generator)
    np.testing.assert_allclose(
        exponential_means(values, rate), lfilter([0, rate], [1, rate - 1], values), atol=1e-12
    )
