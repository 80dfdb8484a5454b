"""Monte Carlo studies in seeded chunks, which may be resumed and spread over workers."""

import json
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from torchsparse_ts.fitting.engine import SILENT_SECONDS
from torchsparse_ts.linalg.checks import require_positive_integers
from torchsparse_ts.linalg.devices import any_gpu, choose_device
from torchsparse_ts.studies import workers
from torchsparse_ts.studies.chunks import ChunkFolder, Results

MAX_REPLICATIONS, MAX_CHUNKS = 1_000_000_000, 1_000_000


def monte_carlo(
    study: Callable[..., Mapping[str, Any]],
    replications: int,
    *,
    settings: Mapping[str, Any] | None = None,
    chunk_size: int = 100,
    seed: int = 0,
    out: str | os.PathLike | None = None,
    device: str | torch.device | None = None,
) -> Results:
    """Run `study(size, generator, **settings)` on chunks of replications, and join its results.

    Each chunk has its own seed, so the result is the same after a resume and for any number of workers.
    Under `torchrun`, the workers share the chunks and each returns the whole result.

    Parameters
    ----------
    study : callable
        Simulates `size` replications from `generator`, on its device, and returns a dict of tensors whose
        first dimension is `size`.
    replications : int
    settings : dict, optional
        Numbers, strings and lists of them. They are recorded, so pass everything that varies this way.
    chunk_size : int
    seed : int
    out : path, optional
        A folder that keeps each finished chunk. A run with the same settings resumes from it, and may add
        replications. Another is refused, and so is changed code that does not reproduce a stored chunk.
    device : optional
        By default CUDA if it is there, else the CPU.

    Returns
    -------
    dict of Tensor (replications, ...), on the CPU
    """
    require_positive_integers(replications=replications, chunk_size=chunk_size)
    if replications > MAX_REPLICATIONS or (n_chunks := -(-replications // chunk_size)) > MAX_CHUNKS:
        raise ValueError(
            f"A study has at most {MAX_REPLICATIONS:,} replications and {MAX_CHUNKS:,} chunks; got "
            f"{replications:,} in chunks of {chunk_size:,}."
        )
    settings = dict(settings or {})
    # A study's draws depend on the device, so no timing may choose it.
    device = choose_device(device or any_gpu(), None, 0)
    if isinstance(study, partial) and not study.args:
        settings = study.keywords | settings
        study = study.func
    name = getattr(study, "__qualname__", type(study).__name__)
    rank, n_workers = workers.rank_and_count()
    run = {"study": name, "replications": replications, "chunk_size": chunk_size, "seed": seed}
    run |= {"device": device.type, "settings": settings}
    folder = None if out is None else ChunkFolder(out, _recordable(study, run))

    def size_of(number: int) -> int:
        return min(chunk_size, replications - number * chunk_size)

    def computed(number: int, size: int) -> Results:
        state = np.random.SeedSequence([seed, number]).generate_state(1, np.uint64)
        generator = torch.Generator(device)
        # So that a study's plain "cuda" means this worker's GPU.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            return _checked(study(size, generator.manual_seed(int(state[0])), **settings), size)

    def is_reproduced(number: int) -> bool:
        return _agree(stored[number], computed(number, _size(stored[number])))

    stored = folder.read() if folder else {}
    if folder:
        folder.claim(study, lambda: not stored or is_reproduced(min(stored)))
    chunks = {number: results for number, results in stored.items() if _size(results) == size_of(number)}
    finished = set().union(*workers.gathered(set(chunks)))
    mine = [number for number in range(n_chunks) if number not in finished][rank::n_workers]
    hidden = rank > 0 or None  # With None, tqdm draws on a terminal or in a notebook, and never in a log.
    for number in tqdm(mine, desc=name, unit="chunk", delay=SILENT_SECONDS, leave=False, disable=hidden):
        chunks[number] = computed(number, size_of(number))
        if folder and size_of(number) > _size(stored.get(number, {})):
            folder.write(number, chunks[number])

    chunks = {number: results for part in workers.gathered(chunks) for number, results in part.items()}
    return {key: torch.cat([chunks[number][key] for number in range(n_chunks)]) for key in chunks[0]}


def _size(results: Results) -> int:
    return max(map(len, results.values()), default=0)


def _agree(stored: Results, fresh: Results) -> bool:
    """Whether two results of a chunk agree, up to the rounding in which GPUs vary."""
    return stored.keys() == fresh.keys() and all(
        old.shape == fresh[name].shape
        and np.allclose(old.numpy(), fresh[name].numpy(), 1e-6, 0, equal_nan=True)
        for name, old in stored.items()
    )


def _recordable(study: Callable[..., Any], run: dict[str, Any]) -> dict[str, Any]:
    """The description of a `run` as JSON would give it back."""

    def plain(value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic | torch.Tensor):
            raise TypeError(
                f"settings are recorded in out, so they must be numbers, text or lists; got {value!r}."
            )
        return value.tolist()

    if isinstance(study, partial):
        raise TypeError("The arguments of this partial cannot be recorded in out; pass them as settings.")
    return json.loads(json.dumps(run, default=plain))


def _checked(results: Any, size: int) -> Results:
    """A chunk's `results` as tensors on the CPU, each with a row for each of `size` replications."""
    if not isinstance(results, Mapping) or not all(isinstance(name, str) for name in results):
        raise TypeError(f"The study must return a dict from names to tensors; got {type(results).__name__}.")
    tensors = {
        name: torch.as_tensor(values).detach().to("cpu", copy=True) for name, values in results.items()
    }
    for name, values in tensors.items():
        if values.shape[:1] != (size,):
            raise ValueError(
                f"The study's {name!r} needs {size} rows, one a replication; got {tuple(values.shape)}."
            )
    return tensors
