"""What every experiment shares: its command line, its seeds and how it reports a table."""

import argparse
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import pandas as pd
import torch

Result = TypeVar("Result")


def parser(description: str | None, replications: int) -> argparse.ArgumentParser:
    """The common options. A script adds its own, then calls `parse_args`."""
    options = argparse.ArgumentParser(description=description)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    options.add_argument("--device", type=torch.device, default=default_device)
    options.add_argument("--replications", type=int, default=replications)
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--out", type=Path, default="results", help="folder for tables and figures")
    return options


def generator(args: argparse.Namespace) -> torch.Generator:
    return torch.Generator(args.device).manual_seed(args.seed)


def timed(work: Callable[[], Result], repeats: int = 1) -> tuple[float, Result]:
    """The shortest of `repeats` wall-clock times, and the result."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return min(seconds), result


def report(table: pd.DataFrame, name: str, args: argparse.Namespace) -> None:
    """Print the table with the settings and hardware behind it, and save it as `name`.csv."""
    hardware = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else platform.machine()
    print(f"{name}: {args.device} ({hardware}), torch {torch.__version__}, seed {args.seed}")
    print(table.to_string(float_format="{:.4g}".format), end="\n\n", flush=True)
    args.out.mkdir(parents=True, exist_ok=True)
    table.to_csv(args.out / f"{name}.csv")
