"""Stitching stage tiles into a pyramidal OME-TIFF."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from os import PathLike
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from coalscope import io
from coalscope._utils.atomic_write import FilePath, open_atomic
from coalscope._utils.batch import BatchResult, run_batch
from coalscope._utils.errors import CoalscopeError
from coalscope._utils.hashing import hash_file
from coalscope._utils.parallel import prefetch_items
from coalscope._utils.progress import create_progress_bar
from coalscope._utils.validation import check_pixel_size
from coalscope.conditions.shading import Mirror, read_mirror, remove_shading
from coalscope.data import BoundingBox, Micrograph
from coalscope.data.disk_array import DiskArray
from coalscope.io import tile_positions
from coalscope.io.dataset import ImageDataset
from coalscope.io.label_files import TIFF_SUFFIXES
from coalscope.io.listing import find_unreadable_images, get_natural_sort_key
from coalscope.io.pyramid import write_pyramid
from coalscope.io.raster import check_sides
from coalscope.mosaic.registration import Positions, register_tiles

MIN_COVERAGE = 0.01  # of a mosaic's area; less suggests positions in the wrong unit


@dataclass
class StitchResult(BatchResult):
    """What became of each tile in `stitch_tiles`.

    Attributes
    ----------
    done : list of Path
        The tiles in the mosaic. Plane 3 of a file of several tiles is ``scan.lif#3``.
    kept : list of Path
        Always empty, as every tile is stitched again.
    failed : list of (Path, Exception)
        The tiles that are not in the mosaic, each with the reason.
    notes : list of str
        Messages that are not errors.
    positions : dict of Path to (int, int)
        The row and column of each tile's top left corner in the mosaic.
    estimated : list of Path
        The tiles that their own pixels could not position, such as those with no texture.

    Examples
    --------
    >>> StitchResult(positions={Path("a.tif"): (0, 0)}).problems
    []
    """

    positions: dict[Path, tuple[int, int]] = field(default_factory=dict)
    estimated: list[Path] = field(default_factory=list)


class _Tile(NamedTuple):
    name: Path
    path: Path
    plane: int | None
    header: Micrograph
    dtype: np.dtype
    stage_position: tuple[float, float] | None


class _PlaneDataset(ImageDataset):
    """Tiles that are planes of one file."""

    def __init__(self, tiles: list[_Tile]) -> None:
        super().__init__([tile.name for tile in tiles])
        self._tiles = tiles

    @contextmanager
    def open(self, index: int) -> Iterator[Micrograph]:
        with io.open_image(self._tiles[index].path, plane=self._tiles[index].plane) as raster:
            yield raster.micrograph()

    def get_header(self, index: int) -> Micrograph:
        return self._tiles[index].header


def stitch_tiles(
    tiles: FilePath | Iterable[FilePath],
    target: FilePath,
    *,
    mirror: Mirror | None = None,
    pixel_size: float | None = None,
    plane: int | None = None,
    overwrite: bool = False,
    verbose: bool | None = None,
) -> StitchResult:
    """Stitch overlapping stage tiles into one mosaic, in memory that holds only a few tiles.

    Positions start from Fiji's ``TileConfiguration.txt`` or the files' stage positions, or else
    from the overlaps alone. They are refined by correlation and a global fit. Overlaps are blended
    linearly, and gaps are marked as no data.

    Parameters
    ----------
    tiles : path, or iterable of paths
        A directory of tiles, the tiles themselves in the order of the scan, or one LIF, ND2 or
        OME-TIFF file that holds several stage positions.
    target : path
        The pyramidal OME-TIFF to write. It ends in ``.tif`` or ``.tiff``.
    mirror : path or array, optional
        An image of a mirror from the same camera, for flat-field correction.
    pixel_size : float, optional
        The side of a pixel in µm. By default, the tiles' own.
    plane : int, optional
        Which image of a stack to read at each position.
    overwrite : bool, default=False
        Whether to replace an existing `target`.
    verbose : bool, optional
        Whether to show progress. By default, only on a terminal or in a notebook.

    Returns
    -------
    StitchResult
        A tile that cannot be read or positioned is left out, and is listed in ``failed``.

    Examples
    --------
    >>> import tempfile
    >>> import skimage.data, tifffile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     tifffile.imwrite(f"{directory}/1.tif", skimage.data.gravel()[:500, :300])
    ...     tifffile.imwrite(f"{directory}/2.tif", skimage.data.gravel()[12:, 212:])
    ...     list(stitch_tiles(directory, f"{directory}/mosaic.ome.tif").positions.values())
    [(0, 0), (12, 212)]
    """
    check_pixel_size(pixel_size)
    result = StitchResult()
    with open_atomic(target, overwrite, TIFF_SUFFIXES) as partial_path:
        headers = _read_headers(_list_tiles(tiles, Path(target), mirror, result), plane, result)
        model = headers[0]
        pixel_size = pixel_size or model.header.pixel_size
        correct = _create_flat_field_correction(mirror, headers)
        dataset = (
            ImageDataset.with_cache([tile.path for tile in headers], plane)
            if model.name == model.path
            else _PlaneDataset(headers)
        )
        stated, scale = _read_stated_positions(headers, pixel_size, result)
        boxes = _position_tiles(headers, dataset, stated, scale, result)
        size = max(box.bottom for box in boxes.values()), max(box.right for box in boxes.values())
        _check_mosaic_size(target, size, boxes.values())
        shape = *size, *model.header.shape[2:]
        dtype = np.dtype(np.uint8) if model.dtype == bool else model.dtype.newbyteorder("=")
        with DiskArray(shape, dtype, partial_path.parent) as canvas:
            images = prefetch_items((correct(dataset[index])[:] for index in boxes), 1)
            pairs = zip(images, boxes.values(), strict=True)
            progress = create_progress_bar(pairs, "Blending", verbose, total=len(boxes))
            _blend_tiles(canvas, progress)
            get_hash = cache(hash_file)
            description = tile_positions.format_mosaic_description(
                (headers[i].name, get_hash(headers[i].path), box[:2]) for i, box in boxes.items()
            )
            write_pyramid(
                partial_path,
                [canvas],
                shape,
                dtype,
                channel_names=["mosaic"],
                pixel_size=pixel_size,
                description=description,
                is_continuous=True,
                bit_depth=int(model.header.white or 0).bit_length(),
                no_data_value=0,
            )
    return result


def _list_tiles(
    tiles: FilePath | Iterable[FilePath], target: Path, mirror: object, result: StitchResult
) -> list[Path]:
    """Return the tiles' paths. A directory may also hold the mirror and earlier mosaics."""
    if isinstance(tiles, str | PathLike):
        paths = sorted(io.list_images(tiles), key=get_natural_sort_key)
        paths = [path for path in paths if not tile_positions.get_stitched_tile_ids(path)]
        result.failed += find_unreadable_images(tiles)
    else:
        paths = [Path(path) for path in tiles]
    if target.resolve() in {path.resolve() for path in paths}:
        raise CoalscopeError(f"{target} is one of the tiles. Choose another name for the mosaic.")
    mirror_path = Path(mirror).resolve() if isinstance(mirror, str | PathLike) else None
    return [path for path in paths if path.resolve() != mirror_path]


