"""Fits of every kind that a file can hold. `format_1/` and `format_2/` have them as they were saved then."""

import numpy as np
import pandas as pd
import torch
from scipy.signal import lfilter

import torchsparse_ts as ts
from experiments.two_step import background, events

TIME = np.arange(150)


def ring(x, theta):
    return theta[0] * x + theta[1] * x.roll(1, -1)


def seasonal_counts(rng):
    days = pd.date_range("2021-03-01", periods=150, tz="Europe/London", name="day")
    counts = pd.DataFrame(
        rng.poisson(30 + 15 * np.sin(2 * np.pi * TIME / 7)[:, None], (150, 2)), days, ["é", "=b"]
    )
    counts.iloc[40, 0] = 900
    exog = pd.DataFrame({"kind": rng.choice(["x", "y", "z"], 150), "dose": rng.normal(size=150)}, days)
    return ts.INAR(2, keep="dose").fit(counts.drop(days[70])[::-1], exog)


def factor(rng):
    panel = 2 * background.filtered([0.8], (150, 1), rng) + rng.normal(size=(150, 10))
    return ts.Autoregression(1).fit(pd.DataFrame(panel, pd.period_range("2000", periods=150, freq="M")))


def runs(rng):
    values = background.filtered([0.5], (20, 12), rng) + 3 * rng.normal(size=12)
    return ts.Autoregression(1).fit({f"run {j}": run[:, None] for j, run in enumerate(values.T)})


def shared(rng):
    exposure = pd.DataFrame(rng.uniform(1, 5, (3, 4)), [0, 50, 100], list("abcd"))
    counts = rng.poisson(
        exposure.reindex(TIME, method="ffill") * (3 + 2 * np.sin(2 * np.pi * TIME / 10))[:, None]
    )
    counts[1:, 0] += rng.poisson(counts[:-1, 2])
    model = ts.INAR(1, shared=True, neighbours={"a": ["b"], "b": ["a", "c"]})
    return model.fit(pd.DataFrame(counts, columns=list("abcd")), exposure=exposure)


def marked(rng):
    times, sizes = events.sized(rng, 300.0)
    times = np.append(times, events.thinned(lambda t: 1 + np.sin(2 * np.pi * t), 2, 300, rng))
    dates, sizes = pd.Timestamp("2020-01-01") + pd.to_timedelta(times, unit="D"), np.resize(sizes, len(times))
    return ts.Hawkes("4D", signed=True).fit(dates, rng.choice(["in", "out"], len(times)), sizes=sizes)


def regression(rng):
    X = pd.DataFrame(background.filtered([1.0], (150, 3), rng), columns=list("uvw"))
    return ts.TwoStepRegressor(variance=ts.KernelVariance(1.0)).fit(
        X, 2 * X["u"] + rng.normal(size=150).cumsum()
    )


def components(rng):
    panel = 2 * rng.normal(size=(60, 1)) * (np.arange(12) < 4) + rng.normal(size=(60, 12))
    panel[7, 3] = -9999
    return ts.SparsePCA(2, detrend=True).fit(
        pd.DataFrame(panel, pd.date_range("2001", periods=60, freq="MS"))
    )


def with_gaps(table, rng, share=0.04):
    return table.mask(rng.random(table.shape) < share)


def trend_and_shifts(rng):
    """On working days with a holiday: a trend, a shift, and a leap that dwarfs the noise."""
    days = pd.bdate_range("2020-01-06", periods=301).delete(50)
    time = np.arange(300)
    levels = np.column_stack([time / 30, 3 * (time > 120), 40 * (time > 200)])
    panel = pd.DataFrame(levels + background.filtered([0.3], (300, 3), rng), days, list("abc"))
    return ts.Autoregression(2).fit(with_gaps(panel, rng))


