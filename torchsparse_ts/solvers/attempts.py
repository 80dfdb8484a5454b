"""Choose how a batch is solved, and solve again, with more care, from the first λ that is not certified."""

from torch import Tensor

from torchsparse_ts.linalg.matrix import TINY, Dense, Gram, Matrix
from torchsparse_ts.solvers import wide_path
from torchsparse_ts.solvers.certificate import Certificate, Iterate
from torchsparse_ts.solvers.problems import Pair
from torchsparse_ts.solvers.stored import solve_stored
from torchsparse_ts.solvers.working_set import leading, solve_on_working_sets

# ADMM, and a copy to the host, read whole matrices. So they take blocks of any that hold more numbers in all.
MAX_DIRECT = 2**18


def is_small(matrix: Matrix) -> bool:
    return isinstance(matrix, Dense) and (
        matrix.values.shape[-1] <= TINY or matrix.values.numel() <= MAX_DIRECT
    )


def solve_and_certify(
    matrix: Matrix, b: Tensor, lams: Tensor, cost: Tensor, method: str, tol: float, start: Pair | None
) -> tuple[Iterate, Certificate]:
    """The answers at the falling `lams` (..., L, p), and their certificates on the full problem."""
    in_place = method == "pivot" and b.is_cpu

    def attempt(lams: Tensor, start: Pair | None, careful: bool) -> Iterate:
        if isinstance(matrix, Dense) and (in_place or is_small(matrix)):
            return solve_stored(matrix, b, lams, cost, method, tol, start, careful)
        return solve_on_working_sets(matrix, b, lams, cost, method, tol, start, careful)

    if (
        isinstance(matrix, Gram)
        and method == "pivot"
        and not start
        and wide_path.suits(matrix, b, lams, cost)
    ):
        found = wide_path.wide_path(matrix, b, lams, tol)
    else:
        found = attempt(lams, start, careful=False)
    certificate = found.certificate(b, lams, cost)
    if (first := leading(certificate.holds(tol))) == lams.shape[-2]:
        return found, certificate

    theta, dual = (part[..., first, :].nan_to_num(0.0, 0.0, 0.0) for part in (found.theta, found.dual))
    found.overwrite(slice(first, None), attempt(lams[..., first:, :], (theta, dual), careful=True))
    return found, found.certificate(b, lams, cost)
