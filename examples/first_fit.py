"""Which lags drive weekly US births and yearly sunspots? Give a file name to save a picture too."""

import sys

import torchsparse_ts as ts

births = ts.datasets.load_births().resample("W").sum(min_count=7).dropna()
print(ts.Autoregression(max_lag=60).fit(births).summary(), end="\n\n")

sunspots = ts.datasets.load_sunspots()
cycle = ts.Autoregression(max_lag=12).fit(sunspots)
print(cycle.summary())

if len(sys.argv) > 1:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.8), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(2, 3))
    ts.plot.coefficients(cycle, left).set_title("Sunspots: the lags that matter", loc="left")
    fan = cycle.forecast(15, [0.5, 0.95])
    ts.plot.forecast(fan, sunspots, ax=right).set_title("Forecast, with 50% and 95% bands", loc="left")
    figure.savefig(sys.argv[1], dpi=110)
