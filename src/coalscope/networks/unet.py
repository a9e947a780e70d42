"""U-Net (Ronneberger et al., 2015), the base class of the other networks."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from coalscope._utils.errors import CoalscopeError
from coalscope.networks.blocks import DoubleConv
from coalscope.networks.cbam import CBAM
from coalscope.networks.layers import Upsample, max_pool, space_to_depth


class UNet(nnx.Module):
    """An encoder and a decoder, with a skip connection at every resolution.

    Maps images ``(n, H, W, channels)``, or one ``(H, W, channels)``, of any height and width, to
    float32 logits ``(..., H, W, outputs)``. The other networks override its methods.

    Parameters
    ----------
    channels, outputs : int
        The numbers of image channels and of logits.
    widths : sequence of int, optional
        The channels of each level, from the finest to the bridge.
    rngs : flax.nnx.Rngs
        The source of the initial weights.

    References
    ----------
    Ronneberger, Fischer and Brox, "U-Net: convolutional networks for biomedical image
    segmentation", MICCAI (2015).

    Examples
    --------
    >>> network = UNet(3, 4, widths=(4, 8), rngs=nnx.Rngs(0))
    >>> network.eval()
    >>> jax.eval_shape(network, jnp.ones((8, 8, 3))).shape
    (8, 8, 4)
    """

    default_widths: tuple[int, ...] = (16, 32, 64, 128, 256)
    block: Callable[..., Any] = DoubleConv
    folding = 1  # the block size of the space-to-depth before the first level

    def __init__(
        self, channels: int, outputs: int, widths: Sequence[int] | None = None, *, rngs: nnx.Rngs
    ) -> None:
        self.widths = tuple(self.default_widths if widths is None else map(int, widths))
        if len(self.widths) < 2 or min(self.widths) < 1:
            raise CoalscopeError(f"widths must be two or more positive numbers, not {widths!r}.")
        self.stride = self.folding * 2 ** (len(self.widths) - 1)
        width_pairs = pairwise((channels * self.folding**2, *self.widths))
        self.encoder = nnx.List([self.block(*pair, rngs=rngs) for pair in width_pairs])
        self.head = Upsample(self.widths[0], outputs, self.folding, gain=0.01, rngs=rngs)
        self.build_decoder(rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        *batch, height, width, channels = images.shape
        x = jnp.reshape(images, (-1, height, width, channels))
        padding = [(0, 0), (0, -height % self.stride), (0, -width % self.stride), (0, 0)]
        x = jnp.pad(x.astype(jnp.result_type(x, 1.0)), padding, mode="symmetric")
        features = self.decode(self.encode(space_to_depth(x, self.folding)))
        logits = self.head(features.astype(jnp.float32))
        return logits[:, :height, :width].reshape(*batch, height, width, -1)

    def build_decoder(self, rngs: nnx.Rngs) -> None:
        """Create the layers that `decode` uses, with initial weights from `rngs`."""
        width_pairs = pairwise(self.widths)
        self.ups = nnx.List([Upsample(coarse, fine, rngs=rngs) for fine, coarse in width_pairs])
        self.decoder = nnx.List([self.decoder_block(width, rngs) for width in self.widths[:-1]])

    def decoder_block(self, width: int, rngs: nnx.Rngs) -> nnx.Module:
        """Create the block that follows `join` on a level of `width` channels."""
        return self.block(2 * width, width, rngs=rngs)

    def encode(self, x: jax.Array) -> list[jax.Array]:
        """Map `x` (n, H, W, channels) to every level's features, with the bridge last."""
        features = [self.encoder[0](x)]
        for block in self.encoder[1:]:
            features.append(block(max_pool(features[-1])))
        return features

    def decode(self, features: list[jax.Array]) -> jax.Array:
        """Map the `features` from `encode` to the finest level's (n, H, W, widths[0])."""
        *skips, x = features
        for level, skip in reversed(list(enumerate(skips))):
            x = self.decoder[level](self.join(level, skip, self.ups[level](x)))
        return x

    def join(self, level: int, skip: jax.Array, rising: jax.Array) -> jax.Array:
        """Combine the `skip` connection of `level` with `rising`, the upsampled level below."""
        return jnp.concatenate([skip, rising], axis=-1)


class CBAMUNet(UNet):
    """`UNet` with CBAM on the bridge and on every skip.

    Parameters
    ----------
    channels, outputs, widths, rngs
        As for `UNet`.

    Examples
    --------
    >>> network = CBAMUNet(3, 4, widths=(4, 8), rngs=nnx.Rngs(0))
    >>> network.eval()
    >>> jax.eval_shape(network, jnp.ones((8, 8, 3))).shape
    (8, 8, 4)
    """

    local_pooling = False

    def build_decoder(self, rngs: nnx.Rngs) -> None:
        super().build_decoder(rngs)
        # A cell is one pixel of the bridge, so every level pools over the same part of the image.
        bridge = len(self.widths) - 1
        self.attention = nnx.List(
            [
                CBAM(width, 2 ** (bridge - level) if self.local_pooling else None, rngs=rngs)
                for level, width in enumerate(self.widths)
            ]
        )

    def decode(self, features: list[jax.Array]) -> jax.Array:
        return super().decode([cbam(x) for cbam, x in zip(self.attention, features, strict=True)])
