"""The layers that all networks are built from. Arrays are (n, height, width, channels).

Weights are float32, and each layer computes in the dtype of its input.
"""

import math
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

_DIMENSION_NUMBERS = "NHWC", "HWIO", "NHWC"
_MAX_PAIRED_CHANNELS = 16  # up to this width, XLA's CPU convolution is faster on column pairs


def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Correlate with a (size, size, inputs, outputs) kernel, keeping the height and width."""
    kernel = kernel.astype(x.dtype)
    if kernel.shape[0] == 1:
        return x @ kernel[0, 0]
    if kernel.shape[3] == 1:
        return _convolve_to_one_channel(x, kernel)
    if len(kernel) % 2 == 0:
        return _apply_kernel(x, kernel)
    return _convolve_with_custom_vjp(x, kernel)


def _apply_kernel(x: jax.Array, kernel: jax.Array) -> jax.Array:
    if max(kernel.shape[2:]) <= _MAX_PAIRED_CHANNELS and x.shape[2] % 2 == 0:
        return _convolve_column_pairs(x, kernel)
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=_DIMENSION_NUMBERS
    )


def _compute_convolution_vjp(
    inputs: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Differentiate with the only axis order that XLA runs quickly inside a loop on a CPU."""
    x, kernel = inputs
    kernel_gradient = jax.lax.conv_general_dilated(
        x.swapaxes(0, 3),
        cotangent.transpose(1, 2, 0, 3),
        window_strides=(1, 1),
        padding=[(len(kernel) // 2,) * 2] * 2,
        dimension_numbers=_DIMENSION_NUMBERS,
    )
    input_gradient = _apply_kernel(cotangent, kernel[::-1, ::-1].swapaxes(2, 3))
    return input_gradient, kernel_gradient.transpose(1, 2, 0, 3)


_convolve_with_custom_vjp = jax.custom_vjp(_apply_kernel)
_convolve_with_custom_vjp.defvjp(
    lambda *inputs: (_apply_kernel(*inputs), inputs), _compute_convolution_vjp
)


def _convolve_column_pairs(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Compute two adjacent columns at once, as twice the channels with a stride of 2."""
    shifted = [jnp.pad(kernel, [(0, 0), padding, (0, 0), (0, 0)]) for padding in ((0, 1), (1, 0))]
    pairs = jax.lax.conv_general_dilated(
        x,
        jnp.concatenate(shifted, axis=-1),
        window_strides=(1, 2),
        padding=[((len(kernel) - 1) // 2, len(kernel) // 2)] * 2,
        dimension_numbers=_DIMENSION_NUMBERS,
    )
    return pairs.reshape(*x.shape[:3], -1)


def _convolve_to_one_channel(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Compute it as a 3x3 convolution after `space_to_depth`, which fills the SIMD lanes."""
    _, height, width, _ = x.shape
    radius = len(kernel) // 2
    size = radius + 1
    # Along one axis, the tap that links a source pixel of a neighboring cell to a target pixel.
    cell, source, target, tap = np.indices((3, size, size, len(kernel)))
    links = jnp.asarray((cell - 1) * size + source - target == tap - radius, kernel.dtype)
    cell_kernel = jnp.einsum("aipu,bjqv,uvc->abijcpq", links, links, kernel[..., 0])
    x = space_to_depth(jnp.pad(x, [(0, 0), (0, -height % size), (0, -width % size), (0, 0)]), size)
    x = convolve(x, cell_kernel.reshape(3, 3, -1, size**2))
    return depth_to_space(x, size)[:, :height, :width]


def split_cells(x: jax.Array, size: int) -> jax.Array:
    """Reshape (n, H, W, C) to (n, H / size, size, W / size, size, C)."""
    n, height, width, channels = x.shape
    return x.reshape(n, height // size, size, width // size, size, channels)


@jax.custom_jvp
def max_pool(x: jax.Array) -> jax.Array:
    """Take the maximum of each 2x2 pixels, elementwise: on a CPU a reduction is 6 times slower."""
    cells = split_cells(x, 2)
    return reduce(jnp.maximum, [cells[:, :, row, :, column] for row, column in np.ndindex(2, 2)])


@max_pool.defjvp
def _compute_max_pool_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Differentiate the reduction, whose transpose is one pass where the slices need four."""
    return jax.jvp(lambda x: split_cells(x, 2).max(axis=(2, 4)), primals, tangents)


def space_to_depth(x: jax.Array, size: int) -> jax.Array:
    """Move each `size` x `size` pixels into the channels of one."""
    n, height, width, channels = x.shape
    # With a cell's columns and channels on one axis, XLA copies whole runs.
    x = x.reshape(n, height // size, size, width // size, size * channels)
    return jnp.concatenate(jnp.unstack(x, axis=2), axis=-1)


def depth_to_space(x: jax.Array, size: int) -> jax.Array:
    """Invert `space_to_depth`."""
    n, height, width, _ = x.shape
    x = x.reshape(n, height, width, size, -1).swapaxes(2, 3)
    return x.reshape(n, height * size, width * size, -1)


def add_bias(x: jax.Array, bias: jax.Array) -> jax.Array:
    """Add one number to each channel."""
    return x + jax.lax.broadcast_to_rank(bias.astype(x.dtype), x.ndim)


def draw_weights(shape: tuple[int, ...], variance: float, rngs: nnx.Rngs) -> nnx.Param:
    """Draw normal weights, with NumPy unless traced, since JAX would compile for every shape."""
    key = rngs.params()
    if isinstance(key, jax.core.Tracer):
        return nnx.Param(math.sqrt(variance) * jax.random.normal(key, shape, jnp.float32))
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    weights = rng.normal(0, math.sqrt(variance), shape).astype(np.float32)
    return nnx.Param(jax.device_put(weights))


class Conv(nnx.Module):
    """A convolution with a bias.

    Parameters
    ----------
    inputs, outputs : int
        The numbers of channels.
    size : int
        The kernel's side.
    gain : float
        Scales the variance of the initial weights.
    rngs : flax.nnx.Rngs
        The source of the initial weights.

    Examples
    --------
    >>> Conv(3, 4, rngs=nnx.Rngs(0))(jnp.ones((1, 8, 8, 3))).shape
    (1, 8, 8, 4)
    """

    def __init__(
        self, inputs: int, outputs: int, size: int = 1, *, gain: float = 1.0, rngs: nnx.Rngs
    ) -> None:
        self.kernel = draw_weights((size, size, inputs, outputs), gain / (size**2 * inputs), rngs)
        self.bias = nnx.Param(jax.device_put(np.zeros(outputs, np.float32)))

    def __call__(self, x: jax.Array) -> jax.Array:
        return add_bias(convolve(x, self.kernel[...]), self.bias[...])


class ConvBlock(nnx.Module):
    """The paper's convolution block: convolution, batch normalization and ReLU.

    Parameters
    ----------
    inputs, outputs : int
        The numbers of channels.
    size : int
        The kernel's side.
    rngs : flax.nnx.Rngs
        The source of the initial weights.

    Examples
    --------
    >>> ConvBlock(3, 4, rngs=nnx.Rngs(0))(jnp.ones((1, 8, 8, 3))).shape
    (1, 8, 8, 4)
    """

    #: Whether training uses the stored statistics. As an array, it needs no recompilation.
    frozen: ArrayLike = False

    def __init__(self, inputs: int, outputs: int, size: int = 3, *, rngs: nnx.Rngs) -> None:
        self.kernel = draw_weights((size, size, inputs, outputs), 2 / (size**2 * inputs), rngs)
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        norm = self.norm
        assert norm.scale is not None and norm.bias is not None
        if not norm.use_running_average:
            y = convolve(x, self.kernel[...]).astype(jnp.float32)
            mean, variance = self._update_statistics(y)
            gain = norm.scale[...] * jax.lax.rsqrt(variance + norm.epsilon)
            y = add_bias(y * gain[None, None, None], norm.bias[...] - gain * mean)
            return nnx.relu(y).astype(x.dtype)
        # Batch norm folding: with fixed statistics, the gain moves into the kernel.
        gain = norm.scale[...] * jax.lax.rsqrt(norm.var[...] + norm.epsilon)
        x = convolve(x, self.kernel[...] * gain[None, None, None])
        return nnx.relu(add_bias(x, norm.bias[...] - gain * norm.mean[...]))

    def _update_statistics(self, y: jax.Array) -> list[jax.Array]:
        """Return the mean and variance to normalize `y` with, and update the running averages."""
        mean = y.mean(axis=(0, 1, 2))
        variance = jnp.maximum(jnp.square(y).mean(axis=(0, 1, 2)) - mean**2, 0)
        momentum = self.norm.momentum
        statistics = []
        for running, batch_value in (self.norm.mean, mean), (self.norm.var, variance):
            value = jnp.where(self.frozen, running[...], batch_value)
            running[...] = jax.lax.stop_gradient(momentum * running[...] + (1 - momentum) * value)
            statistics.append(value)
        return statistics


class Upsample(nnx.Module):
    """A transposed convolution whose stride is its size, computed as one matrix product.

    Parameters
    ----------
    inputs, outputs : int
        The numbers of channels.
    size : int
        The factor by which the height and width grow.
    gain : float
        Scales the variance of the initial weights.
    rngs : flax.nnx.Rngs
        The source of the initial weights.

    Examples
    --------
    >>> Upsample(3, 4, rngs=nnx.Rngs(0))(jnp.ones((1, 8, 8, 3))).shape
    (1, 16, 16, 4)
    """

    def __init__(
        self, inputs: int, outputs: int, size: int = 2, *, gain: float = 1.0, rngs: nnx.Rngs
    ) -> None:
        # Every position starts with the same weights, which avoids checkerboard artifacts.
        shared = draw_weights((inputs, outputs), gain / inputs, rngs)[...]
        self.kernel = nnx.Param(jnp.broadcast_to(shared, (size, size, inputs, outputs)))
        self.bias = nnx.Param(jax.device_put(np.zeros(outputs, np.float32)))

    def __call__(self, x: jax.Array) -> jax.Array:
        size, _, inputs, _ = self.kernel.shape
        matrix = self.kernel[...].transpose(2, 0, 1, 3).reshape(1, 1, inputs, -1)
        return depth_to_space(
            add_bias(convolve(x, matrix), jnp.tile(self.bias[...], size**2)), size
        )
