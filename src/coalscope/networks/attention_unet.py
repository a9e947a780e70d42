"""Attention U-Net (Oktay et al., 2018)."""

import jax
import jax.numpy as jnp
from flax import nnx

from coalscope.networks.layers import Conv, ConvBlock
from coalscope.networks.unet import UNet


class AttentionGate(nnx.Module):
    """Additive attention: the upsampled features gate each position of a skip connection.

    Parameters
    ----------
    channels : int
        The number of channels of the skip connection.
    rngs : flax.nnx.Rngs
        The source of the initial weights.

    Examples
    --------
    >>> skip = rising = jnp.ones((1, 8, 8, 4))
    >>> AttentionGate(4, rngs=nnx.Rngs(0))(skip, rising).shape
    (1, 8, 8, 4)
    """

    def __init__(self, channels: int, *, rngs: nnx.Rngs) -> None:
        hidden = max(1, channels // 2)
        self.compare = ConvBlock(2 * channels, hidden, size=1, rngs=rngs)
        self.score = Conv(hidden, 1, rngs=rngs)

    def __call__(self, skip: jax.Array, rising: jax.Array) -> jax.Array:
        return skip * nnx.sigmoid(self.score(self.compare(jnp.concatenate([skip, rising], -1))))


class AttentionUNet(UNet):
    """`UNet` with an attention gate on every skip connection.

    Parameters
    ----------
    channels, outputs, widths, rngs
        As for `UNet`.

    References
    ----------
    Oktay and others, "Attention U-Net: learning where to look for the pancreas", MIDL (2018).

    Examples
    --------
    >>> network = AttentionUNet(3, 4, widths=(4, 8), rngs=nnx.Rngs(0))
    >>> network.eval()
    >>> jax.eval_shape(network, jnp.ones((8, 8, 3))).shape
    (8, 8, 4)
    """

    def build_decoder(self, rngs: nnx.Rngs) -> None:
        super().build_decoder(rngs)
        self.gates = nnx.List([AttentionGate(width, rngs=rngs) for width in self.widths[:-1]])

    def join(self, level: int, skip: jax.Array, rising: jax.Array) -> jax.Array:
        return super().join(level, self.gates[level](skip, rising), rising)
