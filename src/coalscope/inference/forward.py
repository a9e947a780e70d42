"""The forward pass, from stored pixel values to class probabilities, as one pure function."""

from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from coalscope.inference.architecture import STRIDE, Architecture, Weights
from coalscope.inference.preprocessing import Preprocessing

_FLIP_AXES = ((), (1,), (2,), (1, 2))  # of (n, H, W, C), for test-time augmentation
_MAX_FLOAT16_INPUT = 128  # standard deviations; a hot pixel must not overflow the activations


class InputTransform(NamedTuple):
    """Maps stored values to a network's input: ``(lookup_table[value] / white - mean) / std``."""

    white: Float[np.ndarray, " #n"]
    mean: Float[np.ndarray, " channels"]
    std: Float[np.ndarray, " channels"]
    lookup_table: Float[np.ndarray, "n channels levels"] | None = None  # a light correction a tile

    @classmethod
    def from_preprocessing(
        cls, preprocessing: Preprocessing, white: np.ndarray, lookup_table: np.ndarray | None = None
    ) -> Self:
        """Return the standardization that a model was trained with."""
        mean, std = np.array([preprocessing.mean, preprocessing.spread], np.float32)
        return cls(white, mean, std, lookup_table)

    def apply(self, tiles: Shaped[Array, "n H W C"]) -> Float[Array, "n H W C"]:
        """Correct and standardize `tiles`."""
        if self.lookup_table is not None:
            tile_index, _, _, channel = jnp.indices(tiles.shape, sparse=True)
            tiles = jnp.asarray(self.lookup_table)[tile_index, channel, tiles]
        mean, std = (jax.lax.broadcast_to_rank(value, 4) for value in (self.mean, self.std))
        return (tiles.astype(jnp.float32) / self.white[:, None, None, None] - mean) / std


@partial(jax.jit, static_argnames=("architecture", "flip_average", "compute_dtype"))
def compute_probabilities(
    architecture: Architecture,
    weights: Weights,
    tiles: Shaped[Array, "n H W C"],
    transform: InputTransform | None = None,
    flip_average: bool = False,
    compute_dtype: str = "float32",
) -> Float[Array, "classes n H W"]:
    """Correct, standardize and pad `tiles`, and apply the network and the softmax.

    Without a `transform`, the tiles must be standardized already. The class axis comes first so
    that the softmax, blending and argmax vectorize over contiguous planes.
    """
    _, height, width, _ = tiles.shape
    images = tiles if transform is None else transform.apply(tiles)
    if compute_dtype == "float16":
        images = images.clip(-_MAX_FLOAT16_INPUT, _MAX_FLOAT16_INPUT)
    padding = [(0, 0), (0, -height % STRIDE), (0, -width % STRIDE), (0, 0)]
    images = jnp.pad(images.astype(compute_dtype), padding, mode="symmetric")
    network = architecture.build_module(weights)
    network.eval()
    if flip_average:
        views = jnp.concatenate([jnp.flip(images, axes) for axes in _FLIP_AXES])
        outputs = jnp.split(_compute_softmax(network(views)), len(_FLIP_AXES), axis=1)
        unflipped = [
            jnp.flip(output, [axis + 1 for axis in axes])
            for output, axes in zip(outputs, _FLIP_AXES, strict=True)
        ]
        planes = jnp.stack(unflipped).mean(axis=0)
    else:
        planes = _compute_softmax(network(images))
    return planes[:, :, :height, :width]


def _compute_softmax(logits: Float[Array, "n H W outputs"]) -> Float[Array, "classes n H W"]:
    """Return the probabilities as planes. A single output is the logit of the second class."""
    planes = jnp.moveaxis(logits.astype(jnp.float32), -1, 0)
    if len(planes) == 1:
        return jax.nn.sigmoid(jnp.concatenate([-planes, planes]))
    return jax.nn.softmax(planes, axis=0)
