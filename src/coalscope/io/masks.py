"""Reading mask images and annotations as labels."""

import re
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Integer

from coalscope._utils.atomic_write import FilePath
from coalscope._utils.batch import BatchResult
from coalscope._utils.errors import USER_ERRORS
from coalscope._utils.parallel import map_parallel
from coalscope.data import tag_array
from coalscope.data.counting import align_legends
from coalscope.data.legend import MAX_CLASSES, Legend, Names
from coalscope.io._annotation_formats import read_annotation
from coalscope.io._class_numbering import MaskSource, assign_labels
from coalscope.io._mask_images import MaskImage, open_mask, read_mask_image
from coalscope.io._run_length import RunLengthMask
from coalscope.io.annotations import Annotation
from coalscope.io.images import open_image
from coalscope.io.label_files import read_record
from coalscope.io.listing import is_annotation
from coalscope.io.pairing import find_pairs
from coalscope.io.raster import Raster, UnusableFileError

type Mask = Integer[np.ndarray, "H W"]
type ImageShape = Sequence[int] | None

MAX_LAYER_OVERLAP = 0.02  # of the overlap that two independent masks would have


class MaskSet(Sequence[Mask]):
    """Mask files with one legend. Each is decoded once, held compactly, and given on demand.

    Parameters
    ----------
    paths : iterable of paths
        Mask images, LabelMe or COCO JSON, QuPath GeoJSON, or ImageJ ROI files. A COCO file is
        listed once for each of its `images`.
    names : dict or Legend, optional
        The labels to use, such as ``{0: "background", 1: "pore"}`` or ``{0: "#000000",
        1: "#ff0000"}``. A dict must list every class. A legend gains those that it lacks.
    like : Legend, optional
        In place of `names`, a model's classes. They resolve what the files leave ambiguous, such
        as whether white is a colour or the value 255, but the masks keep their own labels.
    shapes : sequence of tuples, optional
        The shape of each mask's image, which GeoJSON and ROI files do not record.
    images : sequence of paths, optional
        Each mask's image, or None. The mask must fit it, takes its pixel size, and loses the rows
        of a data bar that the image loses.
    strokes : bool, optional
        Whether what annotations leave blank is unlabelled. If not, it is the class "background".
        By default it is unlabelled where classes are marked with lines and points.
    plane : int, optional
        The image of a stack that the masks belong to.
    outcome : BatchResult, optional
        Where to record an unusable file, which is then left out. By default it is an error.

    Attributes
    ----------
    paths : list of Path
        The files that could be read.
    images : list of Path or None
        The image of each.
    legend : Legend
        Also on each mask, as ``mask.legend``. Assign to it to rename classes.

    Examples
    --------
    >>> import tempfile
    >>> from coalscope import io
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     io.write_mask(f"{directory}/a.png", [[0, 1]], names={0: "pore", 1: "wall"})
    ...     masks = io.MaskSet([f"{directory}/a.png"], names={0: "wall", 1: "pore"})
    >>> masks[0].tolist()
    [[1, 0]]
    """

    def __init__(
        self,
        paths: FilePath | Iterable[FilePath],
        *,
        names: Names | None = None,
        like: Legend | None = None,
        shapes: Sequence[ImageShape] | None = None,
        images: Sequence[FilePath | None] | None = None,
        strokes: bool | None = None,
        plane: int | None = None,
        outcome: BatchResult | None = None,
    ) -> None:
        def load_file(job: tuple[Path, ImageShape, FilePath | None]) -> _MaskFile | None:
            path, shape, image = job
            with outcome.attempt(path) if outcome else nullcontext():
                file = _load_mask(path, shape, Path(image) if image else None, plane)
                _reject_instance_labels(file.source)
                return file
            return None

        paths = _to_paths(paths)
        missing = [None] * len(paths)
        jobs = zip(paths, shapes or missing, images or missing, strict=True)
        self._files = [file for file in map_parallel(load_file, jobs) if file]
        self.paths = [file.source.path for file in self._files]
        self.images = [file.image for file in self._files]
        _reject_class_layers(self._files)
        self.legend, self._labels = _align_labels(self._files, names, strokes, like)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        return self._files[index].decode_mask(self._labels[index], self.legend)


