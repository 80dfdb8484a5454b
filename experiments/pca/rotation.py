"""Three sectors behind a broad factor: their supports, and the coverage of their loadings' intervals."""

from typing import Any

import numpy as np
import pandas as pd
from torch import Generator

import torchsparse_ts as ts
from experiments import common
from experiments.pca.designs import sectors

NAME = "pca_rotation"


def figures(generator: Generator, rotate: bool) -> dict[str, float]:
    """Each sector is matched with the component whose support fits it best."""
    panel, loadings = sectors(generator)
    truth = loadings.cpu().numpy()
    model = ts.SparsePCA("auto", rotate=rotate).fit(panel)
    found = model.components_ != 0
    f1 = 2 * np.sign(truth) @ found.T / (np.count_nonzero(truth, 1)[:, None] + found.sum(1))
    tables = [model.conf_int(component=int(best)) for best in f1.argmax(1)]
    lower, upper = (np.array([table[end] for table in tables]) for end in ("lower", "upper"))
    covered = (lower <= truth) & (truth <= upper)
    return {
        "components": model.n_components_,
        "F1": f1.max(1).mean(),
        "true loadings covered": covered[truth > 0].mean(),
        "zero loadings covered": covered[truth == 0].mean(),
    }


def study(size: int, generator: Generator, rotate: bool) -> dict[str, Any]:
    return common.stacked(figures(generator, rotate) for _ in range(size))


def main(argv: list[str] | None = None) -> None:
    args = common.parser(__doc__, replications=100).parse_args(argv)
    rows = {
        f"rotate={rotate}": common.means(common.replicate(study, NAME, args, rotate=rotate))
        for rotate in (False, True)
    }
    common.report(pd.DataFrame(rows).T.round(3), NAME, args)


if __name__ == "__main__":
    main()
