"""The orientation-free features that `MaceralClassifier` learns from."""

from collections.abc import Sequence
from functools import partial
from operator import call

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coalscope._utils.errors import CoalscopeError
from coalscope._utils.parallel import map_parallel
from coalscope._utils.validation import LUMINANCE_256THS
from coalscope.data import Micrograph
from coalscope.data.intensity import to_integer_gray, to_unit_gray
from coalscope.io.dataset import ImageDataset
from coalscope.mfdfa.cells import Cells
from coalscope.texture.kernels import Size, map_padded_images
from coalscope.texture.moments import JOINT_TERMS, MOMENT_NAMES, joint_moments, moments
from coalscope.texture.multifractal import (
    TEXTURE_Q,
    compute_multifractal_features,
    get_texture_scales,
    list_feature_names,
)
from coalscope.texture.patterns import PATTERN_MARGIN, PATTERN_NAMES, local_patterns
from coalscope.texture.transformer import ImageTransformer

TONE_NAMES = ("brightness", "red_green", "yellow_blue")
# MF-DFA sums from a window's top left, so flips change it. Transposing does not.
_FLIPS = (), (0,), (1,), (0, 1)


class PatchFeatures(ImageTransformer):
    """Multifractal, local-pattern, brightness and colour features that ignore orientation.

    Flips and quarter turns of an image leave them unchanged. They are `MFDFA2D`'s "texture" table,
    averaged over the four flips; binary patterns and derivatives at radii 1, 2, 4 and 8; and the
    moments of brightness and, if the training images are in colour, of two colour differences.

    Parameters
    ----------
    standardize : bool, default=True
        Whether features are centred and scaled with figures fixed at `fit`.
    flips : {4, 1}
        With 1, MF-DFA sees only the flip that has the most light at its top left, which is four
        times quicker and slightly noisier.
    joint_color : bool, default=False
        Whether colour images also get the `joint_moments` of brightness and the two differences.
    n_jobs : int, optional
        Threads. By default, one for each core.

    Attributes
    ----------
    uses_color_ : bool
        Whether all training images have colour channels, and some of them have colour.
    patch_size_ : (int, int)
        The usual height and width of the training images.

    Examples
    --------
    >>> patch = np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)
    >>> features = PatchFeatures(standardize=False).fit_transform([patch, np.rot90(patch)])
    >>> np.allclose(*features, atol=1e-3)
    True
    """

    def __init__(
        self,
        standardize: bool = True,
        flips: int = 4,
        joint_color: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        self.standardize = standardize
        self.flips = flips
        self.joint_color = joint_color
        self.n_jobs = n_jobs

    def _fit_parameters(self, images: ImageDataset, shapes: Sequence[tuple[int, ...]]) -> None:
        if self.flips not in (1, 4):
            raise CoalscopeError(f"flips must be 1 or 4, not {self.flips!r}.")
        self.scales_ = get_texture_scales(
            min((s[:2] for s in shapes), key=min), "The smallest image"
        )
        has_color = (np.ptp(image[:][..., :3], axis=2).any() for image in images)
        self.uses_color_ = all(len(shape) == 3 for shape in shapes) and any(has_color)

    def _compute_features(self, images: Sequence[Micrograph], cells: Cells | None) -> np.ndarray:
        if self.uses_color_ and len(images[0].shape) == 2:
            raise CoalscopeError(
                f"{images[0].name} is grey, but the training images were in colour. Give colour "
                "images, or fit again on grey ones."
            )
        size = self.patch_size_
        parts = [
            partial(compute_flip_invariant_features, images, self.scales_, self.flips, cells, size)
        ]
        parts += [
            partial(
                map_padded_images,
                _compute_gray_features,
                [*map(to_unit_gray, images)],
                cells,
                size,
                PATTERN_MARGIN,
            )
        ]
        if self.uses_color_:
            colors = [np.asarray(image.pixels)[..., :3] for image in images]
            options: dict = {"white": images[0].white, "joint": bool(self.joint_color)}
            parts += [
                partial(map_padded_images, _compute_color_features, colors, cells, size, **options)
            ]
        tables = map_parallel(call, parts, cells.n_jobs) if cells else map(call, parts)
        return np.concatenate(list(tables), axis=-1)

    def _list_feature_names(self) -> list[str]:
        names = [*list_feature_names("texture", self.scales_, TEXTURE_Q), *PATTERN_NAMES]
        tones = TONE_NAMES if self.uses_color_ else TONE_NAMES[:1]
        names += [f"{tone}_{name}" for tone in tones for name in MOMENT_NAMES]
        joint = JOINT_TERMS if self.uses_color_ and self.joint_color else ()
        return names + ["_by_".join(TONE_NAMES[k] for k in term) for term in joint]


def is_exposure_dependent(name: str) -> bool:
    """Tell whether a feature of this name differs once an image is multiplied by a number."""
    return name.endswith(("_level", "_mean", "_spread")) or name.startswith("steepness")


def compute_flip_invariant_features(
    images: Sequence[Micrograph],
    scales: np.ndarray,
    flips: int = 4,
    cells: Cells | None = None,
    usual_size: Size | None = None,
) -> np.ndarray:
    """Return the "texture" features of `MFDFA2D`, made invariant to flips."""
    views, flipped = [], []
    for image in images:
        gray, white = to_integer_gray(image)
        for axes in _FLIPS if flips == 4 else [_select_canonical_flip(gray)]:
            views.append(Micrograph(np.flip(gray, axes), white=white, name=image.name))
            flipped.append(axes)
    tables = compute_multifractal_features(views, scales, cells=cells, usual_size=usual_size)
    tables = np.array([*map(np.flip, tables, flipped, strict=False)]) if cells else tables
    return tables.reshape(len(images), flips, *tables.shape[1:]).mean(axis=1)


def _select_canonical_flip(gray: np.ndarray) -> tuple[int, ...]:
    """Return the axes along which an image's centre of light lies past its middle."""
    profiles = (gray.sum(axis=1 - axis, dtype=float) for axis in (0, 1))
    centroid_offsets = [(sums - sums[::-1]) @ np.arange(len(sums)) for sums in profiles]
    return tuple(axis for axis in (0, 1) if centroid_offsets[axis] > 0)


@partial(jax.jit, static_argnames="cells")
def _compute_gray_features(gray: Array, mask: Array | None, cells: Cells | None) -> Array:
    return jnp.concatenate([local_patterns(gray, mask, cells), moments(gray, mask, cells)], -1)


@partial(jax.jit, static_argnames=("cells", "white", "joint"))
def _compute_color_features(
    rgb: Array, mask: Array | None, cells: Cells | None, white: float, joint: bool
) -> Array:
    red, green, blue = jnp.moveaxis(rgb.astype("float32") / white, 2, 0)
    red_weight, green_weight, blue_weight = LUMINANCE_256THS
    gray = (red_weight * red + green_weight * green + blue_weight * blue) / 256
    tints = red - green, (red + green) / 2 - blue
    tint_moments = [moments(tint, mask, cells) for tint in tints]
    return jnp.concatenate(
        tint_moments + [joint_moments([gray, *tints], mask, cells)] * joint, axis=-1
    )
