"""Reading an image, in the format that its content indicates."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np

from coalscope._utils.atomic_write import FilePath
from coalscope.data import tag_array
from coalscope.io.listing import check_supported_suffix, detect_format, is_annotation, read_header
from coalscope.io.raster import Raster, UnusableFileError, wrap_decoder_errors


def open_image(path: FilePath, *, plane: int | None = None) -> Raster:
    """Open an image to read it a few rows at a time.

    Parameters
    ----------
    path : path
        A TIFF or CZI file, of which only the requested region is decoded, or a PNG, JPEG, BMP,
        WebP, LIF or ND2 file, of which the plane is decoded whole.
    plane : int, optional
        Which image of a stack to read.

    Returns
    -------
    Raster
        A context manager with ``shape`` and ``dtype``. ``raster[a:b]`` equals
        ``read_image(path)[a:b]``.

    Examples
    --------
    >>> import tempfile
    >>> from coalscope import io
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     io.write_mask(f"{directory}/a.png", [[0, 7]], pixel_size=0.5)
    ...     with io.open_image(f"{directory}/a.png") as raster:
    ...         raster.shape, raster[:, 1:].tolist()
    ((1, 2), [[7]])
    """
    path = Path(path)
    with wrap_decoder_errors(path), ExitStack() as on_failure:
        raster = on_failure.enter_context(_create_raster(path))
        raster._open_plane(plane)
        on_failure.pop_all()
    return raster


def _create_raster(path: Path) -> Raster:
    """Return the reader for a file's content. Each decoder is imported on first use."""
    header = read_header(path)
    file_format = detect_format(header)
    if file_format not in ("PNG", "JPEG", "BMP"):  # which hold no preview, under any suffix
        check_supported_suffix(path)
    if file_format is None:
        problem = "is not a TIFF, PNG, JPEG, BMP, WebP, CZI, LIF or ND2 image"
        problem = problem if header else "is empty"
        raise UnusableFileError(f"{path} {problem}, or is truncated. Export it as TIFF or PNG.")
    if file_format == "TIFF":
        from coalscope.io._tiff import TiffRaster

        return TiffRaster(path)
    if file_format in ("CZI", "LIF", "ND2"):
        from coalscope.io._vendor_formats import RASTER_CLASSES

        return RASTER_CLASSES[file_format](path)
    from coalscope.io._pillow import PillowRaster

    return PillowRaster(path, file_format, header)


def read_image(path: FilePath, *, plane: int | None = None) -> np.ndarray:
    """Read an image as it looks, in the file's own bit depth.

    Parameters
    ----------
    path : path
        A TIFF, PNG, JPEG, BMP, WebP, CZI, LIF or ND2 file.
    plane : int, optional
        Which image of a stack to read, counted in the order of the file's axes.

    Returns
    -------
    ndarray of shape (H, W) or (H, W, 3)
        Grey or RGB. Alpha is dropped, a palette is applied, and zero is black. It is tagged with
        the file's ``pixel_size``, ``white`` and ``has_data``, if it states any: see `data.Tagged`.

    Examples
    --------
    >>> import tempfile
    >>> from coalscope import io
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     io.write_mask(f"{directory}/a.png", [[0, 7]], pixel_size=0.5)
    ...     image = io.read_image(f"{directory}/a.png")
    >>> image.tolist(), image.pixel_size
    ([[0, 7]], 0.5)
    """
    with open_image(path, plane=plane) as raster:
        image = raster.micrograph()
        tags = {"pixel_size": image.pixel_size, "white": image.white}
        return tag_array(raster[:], **tags, has_data=image.data_in())


def pixel_size(path: FilePath, *, plane: int | None = None) -> float | None:
    """Return the side of a pixel in µm, or None if the file states no calibration.

    A resolution of 1200 dpi or less describes a screen or a printer, and gives None.

    Parameters
    ----------
    path : path
        An image or a mask.
    plane : int, optional
        Which image of a stack to query. The first, by default.

    Returns
    -------
    float or None

    Examples
    --------
    >>> import tempfile
    >>> from coalscope import io
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     io.write_mask(f"{directory}/a.png", [[0, 7]], pixel_size=0.5)
    ...     io.pixel_size(f"{directory}/a.png")
    0.5
    """
    if is_annotation(path):
        return None
    with open_image(path, plane=plane or 0) as raster:
        return raster.pixel_size()
