"""A block is a group of terms. The features of a series model are a list of blocks, side by side."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchsparse_ts.blocks.findings import Finding, TimeScale  # noqa: F401
from torchsparse_ts.blocks.past import Past
from torchsparse_ts.core.terms import Terms


class Block:
    """Candidate terms that are worked out from the past, in the same way for the fit and for a forecast.

    Write a subclass with the method `columns`, and pass it as `Autoregression(3, blocks=[MyBlock()])`. Its
    terms are selected, tested and forecast as the lags are. Every series of a panel is offered all of them.

    Examples
    --------
    >>> import torchsparse_ts as ts
    >>> class Rise(ts.Block):
    ...     def columns(self, past):
    ...         return {"rise": (past.lag(1) - past.lag(2)).clamp_min(0)}
    >>> model = ts.Autoregression(3, blocks=[Rise()]).fit(ts.datasets.load_sunspots())
    >>> model.terms_
    ['lag 1', 'lag 2', 'lag 3', 'rise', 'intercept']
    """

    def columns(self, past: Past) -> Mapping[str, Any] | Tensor:
        """The terms' values at each of n times: a dict of named tensors (n,), or one matrix (n, terms).

        A row may depend only on its own past. That is `past.lag(k, series)` for k up to `max_lag`,
        `past.covariate(name)`, and `past.time`, which counts the steps since the first fitted row.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method columns(self, past).")

    def terms(self, past: Past) -> Terms:
        """The names and kinds of the columns. A user's block needs none: `UserBlock` works them out."""
        raise NotImplementedError
