"""Products that skip work, against the plain ones."""

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

from experiments import designs
from torchsparse_ts.linalg.filters import exponential_means
from torchsparse_ts.linalg.matrix import Dense
from torchsparse_ts.linalg.rows import Rows, is_sparse_product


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
