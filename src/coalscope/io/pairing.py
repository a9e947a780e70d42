"""The one rule for which mask belongs to which image."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from coalscope._utils.atomic_write import FilePath
from coalscope.io.listing import (
    IMAGE_SUFFIXES,
    MASK_SUFFIXES,
    get_base_name,
    is_annotation,
    list_files,
)

# The affixes of Cellpose, ilastik, ImageJ, QuPath, napari and nnU-Net are among these.
_MASK_AFFIX = re.compile(
    r"^(mask|label|roiset)s?([-_ ]|(?=\d))"
    r"|[-_. ]((cp_)?masks?|labels?|gt|ground[ _]?truth|annotations?"
    r"|roiset|seg|segmented|(simple[ _])?segmentation)$"
)
_IMAGE_AFFIX = re.compile(r"^(img|image)([-_ ]|(?=\d))|[-_. ](img|image|raw|orig|original|0000)$")


class Pairing(NamedTuple):
    """The result of `find_pairs`.

    Attributes
    ----------
    pairs : list of (image, mask)
        The matched paths. A COCO file is the mask of each image that it annotates.
    lone_images : list of Path
        The images with no mask.
    lone_masks : list of Path
        The masks with no image.
    clashes : dict of Path to str
        Each mask that fits several images or shares its image, with a message that says so.

    Examples
    --------
    >>> Pairing([(Path("a.tif"), Path("a.json"))], [Path("b.tif")], [], {}).lone_images[0].name
    'b.tif'
    """

    pairs: list[tuple[Path, Path]]
    lone_images: list[Path]
    lone_masks: list[Path]
    clashes: dict[Path, str]


def find_pairs(images: FilePath, masks: FilePath | None = None) -> Pairing:
    """Match images with masks by name, in any case, without decoding them.

    ``a.jpg``, ``a_img.tif`` and ``a_0000.png`` each go with ``a.png``, ``a_mask.png``,
    ``a_Simple Segmentation.tif``, ``a.json`` or ``a.geojson``. The closest name wins.
    A COCO file goes with every image that it annotates.

    Parameters
    ----------
    images : path
        A directory, or a single file.
    masks : path, optional
        A directory, or a single file. Two files are a pair whatever their names. By default the
        masks lie beside the images, and are the annotations and files named like ``a_mask.png``.

    Returns
    -------
    Pairing

    Examples
    --------
    >>> import tempfile
    >>> from coalscope import io
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     io.write_mask(f"{directory}/a.png", [[9, 200]])
    ...     io.write_mask(f"{directory}/a_mask.png", [[0, 1]])
    ...     [(image.name, mask.name) for image, mask in io.find_pairs(directory).pairs]
    [('a.png', 'a_mask.png')]
    """
    images = Path(images)
    masks = Path(masks or (images.parent if images.is_file() else images))
    if images.is_file() and masks.is_file():
        return Pairing([(images, masks)], [], [], {})
    image_paths = [images] if images.is_file() else list_files(images, IMAGE_SUFFIXES)
    mask_paths = [masks] if masks.is_file() else list_files(masks, MASK_SUFFIXES)
    if image_paths and image_paths[0].parent.samefile(masks.parent if masks.is_file() else masks):
        mask_paths = [
            p for p in mask_paths if is_annotation(p) or _MASK_AFFIX.search(get_base_name(p))
        ]
        mask_paths = mask_paths or _find_nnunet_masks(image_paths)
        mask_names = {path.name for path in mask_paths}
        image_paths = [path for path in image_paths if path.name not in mask_names]
    return _match_names(image_paths, mask_paths)


def _find_nnunet_masks(paths: list[Path]) -> list[Path]:
    """Return the masks of a directory in which every file is one of nnU-Net's a_0000 and a."""
    masks = [path for path in paths if not get_base_name(path).endswith("_0000")]
    names = {get_base_name(path) + suffix for path in masks for suffix in ("", "_0000")}
    return masks if names == {*map(get_base_name, paths)} else []


def _match_names(images: list[Path], masks: list[Path]) -> Pairing:
    by_name, by_stem, masks_by_image = (defaultdict[object, list[Path]](list) for _ in range(3))
    for image in images:
        by_name[get_base_name(image)].append(image)
        by_stem[_IMAGE_AFFIX.sub("", get_base_name(image))].append(image)
    pairing = Pairing([], [], [], {})
    for mask in masks:
        stem = get_base_name(Path(_MASK_AFFIX.sub("", get_base_name(mask))))
        if is_annotation(mask):  # an image named a_roi.tif is a crop, not a mask
            stem = re.sub(r"[-_. ]rois?$", "", stem)
        matches = by_name[get_base_name(mask)] or by_name[stem] or by_stem[stem]
        if matches[1:]:
            message = f"{mask} matches both {matches[0]} and {matches[1]}. Rename one."
            pairing.clashes[mask] = message
        if not matches and mask.suffix.lower() == ".json":
            from coalscope.io._annotation_formats import find_coco_images  # loads Pillow

            matches = find_coco_images(mask, images)
        for image in matches:
            masks_by_image[image].append(mask)
        if not matches:
            pairing.lone_masks.append(mask)
    ambiguous_masks = set(pairing.clashes)
    for image in images:
        if not (candidates := masks_by_image[image]):
            pairing.lone_images.append(image)
        elif candidates[1:]:
            message = f"{image} has several masks: {', '.join(map(str, candidates))}. Keep one."
            pairing.clashes.update(dict.fromkeys(candidates, message))
        elif candidates[0] not in ambiguous_masks:
            pairing.pairs.append((image, candidates[0]))
    return pairing
