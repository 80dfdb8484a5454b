"""What every experiment shares: its command line, its replications and how it reports."""

import argparse
import html
import json
import os
import platform
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pandas as pd
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

import torchsparse_ts as ts

if TYPE_CHECKING:  # the GPU benchmark runs without matplotlib
    from matplotlib.figure import Figure

Result = TypeVar("Result")
PACKAGES = ("torch", "numpy", "scipy", "pandas", "scikit-learn")
IS_FIRST_WORKER = os.environ.get("RANK", "0") == "0"


def parser(description: str | None, replications: int) -> argparse.ArgumentParser:
    """The common options. A script adds its own, then calls `parse_args`."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument(
        "--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu"
    )
    options.add_argument("--replications", type=int, default=replications)
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--out", type=Path, default="results", help="folder for tables and figures")
    return options


def generator(args: argparse.Namespace) -> torch.Generator:
    return torch.Generator(args.device).manual_seed(args.seed)


def replicate(
    study: Callable[..., Mapping[str, Any]],
    name: str,
    args: argparse.Namespace,
    chunk_size: int = 100,
    replications: int | None = None,
    **settings: Any,
) -> dict[str, Tensor]:
    """`ts.monte_carlo` for one row of the table `name`. Its chunks are kept until that is reported."""
    label = re.sub(r"[^\w.=-]+", "_", " ".join([study.__name__, *map(str, settings.values())]))
    return ts.monte_carlo(
        study,
        min(replications or args.replications, args.replications),
        settings=settings,
        chunk_size=chunk_size,
        seed=args.seed,
        out=args.out / "unfinished" / name / label,
        device=args.device,
    )


def tabulate_studies(
    studies: Mapping[str, Callable[[np.random.Generator], Mapping[str, Any]]],
    name: str,
    description: str | None,
    replications: int,
    argv: list[str] | None,
) -> None:
    """The command line and the table of means for `studies` that each take one data set at a time."""
    options = parser(description, replications)
    options.add_argument("--designs", nargs="+", choices=studies, default=list(studies))
    args = options.parse_args(argv)

    def study(size: int, generator: torch.Generator, design: str) -> dict[str, Any]:
        rng = np.random.default_rng(generator.initial_seed())
        return stacked(studies[design](rng) for _ in range(size))

    rows = {design: means(replicate(study, name, args, 20, design=design)) for design in args.designs}
    report(pd.DataFrame(rows).T.round(3), name, args)


def torch_generator(rng: np.random.Generator) -> torch.Generator:
    return torch.Generator().manual_seed(int(rng.integers(2**63)))


def stacked(runs: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """The results of estimators that take one data set at a time, as those of a batch."""
    runs = list(runs)
    return {key: torch.stack([torch.as_tensor(run[key]).cpu().double() for run in runs]) for key in runs[0]}


def means(results: Mapping[str, Tensor]) -> dict[str, float]:
    return {key: float(values.double().nanmean()) for key, values in results.items()}


def standard_error(values: Tensor) -> float:
    return float(values.double().std(correction=0)) / len(values) ** 0.5


@contextmanager
def one_thread() -> Iterator[None]:
    """Hold torch, NumPy and SciPy to one thread."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(before)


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


def report(table: pd.DataFrame, name: str, args: argparse.Namespace, figure: "Figure | None" = None) -> None:
    """Print the table, and save it as CSV and Markdown with its figure, settings, versions and hardware."""
    if not IS_FIRST_WORKER:
        return
    record = {
        "hardware": _hardware(args.device),
        "threads": torch.get_num_threads(),
        "options": vars(args),
        "versions": {
            "python": platform.python_version(),
            "torchsparse_ts": ts.__version__,
            **{package: version(package) for package in PACKAGES},
        },
    }
    print(f"{name}: {args.device} ({record['hardware']}), seed {args.seed}")
    print(table.to_string(float_format="{:.4g}".format, na_rep=""), end="\n\n", flush=True)
    args.out.mkdir(parents=True, exist_ok=True)
    table.map(_inert).rename(index=_inert, columns=_inert).to_csv(args.out / f"{name}.csv")
    (args.out / f"{name}.md").write_text(_markdown(table), encoding="utf-8")
    (args.out / f"{name}.json").write_text(json.dumps(record, indent=1, default=str), encoding="utf-8")
    if figure is not None:
        figure.savefig(args.out / f"{name}.png")
    shutil.rmtree(args.out / "unfinished" / name, ignore_errors=True)


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    listing = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else []
    return f"{models[0] if models else platform.processor() or platform.machine()}, {os.cpu_count()} cores"


def _inert(cell: Any) -> Any:
    """Text that a spreadsheet will not run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@")) else cell


def _markdown(table: pd.DataFrame) -> str:
    def text(cell: Any) -> str:
        shown = "" if pd.isna(cell) else f"{cell:.4g}" if isinstance(cell, float) else str(cell)
        return re.sub(r"([\\|*_`$\[\]])", r"\\\1", html.escape(shown, quote=False))

    flat = table.rename_axis(
        [name or " " * (level + 1) for level, name in enumerate(table.index.names)]
    ).reset_index()
    rows = [flat.columns, ["---"] * flat.shape[1], *flat.itertuples(index=False)]
    return "".join(f"| {' | '.join(map(text, row))} |\n" for row in rows)
