"""Table 1 of the sparse PCA paper: the loss ‖β̂ − β⁰‖₂ / p, in thousandths, and the number of loadings.

"stated" minimises the paper's objective at its penalties, from PCA and with no ball, since the paper's ball
is centred on the truth. The paper only draws its step function, so ours is 1 on (0.2, 0.3], −1 on
(0.6, 0.7] and 0 elsewhere.
"""

import math
from itertools import product

import numpy as np
import pandas as pd
import torch
from torch import Generator, Tensor

import torchsparse_ts as ts
from experiments import common
from experiments.designs import vector
from experiments.pca.designs import three_peak

NAME, CHUNK = "pca_paper_table", 10
ROWS = list(product(("gaussian", "weibull"), ("peak", "step"), (0.85, 0.6, 0.35, 0.1)))
PRINTED = {
    "l0": "3.04 3.50 3.31 3.24 4.10 3.62 3.42 3.36 5.66 5.23 5.08 5.00 5.87 5.22 5.06 5.05",
    "l1": "3.14 2.97 2.73 2.65 4.11 2.98 2.72 2.63 5.23 4.70 4.53 4.44 5.40 4.67 4.49 4.48",
    "PCA": "4.22 5.13 5.05 5.01 4.24 5.13 5.05 5.01 6.07 5.95 5.84 5.78 6.03 5.95 5.82 5.83",
    "l0 size": "29 36 36 36 42 47 47 47 5 14 14 14 14 14 14 14",
    "l1 size": "48 49 49 49 47 52 52 51 9 20 19 20 20 20 20 20",
}
TOLERANCE = 1e-4  # a tenth of it moves no loss by 1%


def step(p: int) -> np.ndarray:
    tenth = np.ceil(10 * np.arange(1, p + 1) / p)
    return (tenth == 3).astype(float) - (tenth == 7)


def paper_penalties(n: int, p: int) -> dict[str, float]:
    return {"l0": 3 * math.log(p) / n, "l1": math.sqrt(math.log(p) / n) / 3}


def study(
    size: int, generator: Generator, innovations: str, shape: str, nu: float, n: int, p: int
) -> dict[str, Tensor]:
    leading = three_peak(p) if shape == "peak" else step(p)
    truth = vector(leading / np.linalg.norm(leading) / math.sqrt(1 - nu**2), generator)
    panels = ts.simulate.spiked_var(truth, nu, n, innovations=innovations, batch=(size,), generator=generator)
    betas = {"PCA": ts.sparse_pca(panels, 0).beta}
    for penalty, lam in paper_penalties(n, p).items():
        betas[penalty] = ts.sparse_pca(panels, lam, penalty, start=betas["PCA"], tol=TOLERANCE).beta
    betas["default"] = vector(
        np.concatenate([ts.SparsePCA().fit(panel).beta_ for panel in panels]), generator
    )
    betas["zero"] = torch.zeros_like(betas["PCA"])
    losses = {
        name: 1000 * (beta - truth).norm(dim=-1).minimum((beta + truth).norm(dim=-1)) / p
        for name, beta in betas.items()
    }
    return losses | {f"{name} size": betas[name].count_nonzero(-1) for name in ("l0", "l1", "default")}


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=1000)
    options.add_argument("--rows", type=int, default=256)
    options.add_argument("--columns", type=int, default=512)
    args = options.parse_args(argv)
    rows = []
    for number, (kind, shape, nu) in enumerate(ROWS):
        sizes = {"n": args.rows, "p": args.columns}
        results = common.replicate(study, NAME, args, CHUNK, innovations=kind, shape=shape, nu=nu, **sizes)
        found = common.means(results)
        row: dict[str, float] = {}
        for name, printed in PRINTED.items():
            row |= {f"{name} printed": float(printed.split()[number]), f"{name} stated": found.pop(name)}
        error = max(common.standard_error(results[name]) for name in ("l0", "l1", "PCA", "default"))
        rows.append(row | found | {"largest s.e.": error})
    index = pd.MultiIndex.from_tuples(ROWS, names=["innovations", "vector", "nu"])
    common.report(pd.DataFrame(rows, index).round(2), NAME, args)


if __name__ == "__main__":
    main()
