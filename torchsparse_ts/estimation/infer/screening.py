"""Group tests for a wide panel, in which a refit for every pair of series would take hours.

A column less its fit on its neighbours gives a score that, like the refit, is hardly moved by a missed term,
and all such scores are a few matrix products. Only the groups that come out small or are selected are then
refitted.
"""

import torch
from scipy import special
from torch import Tensor

from torchsparse_ts.estimation.design import Design
from torchsparse_ts.estimation.digests import wald
from torchsparse_ts.estimation.infer.double_selection import Local, SecondStep, refit_each_group
from torchsparse_ts.estimation.linearised import DEPENDENT
from torchsparse_ts.linalg.matrix import padded
from torchsparse_ts.linalg.rows import CHUNK_ELEMENTS

# Of targets × terms² × rows: some seconds of refits on one core.
MAX_REFITTED_WORK = 2e11
REFITTED_P_VALUE = 0.002


def group_statistics(design: Design, fit: SecondStep, groups: Tensor) -> Tensor:
    """What `wald` gives for each target and each of `groups` (m, g)."""
    work = design.batch.numel() * len(design.terms) ** 2 * design.features.n_rows
    plain = design.drift.is_linear and not (
        design.features.batch or design.instruments or design.end_features
    )
    if work <= MAX_REFITTED_WORK or not plain or fit.cov_type != "hc3" or len(design.batch) != 1:
        return refit_each_group(design, fit, groups, wald)
    local, terms = Local(design, fit), groups[groups >= 0].unique()
    table = local.neighbours(terms)
    found = _scored(local, groups, table)
    small = ~(special.fdtrc(*found.cpu().numpy().transpose(2, 0, 1)[[1, 2, 0]]) > REFITTED_P_VALUE)
    selected = (fit.active[:, groups.clamp_min(0)] & (groups >= 0)).any(-1)
    wanted = selected | torch.from_numpy(small).to(groups.device)
    filled, slots = wanted.char().topk(max(1, int(wanted.sum(1).max())))
    refitted = refit_each_group(
        design, fit, groups[slots].masked_fill(filled.unsqueeze(-1) == 0, -1), wald, table
    )
    slots = slots.unsqueeze(-1).expand_as(refitted)
    return found.scatter(1, slots, refitted.where(filled.unsqueeze(-1) > 0, found.gather(1, slots)))


def _scored(local: Local, groups: Tensor, table: Tensor) -> Tensor:
    model, (n, g) = local.model, (local.design.features.n_rows, groups.shape[1])
    columns, weight = model.slopes.read().T, model.weight.expand(len(local.theta), -1)
    residual = model.response - model.slopes.times(local.theta)
    pull, freedom = weight * residual, model.n - local.fit.active.sum(1, keepdim=True) - g
    noise = (pull * residual).sum(1, keepdim=True) / freedom
    kept, parts = local.keep.expand_as(local.theta).all(0).nonzero()[:, 0], []
    for part in groups.split(max(1, CHUNK_ELEMENTS // (n * g * (g * table.shape[1] + len(kept))))):
        near = table[part.clamp_min(0)].masked_fill(part.unsqueeze(-1) < 0, -1).flatten(1)
        near = (
            near.masked_fill((near.unsqueeze(-1) == part.unsqueeze(1)).any(-1), -1)
            .sort(descending=True)
            .values
        )
        near = torch.cat([kept.expand(len(part), -1), near[:, : int((near >= 0).sum(1).max())]], 1)
        parts.append(
            _left(columns[part] * (part >= 0).unsqueeze(-1), columns[near] * (near >= 0).unsqueeze(-1))
        )
    left, squares, found = torch.cat(parts), pull.square(), []
    for part in left.split(max(1, CHUNK_ELEMENTS // (n * g * g))):
        products = (part.unsqueeze(1) * part.unsqueeze(2)).view(-1, n).T
        covariances = torch.stack([squares @ products, noise * (weight @ products)], 1).unflatten(
            -1, (-1, g, g)
        )
        scores = (pull @ part.view(-1, n).T).unflatten(-1, (-1, g)).masked_fill(~part.any(-1), torch.nan)
        found.append(wald(scores, covariances.transpose(1, 2), freedom.expand(len(pull), len(part))))
    return torch.cat(found, 1)


def _left(own: Tensor, others: Tensor) -> Tensor:
    """Rows (m, g, n) less their fit on the `others` (m, k, n), which may repeat."""
    others = torch.nn.functional.normalize(others, dim=-1, eps=1e-300)
    gram = padded(others @ others.mT, others.any(-1), DEPENDENT)
    return own - torch.linalg.solve_ex(gram, others @ own.mT).result.mT @ others
