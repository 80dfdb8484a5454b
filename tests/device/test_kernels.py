"""The Triton kernels against the plain iteration."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from experiments import designs
from torchsparse_ts.linalg.nested import changed, moved
from torchsparse_ts.solvers.admm import iteration
from torchsparse_ts.solvers.admm.setup import initial_state

pytestmark = pytest.mark.cuda


def start(p, generator, n_matrices=2, width=2):
    X = designs.correlated_columns((n_matrices, 3 * p, p), 0.7, generator)
    A = X.mT @ X / (3 * p) + 0.02 * designs.normal((n_matrices, p, p), generator)
    b = designs.normal((n_matrices, width, p), generator) / 3
    lam = 0.1 + b.flip(-1).abs() / 4
    lam[0, 0] = 1e30  # nothing moves, so that the restart meets 0 / 0
    return initial_state(A, torch.stack([b, lam, 1 + lam.clamp_max(1)]), torch.zeros(2, *b.shape).double())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("p", [5, 31, 63, 100, 130])
def test_the_kernels_follow_the_reference_through_restarts(p, triton_device, generator):
    from torchsparse_ts.solvers.admm import fused

    expected = start(p, generator)
    found = moved(changed(expected, lambda tensor, _: tensor.clone()), triton_device)
    for begun, count in [(0, 25), (25, 75)]:
        iteration.advance(expected, begun, count)
        fused.advance(found, begun, count)
        torch.testing.assert_close(vars(moved(found, "cpu")), vars(expected), rtol=1e-7, atol=1e-11)
    assert len(expected.numbers[1].unique()) > 2


@pytest.mark.parametrize(("p", "launches"), [(127, 1), (128, 4 * 50)])
def test_the_number_of_launches(p, launches, triton_device, monkeypatch, generator):
    from torchsparse_ts.solvers.admm import fused

    calls = []

    class Kernel:
        def __getitem__(self, grid):
            return lambda *arguments, **options: calls.append("kernel")

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            return func(*args, **(kwargs or {}))

    for name in ("resident", "primal_half", "dual_half"):
        monkeypatch.setattr(fused, name, Kernel())
    state = moved(start(p, generator), triton_device)
    with Watch():
        fused.advance(state, 0, 50)
    free = {"__get__", "__getitem__", "empty_like", "unbind", "dim", "get_device"}
    assert len([name for name in calls if name not in free]) == launches
