"""Models with a law or a state, each with a known sparse truth, and a simulator that steps through them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import log

import torch
from torch import Tensor
from torch import distributions as D

Theta = dict[str, Tensor]
Step = tuple[D.Distribution, Tensor]
BURN_IN = 50


@dataclass
class LawDesign:
    """A `drift` of `lags` lags and `covariates` AR(0.5) series. The terms that `start` names are kept."""

    drift: Callable
    start: dict
    kept_truth: dict
    effects: dict
    n: int
    lags: int
    covariates: int
    state_init: object = None

    @property
    def truth(self) -> Theta:
        named = self.kept_truth | {name: _sparse(*each) for name, each in self.effects.items()}
        return {name: torch.as_tensor(value, dtype=torch.float64) for name, value in named.items()}

    def theta_init(self, start: dict | None = None) -> dict:
        return (start or self.start) | {name: torch.zeros(size) for name, (size, _) in self.effects.items()}

    def simulated(self, seed: int) -> tuple[Tensor, Tensor]:
        """The series (n + lags,) and its covariates, drawn a row at a time."""
        torch.manual_seed(seed)
        total = self.n + self.lags + BURN_IN
        exog = torch.randn(total, self.covariates, dtype=torch.float64)
        for t in range(1, total):
            exog[t] = 0.5 * exog[t - 1] + 0.75**0.5 * exog[t]
        x = torch.zeros(total, dtype=torch.float64)
        for t, law in self._laws(x, exog, self.truth):
            x[t] = law.sample()[0]
        return x[BURN_IN:], exog[BURN_IN:]

    def log_likelihood(self, x: Tensor, exog: Tensor, theta: dict) -> float:
        """By a plain loop over the rows."""
        return sum(float(law.log_prob(x[t])) for t, law in self._laws(x, exog, theta))

    def _laws(self, x: Tensor, exog: Tensor, theta: dict) -> Iterator[tuple[int, D.Distribution]]:
        theta = {name: torch.as_tensor(value, dtype=torch.float64) for name, value in theta.items()}
        state = None if self.state_init is None else torch.tensor([self.state_init], dtype=torch.float64)
        for t in range(self.lags, len(x)):
            row = torch.cat([x[t - self.lags : t].flip(0), exog[t]])[None]
            law, state = (self.drift(row, theta), None) if state is None else self.drift(row, theta, state)
            yield t, law


def _sparse(size: int, values: dict[int, float]) -> Tensor:
    vector = torch.zeros(size)
    vector[list(values)] = torch.tensor(list(values.values()))
    return vector


def student(y: Tensor, theta: Theta) -> D.Distribution:
    scale = (theta["log_scale"] + y[:, 10:] @ theta["on_scale"]).exp()
    return D.StudentT(1 + theta["log_df"].exp(), theta["level"] + y @ theta["on_mean"], scale)


def zero_inflated(y: Tensor, theta: Theta) -> D.Distribution:
    y = torch.cat([y[:, :5].log1p(), y[:, 5:]], 1)
    rate = (theta["level"] + y @ theta["on_rate"]).exp()
    odds = theta["odds"] + y @ theta["on_zero"]
    choice = D.Categorical(logits=torch.stack([torch.zeros_like(odds), odds], 1))
    return D.MixtureSameFamily(choice, D.Poisson(torch.stack([rate, torch.full_like(rate, 1e-9)], 1)))


def egarch(y: Tensor, theta: Theta, log_variance: Tensor) -> Step:
    shock = y[:, 0] / (log_variance / 2).exp()
    news = theta["size"] * shock.abs() + theta["sign"] * shock
    log_variance = theta["level"] + news + theta["memory"] * log_variance + y[:, 1:] @ theta["effect"]
    return D.StudentT(2 + theta["log_df"].exp(), 0.0, (log_variance / 2).exp()), log_variance


def ingarch(y: Tensor, theta: Theta, log_rate: Tensor) -> Step:
    past = theta["last"] * y[:, 0].log1p() + theta["memory"] * log_rate
    log_rate = theta["level"] + past + y[:, 1:] @ theta["effect"]
    return D.NegativeBinomial(theta["log_size"].exp(), logits=log_rate - theta["log_size"]), log_rate


def arma_errors(y: Tensor, theta: Theta, state: Tensor) -> Step:
    last_regression, last_mean = state.unbind(1)
    regression = theta["level"] + y[:, 1:] @ theta["effect"]
    mean = regression + theta["ar"] * (y[:, 0] - last_regression) + theta["ma"] * (y[:, 0] - last_mean)
    return D.Normal(mean, theta["log_scale"].exp()), torch.stack([regression, mean], 1)


def drifting_level(y: Tensor, theta: Theta, state: Tensor) -> Step:
    """Kalman's filter, whose state is the level's mean and log variance, and the last row's regression."""
    level, log_variance, last_regression = state.unbind(1)
    noise = theta["log_noise"].exp()
    gain = (log_variance - theta["log_noise"]).sigmoid()
    level = level + gain * (y[:, 0] - last_regression - level)
    variance = gain * noise + theta["log_drift"].exp()
    regression = y[:, 1:] @ theta["effect"]
    law = D.Normal(level + regression, (variance + noise).sqrt())
    return law, torch.stack([level, variance.log(), regression], 1)


