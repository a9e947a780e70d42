"""Coke-Net (Wang, Kan, Zhang and Sun), as published and in a faster variant."""

import jax
from flax import nnx

from coalscope.networks.blocks import MultiScale, SharedMultiScale
from coalscope.networks.unet import CBAMUNet


class PaperCokeNet(CBAMUNet):
    """The published network: Multi-Scale blocks on four levels, CBAM on bridge and skips.

    The paper gives no widths, so they are those of `UNet`.

    Parameters
    ----------
    channels, outputs, widths, rngs
        As for `UNet`.

    References
    ----------
    Wang, Kan, Zhang and Sun, Int. J. Netw. Dyn. Intell. 3, 100022 (2024), Figure 4.

    Examples
    --------
    >>> network = PaperCokeNet(3, 4, widths=(4, 8), rngs=nnx.Rngs(0))
    >>> network.eval()
    >>> jax.eval_shape(network, jax.numpy.ones((8, 8, 3))).shape
    (8, 8, 4)
    """

    block = MultiScale


class CokeNet(CBAMUNet):
    """Coke-Net for a CPU.

    It departs from `PaperCokeNet` in four ways: the first downsampling is a 2x2 space-to-depth, a
    block's branches share their convolutions, skips are added and not concatenated, and CBAM pools
    over a fixed neighborhood, so that a prediction does not depend on the tile.

    Parameters
    ----------
    channels, outputs, widths, rngs
        As for `UNet`.

    Examples
    --------
    >>> network = CokeNet(3, 4, widths=(4, 8), rngs=nnx.Rngs(0))
    >>> network.eval()
    >>> jax.eval_shape(network, jax.numpy.ones((8, 8, 3))).shape
    (8, 8, 4)
    """

    default_widths = (32, 48, 64, 96)
    block = SharedMultiScale
    folding = 2
    local_pooling = True

    def decoder_block(self, width: int, rngs: nnx.Rngs) -> nnx.Module:
        return self.block(width, width, rngs=rngs)

    def join(self, level: int, skip: jax.Array, rising: jax.Array) -> jax.Array:
        # CBAM's two sigmoids each start at 0.5, so the factor 4 restores the skip's initial scale.
        return 4 * skip + rising
