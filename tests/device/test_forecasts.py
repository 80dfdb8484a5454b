"""Paths that are drawn on a GPU are the CPU's."""

import numpy as np
import pandas as pd
import pytest

import torchsparse_ts as ts
from torchsparse_ts.forecast import paths
from torchsparse_ts.forecast.forecaster import Forecaster

pytestmark = pytest.mark.cuda
DAYS = pd.date_range("2020", periods=400)


def panel(rng, level=6.0):
    """Counts with a week, a common factor, a link and gaps."""
    common = pd.Series(rng.normal(size=len(DAYS))).ewm(alpha=0.2).mean().to_numpy()
    rate = level * np.exp(0.4 * np.sin(2 * np.pi * np.arange(len(DAYS)) / 7) + common)
    counts = rng.poisson(rate[:, None], (len(DAYS), 10)).astype(float)
    counts[1:, 1] += rng.binomial(counts[:-1, 0].astype(int), 0.6)
    counts[[100, -1], [2, 3]] = np.nan
    return pd.DataFrame(counts, DAYS)


def closed_on_sundays(rng):
    return (panel(rng, 100.0) + 0.5).mul(DAYS.day_of_week != 6, axis=0)


def runs(rng):
    return [panel(rng).iloc[:60, :3] + 5.5 * level for level in range(6)]


def saturating(lags, theta):
    return lags.tanh() @ theta


def blurred_path(rng):
    return pd.DataFrame(rng.normal(size=(600, 2))).ewm(alpha=0.05).mean() + 0.08 * rng.normal(size=(600, 2))


CASES = {
    "counts": (ts.INAR, (2,), {}, panel),
    "large counts": (ts.INAR, (2,), {}, lambda rng: panel(rng, 200.0)),
    "one series": (ts.INAR, (2,), {}, lambda rng: panel(rng)[0]),
    "mixed": (ts.Autoregression, (2,), {}, lambda rng: panel(rng) + np.arange(10) % 2 / 3),
    "closed": (ts.Autoregression, (2,), {}, closed_on_sundays),
    "runs": (ts.Autoregression, (1,), {}, runs),
    "splines": (ts.Autoregression, (1,), {"basis": ts.Splines()}, lambda rng: panel(rng).iloc[:, :2]),
    "exponential": (ts.Autoregression, (1, "exponential"), {}, lambda rng: panel(rng).iloc[:, :2]),
    "own drift": (ts.Autoregression, (1, saturating), {}, blurred_path),
    "shared counts": (ts.INAR, (2,), {"shared": True}, panel),
    "shared": (ts.Autoregression, (2,), {"shared": True}, panel),
    "diffusion": (ts.OrnsteinUhlenbeck, (), {}, blurred_path),
}


@pytest.mark.parametrize("name", CASES)
def test_a_seed_gives_the_cpus_forecast(name, gpu, rng, monkeypatch):
    kind, arguments, options, make = CASES[name]
    model = kind(*arguments, device="cpu", **options).fit(make(rng))
    combining = [{}] if name == "diffusion" else [{"combine": True}, {"combine": False}]
    expected = [model.forecast(3, n_paths=40, **each) for each in combining]

    places = []
    continued = paths.Process._continued

    def noting(self, run, *others):
        places.append(run.values.device.type)
        return continued(self, run, *others)

    def noting_combined(self, origins, *others):
        places.append(origins.run.values.device.type)
        return combined(self, origins, *others)

    combined = Forecaster.paths
    monkeypatch.setattr(paths.Process, "_continued", noting)
    monkeypatch.setattr(Forecaster, "paths", noting_combined)
    vars(model._result).pop("_combinations", None)  # The members are fitted on the GPU too.
    monkeypatch.setattr(paths, "GPU_CELLS", 0)
    monkeypatch.setattr(ts.Fit, "work_device", gpu)  # `test_fits.py` tests the fits themselves.
    for each, on_host in zip(combining, expected, strict=True):
        pd.testing.assert_frame_equal(model.forecast(3, n_paths=40, **each), on_host)
    assert set(places) == {gpu.type}
