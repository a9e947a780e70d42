"""TransUNet (Chen et al., 2021)."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from coalscope.networks.layers import Conv, ConvBlock
from coalscope.networks.unet import UNet

_LAYER_COUNT = 4  # of the transformer; the published 12 need pretraining
_HEAD_COUNT = 4  # of the self-attention


class TransformerLayer(nnx.Module):
    """Self-attention among all pixels, then a perceptron, each after a layer normalization."""

    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        attention_width = _HEAD_COUNT * max(1, width // _HEAD_COUNT)
        self.before_attention = nnx.LayerNorm(width, rngs=rngs)
        self.query_key_value = Conv(width, 3 * attention_width, rngs=rngs)
        self.merge_heads = Conv(attention_width, width, rngs=rngs)
        self.before_perceptron = nnx.LayerNorm(width, rngs=rngs)
        self.expand = Conv(width, 4 * width, rngs=rngs)
        self.contract = Conv(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        n, height, width, _ = x.shape
        tokens = self.query_key_value(self.before_attention(x).astype(x.dtype))
        query, key, value = jnp.unstack(
            tokens.reshape(n, height * width, 3, _HEAD_COUNT, -1), axis=2
        )
        attended = jax.nn.dot_product_attention(query, key, value)
        x = x + self.merge_heads(attended.reshape(n, height, width, -1))
        return x + self.contract(nnx.gelu(self.expand(self.before_perceptron(x).astype(x.dtype))))


class TransUNet(UNet):
    """`UNet` with a transformer on the bridge.

    It has four layers, no pretrained weights, and sinusoidal positions, which suit any tile size.

    Parameters
    ----------
    channels, outputs, widths, rngs
        As for `UNet`.

    References
    ----------
    Chen and others, "TransUNet: transformers make strong encoders for medical image
    segmentation", arXiv:2102.04306 (2021).

    Examples
    --------
    >>> network = TransUNet(3, 4, widths=(4, 8), rngs=nnx.Rngs(0))
    >>> network.eval()
    >>> jax.eval_shape(network, jnp.ones((8, 8, 3))).shape
    (8, 8, 4)
    """

    def build_decoder(self, rngs: nnx.Rngs) -> None:
        super().build_decoder(rngs)
        width = self.widths[-1]
        self.transformer = nnx.Sequential(
            *[TransformerLayer(width, rngs=rngs) for _ in range(_LAYER_COUNT)],
            ConvBlock(width, width, rngs=rngs),
        )

    def decode(self, features: list[jax.Array]) -> jax.Array:
        *skips, x = features
        positions = jnp.asarray(_encode_positions(*x.shape[1:]), x.dtype)
        return super().decode([*skips, self.transformer(x + positions[None])])


def _encode_positions(height: int, width: int, channels: int) -> np.ndarray:
    """Return the sinusoidal positional encoding of each row and column."""
    channel = np.arange(channels)
    rows, columns = np.indices((height, width, 1))[:2]
    coordinate = np.where(channel % 4 < 2, rows, columns)
    return np.sin(coordinate / 10_000 ** (channel // 4 * 4 / channels) + channel % 2 * np.pi / 2)