def _read_header(path: Path, plane: int | None) -> _Tile:
    with io.open_image(path, plane=plane) as raster:
        header = raster.get_header()
        return _Tile(path, path, plane, header, raster.dtype, raster.get_stage_position())


def _read_planes(path: Path, plane: int | None) -> list[_Tile]:
    """Return one tile for each stage position in a file."""
    with io.open_image(path, plane=0) as raster:
        plane_count = raster.plane_count
    stacks = defaultdict[object, list[_Tile]](list)
    for index in range(plane_count):
        tile = _read_header(path, index)._replace(name=Path(f"{path}#{index}"))
        stacks[tile.stage_position or index, tile.header.size].append(tile)
    depth = max(map(len, stacks.values()))
    if not 0 <= (plane or 0) < depth or (plane is None and depth > 1):
        raise CoalscopeError(
            f"{path} holds {depth} image(s) at each stage position. Choose one with plane=0 to "
            f"plane={depth - 1}, or with --plane on the command line."
        )
    return [stack[plane or 0] for stack in stacks.values() if len(stack) == depth]


def _read_headers(paths: list[Path], plane: int | None, result: StitchResult) -> list[_Tile]:
    """Return the tiles that share the commonest channels, bit depth and pixel size."""
    if len(paths) == 1:
        tiles = _read_planes(paths[0], plane)
    else:
        tiles = list(run_batch(partial(_read_header, plane=plane), paths, result).values())
    kinds = [_describe_pixels(tile) for tile in tiles]
    expected = max(kinds, key=Counter(kinds).__getitem__, default="")
    for tile, kind in zip(tiles, kinds, strict=True):
        if kind != expected:
            error = CoalscopeError(f"{tile.name} is {kind}, but the other tiles are {expected}.")
            result.failed.append((tile.name, error))
    tiles = [tile for tile, kind in zip(tiles, kinds, strict=True) if kind == expected]
    if len(tiles) < 2:
        reasons = " ".join(result.problems[:1])
        raise CoalscopeError(f"Stitching needs 2 or more tiles, not {len(tiles)}. {reasons}")
    return tiles


