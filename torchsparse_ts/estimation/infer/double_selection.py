"""Intervals and tests that hold when selection misses a term, by double selection.

Term j is refitted together with the selected terms and with the columns that predict column j. A term
that is still left out is then weak in both regressions, and biases the estimate at second order only.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torchsparse_ts.estimation.batches import in_parts, room_on
from torchsparse_ts.estimation.design import WORKING_COLUMNS, Design, shift_intercept
from torchsparse_ts.estimation.linearised import Linearised, Regression
from torchsparse_ts.estimation.sandwich import covariance
from torchsparse_ts.estimation.select.candidates import largest, room_beside
from torchsparse_ts.estimation.standardised import Standardised
from torchsparse_ts.linalg.rows import apply, take
from torchsparse_ts.solvers.dantzig import solve

# A column that others predict almost exactly would drive λ to zero and bring in every column.
MIN_UNEXPLAINED = 1e-4


@dataclass(frozen=True, eq=False)
class Estimates:
    """Asymptotically normal estimates. Both are NaN for a term that the data cannot identify."""

    estimate: Tensor
    stderr: Tensor

    def conf_int(self, alpha: float = 0.05) -> tuple[Tensor, Tensor]:
        if not 0 < alpha < 1:
            raise ValueError(f"alpha must be between 0 and 1, such as 0.05 for 95% intervals; got {alpha!r}.")
        margin = -torch.special.ndtri(self.stderr.new_tensor(alpha / 2)) * self.stderr
        return self.estimate - margin, self.estimate + margin

    @property
    def p_value(self) -> Tensor:
        """Two-sided, for a true value of zero."""
        z = torch.where(self.estimate == 0, 0.0, self.estimate / self.stderr)
        return torch.special.erfc(z.abs() / 2**0.5)

    def to(self, dtype: torch.dtype) -> "Estimates":
        return Estimates(self.estimate.to(dtype), self.stderr.to(dtype))


def contrast_covariance(fit: Regression, origin: Tensor, cov_type: str) -> Tensor:
    """The covariance of the slots, with the intercept's measured from zero instead of from `origin`."""
    change = _uncentring(fit, origin)
    return change @ covariance(fit, cov_type) @ change.mT


@dataclass(frozen=True, eq=False)
class SecondStep:
    """θ (..., p), its support, what each row was divided by (..., n), and how to solve and to judge."""

    theta: Tensor
    active: Tensor
    weighting: Tensor
    solver: str
    cov_type: str


def estimate_terms(design: Design, fit: SecondStep, index: Tensor) -> Estimates:
    """Estimates of the terms `index` (..., m), each from a refit of its own."""

    def work(design: Design, fit: SecondStep, index: Tensor) -> dict[str, Tensor]:
        local, results = _Local(design, fit), []
        for part in index.split(local.terms_at_once, -1):
            own, neighbours = local.neighbours(part)
            regression = local.model.regress(local.rank(fit.active, own, neighbours))
            estimate, spread = local.contrasts(regression, own.unsqueeze(-2).double())
            results.append(torch.stack([estimate[..., 0], spread[..., 0, 0].sqrt()]).movedim(1, -1))
        return dict(zip(("estimate", "stderr"), torch.cat(results, -1), strict=True))

    return Estimates(**in_parts(work, design, fit, index, copies=min(index.shape[-1], 4)))


def estimate_contrasts(
    design: Design, fit: SecondStep, weights: Tensor, method: str
) -> tuple[Tensor, Tensor]:
    """Estimates of `weights` @ θ (Theorem 2.9) and their covariance, from one refit for all rows."""
    involved = weights.any(0)

    def work(design: Design, fit: SecondStep) -> dict[str, Tensor]:
        local, rank, active = _Local(design, fit), fit.active, fit.active
        if method == "double":
            neighbours = torch.zeros_like(fit.theta)
            if not (involved | active).all():
                for part in involved.nonzero().squeeze(-1).split(local.terms_at_once):
                    neighbours = neighbours.maximum(local.neighbours(part)[1].amax(0))
            if ((involved | active).sum(-1, keepdim=True) >= local.model.n).any():
                raise ValueError("These combinations involve as many terms as there are rows; use fewer.")
            rank = local.rank(active, involved, neighbours)
        rows = weights if method == "double" else weights * active.unsqueeze(-2)
        estimate, spread = local.contrasts(local.model.regress(rank), rows)
        return {"estimate": estimate, "covariance": spread.flatten(-2)}

    results = in_parts(work, design, fit)
    return results["estimate"], results["covariance"].unflatten(-1, (len(weights), len(weights)))


