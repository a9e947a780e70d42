"""Thread-based parallelism. JAX, NumPy and image decoders release the GIL."""

import ctypes
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from itertools import chain, repeat

import joblib

from coalscope._utils.errors import CoalscopeError

DEFAULT_BATCH_SIZE = 8  # items in one task of `map_batches`; amortizes the dispatch to JAX
_get_core_count = cache(joblib.cpu_count)


def get_thread_count(n_jobs: int | None) -> int:
    """Return the number of threads for `n_jobs`: None and -1 are every core, -2 all but one."""
    if n_jobs == 0 or not hasattr(n_jobs or 1, "__index__"):
        raise CoalscopeError(f"n_jobs must be None or a whole number other than 0, not {n_jobs!r}.")
    if n_jobs and n_jobs > 0:
        return n_jobs
    return max(1, _get_core_count() + 1 + (n_jobs or -1))


def map_parallel[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    n_jobs: int | None = None,
    queue_size: int = 2,
) -> Generator[Result]:
    """Map lazily and in order, with at most `queue_size` pending tasks beyond one per thread.

    The threads have ended once the generator is exhausted or closed.
    """
    thread_count = get_thread_count(n_jobs)
    executor = ThreadPoolExecutor(thread_count)
    try:
        # `Executor.map` submits one more task before it waits for a result.
        yield from executor.map(function, items, buffersize=max(1, thread_count + queue_size - 1))
    finally:
        executor.shutdown(cancel_futures=True)


def prefetch_items[Item](items: Iterator[Item], queue_size: int = 2) -> Generator[Item]:
    """Advance `items` on a background thread, up to `queue_size` ahead of the consumer."""
    prefetched = map_parallel(lambda iterator: next(iterator, None), repeat(items), 1, queue_size)
    with closing(prefetched):
        while (item := next(prefetched)) is not None:
            yield item


def map_batches[Item, Result](
    function: Callable[[Sequence[Item]], Iterable[Result]],
    items: Sequence[Item],
    n_jobs: int | None = None,
    max_batch_size: int = DEFAULT_BATCH_SIZE,
) -> list[Result]:
    """Map `function` over slices of up to `max_batch_size` items, and concatenate its results."""
    batch_size = min(max_batch_size, -(-len(items) // get_thread_count(n_jobs)))
    batches = [items[start : start + batch_size] for start in range(0, len(items), batch_size)]
    if len(batches) == 1:
        return list(function(batches[0]))
    return list(chain.from_iterable(map_parallel(function, batches, n_jobs, len(batches))))


def trim_heap() -> None:
    """Return freed memory to the system. glibc retains it per thread, which adds up over a run."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
