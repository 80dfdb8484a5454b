"""Warnings that point at the user's own line."""

import traceback
import warnings
from pathlib import Path

PACKAGE = Path(__file__).parents[1]


class NonStationaryWarning(UserWarning):
    """The fitted model's feedback does not die out."""


def warn(message: str, category: type[Warning]) -> None:
    files = (Path(frame.filename) for frame in reversed(traceback.extract_stack()))
    level = next((level for level, file in enumerate(files, 1) if PACKAGE not in file.parents), 1)
    warnings.warn(message, category, stacklevel=level)
