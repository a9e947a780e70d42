"""The images of a labelling window, read by tiles with the user's marks applied."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache
from math import prod
from pathlib import Path
from threading import RLock

import numpy as np

from coalscope import io
from coalscope._utils.atomic_write import FilePath
from coalscope._utils.errors import CoalscopeError
from coalscope._utils.hashing import hash_file
from coalscope.conditions import Shading
from coalscope.data import BoundingBox, Micrograph
from coalscope.data.disk_array import DiskArray
from coalscope.data.marks import ImageMarks, Mark
from coalscope.data.micrograph import get_row_blocks
from coalscope.inference.plan import ImagePlan
from coalscope.io.dataset import MAX_CACHED_PIXELS, ImageDataset
from coalscope.io.listing import get_base_name
from coalscope.io.specimens import list_image_fields
from coalscope.labelling.label_array import TILE_MARGIN

_SEQUENTIAL_SUFFIXES = (".bmp", ".jfif", ".jpeg", ".jpg", ".png", ".webp")  # decoded only whole
_MAX_DISK_COPIES = 12  # large images of those formats; more than one training round reads
_OVERVIEW_SIZE = 2560  # pixels; the longest side of a mosaic's overview


def list_paintable_images(
    images: FilePath, mirror: FilePath | None, notes: list[str]
) -> dict[str, Path]:
    """Return the images in the tree `images` by relative path, without any masks among them."""
    listing = list_image_fields(images, exclude=[mirror])
    notes += [missing.reason for missing in listing.missing]
    masks: set[Path] = set()
    for directory in (
        {field.path.parent for field in listing.fields} if Path(images).is_dir() else ()
    ):
        pairing = io.find_pairs(directory)
        masks.update(pairing.lone_masks, pairing.clashes, (mask for _, mask in pairing.pairs))
    paths = {field.name: field.path for field in listing.fields if field.path not in masks}
    if not paths:
        raise CoalscopeError(f"{images} holds no readable images, other than masks or labels.")
    first_paths: dict[str, Path] = {}
    for name, path in paths.items():
        if (first := first_paths.setdefault(get_field_key(name), path)) != path:
            raise CoalscopeError(f"{first} and {path} differ only in their suffix. Rename one.")
    return paths


def get_field_key(name: str) -> str:
    """Return what the relative paths of an image and of its stroke file have in common."""
    return (Path(name).parent / get_base_name(Path(name))).as_posix()


class ImageStore:
    """Image files, the `marks` on them, and their `mirror`. Its methods are thread-safe.

    Parameters
    ----------
    paths : dict of str to Path
        Each image, by the name that the window shows.
    plane : int or None
        The plane of each stack.
    directory : Path
        Where temporary copies of large JPEG and PNG files are stored.
    """

    def __init__(self, paths: dict[str, Path], plane: int | None, directory: Path) -> None:
        self.names = list(paths)
        self.paths = list(paths.values())
        self.plane = plane
        self.marks: Sequence[Mark] = ()
        self.mirror: Shading | None = None
        self._directory = directory
        self._dataset = ImageDataset.with_cache(self.paths, plane)
        self._lock = RLock()  # two threads would each decode a mosaic, and double the peak memory
        self.get_header = cache(self._read_header)
        self.get_image_id = cache(lambda index: hash_file(self.paths[index]))
        self._get_disk_copy = lru_cache(_MAX_DISK_COPIES)(self._copy_to_disk)

    def __len__(self) -> int:
        return len(self.paths)

    def get_marks(self, index: int) -> ImageMarks:
        """Return the marks that apply to an image."""
        return ImageMarks.from_marks(self.get_header(index), self.get_image_id(index), self.marks)

    def get_pixel_size(self, index: int) -> float | None:
        """Return the pixel size in µm from a scale bar, or else from the file."""
        return self.get_marks(index).pixel_size or self.get_header(index).pixel_size

    def add_margin(self, index: int, tile: BoundingBox) -> BoundingBox:
        """Return `tile` with `TILE_MARGIN` pixels of context, clipped to its image."""
        return tile.expand(TILE_MARGIN, self.get_header(index).size)

    def read_region(self, index: int, region: BoundingBox) -> Micrograph:
        """Read `region` of an image, with the marks and the flat-field correction applied."""
        plan = ImagePlan(marks=self.get_marks(index), shading=self.mirror)
        with self._open_image(index) as image:
            pixels = plan.prepare(image)[region.to_slices()]
            return Micrograph.of(pixels.copy(), image.name).loaded()

    def read_overview(self, index: int) -> tuple[np.ndarray, int]:
        """Return every n-th row and column of a mosaic, and that n."""
        with self._open_image(index) as image:
            step = -(-max(image.size) // _OVERVIEW_SIZE)
            blocks = [
                image.pixels[rows][-rows.start % step :: step, ::step].copy()
                for rows in get_row_blocks(image.shape)
            ]
        return np.concatenate(blocks), step

    def close(self) -> None:
        """Release the open file and the temporary copies."""
        with self._lock:
            self._get_disk_copy.cache_clear()
            self._dataset = ImageDataset(self.paths, self.plane)

    def _read_header(self, index: int) -> Micrograph:
        """Return an image's size and metadata, with no reference to its file."""
        image = self._dataset.get_header(index)
        return replace(image, pixels=np.broadcast_to(np.uint8(0), image.shape), has_data=None)

    @contextmanager
    def _open_image(self, index: int) -> Iterator[Micrograph]:
        is_large = prod(self.get_header(index).size) > MAX_CACHED_PIXELS
        with self._lock:
            if is_large and self.paths[index].suffix.lower() in _SEQUENTIAL_SUFFIXES:
                yield self._get_disk_copy(index)
            else:
                with self._dataset.open(index) as image:
                    yield image

    def _copy_to_disk(self, index: int) -> Micrograph:
        with ImageDataset(self.paths, self.plane).open(index) as image:
            pixels, has_data = (
                None if source is None else DiskArray.from_pixels(source, self._directory)
                for source in (image.pixels, image.has_data)
            )
            return replace(image, pixels=pixels, has_data=has_data)  # type: ignore[arg-type]
