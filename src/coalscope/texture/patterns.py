"""Local binary patterns and Hessian features at four scales, in pure JAX.

Opposite neighbours are always added first. Rounding then cannot tell an image from its flips and
quarter turns, and neither can any feature here.
"""

from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Real

from coalscope.mfdfa.cells import Cells
from coalscope.texture.kernels import scale_to_unit, sum_windows

_RADII = (1, 2, 4, 8)
_RING = ((-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1))
_TIE_TOLERANCE = 1e-6  # of white: differences below this are ties
_FRACTION_NAMES = [f"pattern{code}" for code in range(10)]
_FRACTION_NAMES += ["slope", "pit", "peak", "dark_line", "bright_line", "saddle"]
_RELIEF_NAMES = ["steepness", "bend_over_slope", "bowl_over_bend", "bowl_skewness"]
_RELIEF_NAMES += ["slope_peakedness", "bowl_peakedness", "one_direction", "two_directions"]

PATTERN_MARGIN = sum(_RADII)  # how far from a pixel its neighbours lie, with the blurs
PATTERN_NAMES = tuple(
    f"{name}_r{radius}" for radius in _RADII for name in _FRACTION_NAMES + _RELIEF_NAMES
)


@partial(jax.jit, static_argnames="cells")
def local_patterns(
    image: Real[Array, "H W"], mask: Bool[Array, "H W"] | None = None, cells: Cells | None = None
) -> Float[Array, "... 96"]:
    """Describe the fine texture of a grey image, invariant to flips and quarter turns.

    Each pixel is compared with a square ring of eight neighbours at radii 1, 2, 4 and 8, on an
    image that is blurred more each time. A radius gives 24 features: the roots of the fractions
    of ten rotation-invariant uniform binary patterns (Ojala, Pietikäinen and Mäenpää, 2002) and
    of six shapes of surface, and eight ratios that say how steep, curved and directed it is.
    It works under `jax.jit` and `jax.vmap`.

    Parameters
    ----------
    image : (H, W) array
        Floats from 0 to 1, or integers that fill their type.
    mask : (H, W) array of bool, optional
        Only these pixels are counted. Their neighbours may lie outside it.
    cells : Cells, optional
        Describe each window of a map, in place of the whole image.

    Returns
    -------
    Array of shape (96,), or (rows, columns, 96) for a map
        In the order of `PATTERN_NAMES`.

    Examples
    --------
    >>> stripes = jnp.tile(jnp.arange(32) % 4 / 4, (32, 1))
    >>> round(float(local_patterns(stripes)[PATTERN_NAMES.index("one_direction_r1")]), 2)
    1.0
    """
    gray = jnp.pad(scale_to_unit(image, mask), PATTERN_MARGIN, "reflect")
    sums = []
    sum_pixels = partial(sum_windows, mask=mask, cells=cells)
    for radius in _RADII:
        margin = (len(gray) - len(image)) // 2
        flags, relief = _describe_neighborhood(*_get_ring(gray, radius, margin))
        # In a loop, XLA finds the flags once. Unrolled, it finds them again for every bit.
        counts = lax.map(
            lambda bit, flags=flags: sum_pixels((flags >> bit & 1).astype("float32")),
            jnp.arange(len(_FRACTION_NAMES), dtype="int32"),
        )
        sums.append(jnp.concatenate([counts, jnp.stack([sum_pixels(values) for values in relief])]))
        center, ring = _get_ring(gray, radius, radius)
        sides, corners = ((ring[k] + ring[k + 4]) + (ring[k + 2] + ring[k + 6]) for k in (1, 0))
        gray = (4 * center + 2 * sides + corners) / 16
    count = sum_pixels(jnp.ones(image.shape, "float32"))
    means = jnp.stack(sums, axis=-1) / count[None, ..., None]
    features = jnp.stack(
        [
            *jnp.sqrt(means[: len(_FRACTION_NAMES)]),
            *_compute_relief_features(*means[len(_FRACTION_NAMES) :]),
        ],
        -1,
    )
    return features.reshape(*count.shape, -1)


def _get_ring(gray: Array, radius: int, margin: int) -> tuple[Array, list[Array]]:
    """Return the pixels inside a margin, and their eight neighbours."""

    def get_shifted_view(row_step: int, column_step: int) -> Array:
        top, left = margin + radius * row_step, margin + radius * column_step
        return gray[top:, left:][: len(gray) - 2 * margin, : gray.shape[1] - 2 * margin]

    return get_shifted_view(0, 0), [get_shifted_view(*step) for step in _RING]


def _describe_neighborhood(center: Array, ring: list[Array]) -> tuple[Array, list[Array]]:
    """Return each pixel's bit flags for `_FRACTION_NAMES`, and its derivative terms."""
    brighter = [(neighbor > center + _TIE_TOLERANCE).astype("int32") for neighbor in ring]
    is_uniform = sum(brighter[k] ^ brighter[k - 1] for k in range(8)) <= 2
    flags = 1 << jnp.where(is_uniform, sum(brighter), 9)

    dx, dy = (ring[3] - ring[7]) / 2, (ring[5] - ring[1]) / 2
    dxx, dyy = (ring[3] + ring[7]) - 2 * center, (ring[1] + ring[5]) - 2 * center
    twist = ((ring[0] + ring[4]) - (ring[2] + ring[6])) / 2
    slope = _compute_norm(dx, dy)
    bowl = dxx + dyy  # the Laplacian
    saddle = _compute_norm(dxx - dyy, twist)
    lines = (saddle + bowl) * 0.5**0.5, (saddle - bowl) * 0.5**0.5
    strengths = 2 * slope, bowl, -bowl, *lines, saddle
    strongest = jnp.maximum(reduce(jnp.maximum, strengths), _TIE_TOLERANCE)
    for bit, strength in enumerate(strengths, 10):
        flags |= (strength >= strongest).astype("int32") << bit

    # The slope's length with its angle doubled, and doubled again: one direction, or a cross.
    inverse = 1 / (slope + _TIE_TOLERANCE)
    cos2, sin2 = (dx * dx - dy * dy) * inverse, 2 * dx * dy * inverse
    cos4, sin4 = (cos2 * cos2 - sin2 * sin2) * inverse, 2 * cos2 * sin2 * inverse
    return flags, [slope, abs(bowl), saddle, slope**2, bowl**2, bowl**3, cos2, sin2, cos4, sin4]


def _compute_norm(a: Array, b: Array) -> Array:
    # The bounds stop a multiplication from being fused with the sum, which would round a unlike b.
    return jnp.sqrt(jnp.minimum(a * a, 1e38) + jnp.minimum(b * b, 1e38))


def _compute_relief_features(*means: Array) -> list[Array]:
    """Return the features that `_RELIEF_NAMES` names."""
    steep, curved, bent = (mean + _TIE_TOLERANCE for mean in means[:3])
    slope_power, bowl_power = (mean + _TIE_TOLERANCE**2 for mean in means[3:5])
    bowl_cubes, cos2, sin2, cos4, sin4 = means[5:]
    return [
        jnp.log(steep),
        jnp.log(bent / steep),
        jnp.log(curved / bent),
        jnp.arcsinh(bowl_cubes / bowl_power**1.5),
        jnp.log(slope_power / steep**2),
        jnp.log(bowl_power / curved**2),
        jnp.sqrt(jnp.hypot(cos2, sin2) / steep),
        jnp.sqrt(jnp.hypot(cos4, sin4) / steep),
    ]
