"""A diffusion as a regression of each step's rate of change on the state at its start (section 4.1)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.blocks.basis import expanded_terms, placed
from torchsparse_ts.blocks.factors import factor_terms
from torchsparse_ts.blocks.features import features_of
from torchsparse_ts.core.design import Design
from torchsparse_ts.core.run import Run, autocorrelation, frequency_of
from torchsparse_ts.core.terms import Group, Terms
from torchsparse_ts.estimation.designs import design_of, with_instruments
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.linalg.rows import Rows

SCHEMES = ("trapezoid", "euler")
# A step this many times the median of the coarsest run is a gap: no rule for short steps holds over it, yet
# it would weigh most.
LONGEST_STEP = 10


@dataclass(frozen=True, eq=False)
class Increments:
    """Features: the state, or `basis` of it; then the covariates, and the factors with these `loadings`.

    Over a step, a covariate moves the share `continuity` (q,) of the way to its next value. That is its
    autocorrelation: a continuous path moves all the way, and one that jumps at every row is held, since the
    trapezoid rule would double its coefficient. If the states are `noisy`, older ones are the instruments.
    """

    basis: Any
    trapezoid: bool
    usual_step: float
    coarsest_step: float
    continuity: Tensor
    loadings: Tensor | None
    noisy: bool = False

    @classmethod
    def of(cls, run: Run, basis: Any, scheme: str, loadings: Tensor | None = None) -> "Increments":
        if scheme not in SCHEMES:
            raise ValueError(f"scheme must be one of {SCHEMES}; got {scheme!r}.")
        run.usable(1)  # refuses a run too short to have a usual step
        known = torch.from_numpy(run.covariate_terms.group >= Group.DETERMINISTIC)
        continuity = autocorrelation(run.covariates).nan_to_num(1.0).clamp_min(0).masked_fill(known, 1.0)
        usual = float(np.median(run.steps.numpy()))
        return cls(
            placed(basis, run.values),
            scheme == "trapezoid",
            usual,
            max(run.usual_steps),
            continuity,
            loadings,
        )

    def design(self, run: Run, options: Options, duration: Tensor) -> Design:
        """`duration` (n,) or (series, n) is how long each step counts."""
        usable = run.usable(1) & ~self.is_gap(run.steps) & ~run.values[:-1].isnan().T
        gaps = None
        if run.has_gaps:
            gaps = self.features(
                run.values[:-1] + (0 * run.values[1:] if self.trapezoid else 0), run.covariates[:-1]
            )
        usable = usable & (run.age[:-1] >= self.noisy)
        run = run.filled()
        states = run.values
        start = run.covariates[:-1]
        end = run.covariates[1:]
        terms = Terms.of(run.series, Group.LINK, np.arange(len(run.series))[:, None])
        terms = expanded_terms(Rows((states,)), self.basis, terms) + run.covariate_terms
        terms += factor_terms(self.loadings, 1)
        design = design_of(
            self.features(states[:-1], start),
            (states.diff(dim=0).T / duration).squeeze(0).contiguous(),
            terms.preferring_own(len(run.series)),
            options,
            frequency=frequency_of(usable),
            duration=duration.squeeze(0),
            gaps=gaps,
            has_feedback=True,
            end_features=self.features(states[1:], self.along(start, end, 1.0)) if self.trapezoid else None,
        )
        return (
            with_instruments(design, self.features(states.roll(1, 0)[:-1], start)) if self.noisy else design
        )

    def features(self, states: Tensor, covariates: Tensor) -> Rows:
        return features_of(Rows((states,)), self.basis, covariates, self.loadings)

    def along(self, start: Tensor, end: Tensor, share: float) -> Tensor:
        """The covariates after this share of a step."""
        return start + share * (end - start) * self.continuity

    def is_gap(self, steps: Tensor) -> Tensor:
        return steps > LONGEST_STEP * self.coarsest_step
