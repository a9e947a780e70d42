"""Flat-field correction and light measurement, from an image of a mirror or a standard."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jaxtyping import Float

from coalscope._utils.errors import CoalscopeError
from coalscope.data import Micrograph
from coalscope.data.intensity import IntensityStatistics, infer_white_level
from coalscope.data.micrograph import Region, normalize_region
from coalscope.io.dataset import Image, ImageDataset

_GRID_CELLS = 32  # along the longer side: fine enough for a lamp, and too coarse for dust
_MIN_UNIFORMITY = 0.2  # the darkest cell over the brightest
_MAX_ROUGHNESS = 0.02  # the cells' mean relative deviation from their neighbors


@dataclass(frozen=True, eq=False)
class Shading:
    """The light that reaches each part of a field, as an image of a mirror shows it.

    Attributes
    ----------
    light : ndarray of shape (rows, columns, channels)
        The flat field on a coarse grid, relative to its brightest cell.
    size : (int, int)
        The size of the mirror's image, which the fields must share.
    level : tuple of float
        The stored value of the brightest cell, in each channel.
    white : float
        The white level of the mirror's image.
    dtype : str
        The dtype of the mirror's image.

    Examples
    --------
    >>> lamp = np.linspace(0.8, 1, 96) * np.ones((64, 1))
    >>> shading = Shading.of(Micrograph(200 * lamp))
    >>> print(shading.removed(Micrograph(100 * lamp))[:].std().round())
    0.0
    """

    light: Float[np.ndarray, "rows columns channels"]
    size: tuple[int, int]
    level: tuple[float, ...] = (1.0,)
    white: float = 1.0
    dtype: str = "float64"

    @classmethod
    def of(cls, mirror: Micrograph) -> Self:
        """Measure the flat field, as the median of each cell of a grid.

        Parameters
        ----------
        mirror : Micrograph
            An image of a mirror, a reflectance standard or any uniform polished surface, taken
            with the fields' objective, lamp and camera settings.

        Returns
        -------
        Shading
        """
        pixels = np.atleast_3d(np.asarray(mirror[:]))[..., :3]
        cell_size = -(-max(mirror.size) // _GRID_CELLS)
        row_count, column_count = (-(-side // cell_size) for side in mirror.size)
        grid = np.array(
            [
                [_get_cell_level(cell) for cell in np.array_split(band, column_count, axis=1)]
                for band in np.array_split(pixels, row_count)
            ]
        )
        statistics = IntensityStatistics.from_image(pixels)._replace(white=mirror.white)
        _check_flat_field(grid, statistics, mirror.name)
        level = grid.max(axis=(0, 1))
        white = infer_white_level([statistics])
        return cls(grid / level, mirror.size, tuple(level.tolist()), white, pixels.dtype.name)

    def removed(self, image: Micrograph) -> Micrograph:
        """Divide an image by the flat field as its pixels are read, keeping its dtype.

        Parameters
        ----------
        image : Micrograph
            A field of the same size as the mirror's image.

        Returns
        -------
        Micrograph
        """
        if image.size != self.size:
            raise CoalscopeError(
                f"{image.name} is {image.size[1]} x {image.size[0]} pixels, but the mirror is "
                f"{self.size[1]} x {self.size[0]}. A mirror corrects single fields from the same "
                "camera; correct a mosaic's fields before they are stitched."
            )
        return replace(image, pixels=_FlatFieldView(image, self))


type Mirror = Image | Micrograph | Shading


def read_mirror(mirror: Mirror | None) -> Shading | None:
    """Return the `Shading` of a `mirror` argument, which is a path, an image, a Shading or None."""
    if mirror is None or isinstance(mirror, Shading):
        return mirror
    image = ImageDataset([mirror])[0]
    return Shading.of(replace(image, name="mirror") if image.name == "image 0" else image)


def remove_shading(image: Micrograph, mirror: Shading | None, required: bool = False) -> Micrograph:
    """Apply flat-field correction. Unless `required`, an image of another size passes unchanged."""
    if mirror is None or (image.size != mirror.size and not required):
        return image
    return mirror.removed(image)


@dataclass(frozen=True)
class _FlatFieldView:
    image: Micrograph
    shading: Shading

    @property
    def shape(self) -> tuple[int, ...]:
        return self.image.shape

    def __getitem__(self, region: Region) -> np.ndarray:
        pixels = np.asarray(self.image[region])
        grid = self.shading.light.astype(np.float32)
        rows, columns = normalize_region(region, self.shape)
        row_weights = _get_interpolation_weights(grid.shape[0], self.shape[0])[rows]
        column_weights = _get_interpolation_weights(grid.shape[1], self.shape[1])[columns]
        light = np.einsum("yr,rkc,xk->yxc", row_weights, grid, column_weights, optimize=True)
        if pixels.shape[2:] == (4,) and light.shape[2] == 3:
            light = np.dstack([light, np.ones_like(light[..., 0])])  # alpha is no light
        elif pixels.shape[2:] != light.shape[2:]:
            light = light.mean(axis=2).reshape(*light.shape[:2], *[1] * (pixels.ndim - 2))
        corrected = pixels / light
        if pixels.dtype.kind in "iu":
            corrected = np.rint(corrected).clip(max=self.image.white or np.iinfo(pixels.dtype).max)
        return corrected.astype(pixels.dtype)


def _get_cell_level(cell: np.ndarray) -> np.ndarray:
    """Return the interquartile mean: it ignores dust, and resolves less than one level."""
    values = np.sort(cell.reshape(-1, cell.shape[2]), axis=0)
    quarter = len(values) // 4
    return values[quarter : len(values) - quarter].mean(axis=0, dtype=float)


def _get_interpolation_weights(
    cell_count: int, pixel_count: int
) -> Float[np.ndarray, "pixels cells"]:
    centers = (np.arange(pixel_count) + 0.5) * cell_count / pixel_count - 0.5
    distances = np.abs(centers.clip(0, cell_count - 1)[:, None] - np.arange(cell_count))
    return np.maximum(1 - distances, 0).astype(np.float32)


def _check_flat_field(grid: np.ndarray, statistics: IntensityStatistics, name: str) -> None:
    from scipy import ndimage  # imported here: most runs have no mirror

    if statistics.white or np.dtype(statistics.dtype).kind == "u":
        white = infer_white_level([statistics])
        if grid.max() >= white:
            raise CoalscopeError(
                f"{name} is saturated: it reaches the white level, {white:g}. "
                "Image the mirror with less light, or use a darker standard."
            )
    uniformity = (grid.min(axis=(0, 1)) / grid.max(axis=(0, 1)).clip(1e-12)).min()
    if uniformity <= _MIN_UNIFORMITY:
        problem = (
            f"its minimum is {uniformity:.2f} of its maximum (required: over {_MIN_UNIFORMITY})"
        )
    else:
        smoothed = ndimage.gaussian_filter(grid, (1, 1, 0), mode="nearest")
        if (roughness := np.abs(grid / smoothed - 1).mean()) <= _MAX_ROUGHNESS:
            return
        problem = f"it varies locally by {roughness:.0%} (required: at most {_MAX_ROUGHNESS:.0%})"
    raise CoalscopeError(
        f"{name} is not a flat-field image: {problem}. "
        "Use an image that a clean mirror or standard fills completely."
    )
