"""Minus the log density of any law, which Fisher scoring makes a regression with several outputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchsparse_ts.core.loss import TINY, Loss, Working
from torchsparse_ts.estimation.laws.form import LawForm, tensors_of

# Fisher's information is the mean square of the score over draws from the law. Its error falls with the
# draws of all rows together: these many give standard errors to about 2%, and steps to about 10%.
DRAWS_FOR_ERRORS, DRAWS_FOR_STEPS = 2**15, 2**11
MOST_DRAWS_A_ROW = 64
DRAWS_FOR_MOMENTS = 1000  # for each row of a law that has no formula for them
DRAWS_FOR_RANKS = 99
LAWS_AT_ONCE = 2**16
RIDGE = 1e-9  # of the mean information, so that a row's few draws leave its matrix invertible


@dataclass(frozen=True, eq=False)
class Likelihood(Loss):
    """A prediction (..., n·K) holds the K numbers of each row's law, row by row.

    Those at the positions `moving` depend on θ and move the density. A law of k series takes their
    responses (..., k·n) end to end.
    """

    is_likelihood = True
    form: LawForm
    moving: list[int]

    @property
    def responses(self) -> int:  # type: ignore[override]
        return self.form.shape.numel()

    @cached_property
    def example(self) -> Tensor:
        """The valid parameters (K,) of one row."""
        return torch.cat([tensor.flatten().double() for tensor in tensors_of(self.form.template)])

    @property
    def width(self) -> int:
        return len(self.example)

    def value(self, response: Tensor, prediction: Tensor) -> Tensor:
        """NaN where the parameters are invalid, and infinite where the law rules the response out."""
        return self._by_rows(self._loss, response, prediction)[..., 0]

    def working(self, response: Tensor, prediction: Tensor, frequency: Tensor) -> Working:
        return self._scoring(response, prediction, DRAWS_FOR_ERRORS)

    def for_descent(self, response: Tensor, prediction: Tensor, frequency: Tensor) -> Working:
        return self._scoring(response, prediction, DRAWS_FOR_STEPS)

    def moment(self, name: str, prediction: Tensor, draws: int = DRAWS_FOR_MOMENTS) -> Tensor:
        """The "mean" or the "variance" (..., k·n) of each row's law, by its formula or else from `draws`."""
        numbers = self.numbers(prediction)
        rows = numbers.flatten(0, -2)
        try:
            found = getattr(self.form.law(rows), name)
        except NotImplementedError:
            of_draws = torch.mean if name == "mean" else torch.var
            found = torch.cat([of_draws(self._draws(part, draws), 1) for part in _parts(rows, draws)])
        return found.reshape(*numbers.shape[:-1], -1).mT.flatten(-2)

    def mean_and_draw(self, prediction: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The mean and a draw (..., k·n) of each of many paths. With no formula, a draw is the mean."""
        numbers = self.numbers(prediction)
        seed = int(torch.randint(2**62, (), generator=generator))
        drawn = self._draws(numbers.flatten(0, -2), 1, seed).view(*numbers.shape[:-1], -1).mT.flatten(-2)
        return self.moment("mean", prediction, draws=1), drawn

    def uniform(self, response: Tensor, prediction: Tensor, jitter: Tensor) -> Tensor:
        """Each response's rank among draws from its law, which `jitter` makes exactly uniform on (0, 1)."""

        def counts(values: Tensor, numbers: Tensor) -> Tensor:
            excess = self._draws(numbers, DRAWS_FOR_RANKS) - values.unsqueeze(1)
            return torch.cat([(excess < 0).sum(1), (excess == 0).sum(1)], 1)

        found = self._by_rows(counts, response, prediction, DRAWS_FOR_RANKS)
        below, ties = found.mT.flatten(-2).chunk(2, -1)
        return (below + jitter * (ties + 1)) / (DRAWS_FOR_RANKS + 1)

    def numbers(self, prediction: Tensor) -> Tensor:
        """The `prediction` as (..., n, K)."""
        return prediction.unflatten(-1, (-1, self.width))

    def _loss(self, values: Tensor, numbers: Tensor) -> Tensor:
        loss = -self.form.log_density(numbers, values)
        loss = loss.where(self.form.supports(numbers, values), torch.inf)
        return loss.where(self.form.has_valid_parameters(numbers), torch.nan).unsqueeze(1)

    def _scoring(self, response: Tensor, prediction: Tensor, total_draws: int) -> Working:
        """The working regression of Fisher scoring, with each row's information factored as RᵀR."""
        count = min(MOST_DRAWS_A_ROW, math.ceil(total_draws / self.numbers(prediction).shape[-2]))

        def score_and_information(values: Tensor, numbers: Tensor) -> Tensor:
            values = torch.cat([values.unsqueeze(1), self._draws(numbers, count)], 1)
            scores = self._scores(values.flatten(0, 1), numbers.repeat_interleave(1 + count, 0))
            observed, drawn = scores.unflatten(0, (-1, 1 + count)).tensor_split([1], 1)
            drawn = drawn.nan_to_num(0.0, 0.0, 0.0)
            return torch.cat([observed, drawn.mT @ drawn / count], 1)

        found = self._by_rows(score_and_information, response, prediction, count)
        score, information = found[..., 0, :], found[..., 1:, :]
        diagonal = information.diagonal(dim1=-2, dim2=-1)
        diagonal += RIDGE * (diagonal + diagonal.mean(-2, keepdim=True)) + TINY**0.5
        factor = torch.linalg.cholesky_ex(information).L
        return Working(_forward_solved(factor, score).flatten(-2), score.new_ones(1), factor.mT)

    def _scores(self, values: Tensor, numbers: Tensor) -> Tensor:
        """The slopes of each row's log density in its `moving` parameters."""
        with torch.enable_grad():
            numbers = numbers.detach().requires_grad_()
            (slopes,) = torch.autograd.grad(self.form.log_density(numbers, values).sum(), numbers)
        return slopes[:, self.moving]

    def _draws(self, numbers: Tensor, count: int, seed: int = 0) -> Tensor:
        """(n, count, k) seeded draws. A row with invalid parameters, which would raise an error, gets NaN."""
        is_valid = self.form.has_valid_parameters(numbers).unsqueeze(1)
        numbers = numbers.where(is_valid, self.example.to(numbers))
        draws = self.form.sample(numbers.repeat_interleave(count, 0), seed)
        return draws.unflatten(0, (-1, count)).where(is_valid.unsqueeze(1), torch.nan)

    def _by_rows(
        self, work: Callable[[Tensor, Tensor], Tensor], response: Tensor, prediction: Tensor, draws: int = 1
    ) -> Tensor:
        """`work(values[m, k], numbers[m, K])` for all rows, in parts small enough to hold its `draws`."""
        numbers = self.numbers(prediction)
        values = response.unflatten(-1, (self.responses, -1)).mT
        rows = torch.broadcast_shapes(numbers.shape[:-1], values.shape[:-1])
        parts = (_parts(each.expand(*rows, -1).flatten(0, -2), draws) for each in (values, numbers))
        return torch.cat([work(*part) for part in zip(*parts, strict=True)]).unflatten(0, rows)


def _parts(rows: Tensor, draws: int) -> tuple[Tensor, ...]:
    return rows.contiguous().split(LAWS_AT_ONCE // draws)


def _forward_solved(lower: Tensor, vectors: Tensor) -> Tensor:
    """L⁻¹v as (..., K, n), for each row's small triangle L (..., n, K, K) and vector v (..., n, K)."""
    return torch.linalg.solve_triangular(lower, vectors.unsqueeze(-1), upper=False).squeeze(-1).mT
