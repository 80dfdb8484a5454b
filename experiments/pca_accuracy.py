"""The mean sine of the angle to the true component: default settings beside PCA and scikit-learn."""

import numpy as np
import pandas as pd
from sklearn import decomposition
from torch import Tensor

import torchsparse_ts as ts
from experiments import common
from experiments.pca_designs import DESIGNS, sine


def measure(panel: Tensor, truth: np.ndarray, alphas: list[float]) -> dict[str, float]:
    values = panel.cpu().numpy()
    l1, l0 = (ts.SparsePCA(penalty=penalty).fit(panel) for penalty in ("l1", "l0"))
    peers = {
        f"sklearn α={alpha:g}": decomposition.SparsePCA(1, alpha=alpha, random_state=0) for alpha in alphas
    }
    peers["PCA"] = decomposition.PCA(1, svd_solver="arpack", random_state=0)
    fits = {"l1": l1, "l0": l0} | {name: peer.fit(values) for name, peer in peers.items()}
    return {name: sine(fit.components_[0], truth) for name, fit in fits.items()} | {
        "l1 size": float(np.count_nonzero(l1.components_)),
        "l0 size": float(np.count_nonzero(l0.components_)),
        "detected": float(l1.detected_[0]),
    }


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=100)
    options.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    options.add_argument(
        "--alphas", nargs="*", type=float, default=[1, 2, 3], help="scikit-learn's; 1 is its default"
    )
    args = options.parse_args(argv)
    rows = {}
    for name in args.designs:
        generator = common.generator(args)
        samples = (DESIGNS[name](generator) for _ in range(args.replications))
        runs = pd.DataFrame(measure(panel, truth.cpu().numpy(), args.alphas) for panel, truth in samples)
        rows[name] = {**runs.mean(), "l1 standard error": runs["l1"].sem()}
    common.report(pd.DataFrame(rows).T.round(3), "pca_accuracy", args)


if __name__ == "__main__":
    main()
