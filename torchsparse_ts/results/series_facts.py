"""The lines of a summary that describe the data: rows used, hidden factors, twin series and outliers."""

import numpy as np
import pandas as pd

from torchsparse_ts.data.runs import Runs
from torchsparse_ts.data.tables import MAX_LISTED_NAMES, listed
from torchsparse_ts.forecast.paths import Process
from torchsparse_ts.links.factors import HiddenFactors
from torchsparse_ts.results.cleaned import CleanedData
from torchsparse_ts.results.result import Facts, rows_used


def factor_facts(factors: HiddenFactors, series: pd.Index) -> Facts:
    """How many hidden factors the tests of links allow for, and the series that follow each most closely."""
    if not len(factors.shares):
        return {}
    leaders = factors.loadings.abs().argsort(dim=1, descending=True)[:MAX_LISTED_NAMES, :2].numpy()
    each = "; ".join(listed(series[own].tolist()) for own in leaders)
    return {"Hidden factors": f"{len(factors.shares)} in the tests of links, closest to {each}"}


def row_facts(data: Runs, process: Process) -> Facts:
    """How many rows each target used, and why the others were left out."""
    used = np.atleast_1d(process.fit.n_rows.numpy())
    missing = data.values.isna().sum()
    opening = sum(min(len(part.values), process.opening) for part in data.parts)
    facts: Facts = (
        {} if data.labels is None else {"Runs": f"{len(data.parts):,}", "Series": f"{len(missing):,}"}
    )
    facts |= rows_used(process.fit)
    if np.ptp(used):
        fewest = used.argsort(stable=True)[:MAX_LISTED_NAMES]
        each = ", ".join(f"'{missing.index[series]}' {used[series]:,}" for series in fewest)
        rest = "; the rest in n_obs_" if len(used) > len(fewest) else ""
        facts["Rows used"] = f"{facts['Rows used']}: {each}{rest}"
    facts["Rows with no history"] = f"{opening:,}"
    if lost := len(data.values) - opening - int(used.min()):
        at_most = "up to " if np.ptp(used) else ""
        where = f", most in '{missing.idxmax()}'" if missing.max() > missing.min() else ""
        facts["Rows lost to gaps"] = f"{at_most}{lost:,}{where}"
    return facts


def twin_facts(twins: np.ndarray, series: pd.Index) -> Facts:
    """The pairs in the mask `twins` (series, series), of which one is the other in another unit."""
    first, second = np.nonzero(np.triu(twins))
    pairs = [f"{series[one]}' and '{series[other]}" for one, other in zip(first, second, strict=True)]
    return {"Twins": f"{listed(pairs)}: a link from either may be the other's"} if pairs else {}


def outlier_facts(data: CleanedData) -> Facts:
    """How many values were left out as recording errors, and how many spikes were given no weight."""
    facts: Facts = {}
    is_real = data.wrong.is_real
    if not is_real.all():
        facts["Recording errors"] = f"{(~is_real).sum():,} left out, and listed in outliers_"
    if is_real.any():
        facts["Spikes"] = f"{is_real.sum():,} stay in the data, but have no weight in the fit"
    return facts
