"""The elimination in torch against the compiled one."""

import pytest
import torch

from experiments import designs
from torchsparse_ts.estimation.select.batched_elimination import eliminated_in_step
from torchsparse_ts.estimation.select.elimination import eliminated


@pytest.mark.parametrize("is_robust", [False, True])
def test_both_loops_drop_the_same_terms(is_robust, generator):
    X = designs.correlated_columns((200, 60, 12), 0.7, generator)
    inverse = torch.linalg.inv(X.mT @ X / 60)
    scores = X * designs.normal((200, 60, 1), generator) @ inverse / 60
    sandwich = scores.mT @ scores if is_robust else None
    coef = 0.3 * designs.normal((200, 12), generator)
    ones = torch.ones(200, 1).double()
    masks = torch.rand(3, 200, 12, generator=generator) < 0.2
    parts = coef, inverse, sandwich, ones, 48 * ones, torch.full_like(coef, 2.8), *masks
    expected, _ = eliminated(*(part if part is None else part.numpy() for part in parts))
    assert 0.2 < expected.mean() < 0.8
    assert (eliminated_in_step(*parts).numpy() == expected).all()
