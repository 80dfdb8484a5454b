"""A GPU gives the CPU's solutions."""

import pytest
import torch

import torchsparse_ts as ts
from experiments import designs
from torchsparse_ts.linalg import devices

pytestmark = pytest.mark.cuda
LAMS = [0.8, 0.3, 0.15]


def problems(shape, generator, responses=()):
    X = designs.correlated_columns(shape, 0.5, generator)
    return X, X[..., :3].sum(-1) + designs.normal((*responses, *shape[:-1]), generator)


def assert_same_norms(found, X, y, lams=LAMS, rtol=1e-5):
    assert found.converged.all()
    expected = ts.dantzig_path(X, y, lams).theta.abs().sum(-1)
    torch.testing.assert_close(found.theta.abs().sum(-1).cpu().double(), expected, rtol=rtol, atol=1e-6)


@pytest.mark.parametrize("method", ["auto", "admm", "pivot"])
@pytest.mark.parametrize(
    ("shape", "responses"), [((70, 60, 20), ()), ((3, 200, 80), (4,)), ((100, 2000), ()), ((60, 700), (70,))]
)
def test_paths(shape, responses, method, gpu, generator):
    X, y = problems(shape, generator, responses)
    found = ts.dantzig_path(X.to(gpu), y.to(gpu), torch.tensor(LAMS, dtype=X.dtype), method=method)
    assert {part.device for part in vars(found).values()} == {gpu}
    assert_same_norms(found, X, y)


def test_float32_is_certified_with_tf32_on(gpu, request, generator):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    torch.backends.cuda.matmul.allow_tf32 = True
    X, y = (part.float() for part in problems((120, 100, 20), generator))
    found = ts.dantzig_path(X.to(gpu), y.to(gpu), LAMS)
    assert found.theta.dtype == torch.float32
    assert_same_norms(found, X.double(), y.double())


def test_bad_problems_leave_their_batch_alone(gpu, generator):
    A, b = torch.eye(5, dtype=torch.float64).repeat(80, 1, 1), designs.normal((80, 5), generator) + 3
    A[1, 0, 0], A[2] = torch.nan, 0.0
    found = ts.dantzig(A.to(gpu), b.to(gpu), 0.5)
    assert found.status[:3].tolist() == [ts.Status.CONVERGED, ts.Status.NON_FINITE, ts.Status.INFEASIBLE]
    torch.testing.assert_close(found.theta[3:].cpu(), torch.nn.functional.softshrink(b[3:], 0.5))


@pytest.mark.parametrize("reported", ["truly", "as plenty"])
@pytest.mark.parametrize("shape", [(200, 100), (20, 200, 40)])
def test_a_batch_is_split_to_fit_in_memory(shape, reported, gpu, meter, monkeypatch, generator):
    X, y = problems(shape, generator, (20,) if len(shape) == 2 else ())
    data, lams = (X.to(gpu), y.to(gpu)), torch.logspace(0, -1.5, 20, dtype=X.dtype)
    meter.reset(torch.inf)
    ts.dantzig_path(*data, lams, method="admm")
    limit = meter.held + (meter.peak - meter.held) / 2
    meter.reset(limit)
    total = limit if reported == "truly" else 1e12
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (total - meter.held, 1e12))
    assert (devices.free_numbers(gpu) < limit) == (reported == "truly")
    assert_same_norms(ts.dantzig_path(*data, lams, method="admm"), X, y, lams)


def test_a_large_batch_is_waited_for_a_few_times(gpu, meter, generator):
    data = [part.to(gpu) for part in problems((300, 60, 20), generator)]
    meter.reset(torch.inf)
    assert ts.dantzig_path(*data, LAMS).n_iter.min() >= 25
    assert meter.waits.total() <= 12
