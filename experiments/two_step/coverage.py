"""Coverage of 95% intervals, pooled within the strong, the weak and the zero coefficients."""

import pandas as pd
from torch import Generator, Tensor

import torchsparse_ts as ts
from experiments import common
from experiments.designs import DESIGNS

NAMES = ("case2", "case3", "overdispersed", "hetero", "collinear", "weak")
WEAK = 0.1
# The first terms hold every true one and its correlated neighbours, the hardest zeros to cover.
TERMS = 20


def study(size: int, generator: Generator, design: str) -> dict[str, Tensor]:
    sample = DESIGNS[design](size, generator)
    fit, truth = ts.two_step(sample.features, sample.response, positive=sample.counts), sample.coef[:TERMS]
    groups = {"strong": truth.abs() >= WEAK, "weak": (truth != 0) & (truth.abs() < WEAK), "zero": truth == 0}
    results: dict[str, Tensor] = {}
    for label, method in {"default": "double", "paper's": "paper"}.items():
        lower, upper = fit.conf_int(terms=range(TERMS), method=method)
        covered = ((lower <= truth) & (truth <= upper)).double()
        results |= {f"{label}, {name}": covered[:, group].mean(-1) for name, group in groups.items()}
    return results


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=500)
    options.add_argument("--designs", nargs="+", choices=NAMES, default=NAMES)
    args = options.parse_args(argv)
    rows = {
        name: common.means(common.replicate(study, "coverage", args, design=name)) for name in args.designs
    }
    common.report(pd.DataFrame(rows).T.round(3), "coverage", args)


if __name__ == "__main__":
    main()
