"""What drives what among nine US quarterly series. Give a file name to save the picture."""

import sys

import numpy as np
from matplotlib.figure import Figure

import torchsparse_ts as ts

macro = ts.datasets.load_macro()
amounts = ["realgdp", "realcons", "realinv", "realgovt", "realdpi", "m1", "cpi"]
changes = (100 * np.log(macro[amounts])).join(macro[["unemp", "tbilrate"]]).diff().dropna()

graph = ts.Autoregression(2).fit(changes).graph()
print(graph.query("significant").to_string(index=False))

figure = Figure(figsize=(6, 6), layout="constrained")
ts.plot.network(graph, figure.subplots()).set_title("Quarterly changes, 1959–2009")
if len(sys.argv) > 1:
    figure.savefig(sys.argv[1], dpi=100)
