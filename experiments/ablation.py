"""What each automatic rule is worth: a small scoreboard with that rule switched off, on the same data."""

import math
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

import torchsparse_ts as ts
from experiments import common
from experiments.scoreboard import competitions, one_step, unrelated
from experiments.scoreboard.trials import OURS, Figures, Plan, Trial, attempt
from experiments.two_step.background import filtered

# For each rule, what to replace within the package, and by what.
RULES: dict[str, tuple[str, Any]] = {
    "a walk's allowance for trends": ("background.offers.WANDER", 0.0),
    "rows after a leap": ("background.offers.JUMP", math.inf),
    "steady trends last longer": ("background.offers.MOST_STEADINESS", 1),
    "a peak's least share": ("background.season_offers.LEAST_SHARE", 0.0),
    "sidebands": ("background.season_offers.SIDEBAND", 0.0),
    "whole periods are likelier": ("background.season_offers.WHOLE_DISCOUNT", 0.0),
    "the spectrum around a peak": ("background.season_offers._level_around", lambda *_: 1.0),
    "a peak must beat the own lags": ("background.setting.Setting.own_lags", None),
    "inflation of gains": (
        "estimation.probe.Addition.inflation",
        lambda added: torch.ones(len(added.coef), 2),
    ),
    "factors in place of links": ("background.trial._gain_over_links", lambda _, gain, *__: gain),
    "spikes": ("background.recording_errors.LARGE", math.inf),
    "gross spikes": ("background.recording_errors.GROSS", math.inf),
    "a deeper λ": ("estimation.select.candidates.DEEP", 1.0),
    "confirmation": ("estimation.select.automatic._confirmed", lambda search, _: search),
    "flatter weights in outbreaks": (
        "estimation.engine._overshoots",
        lambda _, mean: mean[..., :1] != mean[..., :1],
    ),
    "echoes": ("links.own_past.MAX_ECHOES", 0),
    "running means": ("links.own_past.SPANS", ()),
    "slow waves": ("links.own_past.WAVES", 0),
    "bursts of noise": ("links.panel.FORGETTING", 0.0),
    "the long-run term of the weights": ("forecast.track_record.LEARNING", 0.0),
    "the sparse member's optimism": ("forecast.track_record.OPTIMISM", 0.0),
    "clipping past errors": ("forecast.bands.OUTLIER", math.inf),
}
CONTESTS, PANELS, WALKS = 12, 2, 20
SECONDS = 120


def false_background(x: np.ndarray) -> Figures:
    return {"false background": not ts.Autoregression(3).fit(x).background_.empty}


def trials(plan: Plan) -> Iterator[Trial]:
    contests = (
        each for each in competitions.trials(plan) if each.method == OURS and each.case != "M4 hourly"
    )
    yield from (each for each in contests if each.number < CONTESTS)
    yield from one_step.other_trials(plan)
    yield from (each for each in unrelated.trials(plan) if each.method == OURS and each.number < PANELS)
    for number in range(WALKS):
        rng = plan.rng("slow", number)
        yield Trial("walk", partial(false_background, rng.normal(size=300).cumsum()))
        slow = 0.18 * filtered([0.98], (1500,), rng) + 0.75 * rng.normal(size=1500)
        yield Trial("slow noise", partial(false_background, slow))


def without(rule: str, plan: Plan) -> pd.Series:
    with patch(f"torchsparse_ts.{RULES[rule][0]}", RULES[rule][1]) if rule in RULES else nullcontext():
        return pd.DataFrame([attempt(trial, SECONDS) for trial in trials(plan)]).astype(float).mean()


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=1)
    options.add_argument("folder", type=Path, help="of the scoreboard's data sets")
    options.add_argument("--rules", nargs="*", choices=RULES, default=list(RULES))
    args = options.parse_args(argv)
    rules = ["none", *args.rules]
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        rows = list(pool.map(partial(without, plan=Plan(args.folder, args.seed, False)), rules))
    common.report(pd.DataFrame(rows, pd.Index(rules, name="switched off")).round(3), "ablation", args)


if __name__ == "__main__":
    main()
