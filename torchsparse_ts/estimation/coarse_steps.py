"""Mend the trapezoid rule where a series forgets much of its state within one step.

For dX = −aX dt + σ dW, the rule is exact, in both a and σ, if a step Δ is counted as (2/a) tanh(aΔ/2).
"""

import numpy as np

COARSE = 0.3  # rate × step; below it the rule is within 1%
# Beyond this rate × step, consecutive rows are correlated by under 2%, which no usual record can measure.
FORGOTTEN = 4.0
BISECTIONS = 50


def corrected(apparent: np.ndarray, steps: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, ...]:
    """Remove the trapezoid rule's bias from the `apparent` rates of mean reversion.

    Returns the rates (series,), the step lengths (series, time) at which the rule is exact for them, and the
    factor (series, 1) by which standard errors grow, since those lengths are estimates too.
    """

    def seen(rates: np.ndarray) -> np.ndarray:
        kept = np.exp(-rates[:, None] * steps)
        return (used * (1 - kept)).sum(1) / (used * steps * (1 + kept) / 2).sum(1)

    fastest = FORGOTTEN / np.median(steps)
    low = np.zeros_like(apparent)
    high = np.full_like(apparent, fastest)
    for _ in range(BISECTIONS):
        rates = (low + high) / 2
        too_slow = seen(rates) < apparent
        low = np.where(too_slow, rates, low)
        high = np.where(too_slow, high, rates)
    rates = rates.clip(1e-6 * fastest)
    elasticity = np.log(seen(1.001 * rates) / seen(rates)) / np.log(1.001)
    durations = 2 / rates[:, None] * np.tanh(rates[:, None] * steps / 2)
    return rates, durations, 1 / elasticity[:, None]


def is_too_fast(rates: np.ndarray, usual_step: float) -> bool:
    """Whether any rate of mean reversion is at the limit above which consecutive rows look independent."""
    return bool(np.isclose(rates * usual_step, FORGOTTEN).any())
