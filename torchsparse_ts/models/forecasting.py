"""Forecasts and simulations, by one mechanism: paths that continue a history, a step at a time."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchsparse_ts.linalg.checks import require_memory, require_positive_integers

N_PATHS = 2000  # puts about 50 paths beyond each end of a 95% interval


class Forecaster:
    """For a fitted model that can draw paths. Its series are the columns of `_paths`."""

    def _paths(
        self, steps: Any, n_paths: int, exog: Any, history: Any, generator: torch.Generator
    ) -> tuple[Tensor, pd.DataFrame | pd.Series]:
        """Paths (n_paths, steps, series) after `history` or the fitted data, and their labelled mean."""
        raise NotImplementedError

    def forecast(
        self,
        steps: Any,
        level: float = 0.95,
        *,
        exog: Any = None,
        history: Any = None,
        n_paths: int = N_PATHS,
        random_state: int | None = 0,
    ) -> pd.DataFrame:
        """The mean and a prediction interval for each of the next `steps` times.

        Parameters
        ----------
        steps : int or pandas.Index
            How many, or the times themselves, which may skip holidays or, for a diffusion, be uneven.
        level : float
            The interval's probability. Its ends are quantiles of simulated paths.
        exog : array (steps, covariates), optional
            The future covariates, needed if the fit had any.
        history : optional
            Data like those fitted, to continue instead of them. The model is not refitted.
        n_paths : int
        random_state : int, optional
            The default makes forecasts repeatable; None draws afresh.

        Returns
        -------
        DataFrame
            Columns `mean`, `lower` and `upper`, indexed by time, and for a panel by time and series.
        """
        require_level(level)
        return with_intervals(*self._draw(steps, n_paths, exog, history, random_state), level)

    def simulate(
        self, steps: Any, *, exog: Any = None, random_state: int | None = None
    ) -> pd.DataFrame | pd.Series:
        """One path of the fitted model that continues the data, labelled like them. See `forecast`."""
        paths, labelled = self._draw(steps, 1, exog, None, random_state)
        labelled.iloc[:] = paths[0].reshape(labelled.shape).numpy()
        return labelled

    def _draw(
        self, steps: Any, n_paths: int, exog: Any, history: Any, random_state: int | None
    ) -> tuple[Tensor, pd.DataFrame | pd.Series]:
        check_is_fitted(self)
        require_room(
            len(steps) if isinstance(steps, pd.Index) else steps,
            n_paths,
            np.size(getattr(self, "intercept_", 1)),
        )
        paths, mean = self._paths(steps, n_paths, exog, history, seeded(random_state))
        if not paths.isfinite().all():
            first = int((~paths.isfinite()).any(2).any(0).int().argmax()) + 1
            raise ValueError(
                f"Simulated paths explode at step {first}: the fit is not stationary. Ask for fewer steps."
            )
        return paths, mean


def require_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95; got {level!r}.")


def require_room(steps: int, n_paths: int, width: int) -> None:
    require_positive_integers(steps=steps, n_paths=n_paths)
    require_memory(4 * n_paths * steps * width, f"{n_paths:,} paths of {steps:,} steps", torch.device("cpu"))


def with_intervals(paths: Tensor, mean: pd.DataFrame | pd.Series, level: float) -> pd.DataFrame:
    """The forecast table, from paths (n_paths, steps, series) and their labelled mean."""
    # Order statistics, not interpolation, so that counts get whole numbers. Ties then leave less than its
    # share below the lower bound, and the upper tail takes the rest.
    ordered, outside = paths.flatten(1).sort(0).values, int(len(paths) * (1 - level))
    lower = ordered[outside // 2]
    above = outside - (ordered < lower).sum(0, keepdim=True)
    upper = ordered.gather(0, len(paths) - 1 - above)[0]
    index = mean.index
    if isinstance(mean, pd.DataFrame):
        index = pd.MultiIndex.from_product([index, mean.columns.rename("series")])
    return pd.DataFrame({"mean": np.ravel(mean), "lower": lower.numpy(), "upper": upper.numpy()}, index)


def seeded(random_state: int | None) -> torch.Generator:
    """A CPU generator of its own, so that torch's global one is neither used nor changed."""
    return torch.Generator().manual_seed(int(np.random.default_rng(random_state).integers(2**63)))
