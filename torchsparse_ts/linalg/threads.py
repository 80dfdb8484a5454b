"""Spread the problems of a batch over as many threads as torch has."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, cached_property
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController

Part = TypeVar("Part")
Found = TypeVar("Found")
# A part of a batch is worth a thread from this many multiplications on. Several to a thread even out.
PART_WORK, PARTS_PER_THREAD = 2**22, 10
# Compiled code hears no Ctrl-C, so a part ends after about a quarter of a second.
WORK_PER_SECOND = 2 * 10**10
LONGEST_PART = WORK_PER_SECOND // 4
TRIED_ONE_IN = 64
# Python itself runs on one thread at a time. Threads beyond so many workers help with their operations.
MOST_WORKERS = 4
# Each worker repeats the calls of a whole batch, which pays from so many targets × rows × terms on.
WORKER_WORK = 2**25
_this_thread = threading.local()


class cached(cached_property[Found]):
    """For objects that workers use. Python 3.11 would compute a property for one object at a time."""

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
    """`work` on each of the `parts`, with torch's threads shared out among them.

    A chain of small operations gains little from sharing out each one.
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
    _this_thread.is_worker = True
    torch.get_num_threads()  # torch sets a thread up on first use, which would undo the limit.
    _open_mp().limit(limits=threads)


@cache
def _open_mp() -> ThreadpoolController:
    """The runtimes whose limit holds for one thread alone. `torch.set_num_threads` would change all."""
    return ThreadpoolController().select(prefix=["libgomp", "libiomp", "libomp"])


def on_threads(work: Callable[[slice], None], count: int, work_each: int) -> None:
    """Compiled `work` on spans that cover `count` problems."""
    threads = torch.get_num_threads()
    total = count * work_each
    to_share = min(total // PART_WORK, PARTS_PER_THREAD * threads) if threads > 1 else 1
    n_parts = min(count, max(to_share, total // LONGEST_PART))
    if n_parts < 2:
        work(slice(None))
        return
    spans = iter(_even_spans(count, n_parts))

    def take_spans() -> None:
        try:
            for span in spans:
                work(span)
        finally:
            deque(spans, maxlen=0)  # After an error, the other threads find nothing left.

    # This thread works too: it has a core, while torch's idle threads may still be spinning on the others.
    with ThreadPoolExecutor(max(1, threads - 1)) as pool:
        helpers = [pool.submit(take_spans) for _ in range(min(threads, n_parts) - 1)]
        take_spans()
    for helper in helpers:
        helper.result()


def on_threads_after_trial(work: Callable[[slice], None], count: int) -> None:
    """`on_threads` for problems whose work shows only when a few have been timed."""
    tried = -(-count // TRIED_ONE_IN)
    start = time.perf_counter()
    work(slice(tried))
    seconds = time.perf_counter() - start

    def on_the_rest(span: slice) -> None:
        rest = range(tried, count)[span]
        work(slice(rest.start, rest.stop))

    if count > tried:
        on_threads(on_the_rest, count - tried, int(seconds * WORK_PER_SECOND / tried))
