"""How many threads and how much memory we may use, and handing work to an Executor."""

import os
import resource
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from fastpg.errors import TooLargeError

T = TypeVar("T")


def cpu_count() -> int:
    """The processors that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@cache
def _installed_memory() -> int:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # a container's limit, if there is one
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def memory_limit() -> int:
    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    return _installed_memory() if cap < 0 else min(cap, _installed_memory())


def _memory_left() -> int:
    """A cap on addresses counts all that is mapped, and the machine only what is resident."""
    mapped = resident = 0
    with suppress(OSError):
        pages = Path("/proc/self/statm").read_text().split()
        mapped, resident = (int(count) * resource.getpagesize() for count in pages[:2])
    cap, left = resource.getrlimit(resource.RLIMIT_AS)[0], _installed_memory() - resident
    return max(left if cap < 0 else min(cap - mapped, left), 0)


def require_memory(size: float, what: str, remedy: str = "") -> None:
    """Refuse a request for `size` bytes that could not be met."""
    if size > 2**24 and size > 0.8 * (left := _memory_left()):
        raise TooLargeError(
            f"{what} would need {size / 1e9:,.1f} GB of memory, and this process may use "
            f"{memory_limit() / 1e9:,.1f} GB, of which {left / 1e9:,.1f} GB is left. "
            f"{remedy}".strip()
        )


def shares(count: int, steps: float) -> list[tuple[int, int]]:
    """Cut `count` items into ranges: four, or up to 64 that are each worth about a second."""
    parts = min(count, max(4, min(64, int(steps / 3e8))))
    return list(pairwise(count * i // parts for i in range(parts + 1)))


def in_order(
    executor: Executor, function: Callable[..., T], tasks: Sequence[Sequence[Any]]
) -> list[T]:
    futures = [executor.submit(function, *task) for task in tasks]
    try:
        return [future.result() for future in futures]
    finally:  # after an error or Ctrl-C, start no more
        for future in futures:
            future.cancel()
