"""Tile positions in files: Fiji's tile configuration, and a stitched mosaic's list of its tiles."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from coalscope._utils.errors import USER_ERRORS
from coalscope.io.images import open_image
from coalscope.io.listing import list_files, read_text_lines
from coalscope.io.raster import UnusableFileError

_CONFIGURATION_NAMES = ("tileconfiguration.registered.txt", "tileconfiguration.txt")
_NUMBER = r"\s*([-+]?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)\s*"
_TILE_LINE = re.compile(rf"([^;]+);[^;]*;\s*\({_NUMBER},{_NUMBER}(?:,{_NUMBER})?\)\s*")
_MOSAIC_KEY = "coalscope_mosaic"


def find_tile_configuration(directory: Path) -> Path | None:
    """Return the tile configuration in `directory`, preferring the one that Fiji has refined."""
    paths = {path.name.lower(): path for path in list_files(directory, [".txt"])}
    return next((paths[name] for name in _CONFIGURATION_NAMES if name in paths), None)


def read_tile_configuration(path: Path) -> dict[str, tuple[float, float]]:
    """Return the (row, column) in pixels of each file name in a Fiji tile configuration."""
    positions: dict[str, tuple[float, float]] = {}
    for number, line in read_text_lines(path):
        if line.startswith("#") or re.match(r"(dim|multiseries)\s*=", line):
            continue
        if not (match := _TILE_LINE.fullmatch(line)):
            raise UnusableFileError(
                f"{path}, line {number}: {line!r} is not of the form 'tile.tif; ; (x, y)', with "
                "decimal points. Correct it, or remove the file to stitch by the overlaps alone."
            )
        name = PureWindowsPath(match[1].strip()).name
        position = float(match[3]), float(match[2])
        if positions.setdefault(name, position) != position:
            raise UnusableFileError(f"{path}, line {number}: {name} has a second position.")
    return positions


def format_mosaic_description(tiles: Iterable[tuple[Path, str, tuple[int, int]]]) -> str:
    """Return the JSON that records each tile's name, file hash and (row, column) in a mosaic."""
    records = [
        {"name": path.name, "id": file_hash, "row": row, "column": column}
        for path, file_hash, (row, column) in tiles
    ]
    return json.dumps({_MOSAIC_KEY: {"tiles": records}})


def get_stitched_tile_ids(path: Path) -> set[str]:
    """Return the `hash_file` of each tile of a stitched mosaic. Any other file has none."""
    if path.suffix.lower() in (".tif", ".tiff"):
        with suppress(*USER_ERRORS), open_image(path, plane=0) as raster:
            if raster.description.startswith(f'{{"{_MOSAIC_KEY}"'):
                return {tile["id"] for tile in json.loads(raster.description)[_MOSAIC_KEY]["tiles"]}
    return set()
