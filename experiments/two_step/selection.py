"""How often the default fit selects exactly the true terms, and whether units change what it selects."""

import pandas as pd
import torch
from torch import Generator, Tensor

import torchsparse_ts as ts
from experiments import common
from experiments.designs import DESIGNS, NOISE

ALL = {name: DESIGNS[name] for name in ("case2", "case3", "hetero", "overdispersed", "collinear")} | NOISE
RESCALED_RUNS = 200


def selected(size: int, generator: Generator, design: str) -> dict[str, Tensor]:
    sample = ALL[design](size, generator)
    fit, truth = ts.two_step(sample.features, sample.response, positive=sample.counts), sample.coef != 0
    return {
        "exact": (fit.support == truth).all(-1),
        "missed": (~fit.support & truth).sum(-1),
        "false": (fit.support & ~truth).sum(-1),
        "converged": fit.converged,
    }


def rescaled(size: int, generator: Generator, design: str) -> dict[str, Tensor]:
    """Each column is multiplied by 1e-6, 1 or 1e6, at random."""
    sample = ALL[design](size, generator)
    powers = torch.randint(-1, 2, (size, 1, len(sample.coef)), generator=generator, device=generator.device)
    plain, scaled = (
        ts.two_step(sample.features * unit, sample.response, positive=sample.counts).support
        for unit in (1.0, 1e6 ** powers.double())
    )
    return {"same in other units": (plain == scaled).all(-1)}


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=2000)
    options.add_argument("--designs", nargs="+", choices=ALL, default=list(ALL))
    args = options.parse_args(argv)
    rows = {}
    for design in args.designs:
        results = common.replicate(selected, "selection", args, design=design)
        results |= common.replicate(rescaled, "selection", args, replications=RESCALED_RUNS, design=design)
        rows[design] = common.means(results) | {"exact s.e.": common.standard_error(results["exact"])}
    common.report(pd.DataFrame(rows).T.round(3), "selection", args)


if __name__ == "__main__":
    main()
