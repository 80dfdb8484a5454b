"""Fits of every kind that a file can hold. `format_1/` has each as it was first saved, with its answers."""

import numpy as np
import pandas as pd
import torch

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


CASES = {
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
}
FUNCTIONS = {"vector": {"drift": ring}}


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
