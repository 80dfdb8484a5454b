"""The mean sine of the angle to the true component: default settings beside PCA and scikit-learn."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn import decomposition
from torch import Generator, Tensor

import torchsparse_ts as ts
from experiments import common
from experiments.pca.designs import DESIGNS, sine

NAME, CHUNK = "pca_accuracy", 10


def ours(size: int, generator: Generator, design: str) -> dict[str, Any]:
    def run(panel: Tensor, truth: Tensor) -> dict[str, float]:
        l1, l0 = (ts.SparsePCA(penalty=penalty).fit(panel) for penalty in ("l1", "l0"))
        pca = decomposition.PCA(1, svd_solver="arpack", random_state=0).fit(panel.cpu().numpy())
        sines = {
            name: sine(fit.components_[0], truth) for name, fit in {"l1": l1, "l0": l0, "PCA": pca}.items()
        }
        return sines | {
            "l1 size": float(np.count_nonzero(l1.components_)),
            "detected": float(l1.detected_[0]),
        }

    return common.stacked(run(*DESIGNS[design](generator)) for _ in range(size))


def peer(size: int, generator: Generator, design: str, alpha: float) -> dict[str, Any]:
    def run(panel: Tensor, truth: Tensor) -> dict[str, float]:
        fit = decomposition.SparsePCA(1, alpha=alpha, random_state=0).fit(panel.cpu().numpy())
        return {f"scikit-learn α={alpha:g}": sine(fit.components_[0], truth)}

    return common.stacked(run(*DESIGNS[design](generator)) for _ in range(size))


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=100)
    options.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    options.add_argument(
        "--alphas", nargs="*", type=float, default=[1, 3], help="scikit-learn's; 1 is its default"
    )
    options.add_argument(
        "--peer-runs", type=int, default=20, help="scikit-learn is slow, so it gets the first few"
    )
    args = options.parse_args(argv)
    rows = {}
    for design in args.designs:
        results = common.replicate(ours, NAME, args, CHUNK, design=design)
        for alpha in args.alphas:
            results |= common.replicate(peer, NAME, args, CHUNK, args.peer_runs, design=design, alpha=alpha)
        rows[design] = common.means(results) | {"l1 s.e.": common.standard_error(results["l1"])}
    common.report(pd.DataFrame(rows).T.round(3), NAME, args)


if __name__ == "__main__":
    main()
