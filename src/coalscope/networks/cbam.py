"""The convolutional block attention module (Woo et al., 2018)."""

import jax
import jax.numpy as jnp
from flax import nnx

from coalscope.networks.layers import Conv, split_cells

_REDUCTION_RATIO = 8  # channels for each hidden unit of the channel attention
_POOLING_WINDOWS = (5, 1), (1, 5)  # cells; a separable 5x5 neighborhood


class CBAM(nnx.Module):
    """The convolutional block attention module: channel attention, then spatial attention.

    With `mlp` a small network that both poolings share::

        x = x * sigmoid(mlp(mean over pixels) + mlp(max over pixels))
        x = x * sigmoid(conv7x7(mean over channels, max over channels))

    Parameters
    ----------
    channels : int
        The number of channels of the input and the output.
    cell : int, optional
        By default the channel weights come from pooling the whole input, as in the paper, so
        they change with its size. With `cell`, each square of that many pixels a side has weights
        of its own, pooled over the 5x5 squares around it.
    rngs : flax.nnx.Rngs
        The source of the initial weights.

    References
    ----------
    Woo, Park, Lee and Kweon, "CBAM: convolutional block attention module", ECCV (2018).

    Examples
    --------
    >>> CBAM(4, rngs=nnx.Rngs(0))(jnp.ones((1, 8, 8, 4))).shape
    (1, 8, 8, 4)
    """

    def __init__(self, channels: int, cell: int | None = None, *, rngs: nnx.Rngs) -> None:
        hidden = max(4, channels // _REDUCTION_RATIO)
        self.cell = cell
        self.squeeze = Conv(channels, hidden, rngs=rngs)
        self.excite = Conv(hidden, channels, gain=0.01, rngs=rngs)
        self.spatial = Conv(2, 1, size=7, gain=0.01, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.cell is None:
            x = self._apply_global_attention(x)
        else:
            x = self._apply_local_attention(x, self.cell)
        summary = jnp.stack([x.mean(axis=-1), x.max(axis=-1)], axis=-1)
        return x * nnx.sigmoid(self.spatial(summary))

    def _apply_global_attention(self, x: jax.Array) -> jax.Array:
        mean = x.mean(axis=(1, 2), keepdims=True)
        maximum = x.max(axis=(1, 2), keepdims=True)
        return x * self._compute_channel_weights(mean, maximum)

    def _apply_local_attention(self, x: jax.Array, cell: int) -> jax.Array:
        cells = split_cells(x, cell)
        mean = cells.mean(axis=(2, 4))
        maximum = cells.max(axis=(2, 4))
        for window in _POOLING_WINDOWS:
            mean = nnx.avg_pool(mean, window, padding="SAME", count_include_pad=False)
            maximum = nnx.max_pool(maximum, window, padding="SAME")
        weights = self._compute_channel_weights(mean, maximum).astype(x.dtype)
        return (cells * weights[:, :, None, :, None]).reshape(x.shape)

    def _compute_channel_weights(self, mean: jax.Array, maximum: jax.Array) -> jax.Array:
        return nnx.sigmoid(self.excite(nnx.relu(self.squeeze(jnp.stack([mean, maximum])))).sum(0))
