"""Parts of the tests of links, each against what it is meant to do."""

import numpy as np
import torch
from scipy.signal import lfilter

import torchsparse_ts as ts
from torchsparse_ts.links import graph, own_past


def test_genomic_control_removes_what_all_pairs_share(rng):
    z = np.abs(rng.normal(size=(40, 40)))
    controlled = graph._against_the_median(3 * z, 3 * z)
    np.testing.assert_allclose(controlled, z, rtol=0.1)
    np.testing.assert_array_equal(graph._against_the_median(z / 2, z / 2), z / 2)


def test_echoes_are_the_residuals_at_the_lags_where_they_repeat(rng):
    residual = torch.from_numpy(lfilter([1], [1, *[0] * 29, -0.5], rng.normal(size=(1, 2000))))
    strongest = own_past.echoes(residual, torch.arange(2000)).columns[0, 0]
    torch.testing.assert_close(strongest[30:], residual[0, :-30])


def test_a_far_lag_of_the_target_is_not_credited_to_a_series_that_copies_it(rng, monkeypatch):
    """b repeats a after 29 steps, and a repeats itself after 30. So b adds nothing to a's own past."""
    a = lfilter([1], [1, *[0] * 29, -0.3], rng.normal(size=1500))
    table = np.c_[a, np.roll(a, 29) + rng.normal(size=1500)]

    def p_value():
        return ts.Autoregression(1, deterministic=None).fit(table).granger()["p_value"].iloc[1]

    assert p_value() > 0.01
    monkeypatch.setattr(own_past, "MAX_ECHOES", 0)
    assert p_value() < 1e-6
