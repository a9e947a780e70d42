"""Zeiss CZI, Leica LIF and Nikon ND2, each through its own library."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np

from coalscope._utils.extras import import_extra
from coalscope.data import BoundingBox
from coalscope.io._pixel_sizes import validate_pixel_size
from coalscope.io.raster import Raster, UnusableFileError, check_allocation

_PLANE_AXES = ("Y", "X", "S")  # S is the samples of a pixel


class CziRaster(Raster):
    """One plane of one scene at full resolution, with mosaic tiles at their recorded positions."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._file = import_extra("czifile", "formats").CziFile(path, squeeze=False)

    def _open_plane(self, plane: int | None) -> None:
        scenes = list(self._file.scenes.values())
        planes = []
        for scene in scenes:
            spans = zip(scene.dims, scene.start, scene.shape, strict=True)
            axes = {axis: range(start, start + length) for axis, start, length in spans}
            planes += [(scene, indices) for indices in _list_plane_indices(axes)]
        scene, indices = self._select_plane(planes, plane, _format_axes(s.sizes for s in scenes))
        self._image = scene(**indices) if indices else scene
        self._left, self._top, width, height = scene.bbox
        corner_axes = [[entry.dims.index(axis) for axis in "YX"] for entry in self._entries]
        self._tile_boxes = [
            BoundingBox(entry.start[y], entry.start[x], entry.stop[y], entry.stop[x])
            for entry, (y, x) in zip(self._entries, corner_axes, strict=True)
        ]
        dtype = np.dtype(self._entries[0].dtype)
        bit_depth = int(self._find_text("Information/Image/ComponentBitCount") or 0)
        self._set_bit_depth(bit_depth if bit_depth > 8 else 0, dtype)
        if [box.size for box in self._tile_boxes] != [(height, width)]:
            self._gap_readers.append(self._find_unscanned_pixels)
        self._set_layout((height, width), self._entries[0].shape[-1], dtype)

    @cached_property
    def _entries(self) -> list:
        return [entry for entry in self._image.directory_entries if not entry.is_pyramid]

    def _find_text(self, xpath: str) -> str | None:
        metadata = self._file.xml_element
        return None if metadata is None else metadata.findtext(f".//{xpath}")

    def _get_file_box(self, rows: slice, columns: slice) -> BoundingBox:
        """Return a region in the file's coordinates, whose origin is arbitrary."""
        top = self._top + rows.start
        left = self._left + columns.start
        box = BoundingBox(top, left, self._top + rows.stop, self._left + columns.stop)
        check_allocation(self.path, box.size, self._prototype.nbytes)
        return box

    def _read_region(self, rows: slice, columns: slice) -> np.ndarray:
        box = self._get_file_box(rows, columns)
        if not any(map(box.intersect, self._tile_boxes)):  # czifile rejects such a region
            return np.zeros((*box.size, self._prototype.size), self._prototype.dtype)
        region = self._image(roi=(box.left, box.top, *box.size[::-1]))
        # With several threads, the order in which overlapping tiles are drawn is undefined.
        pixels = region.asarray(maxworkers=1).reshape(*box.size, -1)
        return pixels[..., : self._prototype.size].astype(self._prototype.dtype, copy=False)

    def _find_unscanned_pixels(self, rows: slice, columns: slice) -> np.ndarray:
        box = self._get_file_box(rows, columns)
        is_unscanned = np.ones(box.size, bool)
        for scanned in filter(None, map(box.intersect, self._tile_boxes)):
            is_unscanned[scanned.to_slices(box)] = False
        return is_unscanned

    def _read_pixel_size(self) -> float | None:
        width, height = (
            float(self._find_text(f"Scaling/Items/Distance[@Id='{axis}']/Value") or 0)
            for axis in "XY"
        )
        return validate_pixel_size(self.path, width, height, "m")

    def _read_stage_position(self) -> tuple[float, float] | None:
        pixel_size = self._read_pixel_size()
        return (self._top * pixel_size, self._left * pixel_size) if pixel_size else None

    def close(self) -> None:
        self._file.close()


class _FrameRaster(Raster):
    """A format whose library reads a whole plane at a time."""

    @abstractmethod
    def _read_frame(self) -> np.ndarray:
        """Return the plane, in any shape that has its pixels and samples in C order."""

    @cached_property
    def _frame(self) -> np.ndarray:
        check_allocation(self.path, self.size, self._prototype.nbytes)
        return self._read_frame().reshape(*self.size, -1)

    def _read_region(self, rows: slice, columns: slice) -> np.ndarray:
        return self._frame[rows, columns].copy()  # a view could outlive the file's memory map


