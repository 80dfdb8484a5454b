"""How inner loops are compiled: on first use, and once for each installation.

This is the one file that uses private names of numba, which is why pyproject.toml bounds its version.
"""

import logging
import re
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, TypeVar

import numba
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.event import Event, Listener, install_listener

PACKAGE = Path(__file__).parents[1]
OWN_IMPORT = re.compile(rf"^from {PACKAGE.name}\.([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)
Function = TypeVar("Function", bound=Callable[..., Any])

# Most allocate nothing, so they run without reference counts, over which threads would contend.
OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc"}, "_nrt": False}
_one_at_a_time = threading.Lock()


def compiled(function: Function) -> Function:
    """A function for other compiled ones to call."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)(function)


def inlined(function: Function) -> Function:
    """A thin layer over large compiled functions, which numba would otherwise optimise once more."""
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
    """The `dispatcher`, compiled for this one signature and for no other layout of its arrays."""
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


class _OutsideThePackage(CompileResultCacheImpl):
    # pip would leave a cache behind, whose folders then shadow a later editable install.
    _locator_classes = tuple(
        locator for locator in CompileResultCacheImpl._locator_classes if "InTree" not in locator.__name__
    )


class CodeCache(FunctionCache):
    """numba's cache, in `NUMBA_CACHE_DIR` or else in the user's cache folder."""

    _impl_class = _OutsideThePackage

    def load_overload(self, *key: Any) -> Any:
        """The cached code, or None if it must be compiled. A crash can leave a file empty or cut short."""
        try:
            return super().load_overload(*key)
        except Exception:  # Unpickling can fail in any way.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *code: Any) -> None:
        with suppress(OSError, EOFError, UnpicklingError):  # A full or read-only cache only costs time.
            super().save_overload(*code)


def checksum(source: Path) -> int:
    """The checksum of a file and of all that it imports from the package, whose constants it may hold."""
    reached = set()
    waiting = {source}
    while waiting:
        reached |= waiting
        waiting = {imported for path in waiting for imported in _imports(path)} - reached
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(reached)))


@cache
def _imports(source: Path) -> list[Path]:
    paths = []
    for module, names in OWN_IMPORT.findall(source.read_text(encoding="utf-8")):
        place = PACKAGE.joinpath(*module.split("."))
        paths += [place.with_suffix(".py"), *(place / f"{name}.py" for name in re.findall(r"\w+", names))]
    return [path for path in paths if path.is_file()]
