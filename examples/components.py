"""Which US quarterly series move together. Give a file name to save the picture."""

import sys

from matplotlib.figure import Figure

import torchsparse_ts as ts

changes = ts.datasets.load_macro().diff().dropna()
model = ts.SparsePCA(2, standardize=True).fit(changes)
print(model.summary(), model.conf_int().round(2), sep="\n\n")

figure = Figure(figsize=(9, 3.6), layout="constrained")
for component, ax in enumerate(figure.subplots(1, 2)):
    ts.plot.loadings(model, component, ax).set_title(f"Component {component + 1}")
if len(sys.argv) > 1:
    figure.savefig(sys.argv[1], dpi=100)
