"""Five components of FRED-MD, from a CSV of its transformed series with dates in the first column."""

from pathlib import Path

import pandas as pd
from sklearn.base import clone

import torchsparse_ts as ts
from experiments import common, files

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
    files.add_options(options)
    args = options.parse_args(argv)
    settings: dict[str, dict] = {"l1": {}, "l0": {"penalty": "l0"}, "n_nonzero=10": {"n_nonzero": 10}}
    model = ts.SparsePCA(COMPONENTS, standardize=True, device=args.device)
    with files.blamed(args.csv):
        panel = files.by_date(files.read(args.csv, args))
        panel = panel.loc[str(args.years[0]) : str(args.years[1])]
        complete = panel.dropna(axis=1)
        print(f"{len(panel)} rows of the {complete.shape[1]} of {panel.shape[1]} series that have no gaps")
        tables = {
            name: describe(clone(model).set_params(**chosen).fit(complete))
            for name, chosen in settings.items()
        }
    common.report(pd.concat(tables), "pca_macro", args)


if __name__ == "__main__":
    main()
