"""A trial is one method on one data set. Trials run on one thread each, under a cap on their time."""

import importlib.util
import io
import signal
import time
import warnings
import zlib
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

import torchsparse_ts as ts
from experiments import common

OURS = "ours"
Figures = Mapping[str, Any]


@dataclass(frozen=True)
class Plan:
    """The folder of data sets, the seed, and whether to take the full number of trials."""

    folder: Path
    seed: int
    full: bool

    def rng(self, *names: object) -> np.random.Generator:
        """A stream for these names alone, so that a trial does not depend on which others are run."""
        return np.random.default_rng([self.seed, zlib.crc32(repr(names).encode())])

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def table(self, name: str) -> pd.DataFrame:
        return pd.read_csv(self.folder / f"{name}.csv", index_col=0)


@dataclass(frozen=True)
class Trial:
    """`work` gives the figures of `method` on data set `number` of a `case`.

    A trial that fails or runs out of time counts with its `forfeit`, and has no other figures.
    """

    case: str
    work: Callable[[], Figures]
    number: int = 0
    method: str = OURS
    forfeit: Figures | None = None


class OutOfTime(BaseException):
    """Not an `Exception`, which the code under trial might catch."""


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def run(trials: Iterable[tuple[str, Trial]], cap: float, jobs: int) -> pd.DataFrame:
    """A row for each figure of each trial, which comes with the name of its part."""
    listed = list(trials)
    work = [trial for _, trial in listed]
    with ProcessPoolExecutor(jobs, get_context("spawn"), _warm_up) as pool:
        outcomes = list(tqdm(pool.map(attempt, work, [cap] * len(work)), total=len(work), disable=None))
    rows = [
        (part, trial.case, trial.method, trial.number, figure, float(value))
        for (part, trial), figures in zip(listed, outcomes, strict=True)
        for figure, value in figures.items()
    ]
    return pd.DataFrame(rows, columns=["part", "case", "method", "number", "figure", "value"])


def attempt(trial: Trial, cap: float) -> Figures:
    def stop(*_: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGALRM, stop)
    # A fit would draw its own progress bar over that of the run.
    with common.one_thread(), redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
        start = time.perf_counter()
        try:
            signal.setitimer(signal.ITIMER_REAL, cap)
            figures = trial.work()
            return {"seconds": time.perf_counter() - start, **figures, "unfinished": 0}
        except (OutOfTime, Exception) as error:
            signal.setitimer(signal.ITIMER_REAL, 0)
            print(f"{trial.case} {trial.number}, {trial.method}: {error!r:.200}", flush=True)
            return {**(trial.forfeit or {}), "unfinished": 1}
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _warm_up() -> None:
    """Load the compiled code, so that no trial pays for it."""
    with warnings.catch_warnings(action="ignore"):
        ts.Autoregression(2).fit(np.random.default_rng(0).normal(size=(300, 40))).granger()
