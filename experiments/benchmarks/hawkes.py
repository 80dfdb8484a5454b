"""Seconds and F1 of a Hawkes fit with its edges on a ring, beside tick's learners where that is installed.

tick also needs dill, six and numpydoc. Its learners are given the true decay, or else six to choose from.
"""

import importlib.util
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

import torchsparse_ts as ts
from experiments import common
from experiments.two_step.coupled import f1
from experiments.two_step.events import MAX_LAG, ring, ring_matrix

Learner = Callable[[np.ndarray, np.ndarray], np.ndarray]


def ours(times: np.ndarray, marks: np.ndarray) -> np.ndarray:
    edges, found = ts.Hawkes(MAX_LAG).fit(times, marks).edges(), np.zeros((marks.max() + 1,) * 2, dtype=bool)
    found[edges["target"], edges["source"]] = True
    return found


def learners() -> dict[str, Learner]:
    if not importlib.util.find_spec("tick"):
        return {"ours": ours}
    from tick import hawkes

    def links(make: Callable, times: np.ndarray, marks: np.ndarray) -> np.ndarray:
        (learner := make()).fit([times[marks == mark] for mark in range(marks.max() + 1)])
        return np.reshape(learner.adjacency, (marks.max() + 1, marks.max() + 1, -1)).sum(2) > 1e-6

    made = {
        "HawkesSumExpKern": partial(hawkes.HawkesSumExpKern, [1.0], penalty="l1"),
        "HawkesSumExpKern, six decays": partial(
            hawkes.HawkesSumExpKern, 2.0 ** np.arange(-2, 4), penalty="l1"
        ),
        "HawkesExpKern": partial(hawkes.HawkesExpKern, 1.0, penalty="l1"),
        "HawkesADM4": partial(hawkes.HawkesADM4, 1.0),
    }
    return {"ours": ours} | {name: partial(links, make) for name, make in made.items()}


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=3)
    options.add_argument("--marks", nargs="+", type=int, default=[10, 50])
    options.add_argument("--events", type=int, default=5000, help="for each mark")
    args, rows = options.parse_args(argv), {}
    for marks in args.marks:
        data = ring(marks, marks * args.events, np.random.default_rng(args.seed))
        for name, learner in learners().items():
            with common.one_thread():
                seconds, found = common.timed(partial(learner, *data), args.replications)
            rows[marks, name] = {
                "seconds": seconds,
                "links": found.sum(),
                "F1": f1(found, ring_matrix(marks) > 0),
            }
    common.report(pd.DataFrame(rows).T.rename_axis(["marks", "learner"]).round(3), "hawkes_speed", args)


if __name__ == "__main__":
    main()
