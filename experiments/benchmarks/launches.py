"""What work would ask of a GPU, and the share of its time that would stay on the host, by a stand-in."""

from collections.abc import Callable
from functools import partial
from timeit import timeit
from typing import Any

import pandas as pd
import torch
from torch import Generator, Tensor

import torchsparse_ts as ts
from experiments import common, designs
from experiments.benchmarks import gpu, scaling, solver

CALIBRATING = 2000  # operations
Work = tuple[Callable[..., object], tuple[Tensor, ...]]


def _path(name: str, generator: Generator) -> Work:
    return ts.dantzig_path, solver.standardised(*solver.WORKLOADS[name](generator, 500))


def _batch(generator: Generator) -> Work:
    sample = designs.DESIGNS["case2"](200, generator)
    return ts.two_step, (sample.features, sample.response)


def _counts(max_lag: int, coef: Tensor, steps: int, generator: Generator) -> Work:
    return ts.INAR(max_lag).fit, (ts.simulate.inar(coef, 0.5, steps, generator=generator),)


def _network(season: float, generator: Generator) -> Work:
    def tested(panel: Tensor) -> object:
        return ts.Autoregression(1).fit(panel).granger()

    return tested, (gpu.seasonal_panel(season, 1.0, generator),)


def _host_seconds(work: Callable[[], object], meter: Any) -> float:
    """The time outside the stand-in, and in it for tensors on the host."""
    meter.reset(meter.memory)
    seconds, _ = common.timed(work)
    return seconds - meter.seconds + meter.host_seconds


WORKLOADS: dict[str, Callable[[Generator], Work]] = {
    "series": lambda seed: _counts(100, designs.vector(designs.CASE_LAGS, seed), 20_000, seed),
    "regression": lambda seed: (ts.TwoStepRegressor().fit, scaling.wide(2000, seed)),
    "batch": _batch,
    "lags": partial(_path, "lags"),
    "wide": partial(_path, "wide"),
    "network": partial(_network, 0.0),
    "seasonal-network": partial(_network, 2.0),
}


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=1)
    options.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options.add_argument("--places", type=int, default=0, help="list this many of the costliest functions")
    options.set_defaults(device="cpu")
    args = options.parse_args(argv)
    from experiments import standin  # only now, since it changes torch for the whole process

    rows = {}
    for name in args.workloads:
        work, data = WORKLOADS[name](common.generator(args))
        with common.one_thread():
            seconds = common.timed(partial(work, *data), 2)[0]
        with standin.standing_in() as meter:
            on_device = [part.to(standin.DEVICE) for part in data]
            # Each operation costs some time on its way in, which belongs to its launch.
            numbers = torch.zeros(2, device=standin.DEVICE)
            each = (
                _host_seconds(
                    partial(timeit, partial(torch.add, numbers, numbers), number=CALIBRATING), meter
                )
                / CALIBRATING
            )
            on_host = _host_seconds(partial(work, *on_device), meter) - each * meter.operations
        counts = {"launches": meter.launches, "synchronisations": meter.waits}
        rows[name] = {"one core, ms": 1e3 * seconds, "% on the host": 100 * on_host / seconds}
        rows[name] |= {kind: at.total() for kind, at in counts.items()}
        for kind, at in counts.items() if args.places else ():
            print(
                name, kind, *(f"{count} {place}" for place, count in at.most_common(args.places)), sep="\n  "
            )
    common.report(pd.DataFrame(rows).T.round().astype(int), "launches", args)


if __name__ == "__main__":
    main()
