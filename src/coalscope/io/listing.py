"""Which files of a directory are images or masks, and in which format."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from unicodedata import normalize
from zipfile import BadZipFile, ZipFile

from coalscope._utils.atomic_write import FilePath
from coalscope.io.raster import UnusableFileError

IMAGE_SUFFIXES = (
    *(".bmp", ".btf", ".czi", ".jfif", ".jpeg", ".jpg", ".lif", ".nd2"),
    *(".png", ".tf8", ".tif", ".tiff", ".webp"),
)
ANNOTATION_SUFFIXES = (".geojson", ".json", ".roi", ".zip")
MASK_SUFFIXES = IMAGE_SUFFIXES + ANNOTATION_SUFFIXES
HEADER_BYTES = 4096  # enough to identify a format, and to tell a lossless WebP from a lossy one

_SIGNATURES = {
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "PNG": rb"\x89PNG",
    "JPEG": rb"\xff\xd8\xff",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "WebP": rb"RIFF....WEBP",
    "CZI": rb"ZISRAWFILE",
    "LIF": rb"p\0\0\0....\*",
    "ND2": rb"\xda\xce\xbe\x0a",
}
# Several of these are TIFF files whose only readable page is a preview.
_UNSUPPORTED_FORMATS = {
    ".vsi .ets .oib .oif .oir": "an Olympus (Evident) file. Export it as TIFF from cellSens, "
    "OlyVIA or Stream, or as OME-TIFF from Fiji or QuPath",
    ".arw .cr2 .cr3 .dng .nef .orf .raf .rw2": "a camera raw file. Develop it to a 16-bit TIFF",
    ".avif .dcm .dm3 .dm4 .emd .exr .gif .heic .heif .ims .j2k .jp2 .jxl .jxr .ktf .lof .mrc .mrxs "
    ".pbm .pcx .pgm .pnm .ppm .psb .psd .tga .vk4 .vk6 .xcf .xlef .zarr .zvi": "in an image "
    "format that coalscope does not read. Export it as TIFF or PNG",
}
_HIDDEN_PREFIXES = (".", "__MACOSX", "__pycache__", "@eaDir")


def list_images(file_or_folder: FilePath) -> list[Path]:
    """Return the images directly inside a directory, or a single file by itself.

    Hidden files, such as ``._a.png``, and files with other suffixes are skipped.

    Parameters
    ----------
    file_or_folder : path
        A directory, or a file.

    Returns
    -------
    list of Path
        Sorted by name.

    Raises
    ------
    FileNotFoundError
        If the path does not exist, or the directory holds no image.

    Examples
    --------
    >>> import tempfile
    >>> from coalscope import io
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     io.write_mask(f"{directory}/a.png", [[0, 7]])
    ...     [path.name for path in io.list_images(directory)]
    ['a.png']
    """
    path = Path(file_or_folder)
    paths = [path] if path.is_file() else list_files(path, IMAGE_SUFFIXES)
    if not paths:
        reasons = [f" {error}" for _, error in find_unreadable_images(path)[:1]]
        raise FileNotFoundError(
            f"{path} holds no images ({', '.join(IMAGE_SUFFIXES)}).{''.join(reasons)}"
        )
    return paths


def find_unreadable_images(directory: FilePath) -> list[tuple[Path, UnusableFileError]]:
    """Return the entries of `directory` that are images but that `list_images` omits."""
    failures = []
    for path in list_visible_entries(directory) if Path(directory).is_dir() else []:
        try:
            check_supported_suffix(path)
        except UnusableFileError as error:
            failures.append((path, error))
            continue
        if path.suffix.lower() not in MASK_SUFFIXES and path.is_file():
            with suppress(OSError):
                if file_format := detect_format(read_header(path)):
                    message = (
                        f"{path} is a {file_format} image under another suffix. Rename it to end "
                        f"in .{file_format.lower()}, or move it out of the directory."
                    )
                    failures.append((path, UnusableFileError(message)))
    return failures


def check_supported_suffix(path: Path) -> None:
    """Reject a file whose suffix is that of an image format with no reader."""
    for suffixes, remedy in _UNSUPPORTED_FORMATS.items():
        if path.suffix.lower() in suffixes.split():
            raise UnusableFileError(f"{path} is {remedy}.")


def read_header(path: Path) -> bytes:
    """Return the first `HEADER_BYTES` of a file."""
    with path.open("rb") as file:
        return file.read(HEADER_BYTES)


def read_text_lines(path: Path) -> list[tuple[int, str]]:
    """Return the number and stripped text of each line that is not blank."""
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise UnusableFileError(f"{path} is not in UTF-8 or UTF-16. Save it as UTF-8.") from None
    return [
        (number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()
    ]


def detect_format(header: bytes) -> str | None:
    """Return the name of the image format whose signature starts `header`."""
    matches = (name for name, pattern in _SIGNATURES.items() if re.match(pattern, header, re.S))
    return next(matches, None)


def get_natural_sort_key(name: FilePath) -> tuple[list[str | int], str]:
    """Return a key that sorts in any case, and numbers by value: K2 before K10."""
    parts = re.split(r"(\d+)", normalize("NFKC", str(name)).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(name)


def list_visible_entries(directory: FilePath) -> list[Path]:
    """Return a directory's sorted entries, without those that operating systems create."""
    paths = Path(directory).iterdir()
    return sorted(path for path in paths if not path.name.startswith(_HIDDEN_PREFIXES))


def list_files(directory: FilePath, suffixes: Collection[str]) -> list[Path]:
    """Return the files that have one of `suffixes`, in any case. A ZIP must hold ImageJ ROIs."""
    return [
        path
        for path in list_visible_entries(directory)
        if path.suffix.lower() in suffixes and not path.is_dir() and not _is_other_archive(path)
    ]


def _is_other_archive(path: Path) -> bool:
    if path.suffix.lower() == ".zip":
        with suppress(BadZipFile, OSError), ZipFile(path) as archive:
            return not any(name.lower().endswith(".roi") for name in archive.namelist())
    return False


def is_annotation(path: FilePath) -> bool:
    """Return whether `path` has the suffix of a file of vector shapes."""
    return Path(path).suffix.lower() in ANNOTATION_SUFFIXES


def get_base_name(path: Path) -> str:
    """Return a file's name in lower case and without image suffixes: "a" for A.ome.TIF.json."""
    while path.suffix.lower() in (*MASK_SUFFIXES, ".ome"):
        path = path.with_suffix("")
    return normalize("NFC", path.name).casefold()
