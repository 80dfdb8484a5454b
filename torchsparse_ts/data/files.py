"""Writing a file whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO


def write_whole(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Call `write` on a file that appears at `path` complete or not at all, even if the process is killed.

    As with `open`, a link is followed, and a file that is replaced keeps its permissions.
    """
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"{path} cannot be written: it exists, and is not a regular file.")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.filename is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if partial.exists():
            partial.unlink()
