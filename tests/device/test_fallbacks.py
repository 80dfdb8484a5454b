"""Devices that cannot serve."""

import pandas as pd
import pytest
import torch

import torchsparse_ts as ts
from torchsparse_ts.linalg import devices


def test_a_default_device_does_not_reach_a_fit(rng):
    x = rng.poisson(3, (200, 3))
    expected = ts.INAR(2).fit(x)
    with torch.device("meta"):
        model = ts.INAR(2).fit(x)
        found = model.granger(), model.forecast(2)
    assert found[0].equals(expected.granger())
    assert found[1].equals(expected.forecast(2))


def test_mps_is_refused_by_name(rng):
    with pytest.raises(ValueError, match="no float64"):
        ts.Autoregression(1, device="mps").fit(rng.normal(size=50))


def test_a_full_gpu_leaves_the_fit_to_the_cpu(meter, monkeypatch, rng):
    x = rng.normal(size=(100, 2)).cumsum(0)
    expected = ts.Autoregression(1).fit(x).coef_
    monkeypatch.setattr(devices, "GPU_MIN_WORK", 0)
    meter.reset(meter.held + 100)
    with pytest.warns(UserWarning, match="out of memory"):
        assert (ts.Autoregression(1).fit(x).coef_ == expected).all()


def test_a_gpu_that_fills_up_after_the_fit_leaves_the_tables_to_the_cpu(meter, monkeypatch, rng):
    x = rng.normal(size=(100, 2)).cumsum(0)
    expected = ts.Autoregression(1).fit(x)
    monkeypatch.setattr(devices, "GPU_MIN_WORK", 0)
    model = ts.Autoregression(1).fit(x)
    meter.reset(meter.held + 100)
    for call in ("conf_int", "granger"):
        with pytest.warns(UserWarning, match=rf"{call}\(\) runs on the CPU"):
            pd.testing.assert_frame_equal(getattr(model, call)(), getattr(expected, call)())
    with pytest.warns(UserWarning, match=r"forecast\(\) runs on the CPU"):
        pd.testing.assert_frame_equal(model.forecast(2), expected.forecast(2))
