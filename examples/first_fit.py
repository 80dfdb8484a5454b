"""Which lags drive yearly sunspots, and what comes next?"""

import torchsparse_ts as ts

model = ts.Autoregression(max_lag=12).fit(ts.datasets.load_sunspots())
print(model.summary(), model.forecast(5).round(), sep="\n\n")
