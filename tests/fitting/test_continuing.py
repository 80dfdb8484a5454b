"""A refit with more background goes on from the fit before."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.season import Season
from torchsparse_ts.blocks.shift import Shift
from torchsparse_ts.data.runs import Runs
from torchsparse_ts.estimation import engine
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.fitting.engine import continuing
from torchsparse_ts.fitting.lags import LagFitter
from torchsparse_ts.results.cleaned import Layout, as_run

FITTER = LagFitter(3, False, Options(variance="constant"))
SEASONAL = np.arange(6) < 4
SHIFTED = np.arange(6) == 5


@pytest.fixture
def run(rng):
    x = rng.normal(size=(600, 6))
    x[1:, 1::2] += 0.6 * x[:-1, ::2]
    x += 3 * np.sin(np.arange(600) * 2 * np.pi / 12)[:, None] * SEASONAL
    x += 3 * (np.arange(600) >= 300)[:, None] * SHIFTED
    return as_run(Runs.of(x, None, "x"), Layout([]))


def test_only_the_changed_target_selects_again_and_all_end_as_from_nothing(run, monkeypatch):
    before = Background({Season(12.0, 1): SEASONAL})
    # The new block comes first, so that the season's columns change their places.
    now = replace(before, parts={Shift(300.0): SHIFTED} | before.parts)
    earlier = FITTER.process(before.added_to(run), before).fit
    expected = FITTER.process(now.added_to(run), now).fit

    sizes = []
    selected = engine.selected

    def counting(score, *others):
        sizes.append(len(score.response))
        return selected(score, *others)

    monkeypatch.setattr(engine, "selected", counting)
    found = FITTER.process(now.added_to(run), now, continuing(earlier)).fit
    assert sizes == [1]
    assert not torch.equal(earlier.active[5, :18], found.active[5, :18])
    torch.testing.assert_close(found.theta, expected.theta)
    torch.testing.assert_close(found.theta_stderr, expected.theta_stderr)

    design = found.design
    residuals = design.response - design.fitted(found.dantzig_theta)
    scores = design.features.cross(residuals)[:, :18] / design.features.n_rows
    assert (scores.abs() <= found.bound[:, :18] * (1 + 1e-6)).all()
