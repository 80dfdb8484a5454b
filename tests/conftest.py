from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def _one_thread():
    torch.set_num_threads(1)


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["pivot", "admm"])
def solver(request):
    return request.param


@pytest.fixture
def outside_data():
    """Read a real data set that may lie beside the checkout; skip the test if it does not."""

    def read(name):
        path = Path(__file__).parents[2] / "shared" / "data" / name
        if not path.exists():
            pytest.skip(f"{name} is not here")
        return pd.read_csv(path, index_col=0)

    return read


@pytest.fixture
def threads(request):
    """torch runs on as many threads as the test's parameter says."""
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)
