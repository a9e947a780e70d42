"""Device-dependent policies: batch size, concurrency, sharding, precision and memory errors."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from coalscope._utils.parallel import get_thread_count

_MAX_BATCH_PIXELS = 2**22  # in one call on an accelerator; small enough that batches overlap
_MAX_BATCH_TILES = 32  # bounds the compilation time of the blending, which is unrolled
_BYTES_PER_PIXEL = 8192  # of device memory: the activations of the largest network, in all threads
_THREADS_PER_ACCELERATOR = 4  # so that copies to the device overlap the computation
_CONCURRENT_IMAGES = 8  # files in progress at once on an accelerator, where file I/O dominates


def get_tile_batch_size(tile_shape: tuple[int, int]) -> int:
    """Return the number of tiles in one call: one on a CPU, as many as fit on an accelerator."""
    if jax.default_backend() == "cpu":
        return 1  # XLA keeps cores busier with a tile each than with one batch between them
    pixel_count = min(_MAX_BATCH_PIXELS, _get_memory_limit() // _BYTES_PER_PIXEL)
    return int(np.clip(pixel_count // math.prod(tile_shape), 1, _MAX_BATCH_TILES))


@cache
def _get_memory_limit() -> int:
    statistics = jax.local_devices()[0].memory_stats() or {}
    return statistics.get("bytes_limit", _MAX_BATCH_PIXELS * _BYTES_PER_PIXEL)


def get_inference_thread_count(n_jobs: int | None) -> int:
    """Return the number of batches that are in progress at once."""
    thread_count = get_thread_count(n_jobs)
    if jax.default_backend() == "cpu":
        return thread_count
    return min(thread_count, _THREADS_PER_ACCELERATOR * jax.local_device_count())


def get_image_concurrency() -> int:
    """Return the number of files to label at once. On a CPU, one file occupies every core."""
    return 1 if jax.default_backend() == "cpu" else min(_CONCURRENT_IMAGES, get_thread_count(None))


def get_shardings(batch_size: int, axis: int = 0) -> tuple[NamedSharding, NamedSharding]:
    """Return a replicated and a split sharding, over the most devices that divide `batch_size`."""
    devices = jax.local_devices()
    count = max(count for count in range(1, len(devices) + 1) if batch_size % count == 0)
    mesh = Mesh(np.array(devices[:count]), ("batch",))
    split = PartitionSpec(*[None] * axis, "batch")
    return NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, split)


def supports_bfloat16(device: jax.Device) -> bool:
    """Return whether `device` has bfloat16 in hardware, as NVIDIA's do from capability 8."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return device.platform == "tpu" or (major.isdigit() and int(major) >= 8)


def get_fast_compile_options() -> dict[str, bool | int]:
    """Return XLA options that halve the compilation time of a training step on a CPU."""
    if jax.default_backend() != "cpu":
        return {}
    return {"xla_backend_optimization_level": 1}


@contextmanager
def translate_memory_errors(advice: str) -> Iterator[None]:
    """Convert a device's out-of-memory error to a MemoryError that ends with `advice`."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise MemoryError(f"The device ran out of memory. {advice}") from error
