"""Table 1 of the sparse PCA paper: the loss ‖β̂ − β⁰‖₂ / p and the number of loadings, at its penalties.

Descent starts from PCA with no ball, since the paper's ball is centred on the truth. The paper only
draws its step function, so ours is 1 on (0.2, 0.3], −1 on (0.6, 0.7] and 0 elsewhere.
"""

import math
from itertools import product

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import torchsparse_ts as ts
from experiments import common
from experiments.designs import vector
from experiments.pca_designs import three_peak

NUS = (0.85, 0.6, 0.35, 0.1)
RUNS_PER_BATCH = 50  # 50 MB of data at the paper's size.


def step(p: int) -> np.ndarray:
    tenth = np.ceil(10 * np.arange(1, p + 1) / p)
    return (tenth == 3).astype(float) - (tenth == 7)


def paper_penalties(n: int, p: int) -> dict[str, float]:
    return {"l0": 3 * math.log(p) / n, "l1": math.sqrt(math.log(p) / n) / 3}


def measure(panels: Tensor, truth: Tensor) -> pd.DataFrame:
    """A row of losses and sizes for each panel of a batch (R, n, p)."""
    n, p = panels.shape[1:]
    betas = {"PCA": ts.sparse_pca(panels, 0).beta}
    for penalty, lam in paper_penalties(n, p).items():
        betas[penalty] = ts.sparse_pca(panels, lam, penalty, start=betas["PCA"], tol=1e-5).beta
    sizes = {f"{name} size": betas[name].count_nonzero(-1) for name in ("l0", "l1")}
    betas["all zero"] = torch.zeros_like(betas["PCA"])
    losses = {
        name: (beta - truth).norm(dim=-1).minimum((beta + truth).norm(dim=-1)) / p
        for name, beta in betas.items()
    }
    return pd.DataFrame({name: values.cpu().numpy() for name, values in (losses | sizes).items()})


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=1000)
    options.add_argument("--rows", type=int, default=256)
    options.add_argument("--columns", type=int, default=512)
    args = options.parse_args(argv)
    generator = common.generator(args)
    shapes = {"peak": three_peak(args.columns), "step": step(args.columns)}
    batches = [len(runs) for runs in torch.arange(args.replications).split(RUNS_PER_BATCH)]
    rows = {}
    for kind, shape, nu in product(("gaussian", "weibull"), shapes, NUS):
        truth = vector(shapes[shape] / np.linalg.norm(shapes[shape]) / math.sqrt(1 - nu**2), generator)
        panels = (
            ts.simulate.spiked_var(truth, nu, args.rows, innovations=kind, batch=(size,), generator=generator)
            for size in batches
        )
        rows[kind, shape, nu] = pd.concat(measure(batch, truth) for batch in panels).mean()
    common.report(pd.DataFrame(rows).T.rename_axis(["innovations", "vector", "nu"]), "pca_paper_table", args)


if __name__ == "__main__":
    main()
