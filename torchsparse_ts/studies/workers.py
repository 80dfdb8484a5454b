"""The processes that `torchrun` started, or this one alone."""

import atexit
import os
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch.distributed as distributed

Value = TypeVar("Value")
# Workers meet only before and after all their chunks, so one may wait long for another.
PATIENCE = timedelta(weeks=1)


@cache
def _group() -> Any:
    """A gloo group, or None for the default one. Only results on the CPU are exchanged."""
    # A group that is still referred to keeps its threads while the interpreter ends, which can abort it.
    if distributed.is_initialized():
        atexit.register(_group.cache_clear)
        return distributed.new_group(backend="gloo", timeout=PATIENCE)
    distributed.init_process_group("gloo", timeout=PATIENCE)
    atexit.register(distributed.destroy_process_group)
    return None


def rank_and_count() -> tuple[int, int]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return 0, 1
    group = _group()
    return distributed.get_rank(group), distributed.get_world_size(group)


def gathered(value: Value) -> list[Value]:
    """Every worker's value, for every worker."""
    values = [value] * rank_and_count()[1]
    if len(values) > 1:
        distributed.all_gather_object(values, value, _group())
    return values
