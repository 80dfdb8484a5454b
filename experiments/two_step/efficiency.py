"""The mean ℓ2 error of the unweighted second step, of the weighted one, and with the true variances.

The last is weighted least squares on the support that the default fit selected.
"""

import pandas as pd
import torch
from torch import Generator, Tensor

import torchsparse_ts as ts
from experiments import common
from experiments.designs import DESIGNS, Sample


def with_true_variances(sample: Sample, support: Tensor) -> Tensor:
    design = torch.nn.functional.pad(sample.features * support.unsqueeze(-2), (0, 1), value=1.0)
    weighted = design.mT / sample.variance.unsqueeze(-2)
    left_out = torch.nn.functional.pad(~support, (0, 1)).diag_embed()
    return torch.linalg.solve(weighted @ design + left_out, weighted @ sample.response.unsqueeze(-1))[
        :, :-1, 0
    ]


def study(size: int, generator: Generator, design: str) -> dict[str, Tensor]:
    sample = DESIGNS[design](size, generator)
    unweighted, weighted = (
        ts.two_step(sample.features, sample.response, positive=sample.counts, variance=variance)
        for variance in ("constant", "auto")
    )
    estimates = {"unweighted": unweighted.coef, "weighted": weighted.coef}
    estimates["true variances"] = with_true_variances(sample, weighted.support)
    return {name: (coef - sample.coef).norm(dim=-1) for name, coef in estimates.items()}


def main(argv: list[str] | None = None) -> None:
    args = common.parser(__doc__, replications=1000).parse_args(argv)
    names = ("case1", "overdispersed", "hetero")
    rows = {name: common.means(common.replicate(study, "efficiency", args, design=name)) for name in names}
    table = pd.DataFrame(rows).T
    table["weighted / true"] = table["weighted"] / table["true variances"]
    common.report(table.round(4), "efficiency", args)


if __name__ == "__main__":
    main()
