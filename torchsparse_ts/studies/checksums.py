"""Checksums that show whether a study has changed since its chunks were written."""

import hashlib
import inspect
import site
import sys
import sysconfig
import uuid
from collections.abc import Callable
from pathlib import Path
from pickle import PicklingError
from types import ModuleType
from typing import Any

import cloudpickle

INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def of_pickle(study: Callable[..., Any]) -> str:
    """A checksum of a lambda, a closure or a script's function; of an imported one, only of its name."""
    try:
        return hashlib.sha256(cloudpickle.dumps(study)).hexdigest()
    except (TypeError, RuntimeError, PicklingError):
        return uuid.uuid4().hex


def of_sources(study: Callable[..., Any]) -> str:
    """A checksum of the study's module, and of the user's own modules that it imports, directly or not."""
    sources: dict[str, bytes] = {}
    waiting = [own] if (own := inspect.getmodule(study)) else []
    while waiting:
        module = waiting.pop()
        if module.__name__ in sources:
            continue
        file = Path(getattr(module, "__file__", None) or "")
        # The pickle holds what the study uses of the running script, whose other lines may change freely.
        has_source = file.is_file() and module.__name__ != "__main__"
        sources[module.__name__] = file.read_bytes() if has_source else b""
        waiting += filter(_is_users, map(_module_of, vars(module).values()))
    return hashlib.sha256(b"".join(sources[name] for name in sorted(sources))).hexdigest()


def _module_of(value: object) -> Any:
    if isinstance(value, ModuleType):
        return value
    owner = value if inspect.isfunction(value) or inspect.isclass(value) else type(value)
    return sys.modules.get(owner.__module__)


def _is_users(module: ModuleType | None) -> bool:
    file = getattr(module, "__file__", None)
    return isinstance(file, str) and not file.startswith(INSTALLED)
