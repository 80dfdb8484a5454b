"""A diffusion as a regression of each step's rate of change on the state at its start (section 4.1)."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.blocks.features import Blocks
from torchsparse_ts.blocks.past import Past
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
    """How the steps of a path become the rows of a regression, by the `trapezoid` rule or by Euler's.

    Over a step, a covariate moves the share `continuity` (q,) of the way to its next value. That is its
    autocorrelation: a continuous path moves all the way, and one that jumps at every row is held, since the
    trapezoid rule would double its coefficient. If the states are `noisy`, older ones are the instruments.
    """

    trapezoid: bool
    usual_step: float
    coarsest_step: float
    continuity: Tensor
    noisy: bool = False

    @classmethod
    def of(cls, run: Run, scheme: str) -> "Increments":
        """The increments of a `run`, whose usual steps and continuity are measured."""
        if scheme not in SCHEMES:
            raise ValueError(f"scheme must be one of {SCHEMES}; got {scheme!r}.")
        run.usable(1)  # refuses a run too short to have a usual step
        known = torch.from_numpy(run.covariate_terms.group >= Group.DETERMINISTIC)
        continuity = autocorrelation(run.covariates).nan_to_num(1.0).clamp_min(0)
        # A function of time is continuous. But a fast wave is held: its two ends would cancel in the rule.
        continuity = continuity.masked_fill(known & (continuity > 0), 1.0)
        usual = float(np.median(run.steps.numpy()))
        return cls(scheme == "trapezoid", usual, max(run.usual_steps), continuity)

    def design(self, blocks: Blocks, run: Run, options: Options, duration: Tensor) -> Design:
        """The regression of each series' rate of change on the `blocks`.

        `duration` (n,) or (series, n) is how long each step counts.
        """
        usable = run.usable(1) & ~self.is_gap(run.steps) & ~run.values[:-1].isnan().T
        usable = usable & (run.age[:-1] >= self.noisy)
        gaps = None
        if run.has_gaps:
            # The trapezoid rule needs the state at both ends of a step.
            known = run.values[:-1] + (0 * run.values[1:] if self.trapezoid else 0)
            gaps = blocks.features(replace(step_starts(run), windows=known))
        run = run.filled()
        start = step_starts(run)
        if options.is_law_of_a_step:
            return _law_design(blocks, run, options, frequency_of(usable), gaps)
        end = replace(
            start, windows=run.values[1:], covariates=self.along(start.covariates, run.covariates[1:], 1)
        )
        design = design_of(
            blocks.features(start),
            (run.values.diff(dim=0).T / duration).squeeze(0).contiguous(),
            blocks.terms(Past.at(run, slice(None), run.values)),
            options,
            frequency=frequency_of(usable),
            duration=duration.squeeze(0),
            gaps=gaps,
            has_feedback=True,
            end_features=blocks.features(end) if self.trapezoid else None,
        )
        if design.drift.loss.is_likelihood:
            raise ValueError(
                "The law of a step depends on its length. Write drift(y, theta, dt), and return the law of "
                "the change over a step of length dt."
            )
        if not self.noisy:
            return design
        return with_instruments(design, blocks.features(replace(start, windows=run.values.roll(1, 0)[:-1])))

    def along(self, start: Tensor, end: Tensor, share: float) -> Tensor:
        """The covariates after this share of a step."""
        return start + share * (end - start) * self.continuity

    def is_gap(self, steps: Tensor) -> Tensor:
        return steps > LONGEST_STEP * self.coarsest_step


def _law_design(blocks: Blocks, run: Run, options: Options, frequency: Tensor, gaps: Rows | None) -> Design:
    """The design for a law of each step's change. The step's length is its last feature."""
    design = design_of(
        with_lengths(blocks.features(step_starts(run)), run.steps),
        run.values.diff(dim=0).T.squeeze(0).contiguous(),
        blocks.terms(Past.at(run, slice(None), run.values)) + Terms.of(["dt"]),
        options,
        frequency=frequency,
        gaps=gaps and with_lengths(gaps, run.steps),
    )
    if not design.drift.loss.is_likelihood:
        raise ValueError("A drift that takes dt must return the law of the change over a step.")
    return replace(design, first_row=1)


def with_lengths(features: Rows, steps: Tensor) -> Rows:
    columns = features.read()
    return Rows((torch.cat([columns, steps.unsqueeze(1).expand(len(columns), 1)], 1),))


def step_starts(run: Run) -> Past:
    """The state and the covariates at the start of each step."""
    return Past.at(run, slice(None, -1), run.values[:-1])
