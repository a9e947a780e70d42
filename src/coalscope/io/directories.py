"""Training sets laid out as directories."""

import warnings
from difflib import get_close_matches
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np

from coalscope._utils.atomic_write import FilePath
from coalscope._utils.errors import CoalscopeError
from coalscope.data.labels import mask_invalid_pixels
from coalscope.data.legend import Names
from coalscope.io._mask_images import check_mask_name
from coalscope.io.images import read_image
from coalscope.io.listing import (
    IMAGE_SUFFIXES,
    find_unreadable_images,
    list_files,
    list_visible_entries,
)
from coalscope.io.masks import MaskSet, check_mask_size
from coalscope.io.pairing import Pairing, find_pairs

MAX_LIST_LENGTH = 200  # characters of file names in a warning


def read_class_folders(folder: FilePath, *, paths: bool = False) -> tuple[list[Any], np.ndarray]:
    """Read a directory that holds one subdirectory of images for each class.

    Parameters
    ----------
    folder : path
        The directory. Each class's subdirectory is searched to any depth.
    paths : bool, default=False
        Return the images' paths, which estimators read one at a time, in place of arrays.

    Returns
    -------
    X : list of ndarray, or of Path
    y : ndarray of str
        The name of each image's class directory.

    Examples
    --------
    >>> import tempfile
    >>> from coalscope import io
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     Path(directory, "fusinite").mkdir()
    ...     io.write_mask(f"{directory}/fusinite/a.png", [[9, 200]])
    ...     io.read_class_folders(directory)[1].tolist()
    ['fusinite']
    """
    directories = [entry for entry in list_visible_entries(folder) if entry.is_dir()]
    files = [(path, child.name) for child in directories for path in _list_images_below(child)]
    if not files:
        raise FileNotFoundError(
            f"{folder} has no class folders with images. Put each class's images in a folder of "
            f"its own, such as {Path(folder, 'fusinite', '001.png')}."
        )
    X = [path if paths else read_image(path) for path, _ in files]
    return X, np.array([name for _, name in files])


def _list_images_below(directory: Path) -> list[Path]:
    _warn_unreadable(directory)
    children = [entry for entry in list_visible_entries(directory) if entry.is_dir()]
    deeper = [path for child in children for path in _list_images_below(child)]
    return list_files(directory, IMAGE_SUFFIXES) + deeper


def _warn_unreadable(directory: FilePath) -> None:
    if failures := find_unreadable_images(directory):
        names = shorten(", ".join(path.name for path, _ in failures), MAX_LIST_LENGTH)
        warnings.warn(f"Skipping {names}. {failures[0][1]}", stacklevel=3)


def read_pairs(
    image_folder: FilePath,
    mask_folder: FilePath | None = None,
    *,
    paths: bool = False,
    names: Names | None = None,
    strokes: bool | None = None,
    plane: int | None = None,
) -> tuple[list[Any], list[Any]]:
    """Read images and their masks, matched by name as in `find_pairs`.

    Images with no mask are skipped with a warning, unless a spare mask suggests a misspelled name.

    Parameters
    ----------
    image_folder : path
        A directory of images, or one image.
    mask_folder : path, optional
        A directory of masks, one mask or a COCO file. By default the masks lie beside the images.
    paths : bool, default=False
        Return the paths of images and masks in place of arrays.
    names : dict or Legend, optional
        The labels to use, as for `MaskSet`.
    strokes : bool, optional
        Whether what annotations leave blank is unlabelled, as for `MaskSet`.
    plane : int, optional
        Which image of each stack to read.

    Returns
    -------
    X, y : lists of ndarray, or of Path
        The arrays are tagged: each mask has the set's legend, and its image's pixel size.
        Where an image holds no data, its mask has a spare label that is no class.

    Examples
    --------
    >>> import tempfile
    >>> from coalscope import io
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     io.write_mask(f"{directory}/a.png", [[9, 200]])
    ...     io.write_mask(f"{directory}/a_mask.png", [[0, 1]])
    ...     X, y = io.read_pairs(directory)
    >>> X[0].tolist(), y[0].tolist()
    ([[9, 200]], [[0, 1]])
    """
    _warn_unreadable(image_folder)
    pairing = find_pairs(image_folder, mask_folder)
    _check_pairing(pairing, image_folder)
    images, masks = map(list, zip(*pairing.pairs, strict=True))
    if paths:
        for image, mask in pairing.pairs:
            check_mask_size(mask, image, plane)
        return images, masks
    y = MaskSet(masks, names=names, images=images, strokes=strokes, plane=plane)
    X = [read_image(path, plane=plane) for path in images]
    validity_masks = (getattr(image, "has_data", None) for image in X)
    return X, [
        mask if has_data is None else mask_invalid_pixels(mask, ~has_data)
        for mask, has_data in zip(y, validity_masks, strict=True)
    ]


def _check_pairing(pairing: Pairing, image_directory: FilePath) -> None:
    if pairing.clashes:
        raise CoalscopeError(next(iter(pairing.clashes.values())))
    unpaired = {image.stem: image for image in pairing.lone_images}
    for mask in pairing.lone_masks:
        check_mask_name(mask)
        # Other programs write JSON files too, so one of those must resemble an image's name.
        cutoff = 0.5 if mask.suffix == ".json" else 0
        for name in get_close_matches(mask.stem, unpaired, 1, cutoff):
            raise FileNotFoundError(
                f"{unpaired[name]} has no mask, and {mask} has no image. If they belong together, "
                f"name the mask {name}_mask{mask.suffix}. If not, move it away."
            )
    if not (pairing.pairs or unpaired):
        raise FileNotFoundError(f"{image_directory} holds no images.")
    if not pairing.pairs:
        raise FileNotFoundError(
            f"{pairing.lone_images[0]} has no mask, nor has any other image. "
            "The mask of a.tif is named a.png, a_mask.png, a.json, a.geojson or a.zip."
        )
    if unpaired:
        image_count = len(pairing.pairs) + len(pairing.lone_images)
        warnings.warn(
            f"Using the {len(pairing.pairs)} of {image_count} images that have masks. "
            f"There is none for {shorten(', '.join(unpaired), MAX_LIST_LENGTH)}.",
            stacklevel=3,
        )
