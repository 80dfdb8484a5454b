"""Controls that fade in with the evidence for them, so that no test jumps when a few rows change."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchsparse_ts.linalg.kernels import empty
from torchsparse_ts.linalg.nested import Matrices


@dataclass(frozen=True, eq=False)
class Controls:
    """Each target's `columns` (d, k, n). A ridge shrinks each to its share (d, k) of what it would fit."""

    columns: Matrices
    shares: Tensor

    @classmethod
    def joined(cls, *parts: "Controls") -> "Controls":
        shares = torch.cat([part.shares for part in parts], 1)
        room = empty((*shares.shape, parts[0].columns.shape[2]), shares)
        return cls(torch.cat([part.columns for part in parts], 1, out=room), shares)

    def __len__(self) -> int:
        return self.shares.shape[1]

    def __getitem__(self, span: slice) -> "Controls":
        return Controls(self.columns[:, span], self.shares[:, span])


def fading_in(evidence: Tensor, span: tuple[float, float]) -> Tensor:
    """A share that rises from 0 to 1 as the `evidence` crosses the `span`."""
    low, high = span
    return ((evidence - low) / (high - low)).nan_to_num(0.0).clamp(0, 1)
