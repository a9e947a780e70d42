"""Parsing LabelMe JSON, QuPath GeoJSON, COCO JSON and ImageJ ROIs into shapes."""

import base64
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from io import BytesIO
from itertools import chain
from math import dist
from pathlib import Path, PureWindowsPath
from threading import Lock
from typing import Any

import numpy as np
from cachetools import LRUCache, cached
from PIL import Image, ImageDraw, TiffImagePlugin

from coalscope._utils.errors import USER_ERRORS, CoalscopeError
from coalscope._utils.extras import import_extra
from coalscope.io.annotations import (
    MALFORMED,
    UNLABELLED,
    Annotation,
    Shape,
    compute_ring_area,
    fill_polygon,
    normalize_class_name,
    parse_points,
)
from coalscope.io.listing import get_base_name
from coalscope.io.raster import UnusableFileError, get_file_identity, wrap_decoder_errors

LINE_WIDTH = 10  # pixels, as in LabelMe's own export
POINT_RADIUS = 5  # pixels, likewise
OVAL_VERTEX_COUNT = 360
_STROKE_TYPES = ("line", "linestrip", "point", "points")
_LABELME_MODES = ("1", "L", "P", "RGB", "RGBA", "LA", "PA")  # those that it opens with Pillow


def read_annotation(path: Path, plane: int | None = None, image: Path | None = None) -> Annotation:
    """Read the shapes on `plane`. From a COCO file, read those of `image`."""
    if path.suffix.lower() in (".roi", ".zip"):
        with wrap_decoder_errors(path):
            return _read_imagej(path, plane or 0)
    document = _load_json(path)
    with wrap_decoder_errors(path, MALFORMED):
        match document:
            case _CocoFile():
                return document.get_annotation(image)
            case {"shapes": list()}:
                return _parse_labelme(path, document)
            case {"geometry": _}:
                return _parse_qupath(path, [document], plane or 0)
            case {"features": items} | ([*_] as items) if all("geometry" in item for item in items):
                return _parse_qupath(path, items, plane or 0)
    raise UnusableFileError(f"{path} is neither LabelMe JSON, COCO JSON nor QuPath GeoJSON.")


def find_coco_images(path: Path, images: Iterable[Path]) -> list[Path]:
    """Return those of `images` that `path` annotates, if it is a COCO file."""
    with suppress(*USER_ERRORS):
        if path.suffix.lower() == ".json" and isinstance(coco := _load_json(path), _CocoFile):
            return [image for image in images if coco.find_entries(image)]
    return []


@cached(LRUCache(2), get_file_identity, Lock())  # a COCO file is read once for each image
def _load_json(path: Path) -> Any:
    try:
        document = json.loads(path.read_bytes())
    except UnicodeDecodeError:
        raise UnusableFileError(
            f"{path} is in another text encoding, such as GBK. Save it as UTF-8."
        ) from None
    except (ValueError, RecursionError) as error:
        raise UnusableFileError(f"{path} is not valid JSON. {error}.") from None
    match document:
        case {"images": list(), "annotations": list(), "categories": list()}:
            with wrap_decoder_errors(path, MALFORMED):
                return _CocoFile(path, document)
    return document


def _sort_by_area(areas: Iterable[tuple[float, Shape]]) -> list[Shape]:
    """Put the largest first: the order is arbitrary, and a region inside another must show."""
    return [shape for _, shape in sorted(areas, key=lambda pair: -pair[0])]


def _create_polygon(name: str, rings: list[np.ndarray]) -> tuple[float, Shape]:
    return max(map(compute_ring_area, rings)), Shape(name, partial(fill_polygon, rings))


def _parse_labelme(path: Path, document: dict[str, Any]) -> Annotation:
    shapes = [
        Shape(
            normalize_class_name(shape.get("label")),
            partial(_draw_labelme_shape, shape),
            shape.get("shape_type") in _STROKE_TYPES,
        )
        for shape in document["shapes"]
    ]
    height = document.get("imageHeight")
    width = document.get("imageWidth")
    size = (int(height), int(width)) if height and width else None
    image = path.parent / PureWindowsPath(document.get("imagePath") or "").as_posix()
    ignores_orientation = partial(_is_unrotated_in_labelme, str(document.get("version")))
    return Annotation(path, shapes, size, ignores_orientation, image)


def _is_unrotated_in_labelme(version: str, image: Path) -> bool:
    """Since version 6, LabelMe shows 16-bit and float TIFF files as they are stored."""
    if re.match(r"[0-5]\.", version) or image.suffix.lower() not in (".tif", ".tiff"):
        return False
    try:
        with TiffImagePlugin.TiffImageFile(image) as file:
            return file.mode not in _LABELME_MODES
    except SyntaxError:  # Pillow has no mode for it
        return True