def read_mask(
    path: FilePath,
    *,
    names: Names | None = None,
    shape: ImageShape = None,
    strokes: bool | None = None,
) -> Mask:
    """Read one mask as integer labels, tagged with its ``legend`` and ``pixel_size``.

    Grey values and palette indices are the labels as they stand. Colours and class names are
    numbered in sorted order, so read files that belong together with `read_masks`.

    Parameters
    ----------
    path : path
        A mask image, LabelMe JSON, QuPath GeoJSON, ImageJ ROIs, or COCO JSON of one image.
    names : dict or Legend, optional
        The labels to use, as for `MaskSet`.
    shape : tuple, optional
        The image's shape, which GeoJSON and ROI files do not record. By default it is taken from
        an image of the same name in the same directory.
    strokes : bool, optional
        Whether what an annotation leaves blank is unlabelled, as for `MaskSet`.

    Returns
    -------
    ndarray of shape (H, W)

    Examples
    --------
    >>> import tempfile
    >>> from coalscope import io
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     io.write_mask(f"{directory}/a.png", [[0, 7]])
    ...     io.read_mask(f"{directory}/a.png").tolist()
    [[0, 7]]
    """
    file = _load_mask(Path(path), shape, None, None)
    if isinstance(file.source, MaskImage) and len(file.source.colors) > MAX_CLASSES + 1:
        return file.decode_mask({}, None)  # instance labels, which are not classes
    legend, (labels,) = _align_labels([file], names, strokes)
    return file.decode_mask(labels, legend)


def read_masks(
    paths: Iterable[FilePath],
    *,
    names: Names | None = None,
    shapes: Sequence[ImageShape] | None = None,
    strokes: bool | None = None,
) -> list[Mask]:
    """Read masks with one legend over all of them.

    Parameters
    ----------
    paths : iterable of paths
        Files of any kind that `read_mask` reads.
    names : dict or Legend, optional
        The labels to use. Pass the training set's `class_names` to number a test set alike.
    shapes : sequence of tuples, optional
        The shape of each mask's image, which GeoJSON and ROI files do not record.
    strokes : bool, optional
        Whether what annotations leave blank is unlabelled, as for `MaskSet`.

    Returns
    -------
    list of ndarray of shape (H, W)

    Examples
    --------
    >>> import tempfile
    >>> from coalscope import io
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     io.write_mask(f"{directory}/a.png", [[0, 1]], names={0: "pore", 1: "wall"})
    ...     masks = io.read_masks(io.list_images(directory))
    >>> masks[0].legend.labels("wall")
    [1]
    """
    return list(MaskSet(paths, names=names, shapes=shapes, strokes=strokes))


def class_names(
    paths: FilePath | Iterable[FilePath], *, strokes: bool | None = None
) -> dict[int, str] | None:
    """Return what the labels of `read_mask`, or of `read_masks` on several paths, stand for.

    Parameters
    ----------
    paths : path, or iterable of paths
        Files of any kind that `MaskSet` reads.
    strokes : bool, optional
        Whether what annotations leave blank is unlabelled, as for `MaskSet`.

    Returns
    -------
    dict or None
        From label to name, where the files name their classes. From label to ``"#rrggbb"`` for
        colour masks. None where the files hold only numbers.

    Examples
    --------
    >>> import tempfile
    >>> from coalscope import io
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     io.write_mask(f"{directory}/a.png", [[0, 1]], names={0: "pore", 1: "wall"})
    ...     io.class_names(f"{directory}/a.png")
    {0: 'pore', 1: 'wall'}
    """
    files = dict.fromkeys(_to_paths(paths))
    legends = [record.legend for path in files if (record := read_record(path))]
    if len(legends) == len(files):  # label files, whose pixels need not be read
        legend, _ = align_legends(legends)
    else:
        sources = [_reject_instance_labels(_read_source(path, None, None)) for path in files]
        legend, _ = assign_labels(sources, strokes)
    return legend.names if legend.given_names else None


def check_mask_size(
    mask: Path, image: FilePath, plane: int | None, size: tuple[int, int] | None = None
) -> tuple[tuple[int, int], float | None]:
    """Return an image's size and pixel size, once its mask is known to fit. Nothing is decoded."""
    if size is None and not is_annotation(mask):
        with open_mask(mask, plane) as raster:
            size = raster.size
    with open_image(image, plane=plane) as raster:
        height, width = raster.size
        if size and size not in (raster.size, (height + raster.data_bar_height, width)):
            raise UnusableFileError(
                f"{image} is {width} x {height} pixels, but its mask {mask} is {size[1]} x "
                f"{size[0]}. Export the mask at the image's size and orientation."
            )
        return raster.size, raster.pixel_size()


class _MaskFile(NamedTuple):
    source: MaskSource
    runs: RunLengthMask
    height: int | None  # of the image, which a mask that covers a data bar exceeds
    pixel_size: float | None
    image: Path | None

    def decode_mask(self, labels: dict[int, int], legend: Legend | None) -> Mask:
        pixels = self.runs.decode_labels(labels)[: self.height]
        return tag_array(pixels, legend=legend, pixel_size=self.pixel_size)


