"""The compiled product of tall matrices, against torch's own."""

import pytest
import torch

from torchsparse_ts.linalg.dots import dots


def tall(rng, *shape):
    """Stored by columns, with NaN around each, which shows any read beyond one."""
    *batch, n, k = shape
    room = torch.full((*batch, k, n + 16), torch.nan, dtype=torch.float64)
    room[..., 8:-8] = torch.from_numpy(rng.normal(size=(*batch, k, n)))
    return room[..., 8:-8].mT


@pytest.mark.parametrize("threads", [1, 2, 5], indirect=True)
def test_any_shape_on_any_number_of_threads(rng, threads, monkeypatch):
    monkeypatch.setattr("torchsparse_ts.linalg.dots.PART_WORK", 1)
    monkeypatch.setattr("torchsparse_ts.linalg.threads.PART_WORK", 1)
    for _ in range(60):
        n = int(rng.integers(256, 2500))
        m, k = rng.integers(1, rng.choice([6, 140]), 2).tolist()
        of_left, of_weight, of_right = ((3,) * int(rng.random() < 0.3) for _ in range(3))
        left = tall(rng, *of_left, n, m)
        right = tall(rng, *of_right, n, k)
        weight = torch.from_numpy(rng.uniform(size=(*of_weight, n)))
        weighted = (left * weight.unsqueeze(-1)).mT
        torch.testing.assert_close(dots(left, weight, right), weighted @ right)
        index = torch.from_numpy(rng.integers(m, size=5))
        picked = (weighted @ left)[..., index, :][..., index]
        torch.testing.assert_close(dots(left, weight, None, index), picked)