def _draw_labelme_shape(shape: dict[str, Any], canvas: ImageDraw.ImageDraw, code: int) -> None:
    """Draw with Pillow, as LabelMe does, so that the mask equals its own export."""
    points = parse_points(shape["points"])
    flat = points.ravel().tolist()
    match shape.get("shape_type") or "polygon":
        case "polygon" | "oriented_rectangle":
            canvas.polygon(flat, fill=code, outline=code)
        case "rectangle":
            canvas.rectangle([*points.min(axis=0), *points.max(axis=0)], fill=code)
        case "circle":
            canvas.circle(flat[:2], dist(*points), fill=code)
        case "line" | "linestrip":
            canvas.line(flat, fill=code, width=LINE_WIDTH)
        case "point" | "points":
            for point in points.tolist():
                canvas.circle(point, POINT_RADIUS, fill=code)
        case "mask":
            patch = np.asarray(Image.open(BytesIO(base64.b64decode(shape["mask"]))))
            canvas.bitmap((int(flat[0]), int(flat[1])), Image.fromarray(patch > 0), fill=code)
        case other:
            raise CoalscopeError(f"unknown shape_type {other!r}")


def _parse_qupath(path: Path, features: list[dict[str, Any]], plane: int) -> Annotation:
    on_plane = [f for f in features if _get_qupath_plane(f) == plane and _get_qupath_class(f)]
    drawn = [feature for feature in on_plane if not _is_detection(feature)] or on_plane
    areas = [
        (_get_qupath_class(f), rings) for f in drawn for rings in _iter_polygons(f["geometry"])
    ]
    if features and not areas:
        raise UnusableFileError(
            f"{path} has no area with a classification on plane {plane}. In QuPath, give each "
            "annotation a class and export again; points and lines cover no pixels."
        )
    # QuPath counts no class whose name ends in a star. Region* is only a frame around the others.
    polygons = [
        _create_polygon(
            UNLABELLED if re.search(r"\*(:|$)", name) else normalize_class_name(name), rings
        )
        for name, rings in areas
        if not name.startswith("Region*")
    ]
    return Annotation(path, _sort_by_area(polygons))


def _get_qupath_plane(feature: dict[str, Any]) -> int | None:
    """Return the index in a stack of depths or of times."""
    plane = (feature["geometry"] or {}).get("plane") or {}
    depth = plane.get("z", 0)
    time = plane.get("t", 0)
    return None if depth and time else depth or time


def _is_detection(feature: dict[str, Any]) -> bool:
    """Return whether a feature is a tile, cell or detection, in any QuPath version's terms."""
    properties = feature.get("properties") or {}
    kind = properties.get("objectType") or properties.get("object_type") or feature.get("id")
    return bool(re.fullmatch(r"(?i)(path)?(tile|cell|detection|tma_?core)(object)?", str(kind)))


def _get_qupath_class(feature: dict[str, Any]) -> str:
    return _format_classification((feature.get("properties") or {}).get("classification") or {})


def _format_classification(classification: dict[str, Any] | str) -> str:
    if isinstance(classification, str):
        return classification
    name = classification.get("name") or ": ".join(classification.get("names", ()))
    parent = classification.get("parentClass")
    return f"{_format_classification(parent)}: {name}" if parent else name


def _iter_polygons(geometry: dict[str, Any] | None) -> Iterator[list[np.ndarray]]:
    """Yield each polygon as its outline followed by its holes."""
    match geometry:
        case {"type": "Polygon", "coordinates": [_, *_] as rings}:
            yield [parse_points(ring) for ring in rings]
        case {"type": "MultiPolygon", "coordinates": polygons}:
            yield from ([parse_points(ring) for ring in rings] for rings in polygons)
        case {"type": "GeometryCollection", "geometries": parts}:
            yield from (polygon for part in parts for polygon in _iter_polygons(part))
        case None | {"coordinates": []}:
            pass
        case {"type": "Point" | "MultiPoint" | "LineString" | "MultiLineString"}:
            pass
        case _:
            raise CoalscopeError(f"unknown geometry {str(geometry)[:60]}")


