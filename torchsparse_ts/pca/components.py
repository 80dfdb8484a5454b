"""Sparse components one after another, each with an automatic ball and penalty."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from torchsparse_ts.linalg.power import unit
from torchsparse_ts.pca.covariance import leading_sign
from torchsparse_ts.pca.intervals import Loadings, refitted
from torchsparse_ts.pca.panel import PreparedPanel
from torchsparse_ts.pca.penalised import MAX_ITER, sparse_pca
from torchsparse_ts.pca.pilot import InitialEstimate, assess, find_pilot
from torchsparse_ts.pca.rotation import rotated

# λ₀ is this many times s² log(p/k). At 1 the ℓ1 estimate keeps about twice the true number of loadings;
# at 2 it loses accuracy on loadings of unequal size.
PENALTY_WEIGHT = 1.5
# The radius as a share of the pilot's length. The tight one is the pilot's usual error: it stops the ℓ1
# penalty from shrinking β into the noise. The wide one leaves a user's own penalty or centre room to act.
TIGHT_RADIUS = 0.2
WIDE_RADIUS = 0.5


@dataclass(frozen=True)
class Settings:
    """The user's settings. None leaves a choice to the data, and `centers` is (components, p)."""

    penalty: str = "l1"
    lam: float | None = None
    centers: Tensor | None = None
    radius: float | None = None
    n_nonzero: int | None = None
    max_iter: int = MAX_ITER


class Component(NamedTuple):
    """β (p,), the ball and penalty that define it, and the status of its fit."""

    beta: Tensor
    lam: Tensor
    center: Tensor
    radius: Tensor
    evidence: Tensor
    converged: Tensor
    n_iter: Tensor
    refit: Loadings | None = None  # of one that is detected


@torch.inference_mode()
def components(data: Tensor, settings: Settings) -> Iterator[Component]:
    """Yield the components of centred data (n, p), which is overwritten, for as long as they are wanted."""
    panel = PreparedPanel(data)
    for center in repeat(None) if settings.centers is None else settings.centers:
        component = _component(panel, settings, center)
        component = _oriented(component) if center is None else component
        if component.evidence > 0 and component.beta.any():
            component = component._replace(refit=refitted(panel.data, panel.variances, component.beta))
        yield component
        panel.deflate(unit(component.beta))


@torch.inference_mode()
def with_rotation(data: Tensor, found: list[Component]) -> list[Component]:
    """The components of `data`, with the leading detected ones turned to the sparsest directions they span.

    Each of those has the least evidence among them, and no penalty or ball.
    """
    leading = list(takewhile(lambda component: component.refit is not None, found))
    if len(leading) < 2:
        return found
    weakest = min(leading, key=lambda component: float(component.evidence))
    shared = weakest._replace(
        lam=data.new_zeros(()),
        radius=data.new_full((), torch.inf),
        converged=torch.stack([component.converged for component in leading]).all(),
    )
    turned = []
    for beta, loadings in rotated(data, torch.stack([component.beta for component in leading])):
        loadings = loadings._replace(estimate=leading_sign(beta) * loadings.estimate)
        turned.append(_oriented(shared._replace(beta=beta, center=beta, refit=loadings)))
    return turned + found[len(leading) :]


@torch.inference_mode()
def detected_loadings(data: Tensor) -> Iterator[Tensor]:
    """The β of the default `components` while they are detected. The one that is not costs only a pilot."""
    panel = PreparedPanel(data)
    while (pilot := find_pilot(panel)).evidence > 0:
        yield (beta := _oriented(_penalised(panel, pilot, Settings(), None)).beta)
        panel.deflate(unit(beta))


def automatic_penalty(pilot: InitialEstimate, p: int, penalty: str) -> Tensor:
    """A penalty that zeroes what noise of level s² would put in the gradient, and fades as k nears p."""
    lam_l0 = PENALTY_WEIGHT * pilot.noise_level * (p / pilot.size).log() * (1 - pilot.size / p)
    return lam_l0 if penalty == "l0" else (pilot.variance * lam_l0).sqrt()


def _component(panel: PreparedPanel, settings: Settings, center: Tensor | None) -> Component:
    if settings.lam == 0 and settings.radius is None and center is None:
        return _unpenalised(panel, settings, slice(None))
    pilot = find_pilot(panel, center, settings.n_nonzero)
    if settings.n_nonzero is not None and pilot.direction.any():
        return _unpenalised(panel, settings, pilot.direction.nonzero()[:, 0])
    return _penalised(panel, pilot, settings, center)


def _penalised(
    panel: PreparedPanel, pilot: InitialEstimate, settings: Settings, center: Tensor | None
) -> Component:
    lam, center, radius = _tune(pilot, settings, center)
    fit = sparse_pca(panel.data, lam, settings.penalty, center, radius, max_iter=settings.max_iter)
    return Component(fit.beta, lam, center, radius, pilot.evidence, fit.converged, fit.n_iter)


def _oriented(component: Component) -> Component:
    sign = leading_sign(component.beta)
    # Adding zero turns −0.0, which tables would print, into 0.0.
    return component._replace(beta=sign * component.beta + 0.0, center=sign * component.center + 0.0)


def _tune(pilot: InitialEstimate, settings: Settings, center: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """λ, the centre and the radius: the user's where given, and otherwise the pilot's."""
    share = TIGHT_RADIUS if settings.lam is None and center is None else WIDE_RADIUS
    if center is None:
        center = pilot.variance.sqrt() * pilot.direction
    lam = automatic_penalty(pilot, len(center), settings.penalty)
    radius = share * center.norm()
    return (
        lam if settings.lam is None else lam.new_full((), settings.lam),
        center,
        radius if settings.radius is None else radius.new_full((), settings.radius),
    )


def _unpenalised(panel: PreparedPanel, settings: Settings, columns: Tensor | slice) -> Component:
    """PCA of the chosen columns, with no ball."""
    fit = sparse_pca(panel.data[:, columns], 0, max_iter=settings.max_iter)
    beta = panel.data.new_zeros(panel.p)
    beta[columns] = fit.beta
    lam = beta.new_zeros(())
    radius = beta.new_full((), torch.inf)
    return Component(beta, lam, beta, radius, assess(panel, unit(beta)).evidence, fit.converged, fit.n_iter)
