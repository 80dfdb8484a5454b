"""Integer-valued autoregressions (section 3.2 of the two-step paper)."""

from typing import Any

import torch
from torch import Tensor

from torchsparse_ts.linalg.checks import require_few_steps, require_memory, require_positive_integers
from torchsparse_ts.linalg.draws import MAX_COUNT
from torchsparse_ts.simulate.arguments import BURN_IN, as_parameter, as_shape, device_of
from torchsparse_ts.simulate.count_steps import THINNINGS, Offspring, fill


def inar(
    coef: Any,
    intercept: Any,
    n: int,
    *,
    thinning: str = "poisson",
    size: float | None = None,
    batch: int | tuple[int, ...] = (),
    burn_in: int = BURN_IN,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Simulate Xₜ = Σᵢ αᵢ ∘ Xₜ₋ᵢ + εₜ, where εₜ is Poisson with mean `intercept`.

    Parameters
    ----------
    coef : array (max_lag,) or (max_lag, target, source)
        Entry i belongs to lag i + 1, as in `INAR.coef_`.
        The result is on the generator's device, or else this tensor's.
    intercept : float or array (target,)
    n : int
    thinning : {"poisson", "binomial", "negative_binomial"}
        The law of each count's offspring: Poisson, Bernoulli or geometric, with mean αᵢ.
    size : float, optional
        Multiply each Poisson mean m by a Gamma variable of mean 1 and this shape. With Poisson
        thinning, counts are then negative binomial with variance m + m² / size.
    batch : int or tuple of int
        Leading dimensions: independent replications.
    burn_in : int
        Steps dropped from the start.
    generator : torch.Generator, optional

    Returns
    -------
    Tensor (*batch, n) or (*batch, n, target), in float64
    """
    batch = as_shape(batch)
    require_positive_integers(n=n)
    device = device_of(coef, generator)
    coef = as_parameter(coef, device, "coef")
    intercept = as_parameter(intercept, device, "intercept")
    if coef.ndim not in (1, 3) or (coef.ndim == 3 and coef.shape[1] != coef.shape[2]):
        raise ValueError(f"coef must be (max_lag,) or (max_lag, d, d); got {tuple(coef.shape)}.")
    if thinning not in THINNINGS:
        raise ValueError(f"thinning must be one of {THINNINGS}; got {thinning!r}.")
    if not ((coef >= 0).all() and (intercept >= 0).all()) or (thinning == "binomial" and (coef > 1).any()):
        raise ValueError("coef and intercept must be non-negative, and coef at most 1 for binomial thinning.")
    if size is not None and not size > 0:
        raise ValueError(f"size must be positive; got {size!r}.")

    matrices = coef if coef.ndim == 3 else coef[:, None, None]
    max_lag, width = matrices.shape[:2]
    weights = matrices.flip(0).transpose(0, 1).flatten(1)  # (target, lag × source), oldest lag first
    target, term = weights.nonzero(as_tuple=True)
    shape = (*batch, max_lag + burn_in + n, width)
    require_few_steps(burn_in + n)
    require_memory(2 * torch.Size(shape).numel(), f"A simulation of shape {shape}", device)
    path = coef.new_zeros(shape)
    law = Offspring(
        target,
        term,
        weights[target, term],
        intercept.expand(width),
        THINNINGS.index(thinning),
        float(size or 0),
    )
    fill(path.view(-1, *shape[-2:]), max_lag, law, generator)
    if (path >= MAX_COUNT / 2).any():
        raise ValueError("The counts exploded: these coefficients are not stationary.")
    path = path[..., max_lag + burn_in :, :].contiguous()
    return path if coef.ndim == 3 else path.squeeze(-1)
