"""Routes that only save time give the plain route's fit."""

import numpy as np
import pandas as pd

import torchsparse_ts as ts
from experiments.two_step.background import filtered
from torchsparse_ts.estimation import batches


def test_a_panel_with_gaps(monkeypatch, rng):
    panel = filtered([0.5], (400, 12), rng)
    panel[1:, 3] += 0.6 * panel[:-1, 7]
    panel[rng.choice(400, 20), 3] = panel[:30, 9] = np.nan
    tables = []
    for least in (0, np.inf):
        monkeypatch.setattr(batches, "LEAST_COMMON", least)
        tables.append(ts.Autoregression(2).fit(panel).summary().table)
    pd.testing.assert_frame_equal(*tables)