def factor_with_gaps(rng):
    panel = 2 * background.filtered([0.8], (120, 1), rng) + rng.normal(size=(120, 10))
    months = pd.DatetimeIndex(pd.date_range("2000", periods=120, freq="ME"), freq=None)
    return ts.Autoregression(1).fit(with_gaps(pd.DataFrame(panel, months), rng))


def runs_with_gaps(rng):
    values = background.filtered([0.5], (30, 10), rng) + 3 * rng.normal(size=10)
    table = pd.concat({j: pd.Series(run, range(j, j + 30)) for j, run in enumerate(values.T)})
    return ts.Autoregression(2).fit(with_gaps(table, rng))


def trading_hours(rng):
    """Counts beside a measurement, so that the panel has two families."""
    hours = pd.date_range("2021-03-01", "2021-04-03", freq="h", tz="America/New_York")
    hours = hours[(hours.hour >= 9) & (hours.hour < 16) & (hours.day_of_week < 5)]
    trades = rng.poisson(1 + (hours.hour - 12) ** 2)
    price = background.filtered([0.7], hours.shape, rng)
    return ts.Autoregression(1).fit(pd.DataFrame({"trades": trades, "price": price}, hours))


def rare_counts(rng):
    """Their season would take the mean below zero, so it stops at a floor."""
    counts = rng.poisson(np.exp(2.5 * np.sin(2 * np.pi * np.arange(400) / 50) - 1))
    return ts.INAR(2, deterministic=50).fit(counts)


def shared_runs(rng, counts):
    season = np.sin(2 * np.pi * np.arange(60) / 12)[:, None]
    parts = {}
    for run in "pqrs":
        level = rng.normal(size=4)
        noise = background.filtered([0.4], (60, 4), rng)
        parts[run] = pd.DataFrame(
            rng.poisson(np.exp(2 + level + season)) if counts else 3 * level + 2 * season + noise
        )
    model = ts.INAR(1, shared=True) if counts else ts.Autoregression(1, shared=True)
    return model.fit(with_gaps(pd.concat(parts), rng, 0.02))


def driven_diffusion(rng):
    dose = background.filtered([0.6], (300,), rng)
    path = background.filtered([0.7], (300, 2), rng) + 2 * np.sin(2 * np.pi * np.arange(300) / 20)[:, None]
    path[1:, 0] += lfilter([1], [1, -0.7], dose[:-1])
    exog = with_gaps(pd.DataFrame({"dose": dose}), rng)
    return ts.OrnsteinUhlenbeck().fit(with_gaps(pd.DataFrame(path), rng), 0.5, exog)


def diffusion_runs(rng):
    paths = background.filtered([0.6], (40, 8), rng) + 4 * rng.normal(size=8)
    return ts.Diffusion().fit({f"run {j}": path[:, None] for j, path in enumerate(paths.T)}, dt=0.2)


def changing_rate(rng):
    """One mark with a trend, and one with a shift."""
    rising = events.thinned(lambda t: 1 + t / 100, 5, 400, rng)
    stepping = events.thinned(lambda t: 1 + 3 * (t > 250), 4, 400, rng)
    return ts.Hawkes(1).fit(np.append(rising, stepping), np.repeat([0, 1], [len(rising), len(stepping)]))


def holidays(rng):
    days = events.working(rng, events.is_trading, rate=100, end=70)
    return ts.Hawkes("2h").fit(events.MONDAY + pd.to_timedelta(days, unit="D"))


def common_input(rng):
    times, marks = events.common_input(rng)
    return ts.Hawkes(8).fit(times[times < 1200], marks[times < 1200])


