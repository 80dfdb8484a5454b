"""Five components of FRED-MD, from a CSV of its transformed series with ISO dates in the first column."""

from pathlib import Path

import pandas as pd
from sklearn.base import clone

import torchsparse_ts as ts
from experiments import common

COMPONENTS = 5
LISTED = 5


def describe(model: ts.SparsePCA) -> pd.DataFrame:
    loadings = model.loadings()
    table = model.summary().table[["non-zero", "share", "detected"]]
    return table.assign(largest=[" ".join(loadings[name].abs().nlargest(LISTED).index) for name in loadings])


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=1)
    options.add_argument("csv", type=Path)
    options.add_argument("--years", nargs=2, type=int, default=(1960, 2019), metavar=("FIRST", "LAST"))
    args = options.parse_args(argv)
    panel = pd.read_csv(args.csv, index_col=0)
    panel.index = pd.to_datetime(panel.index, format="ISO8601")
    panel = panel[panel.index.year.to_series().between(*args.years).to_numpy()].dropna(axis=1)
    print(f"{len(panel)} months of the {panel.shape[1]} series that have no gaps")
    settings: dict[str, dict] = {"l1": {}, "l0": {"penalty": "l0"}, "n_nonzero=10": {"n_nonzero": 10}}
    model = ts.SparsePCA(COMPONENTS, standardize=True, device=args.device)
    tables = {
        name: describe(clone(model).set_params(**chosen).fit(panel)) for name, chosen in settings.items()
    }
    common.report(pd.concat(tables), "pca_macro", args)


if __name__ == "__main__":
    main()
