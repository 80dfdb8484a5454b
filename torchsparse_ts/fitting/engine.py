"""The call to the engine, on the device that suits it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from itertools import count
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad
from tqdm.auto import tqdm

from torchsparse_ts.core.design import Design, Earlier
from torchsparse_ts.core.family import Family
from torchsparse_ts.core.terms import Terms
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.estimation.engine import fit_design
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.linalg.devices import CPU, choose_device
from torchsparse_ts.linalg.nested import moved
from torchsparse_ts.results.progress import SILENT_SECONDS
from torchsparse_ts.results.warning import warn

Found = TypeVar("Found")
_BAR: ContextVar[tqdm | None] = ContextVar("bar", default=None)
# `fitted`, or what stands in for it when a saved model is opened.
Engine = Callable[[Design, Family, Options], DesignFit]


@contextmanager
def one_progress_bar() -> Iterator[tqdm]:
    """For all the fits within. It shows once they have taken long."""
    if (shown := _BAR.get()) is not None:
        yield shown
        return
    form = "Fitting: {percentage:3.0f}%|{bar}| {elapsed}"
    with tqdm(total=1.0, delay=SILENT_SECONDS, leave=False, disable=None, bar_format=form) as shown:
        token = _BAR.set(shown)
        try:
            yield shown
        finally:
            _BAR.reset(token)


def on_best_device(work: Callable[[torch.device], Found], requested: Any, size: float) -> Found:
    """`work` on the device that `choose_device` gives. A GPU that nobody asked for may be full."""
    device = choose_device(requested, None, size)
    try:
        return work(device)
    except torch.OutOfMemoryError:
        if requested is not None or device == CPU:
            raise
    warn("The GPU is out of memory, so this fit runs on the CPU.", UserWarning)
    return work(CPU)


def fitted(design: Design, family: Family, options: Options) -> DesignFit:
    """The engine's fit.

    Designs are built, and fits are kept, on the CPU, so that a pickle opens on a machine with no GPU.
    """
    with one_progress_bar() as shown:
        # How many fits a search will take is not known, so each gets half of what is left of the bar.
        part = (1 - shown.n) / 2

        def progress(share: float) -> None:
            shown.update(min(share * part, (1 - shown.n) / 2))

        def fit_on(device: torch.device) -> DesignFit:
            fit = fit_design(*moved((design, family), device), options, progress)
            if device == CPU:
                return fit
            rows = replace(design, frequency=fit.design.frequency)  # Gaps cost each target rows of its own.
            return replace(fit, design=rows, family=family, workplace=device).to(CPU)

        return on_best_device(
            fit_on, options.device, design.batch.numel() * design.features.n_rows * len(design.terms)
        )


def continuing(earlier: DesignFit) -> Engine:
    """A stand-in for `fitted` that goes on from an `earlier` fit of a linear drift to the same responses.

    A target selects again only if the new design changes the terms that it keeps, or takes away one that it
    had selected.
    """
    place_of = {term: place for place, term in enumerate(_identities(earlier.terms))}

    def continued(design: Design, family: Family, options: Options) -> DesignFit:
        places = torch.tensor([place_of.get(term, -1) for term in _identities(design.terms)])

        def carried(values: Tensor) -> Tensor:
            """In the new places of their terms. A new term's place, −1, is that of an added zero."""
            return pad(values.nan_to_num(0), (0, 1))[..., places]

        kept = design.terms.kept
        support = carried(earlier.active)
        keeps_the_same = (kept == carried(earlier.terms.kept)).all(-1, keepdim=True)
        has_all_terms = support.sum(-1, keepdim=True) == earlier.active.sum(-1, keepdim=True)
        found = Earlier(
            support=support | kept,
            dantzig_theta=carried(earlier.dantzig_theta),
            bound=carried(earlier.bound),
            converged=earlier.converged.unsqueeze(-1),
            is_settled=keeps_the_same & has_all_terms,
        )
        fit = fitted(replace(design, theta_init=carried(earlier.theta), earlier=found), family, options)
        return replace(fit, design=replace(design, frequency=fit.design.frequency))

    return continued


def _identities(terms: Terms) -> list[tuple[str, int]]:
    """Each term's name, with the number of earlier terms of that name. Two fits know a term by this."""
    seen: dict[str, Iterator[int]] = defaultdict(count)
    return [(name, next(seen[name])) for name in terms.name]
