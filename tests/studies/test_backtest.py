import numpy as np
import pandas as pd
import pytest
from statsmodels.tsa.ar_model import AutoReg

import torchsparse_ts as ts

SUNSPOTS = ts.datasets.load_sunspots()


def rmse(errors):
    return np.sqrt(np.mean(np.square(errors)))


def test_errors_equal_those_computed_apart():
    result = ts.backtest(ts.Autoregression(12), SUNSPOTS, steps=2, n_paths=50)
    values, model = SUNSPOTS.to_numpy(), ts.Autoregression(12).fit(SUNSPOTS.iloc[:247])
    own = AutoReg(values[:247], 12).fit().apply(values).fittedvalues[-62:]
    means = (
        model.predict(SUNSPOTS, combine=True).to_numpy()[247:],
        values[246:-1],
        values[247 - 11 : -11],  # The changes repeat most after eleven years.
        own,
        model.predict(values)[247:],
    )
    np.testing.assert_allclose(result.table.iloc[0, :5], [rmse(mean - values[247:]) for mean in means])
    scores = (
        -model.log_likelihood(SUNSPOTS, combine=True).to_numpy()[247:].mean(),
        result.table.iloc[0, 0] / rmse(np.diff(values[:247])),
    )
    np.testing.assert_allclose(result.table.loc[1, ["log score", "scaled"]], scores)
    assert result.table.loc[2, "last value"] == pytest.approx(rmse(values[248:] - values[246:-2]))
    assert result.table["n"].tolist() == [62, 61]


def test_no_forecast_sees_the_future():
    changed = SUNSPOTS.mask(SUNSPOTS.index > 2000, 0.0)
    first, second = (
        ts.backtest(ts.Autoregression(3), data, train=290, refit_every=4, n_paths=50).forecasts.drop(
            columns=["actual", "crps", "log score"]
        )
        for data in (SUNSPOTS, changed)
    )
    pd.testing.assert_frame_equal(first.loc[:2000], second.loc[:2000])
    assert not first.equals(second)


def test_a_window_rolls():
    result = ts.backtest(ts.Autoregression(3), SUNSPOTS, train=300, refit_every=4, window=80, n_paths=20)
    expected = ts.Autoregression(3).fit(SUNSPOTS.iloc[224:304]).forecast(1)["mean"].item()
    assert result.forecasts["mean"].iloc[4] == pytest.approx(expected)


def test_covariates_and_gaps(rng):
    exog = rng.normal(size=300)
    x = 5 * exog + 0.1 * rng.normal(size=300)
    x[280] = np.nan
    row = ts.backtest(ts.Autoregression(2), x, exog, n_paths=50).table.loc[1]
    assert row["model"] < 0.15
    assert row["n"] == 59


@pytest.mark.parametrize("train", [0, 1.0, 309])
def test_a_split_that_leaves_nothing_is_refused(train):
    with pytest.raises(ValueError, match="train must be"):
        ts.backtest(ts.Autoregression(2), SUNSPOTS, train=train)


def test_a_categorical_covariate_is_fitted_as_fit_does(rng):
    kinds = pd.DataFrame({"kind": rng.choice(list("tuvw"), 300)})
    x = pd.Series(rng.normal(size=300) + kinds["kind"].map({"t": 0, "u": 0.1, "v": 2, "w": 0.2}))
    model = ts.Autoregression(1).fit(x[:290], kinds[:290])
    found = ts.backtest(ts.Autoregression(1), x, kinds, train=290).forecasts["sparse"]
    np.testing.assert_allclose(found, model.predict(x, kinds)[290:])
    with pytest.raises(ValueError, match="takes one level"):
        ts.backtest(model, x, kinds, level=[0.8, 0.95])


def test_several_runs_share_a_fit_and_keep_their_levels(rng):
    levels = {"low": 0.0, "middle": 20.0, "high": 50.0}
    runs = {
        name: pd.DataFrame(level + rng.normal(size=60 + 10 * number))
        for number, (name, level) in enumerate(levels.items())
    }
    result = ts.backtest(ts.Autoregression(1), runs, train=50, n_paths=50)
    assert result.forecasts.groupby(level="run", sort=False).size().tolist() == [10, 20, 30]
    fitted = ts.Autoregression(1).fit({name: run[:50] for name, run in runs.items()})
    for name, means in fitted.predict(runs, combine=True).items():
        np.testing.assert_allclose(result.forecasts.loc[name, "mean"], means.iloc[50:, 0])
    assert result.table.loc[1, "model"] < 1.3
