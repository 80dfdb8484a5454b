"""The time and peak memory of one call, measured in a fresh process on Linux."""

import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from experiments import common

PROCESS = Path("/proc/self")


def cost_of(work: Callable[..., Any], *arrays: Any) -> dict[str, float]:
    """Seconds, and peak resident memory above that of the imports and of `arrays`."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measured, work, *arrays).result()


def _measured(work: Callable[..., Any], *arrays: Any) -> dict[str, float]:
    (PROCESS / "clear_refs").write_text("5")  # forgets the peak that receiving the data caused
    before = _gigabytes("VmRSS")
    seconds, _ = common.timed(lambda: work(*arrays))
    return {"seconds": seconds, "extra GB": _gigabytes("VmHWM") - before}


def _gigabytes(field: str) -> float:
    return 1024e-9 * int(re.findall(rf"{field}:\s+(\d+)", (PROCESS / "status").read_text())[0])
