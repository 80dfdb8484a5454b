"""Plots of results. Each draws on `ax`, or on a new figure, and returns it. They need matplotlib.

Where a table is asked for that a model gives with no arguments, the fitted model will do.
"""

from torchsparse_ts.report.plot.estimates import coefficients, kernels, loadings, path, scree
from torchsparse_ts.report.plot.networks import connectedness, impulse_response, network
from torchsparse_ts.report.plot.series import autocorrelation, background, forecast, uniformity

__all__ = [
    "autocorrelation",
    "background",
    "coefficients",
    "connectedness",
    "forecast",
    "impulse_response",
    "kernels",
    "loadings",
    "network",
    "path",
    "scree",
    "uniformity",
]
