"""A vector drift in which each parameter moves one output is a batch of small problems, one for each output.

Its Jacobian is then block diagonal, and one pass gives a column of every block.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.func import vjp, vmap
from torch.nn.functional import pad

from torchsparse_ts.core.design import Design
from torchsparse_ts.core.drift import UserDrift, over_batch
from torchsparse_ts.core.terms import Terms
from torchsparse_ts.estimation.designs import by_output
from torchsparse_ts.estimation.means.vector import Stacked, depends
from torchsparse_ts.linalg.kernels import empty
from torchsparse_ts.linalg.rows import Rows, place, take, working_numbers


@dataclass(frozen=True, kw_only=True)
class OneOutput(UserDrift):
    """Each problem of the last batch dimension is the `output` (k, 1) of the function, with its own θ.

    `index` (k, q) places that θ in the function's, which is otherwise `start` (p,). Place p is a spare.
    """

    opaque = False
    output: Tensor
    index: Tensor
    start: Tensor

    def mean(self, features: Rows, theta: Tensor) -> Tensor:
        return over_batch(self.function, features.read(), self._whole(theta)).mT[..., self.output[:, 0], :]

    def slopes(self, features: Rows, theta: Tensor) -> Rows:
        return self.slopes_of(features, theta, torch.arange(theta.shape[-1], device=theta.device))

    def slopes_of(self, features: Rows, theta: Tensor, index: Tensor) -> Rows:
        """One direction moves a term of every output at once, and each output shows only its own."""
        whole = self._whole(theta)
        places = take(self.index, index.expand(*theta.shape[:-1], -1)).movedim(-1, 0)
        directions = place(whole.new_ones(1), places, len(self.start) + 1)[..., :-1]
        mean, pull_back = vjp(partial(over_batch, self.function, features.read()), whole)[:2]
        # The transpose of the backward pass pushes forward, for any function that autograd knows.
        push_forward = vjp(pull_back, torch.zeros_like(mean))[1]
        at_once = max(1, working_numbers(mean.device) // mean.numel())
        slopes = empty((*mean.shape[:-2], len(self.output), len(places), mean.shape[-2]), mean)
        for some, into in zip(directions.split(at_once), slopes.split(at_once, -2), strict=True):
            into.copy_(vmap(push_forward)((some,))[0].mT[..., self.output[:, 0], :].movedim(0, -2))
        return Rows((slopes.mT,))

    def columns_used(self, features: Rows, theta: Tensor) -> Tensor:
        return depends(self.function, self.output[:, 0].tolist(), features.read(), self._whole(theta))

    def _whole(self, theta: Tensor) -> Tensor:
        whole = pad(self.start, (0, 1)).expand(*theta.shape[:-2], -1)
        return whole.scatter(-1, self.index.flatten().expand(*theta.shape[:-2], -1), theta.flatten(-2))[
            ..., :-1
        ]


@dataclass(frozen=True, eq=False)
class Separation:
    """Each parameter's `output` or −1, and its `slot` there; and the `index` (k, q) of each slot."""

    output: Tensor
    slot: Tensor
    index: Tensor

    @classmethod
    def of(cls, design: Design) -> "Separation | None":
        """The separation of a vector drift's parameters by output, or None if outputs share any."""
        drift = design.drift
        if not isinstance(drift, Stacked) or drift.output is None or design.batch:
            return None
        p = len(drift.output)
        index = np.full((drift.outputs, np.bincount(drift.output[drift.output >= 0]).max()), p)
        slot = np.zeros(p, dtype=int)
        for output, row in enumerate(index):
            own = np.flatnonzero(drift.output == output)
            row[: len(own)] = own
            slot[own] = np.arange(len(own))
        return cls(
            *(torch.as_tensor(part, device=design.response.device) for part in (drift.output, slot, index))
        )

    def split(self, values: Tensor, spare: float = 0.0) -> Tensor:
        """From (p,) to (k, q)."""
        return pad(values, (0, 1), value=spare)[self.index]

    def joined(self, values: Tensor) -> Tensor:
        """From (k, q) to (p,), with zero for a parameter that moves nothing."""
        return values[self.output, self.slot].masked_fill(self.output < 0, 0)

    def design(self, whole: Design) -> Design:
        """The `whole` design as a batch of its outputs, each with only its own parameters."""
        assert isinstance(whole.drift, Stacked)
        k, q = self.index.shape
        apart = by_output(whole)

        def once(rows: Rows) -> Rows:
            return Rows((rows.read(slice(0, rows.n_rows // k)),))

        terms = Terms.of([""] * q, device=self.index.device)
        drift = OneOutput(
            whole.drift.function,
            is_curved=whole.drift.is_curved,
            companions=k,
            output=torch.arange(k, device=self.index.device).unsqueeze(1),
            index=self.index,
            start=whole.theta_init,
        )
        return replace(
            apart,
            drift=drift,
            terms=replace(
                terms, kept=self.split(whole.terms.kept), positive=self.split(whole.terms.positive)
            ),
            theta_init=self.split(whole.theta_init),
            gaps=whole.gaps and once(whole.gaps),
            instruments=whole.instruments and once(whole.instruments),
            bounds=whole.bounds and (self.split(whole.bounds[0], -1.0), self.split(whole.bounds[1], 1.0)),
        )
