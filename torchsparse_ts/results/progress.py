"""A bar for work that takes long."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")
SILENT_SECONDS = 3.0


def in_turn(items: Sequence[Item], title: str) -> Iterable[Item]:
    """The `items`, with a bar on a terminal or in a notebook once they have taken some seconds."""
    return tqdm(items, desc=title, delay=SILENT_SECONDS, leave=False, disable=None)
