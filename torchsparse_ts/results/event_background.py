"""What the baseline of a Hawkes process was found to vary with."""

import numpy as np
import pandas as pd

from torchsparse_ts.blocks.events.kernels import GOLDEN, LEAST_SAMPLES
from torchsparse_ts.blocks.findings import TimeScale
from torchsparse_ts.blocks.time_block import TimeBlock
from torchsparse_ts.forecast.intensity import Baseline
from torchsparse_ts.results.background import Findings


def block_findings(baseline: Baseline, scale: TimeScale, marks: pd.Index, end: float) -> Findings:
    """A finding for each block of the background. Its size is the median over the marks that have it."""
    terms = baseline.varying
    findings = []
    for block, span in terms.background.spans(terms.terms).items():
        having = terms.background.parts[block]
        sizes = _ranges(block, baseline, end) if block.is_periodic else baseline.coef[:, span]
        findings.append((block.described(float(np.median(sizes[having])), scale), marks[having]))
    return findings


def _ranges(season: TimeBlock, baseline: Baseline, end: float) -> np.ndarray:
    """Each mark's range of a `season`, fitted alone to the baseline while open.

    The season's own coefficients would mislead, since they may cancel another's.
    """
    terms = baseline.varying
    times = terms.origin + np.arange(LEAST_SAMPLES) * GOLDEN % 1 * (end - terms.origin)
    times = times[terms.hours.is_open(times)]
    waves = np.column_stack([*season.at(terms.positions(times)).values(), np.ones(len(times))])
    return np.ptp((waves @ np.linalg.lstsq(waves, baseline.at(times))[0]).clip(0), axis=0)
