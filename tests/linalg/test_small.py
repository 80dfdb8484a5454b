"""Small solves."""

import numpy as np
import torch
from scipy.optimize import nnls

from torchsparse_ts.blocks.season import harmonics_of
from torchsparse_ts.linalg.small import non_negative_solve, whitening


def test_harmonics_on_part_of_their_period_come_out_orthonormal():
    steps = np.arange(8400)
    position = steps[(steps % 120 < 40) & (steps % 840 < 600)]
    for period in (120, 840):
        columns = torch.from_numpy(np.stack([*harmonics_of(period, 24, position).values()]))
        gram = columns @ columns.T
        change, used = whitening(gram, gram.diagonal(), 1e-8)
        assert used.sum() >= 6
        np.testing.assert_allclose((change @ columns) @ (change @ columns).T, used.diag(), atol=0.02)


def test_the_non_negative_solve_is_scipys(rng):
    X, y = rng.normal(size=(30, 10, 4)), rng.normal(size=(30, 10))
    found = non_negative_solve(*map(torch.from_numpy, (X.mT @ X, np.einsum("bnp,bn->bp", X, y))))
    np.testing.assert_allclose(found, [nnls(*pair)[0] for pair in zip(X, y, strict=True)], atol=1e-10)
