"""What every block of the background must do."""

import numpy as np
import pytest

from torchsparse_ts.blocks.background import KINDS, Background
from torchsparse_ts.blocks.cycle import Cycle
from torchsparse_ts.blocks.findings import TimeScale
from torchsparse_ts.blocks.outage import Outage
from torchsparse_ts.blocks.season import Season
from torchsparse_ts.blocks.shift import Shift
from torchsparse_ts.blocks.trend import Trend
from torchsparse_ts.storage.plain import plain, restored

BLOCKS = [
    Season(7.0, 3),
    Cycle(3.0, "steps", None, (1.0, 0.0, -1.0)),
    Trend(0.0, 99.0),
    Outage(10.0, 11.5),
    Shift(40.0, jump=True),
]
EVERY = np.ones(2, dtype=bool)


def test_every_kind_is_tried_here():
    assert {block.kind for block in BLOCKS} == set(KINDS)


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.kind)
def test_a_block_has_the_same_future_after_storage(block):
    arrays = {}
    stored = plain(Background({block: EVERY}).stored(), arrays)
    again = Background.restored(restored(stored, arrays))
    future = np.arange(100.0, 130.0)
    np.testing.assert_array_equal(again.columns(future), list(block.at(future).values()))
    assert [part.leap for part in again.parts] == [block.leap]
    assert "1.5" in block.described(1.5, TimeScale(str, {})).line


def test_a_season_takes_over_one_whose_harmonics_it_has():
    daily = Background({Season(24.0, 2): np.array([True, False])})
    assert list(daily.with_part(Season(168.0, 14), EVERY).parts) == [Season(168.0, 14)]
    assert len(daily.with_part(Season(168.0, 13), EVERY).parts) == 2
    assert list(daily.with_part(Season(24.0, 1), EVERY).parts) == [Season(24.0, 2)]
