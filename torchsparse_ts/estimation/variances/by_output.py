"""Each output of a vector drift has a variance of its own."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchsparse_ts.estimation.designs import by_output
from torchsparse_ts.estimation.variances.models import VarianceModel
from torchsparse_ts.estimation.variances.pilot import Pilot
from torchsparse_ts.linalg.rows import Rows


@dataclass(frozen=True, eq=False)
class ByOutput(VarianceModel):
    """Rows and h hold the outputs end to end."""

    each: VarianceModel
    outputs: int

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.each.name

    @property
    def of_one_output(self) -> VarianceModel:
        return self.each

    def fit(self, pilot: Pilot) -> Tensor:
        return self.each.fit(self._apart(pilot)).flatten(-2)

    def at(self, pilot: Pilot, h: Tensor, features: Rows, mean: Tensor) -> Tensor:
        apart = self._apart(pilot)
        mean = self._split(mean)
        return self.each.at(apart, self._split(h), apart.design.features, mean).expand_as(mean).flatten(-2)

    def follows_mean(self, pilot: Pilot, h: Tensor) -> Tensor:
        return torch.ones_like(pilot.bounded)  # Selection should weigh the outputs by their noise.

    def narrowed(self, h: Tensor) -> tuple[VarianceModel, Tensor]:
        model, h = self.each.narrowed(self._split(h))
        return ByOutput(model, self.outputs), h.flatten(-2)

    def _split(self, values: Tensor) -> Tensor:
        return values.unflatten(-1, (self.outputs, -1))

    def _apart(self, pilot: Pilot) -> Pilot:
        design = by_output(pilot.design)
        theta, support = (part.unsqueeze(-2) for part in (pilot.theta, pilot.support))
        return Pilot(design, pilot.family, theta, self._split(pilot.mean), support, pilot.solver)
