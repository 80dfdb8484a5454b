"""Every index comes back from a file with the same labels."""

import datetime
import json

import numpy as np
import pandas as pd
import pytest
from dateutil import relativedelta, tz
from hypothesis import given, settings
from hypothesis import strategies as st

import torchsparse_ts as ts
from torchsparse_ts.storage.plain import plain, restored

offsets = pd.offsets
ZONES = [
    None,
    "UTC",
    "CET",
    "America/New_York",
    "dateutil/Asia/Tokyo",
    tz.tzutc(),
    tz.tzlocal(),
    tz.tzoffset(None, 19_800),
    tz.tzoffset("EST", -18_000),
    datetime.timezone(datetime.timedelta(hours=-7), "PDT"),
    datetime.timezone(datetime.timedelta(hours=1), "CET"),
    datetime.timezone(datetime.timedelta(minutes=345)),
]
STEPS = [
    *("s", "15min", "h", "D", "3D", "B", "W-TUE", "SMS", "ME", "BMS", "QS-NOV", "YE-MAR", "WOM-2FRI"),
    offsets.BusinessHour(start="08:00", end="14:00"),
    offsets.BusinessHour(start=["08:00", "13:00"], end=["12:00", "17:00"]),
    offsets.CustomBusinessHour(start="10:00", weekmask="Tue Wed Sat"),
    offsets.CustomBusinessDay(weekmask="Sun Mon", holidays=["2020-01-06"]),
    offsets.CustomBusinessDay(calendar=np.busdaycalendar("1111110", ["2020-01-08"])),
    offsets.CustomBusinessMonthEnd(holidays=["2020-01-31"]),
    offsets.FY5253(weekday=5, startingMonth=1, variation="nearest"),
    pd.DateOffset(months=2),
    pd.DateOffset(days=1, weekday=relativedelta.FR(1)),
]
UNITS = st.sampled_from(["s", "ms", "us", "ns"])
STARTS = st.dates(datetime.date(1990, 1, 1), datetime.date(2030, 1, 1))


@st.composite
def dates(draw):
    step, zone = draw(st.sampled_from(STEPS)), draw(st.sampled_from(ZONES))
    index = pd.date_range(draw(STARTS), periods=40, freq=step, tz=zone, unit=draw(UNITS))
    is_shown = zone in (None, "UTC", "CET") and draw(st.booleans())
    return index.astype(str) if is_shown else index


TIMES = st.one_of(
    dates(),
    dates(),
    st.builds(
        pd.period_range,
        STARTS,
        periods=st.just(40),
        freq=st.sampled_from(["h", "D", "W-MON", "2M", "Q-MAR", "Y"]),
    ),
    st.builds(
        pd.timedelta_range,
        st.just(0),
        periods=st.just(40),
        freq=st.sampled_from(["s", "15min", "D"]),
        unit=UNITS,
    ),
    st.builds(
        lambda start, step: pd.Index(start + step * np.arange(40)),
        st.integers(-99, 2000),
        st.sampled_from([1, 5, 0.25]),
    ),
    st.sampled_from(["timestamp[us][pyarrow]", "date32[pyarrow]"]).map(
        pd.date_range("2020", periods=40).astype
    ),
)
NAMES = st.one_of(st.none(), st.text(max_size=3), st.integers(0, 9))


def labels(index):
    return [str(label) for label in index], list(index.names)


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(TIMES, NAMES, st.sampled_from([slice(None), slice(None, None, -1), np.arange(40) != 17]))
def test_every_index_that_a_fit_accepts_comes_back(tmp_path_factory, index, name, rows):
    series = pd.Series(np.random.default_rng(0).normal(size=40), index.rename(name)).iloc[rows]
    try:
        model = ts.Autoregression(1, deterministic=None).fit(series)
    except ValueError:
        return  # such as an uneven step with no `freq`
    path = tmp_path_factory.getbasetemp() / "labels.npz"
    model.save(path)
    loaded = ts.load(path)
    assert labels(loaded.residuals().index) == labels(model.residuals().index)
    assert labels(loaded.simulate(60).index) == labels(model.simulate(60).index)
    pd.testing.assert_series_equal(loaded.predict(series), model.predict(series))


@pytest.mark.parametrize(
    "index",
    [
        *(pd.date_range("2020-01-03", periods=3, freq=step) for step in STEPS),
        *(pd.date_range("2020", periods=3, freq="6MS", tz=zone) for zone in ZONES),
        pd.MultiIndex.from_product([["a"], [1, 2]], names=["x", None]),
        pd.Index([("a", 1), 2.5, None, True], tupleize_cols=False),
        pd.CategoricalIndex(["b", "a"], ["b", "a", "c"], ordered=True),
        pd.interval_range(0, 3),
        pd.Index([datetime.time(9, 30)]),
        pd.Index(["a", "b"], dtype="large_string[pyarrow]"),
        pd.Index([1, None], dtype="Int64"),
    ],
)
def test_labels_survive(index):
    arrays = {}
    found = restored(json.loads(json.dumps(plain(index, arrays))), arrays)
    assert labels(found) == labels(index)
    if isinstance(index, pd.DatetimeIndex):
        assert labels(found.shift(5)) == labels(index.shift(5))
    assert all(array.dtype.kind != "O" for array in arrays.values())
