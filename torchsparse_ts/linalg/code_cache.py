"""Where compiled code is kept, and when it is out of date."""

import re
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache

PACKAGE = Path(__file__).parents[1]
OWN_IMPORT = re.compile(rf"^from {PACKAGE.name}\.([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)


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
    """Of this file and all that it imports from the package, whose constants may be compiled in."""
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
