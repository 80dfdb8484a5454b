"""
A forecast of sunspots
======================

Three of twelve lags draw the solar cycle.
"""

import matplotlib.pyplot as plt

import torchsparse_ts as ts

sunspots = ts.datasets.load_sunspots()
model = ts.Autoregression(max_lag=12).fit(sunspots)
print(model.summary())

_, ax = plt.subplots(figsize=(8, 2.4), layout="constrained")
ts.plot.forecast(model.forecast(15, [0.5, 0.95]), sunspots, ax=ax).set(ylabel="sunspot number")
plt.show()
