"""
A counterfactual
================

What did the crisis of 2008 cost in US output, against a forecast from before it?
"""

import matplotlib.pyplot as plt
import numpy as np

import torchsparse_ts as ts

output = ts.datasets.load_macro()["realgdp"]  # billions of 2005 dollars, at a yearly rate
before, after = output.iloc[:-5], output.iloc[-5:]
model = ts.Autoregression(4).fit(np.log(before))

# Bounds of a total come from whole paths, since errors of one quarter carry on into the next.
paths = np.exp(model.forecast_paths(len(after)))
lost = paths.sub(after.to_numpy(), axis=0).cumsum() / 4
lower, median, upper = lost.quantile([0.025, 0.5, 0.975], axis=1).iloc[:, -1]
print(title := f"Output lost in five quarters: {median:.0f} billion, from {lower:.0f} to {upper:.0f}")

figure = plt.figure(figsize=(7, 3.6), layout="constrained")
ax = ts.plot.forecast(np.exp(model.forecast(len(after))), output, ax=figure.subplots())
ax.set(title=title, ylabel="real GDP")
plt.show()
