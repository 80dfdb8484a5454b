"""Selection and coverage for laws and states, from a naive start and from two others.

python -m experiments.laws [--replications 20] [--seed 0] [DESIGN ...]
"""

import argparse
import time
import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import torchsparse_ts as ts
from experiments.law_designs import DESIGNS, FURTHER, LawDesign

# A fit has reached the truth's likelihood if it is within what one or two missed terms would cost.
SHORTFALL = 10.0


def starts(design: LawDesign, x: Tensor, exog: Tensor, seed: int) -> dict[str, dict]:
    """The naive start; all its values halved; and all moved at random, where the model is defined."""
    naive = {name: np.asarray(value) for name, value in design.start.items()}
    rng = np.random.default_rng(seed)
    while True:
        moved = {
            name: value + np.maximum(0.3, np.abs(value) / 2) * rng.uniform(-1, 1, value.shape)
            for name, value in naive.items()
        }
        with suppress(ValueError):
            if np.isfinite(design.log_likelihood(x, exog, design.theta_init(moved))):
                break
    return {"naive": naive, "halved": {name: value / 2 for name, value in naive.items()}, "moved": moved}


def trial(design: LawDesign, x: Tensor, covariates: Tensor, start: dict, true_likelihood: float) -> dict:
    exog = covariates if design.covariates else None
    model = ts.Autoregression(
        design.lags, design.drift, design.theta_init(start), keep=list(start), state_init=design.state_init
    )
    began = time.process_time()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        model.fit(x, exog)
    seconds = time.process_time() - began
    truth = torch.cat([value.flatten() for value in design.truth.values()]).numpy()
    is_kept = np.arange(len(truth)) < sum(np.size(value) for value in start.values())
    is_true = is_kept | (truth != 0)
    lower, upper = model.conf_int().to_numpy().T
    covers = (lower <= truth) & (truth <= upper)
    reached = np.nansum(model.log_likelihood(x, exog)) > true_likelihood - SHORTFALL
    return {
        "reached": reached,
        "silent failure": not reached and not warned,
        "warned": bool(warned),
        "exact": (model.support_ == is_true).all(),
        "true covered": covers[is_true].mean(),
        "zero covered": covers[~is_true].mean(),
        "seconds": seconds,
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", default=[*DESIGNS, *FURTHER])
    parser.add_argument("--replications", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)
    rows = []
    for name in arguments.designs:
        design = (DESIGNS | FURTHER)[name]
        for seed in arguments.seed * 1000 + np.arange(arguments.replications):
            x, exog = design.simulated(int(seed))
            likelihood = design.log_likelihood(x, exog, design.truth)
            for label, start in starts(design, x, exog, seed).items():
                rows.append({"design": name, "start": label} | trial(design, x, exog, start, likelihood))
    table = pd.DataFrame(rows)
    print(table.drop(columns="start").groupby("design", sort=False).mean().round(3).to_string())
    print(table.drop(columns="design").groupby("start", sort=False).mean().round(3).to_string())


if __name__ == "__main__":
    main()
