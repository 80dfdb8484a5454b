import pytest
import torch

from torchsparse_ts.linalg import devices


def test_each_worker_gets_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(devices, "_beats_the_cpu", lambda _: True)
    monkeypatch.setenv("LOCAL_RANK", "6")
    own = torch.device("cuda:2")
    assert devices.choose_device(None, None, 1e12) == devices.choose_device("cuda", None, 0) == own
    assert devices.nearest_present(torch.device("cuda:7")) == own
    assert devices.choose_device("cuda:1", None, 0) == torch.device("cuda:1")
    with pytest.raises(ValueError, match="no such CUDA device"):
        devices.choose_device("cuda:4", None, 0)


@pytest.mark.parametrize(("gpu_seconds", "chosen"), [(0.5, "cuda"), (2.0, "cpu")])
def test_a_card_with_slow_float64_is_passed_over(gpu_seconds, chosen, monkeypatch, request):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "_product_seconds", lambda at: 1.0 if at == devices.CPU else gpu_seconds)
    request.addfinalizer(devices._beats_the_cpu.cache_clear)
    assert devices.choose_device(None, None, 1e12).type == chosen
    assert devices.choose_device("cuda", None, 1e12).type == "cuda"
