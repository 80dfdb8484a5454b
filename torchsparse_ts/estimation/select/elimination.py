"""Backward elimination within a fit's own matrices, with no pass over its rows."""

import math

import numpy as np
from numpy import ndarray

from torchsparse_ts.linalg.compiler import entry_point, ready

SIGNATURE = (
    "(f8[:, ::1], f8[:, :, ::1], f8[:, :, ::1], f8[::1], f8[::1], f8[:, ::1], "
    "b1[:, ::1], b1[:, ::1], b1[:, ::1], f8[:, ::1])"
)


def eliminated(
    coef: ndarray,
    inverse: ndarray,
    sandwich: ndarray | None,
    mean_square: ndarray | float,
    freedom: ndarray | float,
    cutoff: ndarray | float,
    kept: ndarray,
    positive: ndarray | bool = False,
    preferred: ndarray | bool = False,
) -> tuple[ndarray, ndarray]:
    """Drop the weakest term until each t passes its `cutoff`. Give a mask of those, and the new `coef`.

    Arrays are (..., k) or (..., k, k), or (..., 1) for `mean_square` and `freedom`. The classical covariance
    is `inverse` times their ratio. t uses that or any `sandwich`, whichever is larger, and keeps its sign for
    `positive` terms. Terms that are `kept` stay, and `preferred` ones go last.
    """
    *batch, k = coef.shape

    def own(values: ndarray | float, *shape: int) -> ndarray:
        return np.array(np.broadcast_to(values, (*batch, *shape)), order="C").reshape(-1, *shape)

    coef = own(coef, k)
    settled = own(kept, k)
    ready(_eliminate, SIGNATURE)(
        coef,
        own(inverse, k, k),
        np.zeros((len(coef), 0, 0)) if sandwich is None else own(sandwich, k, k),
        own(mean_square, 1).ravel(),
        own(freedom, 1).ravel().astype(float),
        own(cutoff, k),
        settled,
        own(positive, k),
        own(preferred, k),
        np.empty((2, k)),
    )
    return settled.reshape(*batch, k) & ~kept, coef.reshape(*batch, k)


@entry_point
def _eliminate(
    coefs: ndarray,
    inverses: ndarray,
    sandwiches: ndarray,
    mean_squares: ndarray,
    freedoms: ndarray,
    cutoffs: ndarray,
    settled: ndarray,
    positive: ndarray,
    preferred: ndarray,
    spare: ndarray,
) -> None:
    """Each dropped term is swept out of the coefficients and both matrices, and is marked as `settled`."""
    ratio = spare[0]
    crossed = spare[1]
    for problem in range(len(coefs)):
        coef = coefs[problem]
        inverse = inverses[problem]
        sandwich = sandwiches[problem]
        mean_square = mean_squares[problem]
        for n_dropped in range(len(coef)):
            weakest = -1
            least = math.inf
            for term in range(len(coef)):
                variance = inverse[term, term] * mean_square / (freedoms[problem] + n_dropped)
                if len(sandwich) and not sandwich[term, term] <= variance:
                    variance = sandwich[term, term]
                size = coef[term] if positive[problem, term] else abs(coef[term])
                margin = size / (math.sqrt(variance) * cutoffs[problem, term])
                if settled[problem, term] or margin > 1:
                    continue
                order = 0.0 if math.isnan(margin) else margin
                if preferred[problem, term]:
                    order = 1 + math.exp(order)
                if order < least:
                    weakest = term
                    least = order
            if weakest < 0:
                break
            settled[problem, weakest] = True
            pivot = inverse[weakest, weakest]
            if not abs(pivot) > 0:
                continue
            value = coef[weakest]
            mean_square += value * value / pivot
            for term in range(len(coef)):
                ratio[term] = inverse[weakest, term] / pivot
                coef[term] -= ratio[term] * value
            for row in range(len(sandwich)):
                crossed[row] = sandwich[weakest, row] - ratio[row] * sandwich[weakest, weakest] / 2
            for row in range(len(coef)):
                for column in range(len(coef)):
                    inverse[row, column] -= pivot * ratio[row] * ratio[column]
            for row in range(len(sandwich)):
                for column in range(len(coef)):
                    sandwich[row, column] -= ratio[row] * crossed[column] + crossed[row] * ratio[column]