def switching(y: Tensor, theta: Theta, state: Tensor) -> Step:
    """Hamilton's filter, whose state is the log odds of the second regime, and the two last means."""
    scales = theta["log_scale"].exp()
    density = D.Normal(state[:, 1:], scales).log_prob(y[:, :1])
    belief = (state[:, 0] + density[:, 1] - density[:, 0]).sigmoid()
    odds = (belief * theta["stay"][0].sigmoid() + (1 - belief) * (-theta["stay"][1]).sigmoid()).logit()
    means = theta["level"] + torch.stack([y[:, 1:] @ theta["first"], y[:, 1:] @ theta["second"]], 1)
    regime = D.Categorical(logits=torch.stack([torch.zeros_like(odds), odds], 1))
    return D.MixtureSameFamily(regime, D.Normal(means, scales)), torch.cat([odds[:, None], means], 1)


DESIGNS = {
    "student": LawDesign(
        student,
        {"level": 0.0, "log_scale": 0.0, "log_df": 2.0},
        {"level": 0.0, "log_scale": 0.0, "log_df": log(2)},
        {"on_mean": (30, {0: 0.5, 3: -0.3, 12: 0.25}), "on_scale": (20, {0: 0.3, 7: -0.3})},
        n=1000,
        lags=10,
        covariates=20,
    ),
    "zero_inflated": LawDesign(
        zero_inflated,
        {"level": 0.0, "odds": 0.0},
        {"level": 1.0, "odds": -0.3},
        {"on_rate": (25, {0: 0.3, 8: 0.25}), "on_zero": (25, {0: -0.7, 14: 0.8})},
        n=1000,
        lags=5,
        covariates=20,
    ),
    "egarch": LawDesign(
        egarch,
        {"level": 0.0, "size": 0.05, "sign": 0.0, "memory": 0.5, "log_df": 2.0},
        {"level": -0.15, "size": 0.15, "sign": -0.08, "memory": 0.92, "log_df": log(5)},
        {"effect": (40, {3: 0.1, 11: -0.08})},
        n=3000,
        lags=1,
        covariates=40,
        state_init=0.0,
    ),
    "ingarch": LawDesign(
        ingarch,
        {"level": 0.0, "last": 0.1, "memory": 0.1, "log_size": 0.0},
        {"level": 0.4, "last": 0.3, "memory": 0.5, "log_size": log(5)},
        {"effect": (40, {2: 0.15, 9: -0.12, 30: 0.1})},
        n=800,
        lags=1,
        covariates=40,
        state_init=2.0,
    ),
    "arma_errors": LawDesign(
        arma_errors,
        {"level": 0.0, "ar": 0.1, "ma": 0.0, "log_scale": 0.0},
        {"level": 0.0, "ar": 0.8, "ma": 0.5, "log_scale": 0.0},
        {"effect": (40, {2: 0.3, 9: -0.3, 30: 0.25})},
        n=600,
        lags=1,
        covariates=40,
        state_init=[0.0, 0.0],
    ),
    "drifting_level": LawDesign(
        drifting_level,
        {"log_noise": 0.0, "log_drift": 0.0},
        {"log_noise": 0.0, "log_drift": log(0.05)},
        {"effect": (40, {2: 0.5, 9: -0.5, 30: 0.4})},
        n=600,
        lags=1,
        covariates=40,
        state_init=[0.0, 1.0, 0.0],
    ),
    "switching": LawDesign(
        switching,
        {"level": [-0.5, 0.5], "log_scale": [0.0, 0.0], "stay": [1.0, 1.0]},
        {"level": [-1.0, 1.0], "log_scale": [-0.3, 0.3], "stay": [3.0, 3.0]},
        {"first": (15, {2: 0.5}), "second": (15, {2: -0.6, 9: 0.6})},
        n=1500,
        lags=1,
        covariates=15,
        state_init=[0.0, 0.0, 0.0],
    ),
}


