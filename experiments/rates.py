"""Error against n and p for both methods, beside the rates that the papers prove.

The first step's ℓ∞ error and the sparse component's ℓ2 error should fall as √(log p / n), and the second
step's ℓ2 error as 1 / √n, whatever p. Each is shown with its ratio to that rate, which should level off.
"""

import math
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from torch import Generator, Tensor

import torchsparse_ts as ts
from experiments import common, designs
from experiments.pca.designs import block, paper_var, sine

BASE_N, BASE_P = 1000, 40
WITH_LOG_P = {"first step": True, "second step": False, "sparse PCA ℓ1": True, "sparse PCA ℓ0": True}


def study(size: int, generator: Generator, n: int, p: int) -> dict[str, Any]:
    def component(panel: Tensor, truth: Tensor) -> dict[str, float]:
        fits = {k: ts.SparsePCA(penalty=f"l{k}").fit(panel) for k in (1, 0)}
        return {f"sparse PCA ℓ{k}": sine(fit.components_[0], truth) for k, fit in fits.items()}

    sample = designs.network_row(size, generator, n=n, p=p)
    fit = ts.two_step(sample.features, sample.response, positive=True)
    panels = (paper_var(generator, leading=block(5, p), nu=0.85, n=n) for _ in range(size))
    return {
        "first step": (fit.dantzig_coef - sample.coef).abs().amax(-1),
        "second step": (fit.coef - sample.coef).norm(dim=-1),
        **common.stacked(component(*panel) for panel in panels),
    }


def rate(name: str, n: int, p: int) -> float:
    return math.sqrt((math.log(p) if WITH_LOG_P[name] else 1) / n)


def plot(table: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    for ax, varied, fixed in zip(
        figure.subplots(1, 2, sharey=True), "np", ({"p": BASE_P}, {"n": BASE_N}), strict=True
    ):
        rows = table.xs(*fixed.values(), level=next(iter(fixed)))
        for name in WITH_LOG_P:
            (line,) = ax.loglog(rows.index, rows[name], "o", label=name)
            predicted = rows[name] / rows[f"{name} / rate"] * table.loc[(BASE_N, BASE_P), f"{name} / rate"]
            ax.loglog(rows.index, predicted, color=line.get_color(), linewidth=0.8)
        ax.set_xticks([], minor=True)
        ax.set_xticks(rows.index, map(str, rows.index))
        ax.set(xlabel=varied, title="{} = {}; lines are the proven rates".format(*next(iter(fixed.items()))))
    figure.axes[0].set_ylabel("mean error")
    figure.axes[0].legend(frameon=False, fontsize="small")
    return figure


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=100)
    options.add_argument("--rows", nargs="*", type=int, default=[500, 2000, 4000, 8000])
    options.add_argument("--columns", nargs="*", type=int, default=[12, 160, 640], help="multiples of 4")
    args = options.parse_args(argv)
    rows = {}
    for n, p in sorted(
        {(BASE_N, BASE_P), *((n, BASE_P) for n in args.rows), *((BASE_N, p) for p in args.columns)}
    ):
        errors = common.means(common.replicate(study, "rates", args, 25, n=n, p=p))
        rows[n, p] = errors | {f"{name} / rate": error / rate(name, n, p) for name, error in errors.items()}
    table = pd.DataFrame(rows).T.rename_axis(["n", "p"])
    common.report(table.round(3), "rates", args, plot(table))


if __name__ == "__main__":
    main()
