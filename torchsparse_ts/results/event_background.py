"""What the baseline of a Hawkes process was found to vary with."""

import numpy as np
import pandas as pd

from torchsparse_ts.blocks.block import Block, TimeScale
from torchsparse_ts.blocks.events.kernels import GOLDEN, LEAST_SAMPLES
from torchsparse_ts.forecast.intensity import Baseline
from torchsparse_ts.results.background import Findings


def block_findings(baseline: Baseline, scale: TimeScale, marks: pd.Index, end: float) -> Findings:
    """A size is the median over the marks that have the block."""
    terms = baseline.varying
    findings = []
    for block, span in terms.background.spans(terms.terms).items():
        having = terms.background.parts[block]
        sizes = _ranges(block, baseline, end) if block.is_periodic else baseline.coef[:, span]
        findings.append((block.described(float(np.median(sizes[having])), scale), marks[having]))
    return findings


def _ranges(season: Block, baseline: Baseline, end: float) -> np.ndarray:
    """Of the season's own fit to each mark's baseline while open. Its coefficients may cancel another's."""
    terms = baseline.varying
    times = terms.origin + np.arange(LEAST_SAMPLES) * GOLDEN % 1 * (end - terms.origin)
    times = times[terms.hours.is_open(times)]
    waves = np.column_stack([*season.columns(terms.positions(times)).values(), np.ones(len(times))])
    return np.ptp((waves @ np.linalg.lstsq(waves, baseline.at(times))[0]).clip(0), axis=0)
