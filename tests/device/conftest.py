"""These tests run on CUDA with `pytest -m cuda`. `tests/test_stand_in.py` runs them on the stand-in."""

import os

import pytest
import torch

STAND_IN = "TORCHSPARSE_TS_STAND_IN" in os.environ
if STAND_IN:
    from experiments import standin


@pytest.fixture
def meter():
    if not STAND_IN:
        pytest.skip("needs the stand-in's counters")
    with standin.standing_in() as counts:
        yield counts


@pytest.fixture
def gpu(request):
    if STAND_IN:
        request.getfixturevalue("meter")
        return standin.DEVICE
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    return torch.device("cuda", 0)


@pytest.fixture
def triton_device():
    """Without a GPU, the kernels run under Triton's interpreter."""
    pytest.importorskip("triton")
    if not (STAND_IN or torch.cuda.is_available()):
        pytest.skip("needs CUDA")
    return torch.device("cpu" if STAND_IN else "cuda")
