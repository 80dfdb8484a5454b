"""The GPU gives the CPU's answers. Run these with `pytest -m cuda`."""

import pytest
import torch

import torchsparse_ts as ts
from experiments import designs

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("shape", [(50, 200, 20), (100, 2000)])
def test_paths(shape, dtype, solver, generator):
    X = designs.correlated_columns(shape, 0.5, generator)
    y = X[..., :3].sum(-1) + designs.normal(shape[:-1], generator)
    found = ts.dantzig_path(X.to("cuda", dtype), y.to("cuda", dtype), [0.8, 0.3, 0.15], method=solver)
    assert found.theta.is_cuda
    assert found.converged.all()
    expected = ts.dantzig_path(X, y, [0.8, 0.3, 0.15]).theta.abs().sum(-1)
    torch.testing.assert_close(found.theta.abs().sum(-1).cpu().double(), expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("drift", [None, "exponential", lambda y, theta: y @ theta])
def test_two_step(drift, generator):
    sample = designs.DESIGNS["case1"](8, generator)
    found = ts.two_step(sample.features.cuda(), sample.response.cuda(), drift)
    torch.testing.assert_close(found.coef.cpu(), ts.two_step(sample.features, sample.response, drift).coef)


def test_simulators_and_the_runner_stay_on_the_device():
    def study(size, generator):
        options = {"batch": (size,), "generator": generator}
        paths = [
            ts.simulate.inar([0.5], 1.0, 10, **options),
            ts.simulate.ornstein_uhlenbeck(-1.0, 10, 0.1, **options),
            ts.simulate.hawkes(1.0, 0.5, 10.0, **options)[0],
        ]
        return {"on the device": [all(path.is_cuda for path in paths)] * size}

    assert ts.monte_carlo(study, 4, chunk_size=2)["on the device"].all()


@pytest.mark.parametrize("penalty", ["l1", "l0"])
def test_sparse_pca(penalty, generator):
    panel = ts.simulate.spiked_var((torch.arange(100) < 5).double(), 0.9, 200, generator=generator)
    found, expected = (ts.SparsePCA(penalty=penalty).fit(data).beta_ for data in (panel.cuda(), panel))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)
