"""How inner loops are compiled, on first use and once for each installation, and spread over threads."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numba
import torch
from numba.core.event import Event, Listener, install_listener

from torchsparse_ts.linalg.code_cache import CodeCache, checksum

Function = TypeVar("Function", bound=Callable[..., Any])

# They allocate nothing, so they run without reference counts, over which threads would contend.
OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc"}, "_nrt": False}
# A part of a batch is worth a thread from this many multiplications on. Several to a thread even out.
PART_WORK, PARTS_PER_THREAD = 2**22, 10
# Compiled code hears no Ctrl-C, so a part ends after about a quarter of a second.
WORK_PER_SECOND = 2 * 10**10
LONGEST_PART = WORK_PER_SECOND // 4
TRIED_ONE_IN = 64
_one_at_a_time = threading.Lock()


def compiled(function: Function) -> Function:
    """A function for other compiled ones to call."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)(function)


def inlined(function: Function) -> Function:
    """`compiled` for a thin layer over large functions, which numba would otherwise optimise once more."""
    return numba.njit(inline="always", **OPTIONS)(function)


def entry_point(function: Function, counts_references: bool = False) -> Function:
    """A function for Python to call through `ready`. It is cached, with all that it calls."""
    # numba notices changes to this function's file alone, so the name carries a checksum of its imports.
    function.__qualname__ += f"_{checksum(Path(function.__code__.co_filename)):x}"
    dispatcher = numba.njit(no_cfunc_wrapper=True, **OPTIONS | {"_nrt": counts_references})(function)
    try:
        dispatcher._cache = CodeCache(function)
    except RuntimeError:
        _Notice.outlook = "No cache folder is writable; set NUMBA_CACHE_DIR to compile only once."
    return dispatcher


def allocating_entry_point(function: Function) -> Function:
    """An `entry_point` that may hold objects, such as a generator of random numbers."""
    return entry_point(function, counts_references=True)


def ready(dispatcher: Any, signature: str) -> Any:
    """`dispatcher` for this one signature, so that no other layout of its arrays is compiled."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("torchsparse_ts runs compiled code, which NUMBA_DISABLE_JIT forbids. Unset it.")
    with _one_at_a_time:
        if not dispatcher.signatures:
            with install_listener("numba:compile", _Notice(dispatcher)):
                dispatcher.compile(signature)
            dispatcher.disable_compile()
    return dispatcher


def on_threads(work: Callable[[slice], None], count: int, work_each: int) -> None:
    """`work` on spans that cover `count` problems, on as many threads as torch has."""
    threads = torch.get_num_threads()
    total = count * work_each
    to_share = min(total // PART_WORK, PARTS_PER_THREAD * threads) if threads > 1 else 1
    n_parts = min(count, max(to_share, total // LONGEST_PART))
    if n_parts < 2:
        work(slice(None))
        return
    spans = iter([slice(count * part // n_parts, count * (part + 1) // n_parts) for part in range(n_parts)])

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


class _Notice(Listener):
    """Explains the wait. numba reports no compilation when it finds the cached code."""

    outlook = "Later runs will not wait."
    given = False

    def __init__(self, dispatcher: Any) -> None:
        self.dispatcher = dispatcher

    def on_start(self, event: Event) -> None:
        if event.data["dispatcher"] is self.dispatcher and not _Notice.given:
            _Notice.given = True
            logging.getLogger("torchsparse_ts").warning(
                "torchsparse_ts is compiling its solver, which takes some seconds. %s", self.outlook
            )

    def on_end(self, event: Event) -> None:
        pass