def rounded_with_covariate(rng):
    times = events.thinned(lambda t: 1 + (t // 100 % 2), 2, 600, rng).round()
    exog = pd.Series([0.0, 1.0] * 3, np.arange(-1, 599, 100), name="dose")
    return ts.Hawkes(4, deterministic=[30]).fit(times, exog=exog)


def bent(lags, theta):
    return theta[0] + theta[1] * (theta[2] * lags[:, 0]).tanh() + theta[3] * lags[:, 1]


def closed_sundays(rng):
    days = pd.date_range("2021-03-01", periods=200)
    sales = pd.Series(50 + 5 * background.filtered([0.6], (200,), rng), days)
    return ts.Autoregression(2).fit(sales.mask(days.day_of_week == 6, 0.0))


def paydays(rng):
    """A level for each day of the month."""
    days = pd.date_range("2019-01-01", periods=730)
    return ts.Autoregression(1).fit(pd.Series(6 * days.day.isin([1, 15]) + rng.normal(size=730), days))


def outage(rng):
    times, marks = rng.uniform(0, 400, 1600), rng.integers(2, size=1600)
    seen = (marks == 0) | (times < 150) | (times > 180)
    return ts.Hawkes(2).fit(times[seen], marks[seen])


def undriven(rng):
    """A rotation that no noise drives, which is fitted in its weak form."""
    times = 0.05 * np.arange(1500)
    path = np.column_stack([np.cos(times), np.sin(times)]) + 0.02 * rng.normal(size=(1500, 2))
    return ts.OrnsteinUhlenbeck().fit(path, dt=0.05)


def own_drift_with_season(rng):
    x = 3 * np.sin(2 * np.pi * np.arange(300) / 25) + background.filtered([0.5], (300,), rng)
    return ts.Autoregression(2, bent, [0.0, 0.5, 0.5, 0.0], keep=[0, 1, 2], deterministic="search").fit(x)


def coupled_with_season(rng):
    path = background.filtered([0.5], (300, 3), rng) + 3 * np.sin(2 * np.pi * np.arange(300) / 20)[:, None]
    return ts.Diffusion(ring, [0.0, 0.0], deterministic="search").fit(path, dt=0.5)


def lagged_covariate(rng):
    dose = rng.normal(size=200)
    x = background.filtered([0.4], (200,), rng) + 2 * np.roll(dose, 2)
    return ts.Autoregression(3).fit(pd.Series(x), pd.DataFrame({"dose": dose}))


def logistic(rng):
    X = pd.DataFrame(rng.normal(size=(200, 3)), columns=list("uvw"))
    return ts.TwoStepRegressor("logistic").fit(X, (2 * X["v"] > rng.logistic(size=200)).astype(int))


FIRST_CASES = {
    "seasonal-counts": seasonal_counts,
    "factor": factor,
    "runs": runs,
    "shared-counts": shared,
    "shared": lambda rng: ts.Autoregression(1, shared=True).fit(background.filtered([0.5], (80, 4), rng)),
    "basis": lambda rng: ts.Autoregression(2, basis=ts.Polynomial(2), deterministic=["trend", (12, 1)]).fit(
        torch.from_numpy(background.filtered([0.5], (150,), rng))
    ),
    "vector": lambda rng: ts.Diffusion(ring, [0.0, 0.0]).fit(
        background.filtered([0.5], (150, 3), rng), dt=0.5
    ),
    "noisy": lambda rng: ts.OrnsteinUhlenbeck().fit(
        background.filtered([0.97], (600,), rng) + rng.normal(size=600), 0.1
    ),
    "uneven": lambda rng: ts.OrnsteinUhlenbeck().fit(
        pd.DataFrame(background.filtered([0.9], (150, 2), rng), rng.uniform(0.5, 1, 150).cumsum())
    ),
    "marked": marked,
    "working": lambda rng: ts.Hawkes(0.1).fit(events.working(rng, end=56)),
    "binned": lambda rng: ts.Hawkes(2, bin_width=0.5).fit(events.sized(rng, 200.0)[0]),
    "regression": regression,
    "components": components,
    "trend-and-shifts": trend_and_shifts,
    "factor-with-gaps": factor_with_gaps,
    "runs-with-gaps": runs_with_gaps,
    "trading-hours": trading_hours,
    "rare-counts": rare_counts,
    "shared-runs": lambda rng: shared_runs(rng, counts=False),
    "shared-count-runs": lambda rng: shared_runs(rng, counts=True),
    "driven-diffusion": driven_diffusion,
    "diffusion-runs": diffusion_runs,
    "changing-rate": changing_rate,
    "holidays": holidays,
    "common-input": common_input,
    "rounded-with-covariate": rounded_with_covariate,
}
CASES = FIRST_CASES | {
    "closed-sundays": closed_sundays,
    "paydays": paydays,
    "outage": outage,
    "undriven": undriven,
    "own-drift": own_drift_with_season,
    "coupled-with-season": coupled_with_season,
    "lagged-covariate": lagged_covariate,
    "logistic": logistic,
    "splines": lambda rng: ts.Autoregression(1, basis=ts.Splines()).fit(
        np.abs(background.filtered([0.8], (300,), rng))
    ),
    "exponential": lambda rng: ts.Autoregression(1, "exponential").fit(
        rng.poisson(np.exp(1 + np.sin(2 * np.pi * TIME / 12)))
    ),
}
FUNCTIONS = {"vector": {"drift": ring}, "coupled-with-season": {"drift": ring}, "own-drift": {"drift": bent}}


def answers(model):
    """Tables that need no random numbers."""
    if isinstance(model, ts.SparsePCA):
        return {"summary": model.summary().table, "loadings": model.loadings(), "outliers": model.outliers_}
    tables = {"summary": model.summary().table, "paper": model.conf_int(method="paper")}
    if hasattr(model, "background_"):
        tables["background"] = model.background_
    if hasattr(model, "residuals"):
        tables["residuals"] = pd.DataFrame(model.residuals())
    return tables


def covariates(model, index):
    """Made-up values of those that the model needs."""
    columns = {"kind": np.resize(list("xyz"), len(index)), "dose": np.sin(np.arange(len(index)))}
    needed = [name for name in columns if any(term.startswith(name) for term in model.terms_)]
    return pd.DataFrame(columns, index)[needed] if needed else None


def predictions(model):
    """What the fitted numbers say of given inputs. No change of method may move these."""
    if isinstance(model, ts.Hawkes):
        return {"intensity": model.intensity(times_across(model))}
    if isinstance(model, ts.SparsePCA | ts.TwoStepRegressor):
        X = np.sin(np.arange(60.0 * model.n_features_in_)).reshape(60, -1)
        X = pd.DataFrame(X, columns=getattr(model, "feature_names_in_", None))
        if isinstance(model, ts.TwoStepRegressor):
            return {"predict": model.predict(X)}
        return {"transform": model.transform(X.set_axis(pd.date_range("2004", periods=60, freq="MS")))}
    series = pd.DataFrame(model.residuals()).columns
    x = pd.concat({name: model.decompose(name)["value"] for name in series}, axis=1)
    x = x.ffill().bfill()  # How gaps in new data are filled may improve.
    exog = covariates(model, x.index)
    found = {"predict": model.predict(x, exog), "log_likelihood": model.log_likelihood(x, exog)}
    if getattr(model, "basis", None) is None and getattr(model, "drift", None) is None:
        future = None if exog is None else exog.iloc[:30].reset_index(drop=True)
        table = model.forecast(30, combine=False, exog=future, history=x, n_paths=1)
        found |= {"forecast": table["mean"], "forecast times": table.index.to_flat_index().astype(str)}
    return found


def times_across(model):
    """From the start of the record to well beyond its end, where a trend levels off."""
    share = np.linspace(0.001, 1.5, 400)
    end = model.forecast(1, n_paths=1).index.get_level_values(0)[0]
    length = model.n_events_ / model.baseline_.sum()
    if isinstance(end, pd.Timestamp):
        return end + pd.to_timedelta((share - 1) * length, unit="D")
    return end + (share - 1) * length
