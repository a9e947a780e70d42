"""Running a JAX function of one image on many: few compilations, and batches on an accelerator."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import batched
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from coalscope._utils.errors import CoalscopeError
from coalscope._utils.parallel import DEFAULT_BATCH_SIZE
from coalscope.mfdfa.cells import Cells, compute_sliding_sum
from coalscope.tiling import round_up

type Size = tuple[int, int]

_ACCELERATOR_BATCH_SIZE = 256  # images
_MAX_BATCH_PIXELS = 2**24  # about 4 GiB of working memory on an accelerator
_CPU_COMPILER_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # Each core has an image of its own, so a table is best used while it is still in cache.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


def get_batch_size() -> int:
    """Return how many images to describe together. Only an accelerator gains by many."""
    return DEFAULT_BATCH_SIZE if jax.default_backend() == "cpu" else _ACCELERATOR_BATCH_SIZE


def map_images(
    kernel: Callable, images: Sequence[np.ndarray], *shared: object, **static: object
) -> Any:
    """Stack ``kernel(image, *shared, **static)`` over `images`, in NumPy, with 64 bits enabled."""
    run_batch = compile_batched_kernel(kernel, jax.default_backend() != "cpu", **static)
    # Each batch size costs a compilation, so there are only two.
    batch_size = DEFAULT_BATCH_SIZE if len(images) <= DEFAULT_BATCH_SIZE else get_batch_size()
    batch_size = min(batch_size, max(_MAX_BATCH_PIXELS // images[0].size, 1))
    results = []
    with jax.enable_x64(True):  # every batch is dispatched before any result is awaited
        for batch in batched(images, batch_size, strict=False):
            padding = batch[:1] * (batch_size - len(batch))
            results.append(run_batch(np.stack(batch + padding), len(batch), *shared))
    return jax.tree.map(lambda *tables: np.concatenate(tables)[: len(images)], *results)


@cache
def compile_batched_kernel(
    kernel: Callable, vectorize: bool, **static: object
) -> jax.stages.Wrapped:
    """Compile ``f(images, count, *shared)``, which applies a kernel to the first `count` images.

    An accelerator takes them all at once. A CPU takes them in turn, so that each stays in cache.
    """

    def run_batch(images: Array, count: int, *shared: object) -> object:
        def apply_kernel(image: Array) -> object:
            return kernel(image, *shared, **static)

        def store_result(k: int, tables: object) -> object:
            return jax.tree.map(
                lambda table, row: table.at[k].set(row), tables, apply_kernel(images[k])
            )

        if vectorize:
            return jax.vmap(apply_kernel)(images)
        shapes = jax.eval_shape(apply_kernel, images[0])
        empty = jax.tree.map(lambda row: jnp.zeros((len(images), *row.shape), row.dtype), shapes)
        return lax.fori_loop(0, count, store_result, empty)

    return jax.jit(run_batch, compiler_options=_CPU_COMPILER_OPTIONS)


def map_padded_images(
    kernel: Callable,
    images: Sequence[np.ndarray],
    cells: Cells | None,
    usual_size: Size | None,
    margin: int = 0,
    **static: object,
) -> np.ndarray:
    """Apply ``kernel(image, mask, cells)`` to images of one size, padded to one of a few sizes.

    At least `margin` pixels are added, by reflection, and the mask leaves them out.
    """
    height, width = size = images[0].shape[:2]
    if size == usual_size and not cells:
        return map_images(kernel, images, None, cells=None, **static)
    canvas = get_canvas_size((height + margin, width + margin), cells.side if cells else 1)
    margins = [(0, canvas[0] - height), (0, canvas[1] - width), (0, 0)]
    padded = [np.pad(image, margins[: image.ndim], "reflect") for image in images]
    mask = np.pad(np.ones(size, bool), margins[:2])
    features = map_images(kernel, padded, mask, cells=cells, **static)
    if not cells:
        return features
    rows, columns = (side // cells.side - cells.reach + 1 for side in size)
    return features[:, :rows, :columns]


def get_canvas_size(size: Size, multiple: int = 1) -> Size:
    """Round a size up to one of a few, since each new one costs a compilation."""
    height, width = (round_up(round_up(n, 128 if n <= 1024 else 512), multiple) for n in size)
    return height, width


def sum_windows(values: Array, mask: Array | None, cells: Cells | None) -> Array:
    """Sum the values where the mask is true: over the image, or over each window of a map."""
    values = values if mask is None else values * mask.astype(values.dtype)
    if cells is None:
        return values.sum()
    rows, columns = (length // cells.side for length in values.shape)
    cropped = values[: rows * cells.side, : columns * cells.side]
    strips = cropped.reshape(rows, cells.side, -1).sum(axis=1)
    return compute_sliding_sum(strips.reshape(rows, columns, -1).sum(axis=2), cells.reach)


def scale_to_unit(image: Array, mask: Array | None) -> Array:
    """Return a grey image as float32, with an integer type's largest value as 1."""
    if image.ndim != 2 or (mask is not None and mask.shape != image.shape):
        raise CoalscopeError(
            f"image must be one gray image of shape (H, W), not {image.shape}, and mask must have "
            "that shape or be None. Use jax.vmap for several images."
        )
    is_integer = jnp.issubdtype(image.dtype, jnp.integer)
    return image.astype("float32") / (jnp.iinfo(image.dtype).max if is_integer else 1)