def _read_source(path: Path, plane: int | None, image: Path | None) -> MaskSource:
    return (
        read_annotation(path, plane, image) if is_annotation(path) else read_mask_image(path, plane)
    )


def _load_mask(path: Path, shape: ImageShape, image: Path | None, plane: int | None) -> _MaskFile:
    source = _read_source(path, plane, image)
    runs = (
        source.runs
        if isinstance(source, MaskImage)
        else _draw_annotation(source, shape, image, plane)
    )
    if not image:
        return _MaskFile(source, runs, None, source.pixel_size, None)
    (height, _), pixel_size = check_mask_size(path, image, plane, runs.size)
    return _MaskFile(source, runs, height, pixel_size or source.pixel_size, image)


def _draw_annotation(
    annotation: Annotation, shape: ImageShape, image: Path | None, plane: int | None
) -> RunLengthMask:
    """Rasterize shapes in the orientation in which `read_image` gives their image."""
    if annotation.image_count != 1:
        raise UnusableFileError(
            f"{annotation.path} annotates {annotation.image_count} images. Read it together with "
            "them, as in read_pairs(images, path), or with --images on the command line."
        )
    size = annotation.size or ((shape[0], shape[1]) if shape and not image else None)
    if raster := _read_image_header(annotation, image, plane, is_required=not size):
        if raster.is_reoriented and annotation.ignores_orientation(raster.path):
            stored_size = raster.apply_orientation(np.broadcast_to(0, raster.size)).shape
            if annotation.size in (None, stored_size):
                codes = raster.apply_orientation(
                    annotation.draw_mask(stored_size).decode_labels({})
                )
                return RunLengthMask.from_blocks([codes], raster.size)
        size = size or raster.size
    if not size:
        raise UnusableFileError(
            f"{annotation.path} does not record the size of its image. Put the image beside it "
            "under the same name, read both with read_pairs, or pass shape=(height, width)."
        )
    return annotation.draw_mask(size)


def _read_image_header(
    annotation: Annotation, image: Path | None, plane: int | None, is_required: bool
) -> Raster | None:
    """Return the closed `image`, or else the one that an annotation names or lies beside."""
    if not image and is_required:
        pairs = find_pairs(annotation.path.parent, annotation.path).pairs
        image = pairs[0][0] if pairs else None
    if image:
        with open_image(image, plane=plane) as raster:
            return raster
    with suppress(*USER_ERRORS):  # a LabelMe file is usable without its image
        if annotation.image and annotation.image.is_file():
            with open_image(annotation.image, plane=plane or 0) as raster:
                return raster
    return None


def _align_labels(
    files: list[_MaskFile], names: Names | None, strokes: bool | None, like: Legend | None = None
) -> tuple[Legend, list[dict[int, int]]]:
    file_legend, labels = assign_labels([file.source for file in files], strokes, like or names)
    legend, (mapping,) = align_legends([file_legend], Legend.of((), names))
    return legend, [{code: mapping[label] for code, label in table.items()} for table in labels]


def _reject_instance_labels(source: MaskSource) -> MaskSource:
    if isinstance(source, MaskImage) and source.has_instance_labels():
        raise UnusableFileError(
            f"{source.path} has {len(source.colors)} different values, like instance labels "
            f"that number each object. Give each class one value; the limit is {MAX_CLASSES}."
        )
    return source


def _reject_class_layers(files: list[_MaskFile]) -> None:
    """Reject binary masks such as a_pore.png and a_wall.png, which are layers of one field.

    Their names differ in a final word, and their foregrounds avoid each other far beyond chance.
    """
    binary = [
        file.source
        for file in files
        if isinstance(file.source, MaskImage) and not (file.image or file.source.legend)
        if len(file.source.colors) == 2
    ]
    for pair in pairwise(binary):
        first, second = (re.fullmatch(r"(.+[-_. ])([^\W\d_]{2,})", m.path.stem) for m in pair)
        if first and second and first[1] == second[1] and pair[0].size == pair[1].size:
            a, b = (mask.runs.decode_labels({}) != min(mask.colors) for mask in pair)
            if (
                a & b
            ).mean() < MAX_LAYER_OVERLAP * a.mean() * b.mean() and a.mean() * b.sum() > 100:
                raise UnusableFileError(
                    f"{pair[0].path} and {pair[1].path} look like two classes of one field, each "
                    "in its own file. Merge them into one mask with a value for each class."
                )


def _to_paths(paths: FilePath | Iterable[FilePath]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | PathLike) else [Path(path) for path in paths]
