"""The call to the engine, on the device that suits it."""

from collections.abc import Callable
from dataclasses import replace

import torch
from tqdm.auto import tqdm

from torchsparse_ts.core.design import Design
from torchsparse_ts.core.family import Family
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.estimation.engine import fit_design
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.linalg.devices import CPU, choose_device
from torchsparse_ts.linalg.nested import moved
from torchsparse_ts.results.warning import warn

SILENT_SECONDS = 3.0
# `fitted`, or what stands in for it when a saved model is opened.
Engine = Callable[[Design, Family, Options], DesignFit]


def fitted(design: Design, family: Family, options: Options) -> DesignFit:
    """The engine's fit, with a progress bar if it takes long.

    Designs are built, and fits are kept, on the CPU, so that a pickle opens on a machine with no GPU.
    """
    work = design.batch.numel() * design.features.n_rows * len(design.terms)
    device = choose_device(options.device, None, work)
    bar = "Fitting: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with tqdm(total=1.0 + 1e-9, delay=SILENT_SECONDS, leave=False, bar_format=bar) as shown:
        try:
            fit = fit_design(*moved((design, family), device), options, shown.update)
        except torch.OutOfMemoryError:
            if options.device is not None or device == CPU:
                raise
            warn("The GPU is out of memory, so this fit runs on the CPU.", UserWarning)
            return fit_design(design, family, options, shown.update)
    if device == CPU:
        return fit
    design = replace(design, frequency=fit.design.frequency)  # Gaps cost each target rows of its own.
    return replace(fit, design=design, family=family, workplace=device).to(CPU)


def resuming(unweighted: DesignFit) -> Engine:
    """A stand-in for `fitted` that goes on from the selection of an `unweighted` fit to the same design."""

    def resumed(design: Design, family: Family, options: Options) -> DesignFit:
        started = replace(
            design,
            theta_init=unweighted.theta.nan_to_num(0.0),
            selected=unweighted.active | design.terms.kept,
        )
        fit = fitted(started, family, options)
        return replace(
            fit,
            design=replace(design, frequency=fit.design.frequency),
            dantzig_theta=unweighted.dantzig_theta,
            bound=unweighted.bound,
            steps_converged=fit.steps_converged & unweighted.steps_converged,
        )

    return resumed
