"""U-Net++ (Zhou et al., 2018)."""

import jax
import jax.numpy as jnp
from flax import nnx

from coalscope.networks.layers import Upsample
from coalscope.networks.unet import UNet


class UNetPlusPlus(UNet):
    """`UNet` with nested, dense skip connections, and no deep supervision.

    Parameters
    ----------
    channels, outputs, widths, rngs
        As for `UNet`.

    References
    ----------
    Zhou, Siddiquee, Tajbakhsh and Liang, "UNet++: a nested U-Net architecture for medical image
    segmentation", DLMIA (2018).

    Examples
    --------
    >>> network = UNetPlusPlus(3, 4, widths=(4, 8), rngs=nnx.Rngs(0))
    >>> network.eval()
    >>> jax.eval_shape(network, jnp.ones((8, 8, 3))).shape
    (8, 8, 4)
    """

    def build_decoder(self, rngs: nnx.Rngs) -> None:
        self.ups, self.decoder = nnx.List(), nnx.List()
        for level, column in self._list_nodes():
            width = self.widths[level]
            self.ups.append(Upsample(self.widths[level + 1], width, rngs=rngs))
            self.decoder.append(self.block((column + 1) * width, width, rngs=rngs))

    def decode(self, features: list[jax.Array]) -> jax.Array:
        rows = [[x] for x in features]
        for (level, column), up, block in zip(
            self._list_nodes(), self.ups, self.decoder, strict=True
        ):
            upsampled = up(rows[level + 1][column - 1])
            rows[level].append(block(jnp.concatenate([*rows[level], upsampled], axis=-1)))
        return rows[0][-1]

    def _list_nodes(self) -> list[tuple[int, int]]:
        """Return each nested block's level and column, in evaluation order."""
        depth = len(self.widths)
        return [(level, column) for column in range(1, depth) for level in range(depth - column)]
