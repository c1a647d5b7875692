"""Computes the next items on threads while the caller processes the current one."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

_MAX_DEFAULT_THREADS = 16  # each thread may hold a whole image in memory


def get_cpu_count() -> int:
    """Return the cores that this process may use, which under SLURM are fewer than the node's."""
    return os.process_cpu_count() or 1


def prefetch_map[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int | None = None,
    buffer_size: int = 0,
) -> Iterator[Result]:
    """An ordered `map` that holds at most `max(thread_count, buffer_size)` pending results."""
    thread_count = thread_count or min(get_cpu_count(), _MAX_DEFAULT_THREADS)
    pool = ThreadPoolExecutor(thread_count)
    try:
        yield from pool.map(function, items, buffersize=max(thread_count, buffer_size))
    finally:
        pool.shutdown(cancel_futures=True)
