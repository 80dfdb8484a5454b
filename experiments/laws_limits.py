"""The coverage of quantiles and of clustered errors, and the time and memory of a long GARCH record.

python -m experiments.laws_limits [--replications 200] [--seed 0]
"""

import argparse
import resource
import time
from functools import partial

import numpy as np
import torch
from scipy import stats
from torch import Tensor
from torch import distributions as D

import torchsparse_ts as ts
from experiments.law_designs import Step, Theta


def covered(model: ts.TwoStepRegressor, truth: np.ndarray) -> np.ndarray:
    lower, upper = model.conf_int().to_numpy()[: len(truth)].T
    return (lower <= truth) & (truth <= upper)


def quantile(q: float, rng: np.random.Generator) -> np.ndarray:
    """1,000 rows of 20 columns. The first moves the mean, and the second the spread, from 0.5 to 2.5."""
    X = rng.uniform(0, 2, (1000, 20))
    y = X[:, 0] + (0.5 + X[:, 1]) * rng.normal(size=1000)
    truth = np.r_[1, stats.norm.ppf(q), np.zeros(18)]
    return covered(ts.TwoStepRegressor(loss=ts.Quantile(q)).fit(X, y), truth)


def firms(rng: np.random.Generator) -> np.ndarray:
    """40 firms over 10 years, with a firm's effect in each of 20 columns and in the noise."""
    firm = np.arange(400) // 10
    X = rng.normal(size=(400, 20)) + rng.normal(size=(40, 20))[firm]
    y = X[:, 0] - X[:, 1] + rng.normal(size=400) + rng.normal(size=40)[firm]
    model = ts.TwoStepRegressor().fit(X, y, groups=firm)
    return covered(model, np.r_[1, -1, np.zeros(18)])


def garch(y: Tensor, theta: Theta, variance: Tensor) -> Step:
    variance = theta["w"] + theta["a"] * y[:, 0] ** 2 + theta["b"] * variance
    return D.Normal(0.0, variance.sqrt()), variance


def long_garch(n: int, rng: np.random.Generator) -> str:
    x = rng.normal(size=n)
    variance = 1.0
    for t in range(1, n):
        variance = 0.1 + 0.2 * x[t - 1] ** 2 + 0.7 * variance
        x[t] *= variance**0.5
    start = {"w": 0.1, "a": 0.1, "b": 0.5}
    began = time.process_time()
    model = ts.Autoregression(1, garch, start, keep=list(start), state_init=1.0).fit(x)
    seconds = time.process_time() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"{seconds:.1f} s, {peak:.2f} GB for the whole process, θ = {model.coef_.round(3)}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replications", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)
    torch.set_num_threads(1)
    rng = np.random.default_rng(arguments.seed)
    for n in (10**3, 10**4, 10**5, 10**6):
        print(f"GARCH on {n:,} rows: {long_garch(n, rng)}", flush=True)
    trials = {f"Quantile {q}": partial(quantile, q, rng) for q in (0.05, 0.5, 0.95)}
    for name, trial in (trials | {"Firms": partial(firms, rng)}).items():
        rates = np.mean([trial() for _ in range(arguments.replications)], 0)
        print(f"{name}: two terms are covered {rates[:2].round(3)}, the rest {rates[2:].mean():.3f}")


if __name__ == "__main__":
    main()
