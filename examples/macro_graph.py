"""
A graph of the US economy
=========================

What drives what among nine quarterly series, with a lag or within one quarter?
"""

import matplotlib.pyplot as plt
import numpy as np

import torchsparse_ts as ts

macro = ts.datasets.load_macro()
amounts = ["realgdp", "realcons", "realinv", "realgovt", "realdpi", "m1", "cpi"]
changes = (100 * np.log(macro[amounts])).join(macro[["unemp", "tbilrate"]]).diff().dropna()

graph = ts.Autoregression(2).fit(changes).graph()
print(graph.query("significant").to_string(index=False))

figure = plt.figure(figsize=(6, 6), layout="constrained")
ts.plot.network(graph, figure.subplots()).set_title("Quarterly changes, 1959–2009")
plt.show()
