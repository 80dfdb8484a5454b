"""Selection, and the coverage of 95% intervals, on the first paper's designs and on harder ones."""

from collections.abc import Iterator
from functools import partial

import torch

import torchsparse_ts as ts
from experiments import common
from experiments.designs import DESIGNS, NOISE
from experiments.scoreboard.trials import OURS, Figures, Plan, Trial

BATCH = 20  # replications in a trial
QUICK_BATCHES, FULL_BATCHES = 4, 50
WEAK = 0.1
# The first terms hold every true one and its correlated neighbours, the hardest zeros to cover.
COVERED_TERMS = 20
INTERVALS = {OURS: "double", "paper's interval": "paper"}


def judged(design: str, seed: int, method: str) -> Figures:
    sample = (DESIGNS | NOISE)[design](BATCH, torch.Generator().manual_seed(seed))
    fit = ts.two_step(sample.features, sample.response, positive=sample.counts)
    exact = (fit.support == (sample.coef != 0)).all(-1).double().mean()
    if design in NOISE:
        return {"nothing selected": exact}
    truth = sample.coef[:COVERED_TERMS]
    lower, upper = fit.conf_int(terms=range(len(truth)), method=method)
    covered = ((lower <= truth) & (truth <= upper)).double()
    groups = {"strong": truth.abs() >= WEAK, "weak": (truth != 0) & (truth.abs() < WEAK), "zero": truth == 0}
    coverage = {
        f"coverage, {name}": covered[:, group].mean() for name, group in groups.items() if group.any()
    }
    return coverage | ({"exact selection": exact} if method == INTERVALS[OURS] else {})


def trials(plan: Plan) -> Iterator[Trial]:
    for design in DESIGNS | NOISE:
        for number in range(FULL_BATCHES if plan.full else QUICK_BATCHES):
            seed = common.torch_generator(plan.rng(design, number)).initial_seed()
            for name in INTERVALS if design in DESIGNS else [OURS]:
                yield Trial(design, partial(judged, design, seed, INTERVALS[name]), number, name)
