"""Negative binomial regression with mean aᵀx + exposure × exp(bᵀz), where a ≥ 0."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.optimize import lsq_linear
from torch import Tensor

from torchsparse_ts.estimation.refit import descend
from torchsparse_ts.estimation.variances.power_law import PowerLaw, count_loss

MAX_STEPS, STEPS_PER_DISPERSION = 60, 4
TOLERANCE = 1e-3  # of a step, in squared standard errors
RIDGE = 1e-10
PRIOR_COUNT = 0.5  # spread over all rows and put down to the background, which keeps its logarithm finite
# Where the background has all but vanished, its Newton step is without bound, and is damped down to this.
MAX_LOG_STEP, DAMPINGS = 2.0, (0.0, *np.logspace(-3, 12, 31))
# A mean stays above this share of the mean count, so that no row gets all the weight.
LEAST_MEAN = 1e-6


@dataclass(frozen=True, eq=False)
class Endemic:
    """`lags` are (m, n), `covariates` (q, n) and end with ones, and the others (n,)."""

    lags: Tensor
    covariates: Tensor
    exposure: Tensor
    response: Tensor
    frequency: Tensor

    @cached_property
    def prior(self) -> Tensor:
        return PRIOR_COUNT * self.frequency / self.frequency.sum()

    def background(self, theta: Tensor) -> Tensor:
        return self.exposure * (theta[len(self.lags) :] @ self.covariates).exp()

    def mean(self, theta: Tensor) -> Tensor:
        least = LEAST_MEAN * self.response.mean().clamp_min(LEAST_MEAN)
        return (theta[: len(self.lags)] @ self.lags + self.background(theta)).clamp_min(least)

    def slopes(self, theta: Tensor) -> Tensor:
        return torch.cat([self.lags, self.covariates * self.background(theta)])

    def start(self) -> Tensor:
        """Lags and background explain half of the counts each."""
        total = (self.frequency @ self.response).clamp_min(1) / 2
        lags = (total / len(self.lags) / (self.lags @ self.frequency)).nan_to_num(0.0, 0.0)
        level = (total / (self.frequency @ self.exposure)).log()
        return torch.cat([lags.clamp_max(1), lags.new_zeros(len(self.covariates) - 1), level[None]])

    def fitted(self, theta: Tensor, h: Tensor | None = None) -> tuple[Tensor, Tensor, bool]:
        """θ and the variance's h by Fisher scoring from those given, and whether they converged."""
        fresh = True
        for step in range(MAX_STEPS):
            mean = self.mean(theta)
            if h is None or (fresh := step % STEPS_PER_DISPERSION == STEPS_PER_DISPERSION - 1):
                h = PowerLaw.best(self.response, mean, self.frequency, h)
            change, distance = self._step(theta, mean, PowerLaw.variance(h, mean))
            if distance < TOLERANCE and fresh:
                return theta, h, True
            size = PowerLaw.size(h, mean)

            def loss(point: Tensor, size: Tensor = size) -> Tensor:
                prior = self.prior @ (point[len(self.lags) :] @ self.covariates)
                return (self.frequency @ count_loss(self.response, self.mean(point), size) - prior)[None]

            theta = descend(loss, theta, change, torch.ones(1, dtype=torch.bool))[0]
        assert h is not None
        return theta, h, False

    def _step(self, theta: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, float]:
        """The best step that keeps a ≥ 0, and its squared length in standard errors."""
        slopes, m = self.slopes(theta), len(self.lags)
        weighted = slopes * (self.frequency / variance)
        gram, score = (weighted @ slopes.T).numpy(), (weighted @ (self.response - mean)).numpy()
        score[m:] += (self.covariates @ self.prior).numpy()
        gram[m:, m:] += (self.covariates * self.prior @ self.covariates.T).numpy()
        scale = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1.0))
        gram, score = gram / scale / scale[:, None] + RIDGE * np.eye(len(gram)), score / scale
        lower = np.append(-theta[:m].numpy() * scale[:m], np.full(len(gram) - m, -np.inf))
        for damping in DAMPINGS:
            root = np.linalg.cholesky(gram + np.diag(damping * np.isinf(lower))).T
            scaled = lsq_linear(root, np.linalg.solve(root.T, score), (lower, np.inf), "bvls").x
            change = torch.from_numpy(scaled / scale)
            if (change[m:] @ self.covariates).abs().max() <= MAX_LOG_STEP:
                break
        change[:m] = change[:m].maximum(-theta[:m])
        return change, float(scaled @ gram @ scaled)
