"""How inner loops are compiled: on first use, and once for each installation."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core.event import Event, Listener, install_listener

from torchsparse_ts.linalg.code_cache import CodeCache, checksum

Function = TypeVar("Function", bound=Callable[..., Any])

# They allocate nothing, so they run without reference counts, over which threads would contend.
OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc"}, "_nrt": False}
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
        if not dispatcher.overloads:
            with install_listener("numba:compile", _Notice(dispatcher)):
                dispatcher.compile(signature)
            dispatcher.disable_compile()
    return dispatcher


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