class _Local:
    """The second step's score, linearised at its estimate."""

    def __init__(self, design: Design, fit: SecondStep) -> None:
        self.solver, self.cov_type, self.keep = fit.solver, fit.cov_type, design.terms.kept
        _, score, self.origin = design.scores()
        theta = shift_intercept(fit.theta, self.origin)
        self.model = model = score.weighted(fit.weighting, theta).linearised(theta)
        self.columns = replace(model, slopes=model.instruments or model.slopes, instruments=None)
        self.problem = Standardised.of(self.columns, self.keep)
        size = theta[..., 0].numel() * (model.slopes.n_rows + theta.shape[-1]) * WORKING_COLUMNS
        self.terms_at_once = max(1, room_on(theta.device) // size)

    def neighbours(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """For each term of `index` (..., m), its own mask and the sizes of its predictors: (m, ..., p)."""
        index = index.expand(*self.problem.b.shape[:-1], -1)
        own = one_hot(index.movedim(-1, 0), self.keep.shape[-1]).bool()
        sizes = _predictors(self.problem, self.problem.correlations(index), own, self.solver)
        for position in (own & self.keep).flatten(1).any(1).nonzero().flatten().tolist():
            # A kept term was partialled out of the shared matrix, so it needs a matrix of its own.
            freed = own[position] & self.keep
            problem = Standardised.of(
                _measured_from(self.columns, -self.origin * freed[..., -1:]), self.keep & ~freed
            )
            column = problem.correlations(index[..., position, None])[0]
            found = _predictors(problem, column, own[position], self.solver)
            sizes[position] = torch.where(freed.any(-1, keepdim=True), found, sizes[position])
        return own, sizes

    def rank(self, active: Tensor, wanted: Tensor, neighbours: Tensor) -> Tensor:
        """Who stays if columns are dependent: kept terms, then selected, wanted and predicting ones."""
        room = room_beside(self.problem) - (wanted | active & ~self.keep).sum(-1, keepdim=True)
        return largest(neighbours * ~active, room) + 2 * wanted + 4 * active + 8 * (self.keep & active)

    def contrasts(self, regression: Regression, weights: Tensor) -> tuple[Tensor, Tensor]:
        on_slots = take(weights, regression.index.unsqueeze(-2))
        estimate = apply(on_slots @ _uncentring(regression, self.origin), regression.coef)
        spread = on_slots @ contrast_covariance(regression, self.origin, self.cov_type) @ on_slots.mT
        unidentified = ((weights != 0) & ~regression.support.unsqueeze(-2)).any(-1)
        return estimate.masked_fill(unidentified, torch.nan), spread.masked_fill(
            unidentified.unsqueeze(-1), torch.nan
        )


def _predictors(problem: Standardised, column: Tensor, own: Tensor, solver: str) -> Tensor:
    """|γ| from the Dantzig selector of one column on the others, at λ = σ̂ √(log p / n).

    `column` holds its correlations with the others. σ̂ comes from a first solve with σ̂ = 1.
    """
    rate = (problem.n_candidates.clamp_min(2).log() / problem.kept.model.n).sqrt()
    first = solve(problem.matrix, column, torch.where(own, torch.inf, rate), solver, allowed=~own)
    fitted = problem.matrix.products(first.theta, first.theta)[0]
    unexplained = 1 - (first.theta * (2 * column - fitted)).sum(-1, keepdim=True)
    lam = torch.where(own, torch.inf, rate * unexplained.clamp_min(MIN_UNEXPLAINED).sqrt())
    return solve(problem.matrix, column, lam, solver, allowed=~own, start=first).theta.abs().nan_to_num(0.0)


def _uncentring(fit: Regression, origin: Tensor) -> Tensor:
    """The matrix (..., k, k) that takes centred slots to the user's. The intercept is the last column."""
    is_intercept = (fit.index == origin.shape[-1] - 1).unsqueeze(-1)
    identity = torch.eye(fit.index.shape[-1], dtype=origin.dtype, device=origin.device)
    return identity - is_intercept * take(origin, fit.index).unsqueeze(-2)


def _measured_from(model: Linearised, origin: Tensor) -> Linearised:
    return replace(model, slopes=model.slopes.map(_shift_columns, origin.unsqueeze(-2)))


def _shift_columns(chunk: Tensor, origin: Tensor) -> Tensor:
    return chunk - chunk[..., -1:] * origin
