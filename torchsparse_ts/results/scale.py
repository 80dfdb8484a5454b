"""The way from the data to the series that is fitted, and back: without holidays, and in logarithms."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchsparse_ts.blocks.holidays import Holidays
from torchsparse_ts.data.holidays import wall_hours


@dataclass(frozen=True, eq=False)
class Scale:
    """The data lose the effects of any `holidays`, and then become logarithms if `log` is true.

    Series that the fit takes for counts, by the mask `is_whole`, stay whole numbers. Values are
    (..., times, series), with a row for each of the `times`.
    """

    log: bool = False
    holidays: Holidays | None = None
    is_whole: np.ndarray | bool = False

    def to(self, values: np.ndarray, times: pd.Index) -> np.ndarray:
        """The `values` on this scale. The logarithm of one that is not positive is −∞."""
        if self.holidays:
            effects = self.holidays.effects(wall_hours(times))
            values = self.holidays.applied(values, -effects)
            values = np.where(self.is_whole & (effects != 0), values.round(), values)
        return torch.tensor(values).clamp_min(0).log().numpy() if self.log else values

    def back(self, values: np.ndarray, times: pd.Index) -> np.ndarray:
        """The `values` in the data's units."""
        values = np.exp(values) if self.log else values
        return (
            self.holidays.applied(values, self.holidays.effects(wall_hours(times)))
            if self.holidays
            else values
        )

    def log_slopes(self, scaled: np.ndarray, times: pd.Index) -> np.ndarray:
        """The logarithm of the slope of `back` at the `scaled` values, by which a log density falls."""
        ratios = self.holidays.effects(wall_hours(times)) * self.holidays.is_ratio if self.holidays else 0.0
        return scaled * self.log + ratios

    def forecasts(
        self, paths: Tensor, mean: Tensor, times: pd.Index, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """The `paths` (n_paths, times, series) and their `mean` in the data's units."""
        if self.log:
            # The exponential of the mean is a median. Duan's smearing takes it to the mean.
            mean = mean.exp() * (paths - paths.mean(0)).exp().mean(0)
            paths = paths.exp()
        if self.holidays is None:
            return paths, mean
        effects = self.holidays.effects(wall_hours(times))
        rows = effects.any(1)
        affected = paths.numpy()[:, rows]
        normal = torch.randn(affected.shape, generator=generator).numpy()
        drawn = self.holidays.applied(affected, effects[rows] * (1 + self.holidays.doubt * normal))
        # Rounding at random keeps the mean of small counts.
        whole = np.floor(drawn + torch.rand(affected.shape, generator=generator).numpy())
        paths.numpy()[:, rows] = np.where(self.is_whole & (effects[rows] != 0), whole, drawn)
        return paths, torch.from_numpy(self.holidays.applied(mean.numpy(), effects))