class _CocoFile:
    """The annotations of many images. An image with none is unlabeled, and is not indexed."""

    def __init__(self, path: Path, document: dict[str, Any]) -> None:
        self._path = path
        self._names = {str(item["id"]): item["name"] for item in document["categories"]}
        self._objects = defaultdict[str, list[dict]](list)
        for item in document["annotations"]:
            self._objects[str(item["image_id"])].append(item)
        self._entries = defaultdict[str, list[dict]](list)
        for entry in document["images"]:
            if str(entry["id"]) in self._objects:
                name = PureWindowsPath(entry["file_name"]).name
                self._entries[get_base_name(Path(name))].append(entry)

    def find_entries(self, image: Path) -> list[dict]:
        """Return the entries named as `image` is. Of several, prefer those of its exact path."""
        entries = self._entries.get(get_base_name(image), [])
        target = PureWindowsPath(image.absolute()).parts
        parts = [PureWindowsPath(entry["file_name"]).parts[-2:] for entry in entries]
        exact = [e for e, end in zip(entries, parts, strict=True) if target[-len(end) :] == end]
        return exact or entries

    def get_annotation(self, image: Path | None) -> Annotation:
        """Return the shapes of `image`. Without it, a file of several images has no size."""
        entries = self.find_entries(image) if image else [*chain(*self._entries.values())]
        if image and len(entries) != 1:
            raise UnusableFileError(
                f"{self._path} annotates {len(entries)} images named {image.name}, but 1 is "
                "required. Check the file_name entries."
            )
        objects = (item for entry in entries for item in self._objects[str(entry["id"])])
        shapes = _sort_by_area(area for item in objects for area in self._parse_object(item))
        annotation = Annotation(self._path, shapes, ignores_orientation=lambda _: False)
        annotation.image_count = len(entries)
        if len(entries) == 1 and entries[0].get("height") and entries[0].get("width"):
            annotation.size = int(entries[0]["height"]), int(entries[0]["width"])
        return annotation

    def _parse_object(self, item: dict[str, Any]) -> list[tuple[float, Shape]]:
        name = normalize_class_name(self._names[str(item["category_id"])])
        match item.get("segmentation"):
            case {"counts": counts, "size": [height, _]}:
                counts = _decode_coco_counts(counts) if isinstance(counts, str) else counts
                return [(sum(counts[1::2]), Shape(name, partial(_draw_coco_runs, counts, height)))]
            case [_, *_] as parts:
                rings = (parse_points(np.reshape(part, (-1, 2))) for part in parts)
                return [_create_polygon(name, [ring]) for ring in rings]
        raise UnusableFileError(
            f"{self._path} has only a bounding box for annotation {item.get('id')} ({name}). "
            "Export polygons or masks (COCO segmentation), or delete that annotation."
        )


def _decode_coco_counts(text: str) -> list[int]:
    """Decode signed 5-bit groups, in which each count after the third is a difference."""
    counts: list[int] = []
    value = shift = 0
    for character in text:
        group = ord(character) - 48
        value |= (group & 31) << shift
        shift += 5
        if not group & 32:  # the last group of this count, whose top bit is the sign
            value -= (group & 16) << (shift - 4)
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts


def _draw_coco_runs(counts: list[int], height: int, canvas: ImageDraw.ImageDraw, code: int) -> None:
    """Draw column-major runs that are alternately outside and inside the object."""
    if height != canvas.im.size[1] or sum(counts) != height * canvas.im.size[0] or min(counts) < 0:
        raise CoalscopeError("a run-length mask is not of its image's size")
    ends = np.cumsum(counts).tolist()
    for start, stop in zip(ends[::2], ends[1::2], strict=False):
        for column in range(start // height, -(-stop // height) if stop > start else 0):
            top = max(start - column * height, 0)
            canvas.rectangle((column, top, column, min(stop - column * height, height) - 1), code)


def _read_imagej(path: Path, plane: int) -> Annotation:
    roifile = import_extra("roifile", "formats")
    rois = roifile.roiread(path)
    areas = []
    strokes = []
    for roi in rois if isinstance(rois, list) else [rois]:
        is_on_plane = (roi.position or roi.z_position) in (0, plane + 1)
        if not is_on_plane or roi.subtype.name in ("TEXT", "ARROW", "IMAGE"):
            continue
        name = _get_roi_class(roi.name, roi.group)
        rings = [parse_points(ring) for ring in roi.coordinates(multi=True)]
        if roi.roitype.name == "OVAL":  # roifile's outline is too coarse to measure
            angles = np.linspace(0, 2 * np.pi, OVAL_VERTEX_COUNT, endpoint=False)
            corner = [roi.xd, roi.yd] if roi.subpixelrect else [roi.left, roi.top]
            sides = (
                [roi.widthd, roi.heightd]
                if roi.subpixelrect
                else [roi.right - roi.left, roi.bottom - roi.top]
            )
            rings = [corner + (np.column_stack([np.cos(angles), np.sin(angles)]) + 1) * sides / 2]
        if roi.roitype.name in ("LINE", "FREELINE", "POLYLINE", "ANGLE", "POINT"):
            kind = "points" if roi.roitype.name == "POINT" else "linestrip"
            shape = {"shape_type": kind, "points": rings[0]}
            strokes.append(Shape(name, partial(_draw_labelme_shape, shape), is_stroke=True))
        else:
            areas.append(_create_polygon(name, rings))
    if not (areas or strokes):
        raise UnusableFileError(f"{path} has no area, line or point on plane {plane}.")
    return Annotation(path, _sort_by_area(areas) + strokes)


def _get_roi_class(name: str, group: int) -> str:
    """Return an ROI's name without its serial number, or else its group, or else "roi"."""
    if not name or re.fullmatch(r"\d+(-\d+)+", name):  # ImageJ's default: its coordinates
        return f"group {group}" if group else "roi"
    stem = re.sub(r"([-_ ]+\d+)+$", "", name)
    if stem.lower() in ("", "class", "group", "label", "phase", "type"):  # the number is the class
        stem = re.sub(r"(?<=\d)-\d+$", "", name)
    return normalize_class_name(stem)
