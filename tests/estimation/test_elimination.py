"""Elimination by sweeps, against a new regression after each drop."""

import numpy as np
import pytest
import torch

from experiments import designs
from torchsparse_ts.estimation.select.elimination import eliminated

ROWS, CUTOFF = 60, 2.0


def refitting(X, y, is_robust, kept, positive, preferred):
    """Robust errors keep the residuals of the first fit."""
    left = np.ones(X.shape[1], dtype=bool)
    first = y - X @ np.linalg.lstsq(X, y)[0]
    while left.any():
        hat = np.linalg.pinv(X[:, left])
        coef = hat @ y
        variance = (hat**2).sum(1) * ((y - X[:, left] @ coef) ** 2).sum() / (ROWS - left.sum())
        variance = np.maximum(variance, is_robust * hat**2 @ first**2)
        t = np.where(positive[left], coef, abs(coef)) / variance**0.5
        if not len(failing := np.flatnonzero((t <= CUTOFF) & ~kept[left])):
            break
        weakest = min(failing, key=lambda slot: (preferred[left][slot], t[slot]))
        left[np.flatnonzero(left)[weakest]] = False
    return ~left


@pytest.mark.parametrize("is_robust", [False, True])
def test_it_drops_the_terms_that_refits_would(is_robust, generator):
    X = designs.correlated_columns((50, ROWS, 12), 0.7, generator)
    y = 0.3 * X @ designs.normal((50, 12, 1), generator) + designs.normal((50, ROWS, 1), generator)
    inverse = torch.linalg.inv(X.mT @ X / ROWS)
    coef = inverse @ X.mT @ y / ROWS
    residual = y - X @ coef
    scores = X * residual @ inverse / ROWS
    sandwich = scores.mT @ scores if is_robust else None
    masks = torch.rand(3, 50, 12, generator=generator) < 0.2
    freedom, cutoff = torch.tensor(ROWS - 12), torch.tensor(CUTOFF)
    found = eliminated(coef[..., 0], inverse, sandwich, residual.square().mean(1), freedom, cutoff, *masks)
    problems = zip(X.numpy(), y[..., 0].numpy(), *masks.numpy(), strict=True)
    expected = np.array([refitting(X, y, is_robust, *own) for X, y, *own in problems])
    assert 0.2 < expected.mean() < 0.8
    np.testing.assert_array_equal(found, expected)
