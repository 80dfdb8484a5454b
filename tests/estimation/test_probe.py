"""The gains of added columns, against least squares with and without them."""

import numpy as np
import pytest
import statsmodels.api as sm
import torch

import torchsparse_ts as ts
from experiments.two_step.background import filtered
from torchsparse_ts.background.evidence import minus_log_p
from torchsparse_ts.background.scans import Grid, step_gains, wave_gains
from torchsparse_ts.core.within_runs import from_earlier_rows
from torchsparse_ts.estimation.probe import Probe

TIME = np.arange(2, 300.0)


@pytest.fixture
def case(rng):
    x = filtered([1.2, -0.5], (300,), rng)
    model = ts.Autoregression(2, deterministic=None, variance="constant").fit(x)

    def ratio(*columns, given=()):
        base = np.column_stack([x[1:-1], x[:-2], np.ones(298), *given])
        without, added = (sm.OLS(x[2:], X).fit() for X in (base, np.column_stack([base, *columns])))
        return without.df_resid * (1 - added.ssr / without.ssr)

    return Probe.of(model._result.fit), ratio


def test_effects_add_up_to_the_fall_in_the_sum_of_squares(case):
    probe, ratio = case
    columns = np.stack([TIME, 2 * TIME, np.sin(TIME)])
    added = probe.adding(torch.from_numpy(columns))
    assert added.used.tolist() == [[True, False, True]]
    np.testing.assert_allclose(
        np.cumsum(added.effects[0].numpy() ** 2)[[0, 2]], [ratio(TIME), ratio(*columns[::2])]
    )
    later = added.first(np.array([1])).absorbed()
    found = later.adding(torch.from_numpy(columns[2:])).effects.square().item()
    assert found == pytest.approx(ratio(columns[2], given=[TIME]))


def test_scans_give_every_step_and_sinusoid(case):
    (probe, ratio), grid = case, Grid.of(TIME)
    steps, waves = step_gains(probe, grid)[0], wave_gains(probe, grid)[0]
    for cell in (20, 100, 280):
        assert steps[cell] == pytest.approx(ratio(TIME[cell] < TIME), rel=1e-5)
        angle = 2 * np.pi * cell / grid.n_fourier * TIME
        assert waves[cell] == pytest.approx(ratio(np.cos(angle), np.sin(angle)), rel=1e-3)
    assert not steps[:9].any()


def test_surprise_keeps_rising_where_probabilities_underflow():
    assert (np.diff(minus_log_p(np.geomspace(1, 1e5, 200), np.full(200, 3))) > 0).all()
    assert minus_log_p(np.zeros(1), np.zeros(1)) == 0


def test_instruments_sum_to_zero_in_each_run_and_never_look_ahead(generator):
    values, run_index = torch.randn(12, 2, generator=generator).double(), torch.tensor([0] * 7 + [2] * 5)
    found = from_earlier_rows(values, run_index)
    torch.testing.assert_close(found[:7].sum(0), found[7:].sum(0))
    assert found[7:].sum(0).abs().max() < 1e-12 < found[7:].abs().max()
    values[4:7] += 1
    torch.testing.assert_close(from_earlier_rows(values, run_index)[:4], found[:4])