def _describe_pixels(tile: _Tile) -> str:
    channels = "RGB" if tile.header.shape[2:] else "grey"
    size = f"{tile.header.pixel_size:.3g} µm a pixel" if tile.header.pixel_size else "no pixel size"
    return f"{channels} {tile.dtype.name} with {size}"


def _create_flat_field_correction(
    mirror: Mirror | None, tiles: list[_Tile]
) -> Callable[[Micrograph], Micrograph]:
    if mirror is None:
        return lambda image: image
    correct = partial(remove_shading, mirror=read_mirror(mirror), required=True)
    correct(tiles[len(tiles) // 2].header)  # rejects a mirror of another size before the work
    return correct


def _read_stated_positions(
    tiles: list[_Tile], pixel_size: float | None, result: StitchResult
) -> tuple[Positions, float | None]:
    """Return the positions that files state, and the pixels in their unit."""
    unknown = np.nan, np.nan
    path = tile_positions.find_tile_configuration(tiles[0].path.parent)
    if path is None or tiles[0].name != tiles[0].path:
        scale = 1 / pixel_size if pixel_size else None
        return np.array([tile.stage_position or unknown for tile in tiles], float), scale
    positions = tile_positions.read_tile_configuration(path)
    by_key = {_normalize_name(name): position for name, position in positions.items()}
    stated = np.array([by_key.get(_normalize_name(tile.path.name), unknown) for tile in tiles])
    if np.isnan(stated).all():
        result.notes.append(f"{path} names none of the tiles, so it was not used.")
        return stated, 1
    present = {_normalize_name(entry.name) for entry in path.parent.iterdir()}
    for name in positions:
        if _normalize_name(name) not in present:
            error = CoalscopeError(
                f"{path.parent / name} is listed in {path.name}, but is missing."
            )
            result.failed.append((path.parent / name, error))
    return stated, 1


def _normalize_name(name: str) -> str:
    return normalize("NFC", name).casefold()


def _position_tiles(
    tiles: list[_Tile],
    dataset: ImageDataset,
    stated: Positions,
    scale: float | None,
    result: StitchResult,
) -> dict[int, BoundingBox]:
    """Return the box in the mosaic of each tile that can be positioned, and update `result`."""
    positions, estimated, is_prior_rejected = register_tiles(dataset, stated, scale)
    is_positioned = np.isfinite(positions[:, 0])
    for index in np.flatnonzero(~is_positioned).tolist():
        with result.attempt(tiles[index].name):
            dataset[index]  # raises, if the cause is a damaged file
            raise CoalscopeError(
                f"{tiles[index].name} cannot be placed: it matches no other tile, and has no "
                "usable position. Scan with an overlap of 10%, or give positions in "
                "TileConfiguration.txt."
            )
    if is_positioned.sum() < 2:
        raise CoalscopeError(f"No two tiles could be joined. {result.problems[-1]}")
    anchored = positions - positions[is_positioned][0]  # whole offsets then round exactly
    corners = np.rint(anchored) - np.nanmin(np.rint(anchored), axis=0)
    boxes = {
        index: BoundingBox.from_size(tiles[index].header.size).translate(*map(int, corners[index]))
        for index in np.flatnonzero(is_positioned).tolist()
    }
    result.positions = {tiles[index].name: box[:2] for index, box in boxes.items()}
    result.done = list(result.positions)
    result.estimated = [tiles[index].name for index in estimated]
    if is_prior_rejected:
        result.notes.append("The stated positions do not fit the overlaps, so they were not used.")
    if estimated:
        result.notes.append(
            "Placed by their neighbours or stated positions, as their overlaps could not be "
            f"matched: {', '.join(path.name for path in result.estimated)}."
        )
    return boxes


def _check_mosaic_size(
    target: FilePath, size: tuple[int, int], boxes: Iterable[BoundingBox]
) -> None:
    if sum(np.prod(box.size) for box in boxes) < MIN_COVERAGE * size[0] * size[1]:
        raise CoalscopeError(
            f"The tiles' positions span {size[1]} x {size[0]} pixels, of which they cover under "
            f"{MIN_COVERAGE:.0%}. Stitch one scan at a time, and check the unit of the positions."
        )
    check_sides(target, size)


def _blend_tiles(canvas: DiskArray, tiles: Iterable[tuple[np.ndarray, BoundingBox]]) -> None:
    """Accumulate a weighted mean of the tiles. Zero in every channel is reserved for no data."""
    blended: list[BoundingBox] = []
    for image, box in tiles:
        pixels = _reserve_zero(image, canvas.dtype)
        previous = np.atleast_3d(canvas[box.to_slices()])
        previous_weights = np.zeros(box.size, np.float32)
        for other in blended:
            if shared := box.intersect(other):
                previous_weights[shared.to_slices(box)] += _compute_weights(other, shared)
        rows, columns = np.nonzero(previous_weights)
        old = previous[rows, columns]
        new = pixels[rows, columns]
        weights = _compute_weights(box, box)[rows, columns] * _has_signal(new)
        total = weights + previous_weights[rows, columns] * _has_signal(old)
        mean = old + (weights / np.maximum(total, 1))[:, None] * (new - old.astype(np.float32))
        mean = (mean if canvas.dtype.kind == "f" else np.rint(mean)).astype(canvas.dtype)
        is_lost = ~_has_signal(mean)
        mean[is_lost] = old[is_lost]
        pixels[rows, columns] = mean
        canvas[box.to_slices()] = pixels.reshape(image.shape)
        blended.append(box)


def _has_signal(pixels: np.ndarray) -> np.ndarray:
    return np.logical_or.reduce([channel != 0 for channel in np.moveaxis(pixels, -1, 0)])


def _reserve_zero(image: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return (H, W, C) pixels with pure black raised by one level, and with gaps set to zero."""
    pixels = np.atleast_3d(np.array(image, dtype))
    if image.dtype == bool:
        pixels *= 255
    pixels[~_has_signal(pixels)] = np.finfo(dtype).tiny if dtype.kind == "f" else 1
    if (has_data := getattr(image, "has_data", None)) is not None:
        pixels[~has_data] = 0
    return pixels


def _compute_weights(tile: BoundingBox, region: BoundingBox) -> np.ndarray:
    """Return a tile's weights over `region`: the product of the distances to its edges."""
    ramps = [
        np.minimum(np.arange(side) + 1, side - np.arange(side))[part].astype(np.float32)
        for side, part in zip(tile.size, region.to_slices(tile), strict=True)
    ]
    return np.outer(*ramps)
