"""How much a group of terms must gain to be kept, and which targets then keep it."""

from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from torchsparse_ts.estimation.probe import Dependence

FALSE_ALARM = 0.005  # for each kind of background, over all its candidates and all targets
# A random walk lends a trend or a step about this much more likelihood ratio than stationary noise does.
WANDER = 6.0
# Targets count together only by what they gain beyond Akaike's threshold of this much for each term.
AKAIKE = 2.0
# Once a group is known to exist, a target loses more by lacking it than by keeping it in vain.
NEEDLESS_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Evidence:
    """Each target's likelihood ratio `gain` (d, ...), on `count` degrees of freedom."""

    gain: np.ndarray
    count: np.ndarray

    def each(self) -> np.ndarray:
        """−log p of each target, as one of many."""
        return minus_log_p(self.gain, self.count) - np.log(len(self.gain))

    def together(self, dependence: Dependence) -> np.ndarray:
        """Correlated gains sum to about a χ² with their variance, and the tail of their largest part."""
        freedom = self.count.mean(0) * dependence.squares / dependence.largest**2
        return minus_log_p(freedom + (self.gain - AKAIKE * self.count).sum(0) / dependence.largest, freedom)

    def strength(self, dependence: Dependence) -> np.ndarray:
        return np.maximum(self.each().max(0), self.together(dependence))

    def showing(self) -> np.ndarray:
        """The targets that pass Benjamini–Hochberg."""
        return stats.false_discovery_control(np.exp(-minus_log_p(self.gain, self.count))) <= NEEDLESS_SHARE


def threshold(candidates: float) -> float:
    """The −log p that the best of so many candidates must exceed."""
    return float(np.log(candidates / FALSE_ALARM))


def minus_log_p(gain: np.ndarray, count: np.ndarray) -> np.ndarray:
    """−log P(χ² > gain); by Chernoff's bound where the probability underflows."""
    ratio = np.divide(gain, count, out=np.zeros(np.shape(gain)), where=count > 0).clip(1e-9)
    tail = np.where(count > 0, special.chdtrc(count, ratio * count), 1.0)
    return np.where(tail > 0, -np.log(tail.clip(1e-323)), count * (ratio - 1 - np.log(ratio)) / 2)
