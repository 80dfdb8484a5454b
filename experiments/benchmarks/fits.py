"""Default fits, tuning included: beside LassoCV and beside a loop, on one thread; and on all threads."""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LassoCV

import torchsparse_ts as ts
from experiments import common, designs


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=500)
    options.add_argument("--series", type=int, default=200, help="in the network; a multiple of 4")
    options.add_argument("--repeats", type=int, default=5, help="of each timing; the shortest counts")
    args = options.parse_args(argv)
    generator = common.generator(args)
    counts = ts.simulate.inar(designs.network(args.series, generator)[None], 0.5, 1001, generator=generator)
    values, sample = counts.cpu().numpy(), designs.DESIGNS["case2"](args.replications, generator)
    fit_counts = partial(ts.two_step, positive=True)

    def lasso(panel: np.ndarray, max_lag: int, n_targets: int) -> None:
        lags = np.hstack([panel[max_lag - lag : -lag] for lag in range(1, max_lag + 1)])
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            for target in panel[max_lag:, :n_targets].T:
                LassoCV(eps=1e-2).fit(lags, target)  # The best λ lies on this shorter path.

    # Ours, the peer, and how often the peer is timed.
    races: dict[tuple[str, str], tuple[Callable[[], object], Callable[[], object], int]] = {
        ("eight rows of Case 4, one by one", "LassoCV"): (
            lambda: [ts.TwoStepRegressor().fit(counts[:-1], row) for row in counts[1:, :8].T],
            partial(lasso, values, 1, 8),
            args.repeats,
        ),
        ("the network of Case 4", "LassoCV, row by row"): (
            lambda: ts.INAR(1).fit(counts),
            partial(lasso, values, 1, args.series),
            1,
        ),
        ("the network with granger()", "LassoCV, row by row"): (
            lambda: ts.INAR(1).fit(counts).granger(),
            partial(lasso, values, 1, args.series),
            1,
        ),
        ("the network with its edges", "LassoCV, row by row"): (
            lambda: ts.INAR(1).fit(counts).edges(),
            partial(lasso, values, 1, args.series),
            1,
        ),
        ("a batch of Case 2", "a loop of our fits"): (
            lambda: fit_counts(sample.features, sample.response),
            lambda: list(map(fit_counts, sample.features, sample.response)),
            1,
        ),
    }
    on_all = [common.timed(ours, args.repeats)[0] for ours, _, _ in races.values()]
    with common.one_thread():
        rows = [
            {"seconds": common.timed(ours, args.repeats)[0], "peer seconds": common.timed(peer, repeats)[0]}
            for ours, peer, repeats in races.values()
        ]
    table = pd.DataFrame(rows, pd.MultiIndex.from_tuples(races, names=["work", "peer"]))
    common.report(
        table.assign(**{"speed-up": table["peer seconds"] / table["seconds"], "on all threads": on_all}),
        "fits",
        args,
    )


if __name__ == "__main__":
    main()
