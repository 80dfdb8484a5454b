"""How often the 95% intervals of `SparsePCA.conf_int` cover, where a component is detected."""

from typing import Any

import numpy as np
import pandas as pd
from torch import Generator

import torchsparse_ts as ts
from experiments import common
from experiments.pca.designs import DESIGNS

CHOSEN = "block", "block-weibull", "serial-noise", "dense-strong", "five-dense"


def study(size: int, generator: Generator, design: str) -> dict[str, Any]:
    def run() -> dict[str, float]:
        data, leading = DESIGNS[design](generator)
        model, truth = ts.SparsePCA().fit(data), leading.cpu().numpy()
        if not model.detected_[0]:
            return {"detected": 0.0, "true loadings": np.nan, "zero loadings": np.nan}
        table, truth = model.conf_int(), truth * np.sign(model.components_[0] @ truth)
        covered = (table["lower"] <= truth) & (truth <= table["upper"])
        shares = {"true loadings": covered[truth != 0].mean(), "zero loadings": covered[truth == 0].mean()}
        return {"detected": 1.0} | shares

    return common.stacked(run() for _ in range(size))


def main(argv: list[str] | None = None) -> None:
    args = common.parser(__doc__, replications=200).parse_args(argv)
    runs = {name: common.replicate(study, "pca_coverage", args, design=name) for name in CHOSEN}
    table = pd.DataFrame({name: pd.DataFrame(dict(own)).mean() for name, own in runs.items()}).T
    common.report(table.round(3), "pca_coverage", args)


if __name__ == "__main__":
    main()