def gjr(y: Tensor, theta: Theta, variance: Tensor) -> Step:
    """Glosten, Jagannathan and Runkle (1993), in its plain parameters, with covariates in the mean."""
    news = (theta["square"] + theta["fall"] * (y[:, 0] < 0)) * y[:, 0] ** 2
    variance = theta["level"] + news + theta["memory"] * variance
    return D.Normal(y[:, 1:] @ theta["effect"], variance.sqrt()), variance


def durations(y: Tensor, theta: Theta, log_scale: Tensor) -> Step:
    """The logarithmic ACD of Bauwens and Giot (2000), with Weibull waits."""
    surprise = theta["last"] * y[:, 0] / log_scale.exp()
    log_scale = theta["level"] + surprise + theta["memory"] * log_scale + y[:, 1:] @ theta["effect"]
    return D.Weibull(log_scale.exp(), theta["shape"]), log_scale


def shares(y: Tensor, theta: Theta) -> D.Distribution:
    """Beta regression with a varying precision (Smithson and Verkuilen, 2006)."""
    mean = (theta["level"] + y @ theta["on_mean"]).sigmoid()
    precision = (theta["log_precision"] + y[:, 3:] @ theta["on_precision"]).exp()
    return D.Beta(mean * precision, (1 - mean) * precision)


def score_driven(y: Tensor, theta: Theta, state: Tensor) -> Step:
    """The Student location filter of Harvey and Luati (2014)."""
    level, last_regression = state.unbind(1)
    error = y[:, 0] - level - last_regression
    score = error / (1 + (error / theta["scale"]) ** 2 / theta["df"])
    level = theta["memory"] * level + theta["gain"] * score
    regression = y[:, 1:] @ theta["effect"]
    return D.StudentT(theta["df"], level + regression, theta["scale"]), torch.stack([level, regression], 1)


def mixture(y: Tensor, theta: Theta) -> D.Distribution:
    """The mixture autoregression of Wong and Li (2000)."""
    means = torch.stack([y @ theta["calm"], y @ theta["wild"]], 1)
    choice = D.Categorical(torch.stack([theta["share"], 1 - theta["share"]]).expand(len(y), 2))
    return D.MixtureSameFamily(choice, D.Normal(means, theta["scale"]))


FURTHER = {
    "gjr": LawDesign(
        gjr,
        {"level": 0.5, "square": 0.1, "fall": 0.0, "memory": 0.5},
        {"level": 0.05, "square": 0.04, "fall": 0.1, "memory": 0.85},
        {"effect": (30, {4: 0.15, 20: -0.15})},
        n=2000,
        lags=1,
        covariates=30,
        state_init=1.0,
    ),
    "durations": LawDesign(
        durations,
        {"level": 0.0, "last": 0.05, "memory": 0.5, "shape": 1.0},
        {"level": -0.1, "last": 0.1, "memory": 0.8, "shape": 0.8},
        {"effect": (30, {1: 0.15, 17: -0.12})},
        n=2000,
        lags=1,
        covariates=30,
        state_init=0.0,
    ),
    "shares": LawDesign(
        shares,
        {"level": 0.0, "log_precision": 0.0},
        {"level": -1.5, "log_precision": 3.0},
        {"on_mean": (23, {0: 2.0, 6: 0.3}), "on_precision": (20, {9: 0.5})},
        n=600,
        lags=3,
        covariates=20,
    ),
    "score_driven": LawDesign(
        score_driven,
        {"memory": 0.5, "gain": 0.2, "scale": 1.0, "df": 10.0},
        {"memory": 0.95, "gain": 0.6, "scale": 0.5, "df": 4.0},
        {"effect": (30, {5: 0.3, 22: -0.2})},
        n=1000,
        lags=1,
        covariates=30,
        state_init=[0.0, 0.0],
    ),
    "mixture": LawDesign(
        mixture,
        {"share": 0.5, "scale": [1.0, 2.0]},
        {"share": 0.7, "scale": [0.5, 2.0]},
        {"calm": (10, {0: 0.6, 4: 0.2}), "wild": (10, {1: -0.7})},
        n=1000,
        lags=10,
        covariates=0,
    ),
}
