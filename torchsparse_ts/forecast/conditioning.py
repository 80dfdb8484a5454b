"""What known cells of a forecast say of the others: their regression, in a sample of errors or of paths."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchsparse_ts.linalg.lu import inverse_of

DOUBT = 2.0  # In a sample of K rows, the regression on m cells has a ridge of this times m / K.


@dataclass(frozen=True, eq=False)
class Conditional:
    """What known cells say of each cell: its mean's `shift`, and the share of its variance that is `left`.

    `rest` holds the residuals of the sample that this was learnt from.
    """

    shift: Tensor
    left: Tensor
    rest: Tensor

    @classmethod
    def of(cls, sample: Tensor, surprise: Tensor, n_apart: int) -> "Conditional":
        """The ridge regression on the known cells, in a `sample` (K, cells) whose columns have unit length.

        `surprise` is each known cell's distance from its mean, and NaN where a cell is free. The cells of
        `n_apart` series take turns, and each series learns only from its own.
        """
        known = ~surprise.isnan()
        if n_apart > 1:
            found = cls(torch.zeros_like(surprise), torch.ones_like(surprise), sample.clone())
            for series in known.view(-1, n_apart).any(0).nonzero()[:, 0].tolist():
                cells = slice(series, None, n_apart)
                own = cls.of(sample[:, cells], surprise[cells], 1)
                found.shift[cells], found.left[cells], found.rest[:, cells] = own.shift, own.left, own.rest
            return found
        given = sample[:, known]
        correlation = given.T @ sample
        identity = torch.eye(len(correlation), dtype=sample.dtype, device=sample.device)
        slopes = (
            inverse_of(correlation[:, known] + DOUBT * len(identity) / len(sample) * identity) @ correlation
        )
        left = (1 - (slopes * correlation).sum(0)).clamp_min(0)
        return cls(surprise[known] @ slopes, left, sample - given @ slopes)


def conditioned(paths: Tensor, mean: Tensor, given: Tensor, n_apart: int) -> tuple[Tensor, Tensor]:
    """Simulated `paths` (n_paths, cells) and their `mean`, `given` the cells that are not NaN.

    This is the ensemble Kalman update, which is exact for many paths of a linear Gaussian model.
    """
    errors = paths - paths.mean(0)
    length = errors.norm(dim=0)
    found = Conditional.of(
        (errors / length).nan_to_num(0.0), (given - mean) / length.where(length > 0, torch.inf), n_apart
    )
    mean = (mean + length * found.shift).where(given.isnan(), given)
    return mean + length * found.rest * given.isnan(), mean
