"""Time and memory of `SparsePCA`, tuning included, beside one scikit-learn fit of like sparsity.

The search for scikit-learn's α is not timed. Run with OMP_NUM_THREADS=1 on an idle Linux machine.
"""

import argparse

import numpy as np
import pandas as pd
from sklearn import decomposition
from torch import Tensor

import torchsparse_ts as ts
from experiments import common
from experiments.benchmarks.memory import cost_of
from experiments.pca.designs import block, paper_var, sine

LOADINGS, NU = 20, 0.95
SIZE_TOLERANCE = 0.15  # Two supports are alike when their sizes differ by less than this share.
MAX_SEARCH_STEPS = 8


def peer(alpha: float) -> decomposition.SparsePCA:
    return decomposition.SparsePCA(1, alpha=alpha, random_state=0)


def matching_alpha(values: np.ndarray, ours: ts.SparsePCA) -> float:
    """Bisect on α, which thresholds the products of the columns with unit scores, until the sizes agree."""
    size, scores = np.count_nonzero(ours.components_), ours.transform(values)[:, 0]
    products = np.sort(abs(scores @ values))[::-1] / np.linalg.norm(scores)
    alpha = products[min(size, len(products) - 1)]
    low, high = alpha / 2, alpha * 2
    for _ in range(MAX_SEARCH_STEPS):
        excess = np.count_nonzero(peer(alpha).fit(values).components_) / size - 1
        if abs(excess) <= SIZE_TOLERANCE:
            break
        low, high = (alpha, high) if excess > 0 else (low, alpha)
        alpha = np.sqrt(low * high)
    return alpha


def race(values: np.ndarray, truth: Tensor, args: argparse.Namespace) -> dict[str, float]:
    seconds, ours = common.timed(lambda: ts.SparsePCA(device=args.device).fit(values), args.repeats)
    alpha = matching_alpha(values, ours)
    peer_seconds, theirs = common.timed(lambda: peer(alpha).fit(values), args.repeats)
    return {
        "seconds": seconds,
        "sklearn seconds": peer_seconds,
        "speed-up": peer_seconds / seconds,
        "size": float(np.count_nonzero(ours.components_)),
        "sklearn size": float(np.count_nonzero(theirs.components_)),
        "sine": sine(ours.components_[0], truth),
        "sklearn sine": sine(theirs.components_[0], truth),
    }


def fit_on_cpu(values: np.ndarray) -> None:
    ts.SparsePCA(device="cpu").fit(values)


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=5)
    options.add_argument("--shapes", nargs="+", default=["256x512", "500x20000"])
    options.add_argument("--repeats", type=int, default=2, help="of each timing; the shortest counts")
    options.add_argument("--no-memory", action="store_true", help="skip the part that needs Linux")
    args = options.parse_args(argv)
    generator, rows = common.generator(args), {}
    for shape in args.shapes:
        n, p = map(int, shape.split("x"))
        runs = []
        for _ in range(args.replications):
            panel, truth = paper_var(generator, leading=block(LOADINGS, p), nu=NU, n=n)
            values = panel.cpu().numpy()
            runs.append(race(values, truth, args))
        rows[shape] = dict(pd.DataFrame(runs).median()) | {
            "least speed-up": min(run["speed-up"] for run in runs)
        }
        if not args.no_memory:
            rows[shape] |= {
                "data MB": values.nbytes / 1e6,
                "extra MB": 1e3 * cost_of(fit_on_cpu, values)["extra GB"],
            }
    common.report(pd.DataFrame(rows), "benchmark_pca", args)


if __name__ == "__main__":
    main()