class LifRaster(_FrameRaster):
    """One plane of one series. Each tile of an unmerged tile scan is a plane."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._file = import_extra("liffile", "formats").LifFile(path)

    def _open_plane(self, plane: int | None) -> None:
        images = [image for image in self._file.images if {"Y", "X"} <= set(image.dims)]
        if not images:
            raise UnusableFileError(f"{self.path} holds no series with X and Y axes.")
        planes = [
            (image, indices)
            for image in images
            for indices in _list_plane_indices({k: range(n) for k, n in image.sizes.items()})
        ]
        axes = _format_axes(image.sizes for image in images)
        self._image, self._indices = self._select_plane(planes, plane, axes)
        channels = self._image.xml_element.findall("./Data/Image//ChannelDescription")
        if channels:
            channel = channels[min(self._indices.get("C", 0), len(channels) - 1)]
            self._set_bit_depth(int(channel.get("Resolution", 0)), self._image.dtype)
        sizes = self._image.sizes
        self._set_layout((sizes["Y"], sizes["X"]), sizes.get("S", 1), self._image.dtype)

    def _read_frame(self) -> np.ndarray:
        return self._image.frame(**self._indices)

    def _read_pixel_size(self) -> float | None:
        coordinates = self._image.coords  # in meters
        if not {"Y", "X"} <= coordinates.keys():
            return None
        width, height = (float(abs(coordinates[axis][1] - coordinates[axis][0])) for axis in "XY")
        return validate_pixel_size(self.path, width, height, "m")

    def _read_stage_position(self) -> tuple[float, float] | None:
        tiles = self._image.xml_element.findall("./Data/Image/Attachment/Tile[@PosX][@PosY]")
        if len(tiles) <= (index := self._indices.get("M", 0)):
            return None
        return 1e6 * float(tiles[index].get("PosY")), 1e6 * float(tiles[index].get("PosX"))

    def close(self) -> None:
        self._file.close()


class Nd2Raster(_FrameRaster):
    """One channel of one frame. Each stage position is a frame."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._file = import_extra("nd2", "formats").ND2File(path)

    def _open_plane(self, plane: int | None) -> None:
        attributes = self._file.attributes
        planes = list(product(range(attributes.sequenceCount), range(attributes.channelCount or 1)))
        axes = _format_axes([self._file.sizes])
        self._frame_index, self._channel = self._select_plane(planes, plane, axes)
        self._set_bit_depth(attributes.bitsPerComponentSignificant, self._file.dtype)
        size = attributes.heightPx, attributes.widthPx
        self._set_layout(size, 3 if self._file.is_rgb else 1, self._file.dtype)

    def _read_frame(self) -> np.ndarray:
        frame = self._file.read_frame(self._frame_index)
        channels = frame.reshape(-1, *self.size, self._file.components_per_channel)
        return np.array(channels[self._channel, ..., 2::-1])  # color is stored as BGR

    def _read_pixel_size(self) -> float | None:
        channels = None if self._file.is_legacy else self._file.metadata.channels
        if channels and not all(channels[0].volume.axesCalibrated[:2]):
            return None  # nd2 reports 1 µm for an uncalibrated file
        voxel = self._file.voxel_size()
        return validate_pixel_size(self.path, voxel.x, voxel.y, "µm")

    def _read_stage_position(self) -> tuple[float, float] | None:
        if self._file.is_legacy:
            return None
        stage = self._file.frame_metadata(self._frame_index).channels[0].position.stagePositionUm
        return stage.y, stage.x

    def close(self) -> None:
        self._file.close()


RASTER_CLASSES: dict[str, Callable[[Path], Raster]] = {
    "CZI": CziRaster,
    "LIF": LifRaster,
    "ND2": Nd2Raster,
}


def _list_plane_indices(axes: Mapping[str, range]) -> list[dict[str, int]]:
    """Return each plane's index on every axis but `_PLANE_AXES`, with the last axis fastest."""
    outer = {axis: indices for axis, indices in axes.items() if axis not in _PLANE_AXES}
    return [dict(zip(outer, indices, strict=True)) for indices in product(*outer.values())]


def _format_axes(series: Iterable[Mapping[str, int]]) -> str:
    return "; ".join(
        ", ".join(f"{axis} {length}" for axis, length in sizes.items() if length > 1)
        for sizes in series
    )
