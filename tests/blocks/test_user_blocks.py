"""Blocks that a user writes are selected, tested, forecast and loaded."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import torchsparse_ts as ts


class ErrorCorrection(ts.Block):
    def columns(self, past):
        return {"spread": past.lag(1, "long") - past.lag(1, "short")}


class ChangingLag(ts.Block):
    def columns(self, past):
        return {"lag 1 × time": past.lag(1) * past.time / 1000}


class Given(ts.Block):
    def __init__(self, function):
        self.function = function

    def columns(self, past):
        return self.function(past)


@pytest.fixture
def rates(rng):
    """The long rate is a random walk. The short one closes 30% of the spread, which also moves output."""
    x = rng.normal(size=(800, 3))
    for t in range(1, len(x)):
        spread = x[t - 1, 0] - x[t - 1, 1]
        x[t] += x[t - 1, 0], x[t - 1, 1] + 0.3 * spread, 0.5 * spread
    return pd.DataFrame(x, columns=["long", "short", "output"])


@pytest.fixture
def changing(rng):
    x = rng.normal(size=1000)
    for t in range(1, len(x)):
        x[t] += (-0.5 + 1.3 * t / 1000) * x[t - 1]
    return pd.Series(x, pd.date_range("2020-01-01", periods=len(x)))


def test_an_error_correction_term_is_selected_tested_and_forecast(rates):
    model = ts.Autoregression(2, blocks=[ErrorCorrection()]).fit(rates)
    table = model.summary().table
    assert table.loc["output"].index.tolist() == ["spread", "intercept"]
    assert model.block_coef_[[0, 2], 0] == pytest.approx([0, 0.5], abs=0.05)
    lower, upper = table.loc[("output", "spread"), ["lower", "upper"]]
    assert lower < 0.5 < upper < lower + 0.2

    links = model.granger().query("significant")
    pairs = set(zip(links["source"], links["target"], strict=True))
    assert pairs == {("long", "short"), ("long", "output"), ("short", "output")}

    history = rates.copy()
    history.iloc[-1, 1] = history.iloc[-1, 0] - 5
    mean = model.forecast(8, history=history, combine=False, n_paths=20_000)["mean"].unstack()
    spread = np.append(5, mean["long"] - mean["short"])
    assert (np.diff(spread) < 0).all()
    assert abs(spread[-1]) < 0.5
    expected = model.intercept_[2] + model.block_coef_[2, 0] * spread[:-1]
    np.testing.assert_allclose(mean["output"], expected, atol=0.03)


def test_a_lag_that_changes_with_time_is_selected_tested_and_forecast(changing):
    model = ts.Autoregression(3, blocks=[ChangingLag()], variance="constant").fit(changing)
    assert model.summary().table.index.tolist() == ["lag 1", "lag 1 × time", "intercept"]
    x = changing.to_numpy()
    columns = np.column_stack([x[2:-1], x[2:-1] * np.arange(3, 1000) / 1000, np.ones(997)])
    reference = sm.OLS(x[3:], columns).fit(cov_type="HC3")
    lag, slope, intercept = reference.params
    np.testing.assert_allclose([model.coef_[0], *model.block_coef_], [lag, slope], rtol=1e-6)
    on_all = sm.OLS(x[3:], np.column_stack([columns, x[1:-2], x[:-3]])).fit(cov_type="HC3")
    interval = model.conf_int(terms="lag 1 × time").iloc[0]
    np.testing.assert_allclose(interval, on_all.conf_int()[1], atol=0.01)

    expected = [x[-1]]
    for time in range(1000, 1004):
        expected.append(intercept + (lag + slope * time / 1000) * expected[-1])
    mean = model.forecast(4, combine=False, n_paths=20_000)["mean"]
    np.testing.assert_allclose(mean.iloc[0], expected[1], rtol=1e-6)
    np.testing.assert_allclose(mean, expected[1:], atol=0.03)
    np.testing.assert_allclose(
        model.predict(changing[500:]).iloc[3:], reference.fittedvalues[500:], atol=1e-6
    )
    with pytest.raises(ValueError, match="need each row's time"):
        model.predict(x[500:])


def test_a_block_improves_a_backtest_and_is_given_again_to_load(changing, tmp_path):
    errors = [
        ts.backtest(ts.Autoregression(2, blocks=blocks), changing, train=960, n_paths=10).table["sparse"]
        for blocks in (None, [ChangingLag()])
    ]
    assert errors[1].item() < 0.9 * errors[0].item()

    model = ts.Autoregression(2, blocks=[ChangingLag()]).fit(changing)
    model.save(path := tmp_path / "model.npz")
    pd.testing.assert_frame_equal(ts.load(path, blocks=[ChangingLag()]).forecast(3), model.forecast(3))
    with pytest.raises(ValueError, match=r"load\(path, blocks=...\)"):
        ts.load(path)
    with pytest.raises(ValueError, match="not the one that was fitted"):
        ts.load(path, blocks=[Given(lambda past: {"other": past.lag(1) ** 2})])


def test_a_count_model_takes_a_block_of_a_lag_and_a_covariate(rng):
    closed = pd.DataFrame({"closed": rng.random(1501) < 0.3})
    counts = np.zeros(1500)
    for t in range(1, len(counts)):
        counts[t] = rng.poisson(4 + (0.7 - 0.6 * closed["closed"][t]) * counts[t - 1])
    block = Given(lambda past: {"lag 1 if closed": past.lag(1) * past.covariate("closed")})
    model = ts.INAR(2, blocks=[block]).fit(counts, closed[:-1])
    assert model.block_coef_ == pytest.approx([-0.6], abs=0.1)
    means = [model.forecast(1, exog=[[flag]], combine=False)["mean"].item() for flag in (0, 1)]
    assert means[1] - means[0] == pytest.approx(model.block_coef_[0] * counts[-1] + model.exog_coef_[0])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda past: {"far": past.lag(4)}, "lags are 1 to max_lag=2"),
        (lambda past: {"other": past.lag(1, "gdp")}, "series 'gdp'"),
        (lambda past: {"centred": past.lag(1) - past.lag(1).mean()}, "Given mixes rows"),
        (lambda past: {"log": past.lag(1).log()}, "NaN or infinity for the term log"),
        (lambda past: {"one": 1.0}, "one value a row"),
        (lambda past: past.lag(1), "dict of named columns"),
    ],
)
def test_a_faulty_block_is_refused_with_its_fault(changing, function, message):
    with pytest.raises(ValueError, match=message):
        ts.Autoregression(2, blocks=[Given(function)]).fit(changing)


def test_blocks_must_be_a_list_of_instances(changing):
    with pytest.raises(TypeError, match="list of instances"):
        ts.Autoregression(2, blocks=[ChangingLag]).fit(changing)
