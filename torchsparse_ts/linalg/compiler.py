"""How inner loops are compiled: on first use, once for each installation."""

import logging
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numba
from numba.core.event import Event, Listener, install_listener

Function = TypeVar("Function", bound=Callable[..., Any])

# They allocate nothing, so they run without reference counts, over which threads would contend.
OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc"}, "_nrt": False}
_one_at_a_time = threading.Lock()


def compiled(function: Function) -> Function:
    """Only a public function can be called from Python, and is cached with all that it calls."""
    inner = function.__name__.startswith("_")
    dispatcher = numba.njit(no_cpython_wrapper=inner, no_cfunc_wrapper=True, **OPTIONS)(function)
    if not inner:
        try:
            dispatcher.enable_caching()
        except RuntimeError:
            _Notice.outlook = "No cache folder is writable; set NUMBA_CACHE_DIR to compile only once."
    return dispatcher


def ready(dispatcher: Any, signature: str) -> Any:
    """`dispatcher` for this one signature, so that no other layout of its arrays is compiled."""
    with _one_at_a_time:
        if not dispatcher.signatures:
            with install_listener("numba:compile", _Notice(dispatcher)):
                dispatcher.compile(signature)
            dispatcher.disable_compile()
    return dispatcher


class _Notice(Listener):
    """Explains the wait. numba reports no compilation when it finds the cached code."""

    outlook, given = "Later runs will not wait.", False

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
