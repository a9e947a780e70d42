"""Labelling a directory of images."""

from __future__ import annotations  # `inspect.signature` would evaluate the type-only imports

from collections.abc import Hashable, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from coalscope._utils.atomic_write import FilePath
from coalscope._utils.batch import BatchResult
from coalscope.data.legend import Names
from coalscope.io.specimens import Patterns, list_image_fields
from coalscope.mosaic.directories import assign_groups, update_label_directory
from coalscope.mosaic.files import LabelOptions
from coalscope.workflows.models import Model, load_fitted_model

if TYPE_CHECKING:
    from distributed import Client


def segment(
    model: Model,
    images: FilePath | Iterable[FilePath],
    folder: FilePath,
    specimens: Patterns | None = None,
    *,
    client: Client | None = None,
    groups: Sequence[Hashable] | None = None,
    names: Names | None = None,
    pixel_size: float | None = None,
    window: int | None = None,
    stride: int | None = None,
    plane: int | None = None,
    mirror: FilePath | None = None,
    match_light: bool = True,
    force: bool = False,
    overwrite: bool = False,
    verbose: bool | None = None,
) -> BatchResult:
    """Label every pixel of the images whose labels are missing or stale.

    Each directory of labels gets a record, ``segment.jsonl``, from which the report names the
    images that were refused, failed or were not reached, and those that overlap or repeat.

    Parameters
    ----------
    model : estimator or path
        A fitted segmenter or classifier, its file, or the directory of ``coalscope label``.
    images : path
        An image, or a directory. Each of its subdirectories is a specimen.
    folder : path
        The output directory, where ``K1/a.tif`` becomes ``K1/a_labels.ome.tif``.
    specimens : dict of str to list of str, optional
        Patterns for the file names of each specimen, in place of the directories. Only the images
        of one specimen may share a light correction.
    client, groups, overwrite
        As for `coalscope.mosaic.segment_files`.
    names, pixel_size, window, stride, plane, mirror, match_light, force, verbose
        As for `coalscope.mosaic.segment_file`.

    Returns
    -------
    BatchResult
        An unusable file is among its failures, and stops no other.

    Examples
    --------
    >>> [path.name for path in segment("segmenter.model", "images", "new_labels").done]
    ['a.png']
    """
    options = LabelOptions(
        pixel_size=pixel_size,
        plane=plane,
        mirror=mirror,
        match_light=match_light,
        force=force,
        window=window,
        stride=stride,
        names=names,
        overwrite=overwrite,
        verbose=verbose,
    )
    estimator = load_fitted_model(model)
    listing = list_image_fields(images, specimens, exclude=[mirror])
    if not specimens:
        assign_groups(listing, groups)
    model_name = Path(model).resolve().name if isinstance(model, str | PathLike) else ""
    return update_label_directory(estimator, listing, Path(folder), options, client, model_name)
