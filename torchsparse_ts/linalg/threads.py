"""Spread the problems of a batch over as many threads as torch has."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, cached_property
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController

Part = TypeVar("Part")
Found = TypeVar("Found")
# A part of a batch is worth a thread from this many multiplications on.
PART_WORK = 2**22
SPANS_PER_THREAD = 8  # so that a thread whose problems are easy takes more of them
# Python itself runs on one thread at a time. Threads beyond so many workers help with their operations.
MOST_WORKERS = 4
# Each worker repeats the calls of a whole batch, which pays from so many targets × rows × terms on.
WORKER_WORK = 2**25
_this_thread = threading.local()


class cached(cached_property[Found]):
    """A cached property for objects that workers use. Python 3.11 would lock all of them at once."""

    def __init__(self, function: Callable[[Any], Found]) -> None:
        super().__init__(function)
        self.lock = nullcontext()


def is_alone() -> bool:
    """Whether work is meant to run on one thread in all."""
    return torch.get_num_threads() == 1 and not getattr(_this_thread, "is_worker", False)


def spans_for_workers(count: int, work_each: int) -> list[slice]:
    """Even spans that cover `count` problems: one for each worker that the work is worth."""
    n_parts = min(torch.get_num_threads(), MOST_WORKERS, count, count * work_each // WORKER_WORK)
    return _even_spans(count, max(1, n_parts))


def _even_spans(count: int, n_parts: int) -> list[slice]:
    return [slice(count * part // n_parts, count * (part + 1) // n_parts) for part in range(n_parts)]


def side_by_side(work: Callable[[Part], Found], parts: Sequence[Part]) -> list[Found]:
    """The results of `work` on each of the `parts`, with torch's threads shared out among them.

    A chain of small operations gains more from this than from sharing out each operation.
    """
    threads = torch.get_num_threads()
    n_workers = min(threads, MOST_WORKERS, len(parts))
    if n_workers < 2:
        return list(map(work, parts))
    is_inference = torch.is_inference_mode_enabled()
    has_gradients = torch.is_grad_enabled()

    def in_callers_mode(part: Part) -> Found:
        with torch.inference_mode(is_inference), torch.set_grad_enabled(has_gradients):
            return work(part)

    pool = ThreadPoolExecutor(n_workers, initializer=_become_worker, initargs=(threads // n_workers,))
    try:
        return list(pool.map(in_callers_mode, parts))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # After Ctrl-C, nobody waits for the rest.


def _become_worker(threads: int) -> None:
    """Limit the operations of this thread alone to so many `threads`."""
    _this_thread.is_worker = True
    torch.get_num_threads()  # torch sets a thread up on first use, which would undo the limit.
    _open_mp().limit(limits=threads)
    # MKL lies inside torch's own library, where threadpoolctl does not look.
    if limit_mkl := getattr(ctypes.CDLL(torch._C.__file__), "MKL_Set_Num_Threads_Local", None):
        limit_mkl(threads)


@cache
def _open_mp() -> ThreadpoolController:
    """The runtimes whose limit holds for one thread alone. `torch.set_num_threads` would change all."""
    return ThreadpoolController().select(prefix=["libgomp", "libiomp", "libomp"])


def on_threads(
    work: Callable[[slice], None], count: int, work_each: int, abort: Callable[[], None] = lambda: None
) -> None:
    """Run compiled `work` on spans that cover `count` problems, of `work_each` multiplications each.

    Compiled code hears no Ctrl-C, so on long work this thread only waits. If it is interrupted, it calls
    `abort`, which should make the spans that are running end soon.
    """
    n_parts = min(count, count * work_each // PART_WORK, SPANS_PER_THREAD * torch.get_num_threads())
    if not n_parts:
        work(slice(None))
        return
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        try:
            list(pool.map(work, _even_spans(count, n_parts)))
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            abort()
            raise
