"""Writing masks with their pixel size, class names and provenance."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from coalscope._utils.atomic_write import FilePath, open_atomic
from coalscope._utils.errors import CoalscopeError
from coalscope.data.legend import Legend, Names
from coalscope.data.tagged import get_label_dtype, get_legend
from coalscope.io._pixel_sizes import INCH
from coalscope.io.images import open_image
from coalscope.io.listing import is_annotation
from coalscope.io.record import Record

TIFF_SUFFIXES = (".tif", ".tiff")


def read_record(path: FilePath) -> Record | None:
    """Return a label file's record without reading its pixels.

    Parameters
    ----------
    path : path
        A mask or a label file.

    Returns
    -------
    Record or None
        None for a file that another program wrote.

    Examples
    --------
    >>> import tempfile
    >>> from coalscope import io
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     io.write_mask(f"{directory}/a.png", [[0, 7]], pixel_size=0.5)
    ...     io.read_record(f"{directory}/a.png").pixel_size
    0.5
    """
    if is_annotation(path):
        return None
    with open_image(path, plane=0) as raster:
        return raster.record


def provenance(path: FilePath) -> str | None:
    """Return the text that was stored as ``provenance=`` when a label file was written.

    Parameters
    ----------
    path : path
        A mask or a label file.

    Returns
    -------
    str or None

    Examples
    --------
    >>> import tempfile
    >>> from coalscope import io
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     io.write_mask(f"{directory}/a.png", [[0]], provenance="checked")
    ...     io.provenance(f"{directory}/a.png")
    'checked'
    """
    record = read_record(path)
    return record.provenance if record else None


def write_mask(
    path: FilePath,
    mask: ArrayLike,
    *,
    pixel_size: float | None = None,
    names: Names | None = None,
    provenance: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write labels as a grey PNG or a pyramidal OME-TIFF, whole or not at all.

    Parameters
    ----------
    path : path
        Ends in ``.png``, ``.tif`` or ``.tiff``.
    mask : array of shape (H, W)
        Integers or booleans.
    pixel_size : float, optional
        In µm, for `pixel_size` to read back. By default, the mask's own.
    names : dict or Legend, optional
        From label to class name, for `class_names` to read back. By default, the mask's legend.
    provenance : str, optional
        Any short text, for `provenance` to read back.
    overwrite : bool, default=False
        Whether to replace an existing file.

    Examples
    --------
    >>> import tempfile
    >>> from coalscope import io
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     io.write_mask(f"{directory}/a.png", [[0, 1]], names={0: "pore", 1: "wall"})
    ...     io.read_mask(f"{directory}/a.png").legend.names
    {0: 'pore', 1: 'wall'}
    """
    legend = get_legend(mask) if names is None else Legend.of((), names)
    size = getattr(mask, "pixel_size", None) if pixel_size is None else pixel_size
    record = Record(legend, size, provenance)
    path = Path(path)
    mask = np.asarray(mask)
    if mask.ndim != 2 or mask.size == 0 or mask.dtype.kind not in "biu":
        raise CoalscopeError(f"mask must be (H, W) integers, not {mask.shape} {mask.dtype}.")
    mask = mask.astype(get_label_dtype([int(mask.min()), int(mask.max())]), copy=False)
    with open_atomic(path, overwrite, (".png", *TIFF_SUFFIXES)) as partial_path:
        if path.suffix.lower() == ".png":
            _write_png(partial_path, mask, record)
        else:
            write_labels(partial_path, [mask], (len(mask), mask.shape[1]), mask.dtype, record)


def write_labels(
    path: Path,
    blocks: Iterable[np.ndarray],
    size: tuple[int, int],
    dtype: np.dtype,
    record: Record,
) -> None:
    """Write blocks of rows of labels as an OME-TIFF."""
    from coalscope.io.pyramid import write_pyramid

    write_pyramid(
        path,
        [blocks],
        size,
        dtype,
        channel_names=["labels"],
        pixel_size=record.pixel_size,
        description=record.text(),
    )


def _write_png(path: Path, mask: np.ndarray, record: Record) -> None:
    from PIL import Image, PngImagePlugin

    if mask.dtype not in (np.uint8, np.uint16):
        raise CoalscopeError(
            f"PNG holds 0 to 65535, not {mask.min()} to {mask.max()}. Write a .tif file."
        )
    info = PngImagePlugin.PngInfo()
    info.add_text("Description", record.text())
    size = record.pixel_size or 0
    dpi = (INCH / size,) * 2 if size > 1e-3 else None  # PNG's own field holds nothing finer
    Image.fromarray(mask).save(path, "PNG", pnginfo=info, dpi=dpi)
