"""How much a group of terms must gain to be kept, and which targets then keep it."""

from dataclasses import dataclass

import numpy as np
from numpy import ndarray
from scipy import special, stats

from torchsparse_ts.estimation.probe import Dependence

FALSE_ALARM = 0.005  # for each kind of background, over all its candidates and all targets
# A random walk lends a trend or a step about this much more likelihood ratio than stationary noise does.
WANDER = 6.0
# Once a group is known to exist, a target loses more by lacking it than by keeping it in vain.
NEEDLESS_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Evidence:
    """Each target's likelihood ratio `gain` (d, ...), on `count` degrees of freedom.

    Targets whose `dependence` is None are judged apart, each as if it were alone.
    """

    gain: ndarray
    count: ndarray
    dependence: Dependence | None

    def each(self) -> ndarray:
        """The −log p of each target, as one of as many as are judged together."""
        return minus_log_p(self.gain, self.count) - np.log(len(self.gain) if self.dependence else 1)

    def together(self) -> ndarray:
        """The −log p (1, ...) of what all targets gain beyond Akaike's threshold of 2 for each term.

        Correlated gains sum to about a χ² with their variance, and the tail of their largest part.
        """
        assert self.dependence
        largest, squares = self.dependence
        freedom = self.count.mean(0, keepdims=True) * squares / largest**2
        return minus_log_p(freedom + (self.gain - 2 * self.count).sum(0) / largest, freedom)

    def strength(self) -> ndarray:
        """The −log p of the panel (1, ...), or of each target (d, ...) if they are apart."""
        return np.maximum(self.each().max(0), self.together()) if self.dependence else self.each()

    def showing(self) -> ndarray:
        """The mask of the targets that pass Benjamini–Hochberg."""
        return stats.false_discovery_control(np.exp(-minus_log_p(self.gain, self.count))) <= NEEDLESS_SHARE


def threshold(candidates: float) -> float:
    """The −log p that the best of so many candidates must exceed."""
    return float(np.log(candidates / FALSE_ALARM))


def minus_log_p(gain: ndarray, count: ndarray) -> ndarray:
    """−log P(χ² > gain); by Chernoff's bound where the probability underflows."""
    ratio = np.divide(gain, count, out=np.zeros(np.shape(gain)), where=count > 0).clip(1e-9)
    tail = np.where(count > 0, special.chdtrc(count, ratio * count), 1.0)
    return np.where(tail > 0, -np.log(tail.clip(1e-323)), count * (ratio - 1 - np.log(ratio)) / 2)
