"""Choose how a batch is solved, and solve again, with more care, from the first λ that is not certified."""

from torch import Tensor

from torchsparse_ts.linalg.matrix import TINY, Dense, Gram, Matrix, level_products
from torchsparse_ts.solvers import wide_path
from torchsparse_ts.solvers.certificate import Certificate, Iterate, certify, row_floor
from torchsparse_ts.solvers.stored import solve_stored
from torchsparse_ts.solvers.working_set import leading, solve_on_working_sets

# Working sets pay for stored matrices that hold more numbers than this in all: they no longer fit in cache.
MAX_DIRECT = 2**18

Pair = tuple[Tensor, Tensor]


def solve_and_certify(
    matrix: Matrix, b: Tensor, lams: Tensor, cost: Tensor, method: str, tol: float, start: Pair | None
) -> tuple[Iterate, Certificate]:
    """The answers at the falling `lams` (..., L, p), and their certificates on the full problem."""

    def attempt(lams: Tensor, start: Pair | None, careful: bool) -> tuple[Iterate, Pair]:
        if isinstance(matrix, Dense) and (b.shape[-1] <= TINY or matrix.values.numel() <= MAX_DIRECT):
            found = solve_stored(matrix.values, b, lams, cost, method, tol, start, careful)
            return found, level_products(matrix, found.theta, found.dual)
        return solve_on_working_sets(matrix, b, lams, cost, method, tol, start, careful)

    careful = method == "admm"
    if isinstance(matrix, Gram) and not careful and not start and wide_path.suits(matrix, b, lams, cost):
        found, products = wide_path.wide_path(matrix, b, lams, tol)
    else:
        found, products = attempt(lams, start, careful)
    per_level = b.unsqueeze(-2), lams, cost.unsqueeze(-2), row_floor(b).unsqueeze(-2)
    pairs = found.theta, found.dual
    certificate = certify(*per_level, pairs, products)
    if careful or (first := leading(certificate.holds(tol))) == lams.shape[-2]:
        return found, certificate

    theta, dual = (part[..., first, :].nan_to_num(0.0, 0.0, 0.0) for part in pairs)
    again, images = attempt(lams[..., first:, :], (theta, dual), careful=True)
    for old, new in zip((*pairs, *products), (again.theta, again.dual, *images), strict=True):
        old[..., first:, :] = new
    found.n_iter[..., first:] += again.n_iter
    found.infeasible[..., first:] = again.infeasible
    return found, certify(*per_level, pairs, products)
