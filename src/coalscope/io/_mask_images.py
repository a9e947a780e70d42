"""Decoding mask images: from the pixels that a program saved to the classes that were drawn."""

import re
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np

from coalscope.data.legend import MAX_CLASSES, Legend
from coalscope.data.micrograph import get_row_blocks
from coalscope.data.tagged import find_unique_labels
from coalscope.io._antialiasing import GRAY, MAX_PLAIN_INDICES, undo_antialiasing, undo_jpeg
from coalscope.io._class_tables import ClassTable, find_class_table
from coalscope.io._run_length import RunLengthMask
from coalscope.io.images import open_image
from coalscope.io.raster import Raster, UnusableFileError

type ClassKeys = dict[int, int | str]  # from a file's code to a label, or to a name without one

TRANSPARENT = -1  # in place of a color
INSTANCE_SAMPLE_BLOCKS = 8  # blocks of rows in which connected components are counted
_LABEL_STUDIO_NAME = re.compile(r"task-\d+-annotation-\d+-by-.+-\d+")


@dataclass
class MaskImage:
    """A code for each pixel, and the color (0xRRGGBB) of each code that occurs, in order."""

    path: Path
    runs: RunLengthMask
    colors: dict[int, int]
    is_numbered: bool  # whether the codes are the file's own numbers, which can serve as labels
    has_palette: bool
    legend: Legend | None  # of a label file, or from a table of pixel values
    pixel_size: float | None
    color_names: dict[int, str] = field(default_factory=dict)  # from a table of colors

    @property
    def size(self) -> tuple[int, int]:
        return self.runs.size

    def has_instance_labels(self) -> bool:
        """Return whether values number objects: there are too many, or each is a single patch."""
        if self.legend or not MAX_PLAIN_INDICES < len(self.colors) <= MAX_CLASSES + 1:
            return len(self.colors) > MAX_CLASSES + 1
        from skimage.measure import label

        blocks = islice(self.runs.iter_blocks(), INSTANCE_SAMPLE_BLOCKS)
        sample = np.concatenate([block for block, _ in blocks])
        return MAX_PLAIN_INDICES < label(sample).max() < 1.2 * len(find_unique_labels(sample))


def check_mask_name(path: Path) -> None:
    """Reject the exports of Label Studio and ilastik that are not masks."""
    if path.stem.endswith("_Probabilities"):
        raise _create_probability_error(path)
    if _LABEL_STUDIO_NAME.fullmatch(path.stem):
        raise UnusableFileError(
            f"{path} holds one class of a field, as Label Studio exports brush labels to PNG. "
            "Export them to COCO instead, or merge each task's files into one mask."
        )


def open_mask(path: Path, plane: int | None) -> Raster:
    """Open a plane of a stack of masks. A single mask serves for any plane."""
    check_mask_name(path)
    try:
        return open_image(path)
    except UnusableFileError:
        return open_image(path, plane=plane)


def read_mask_image(path: Path, plane: int | None) -> MaskImage:
    """Read a mask image of any kind, with the class names in a table beside it."""
    with open_mask(path, plane) as raster:
        pixel_size = raster.pixel_size()
        stored = undo_jpeg(raster.stored(), path) if raster.is_lossy else None
        blocks = (
            raster.stored(rows) if stored is None else stored[rows]
            for rows in get_row_blocks(raster.size)
        )
        runs = RunLengthMask.from_blocks(blocks, raster.size)
    legend = raster.record.legend if raster.record else None
    if legend is None and raster.palette is None and _is_probability_map(runs):
        raise _create_probability_error(path)
    palette = None if raster.palette is None else _pack_rgb(raster.palette)
    runs, is_color = _encode_pixels(runs, palette, path, is_sharp=legend is not None)
    codes = np.unique(runs.values)
    has_palette = palette is not None and not is_color
    if palette is not None and has_palette:
        colors = dict(zip(codes.tolist(), palette[codes].tolist(), strict=True))
    else:
        step = 1 if is_color else 255 * GRAY if raster.dtype == bool else GRAY
        colors = {code: code * step for code in codes.tolist()}
    mask = MaskImage(path, runs, colors, not is_color, has_palette, legend, pixel_size)
    table = None if legend else find_class_table(path)
    return _apply_class_table(mask, table) if table else mask


def _is_probability_map(runs: RunLengthMask) -> bool:
    """Return whether the samples are graded, and sum to a constant or lie between 0 and 1."""
    samples = runs.values
    if samples.dtype.kind == "f":
        is_graded = (samples != np.rint(samples)).any()
        return bool(is_graded and 0 <= samples.min() <= samples.max() <= 1)
    if len(np.unique(samples[:, 0])) <= 8:
        return False
    if samples.shape[1] == 1:  # many values, which change gradually from pixel to pixel
        levels, ranks = np.unique(samples[:, 0], return_inverse=True)
        is_gradual = (
            np.median(np.abs(np.diff(ranks))) < len(levels) / 8 and np.median(runs.lengths) < 2
        )
        is_quantized = np.ptp(np.diff(levels)) <= 1 and levels[0] == 0 and levels[-1] == 255
        return bool(MAX_PLAIN_INDICES < len(levels) < 128 and is_quantized and is_gradual)
    if np.ptp(samples.sum(axis=1, dtype=np.int64)) > samples.shape[1]:
        return False
    # Anti-aliasing between pure red, green and blue also sums to a constant, but only along edges.
    is_mixed = samples.max(axis=1) < samples.max()
    return samples.shape[1] != 3 or runs.lengths[is_mixed].sum() > 0.2 * runs.lengths.sum()


def _create_probability_error(path: Path) -> UnusableFileError:
    return UnusableFileError(
        f"{path} holds class probabilities, but a mask needs whole numbers, one class a pixel. "
        "Export the most likely class: in ilastik, 'Simple Segmentation'."
    )


def _apply_class_table(mask: MaskImage, table: ClassTable) -> MaskImage:
    if all(max(color, 0) in table.by_color for color in mask.colors.values()):
        return replace(mask, color_names=table.by_color)
    is_indexed = mask.is_numbered and not (mask.has_palette and table.by_color)
    if is_indexed and mask.colors.keys() <= table.by_value.keys():
        if table.by_color:  # by name, so that colored and indexed files of one set agree
            return replace(
                mask, color_names={mask.colors[n]: table.by_value[n] for n in mask.colors}
            )
        return replace(mask, legend=Legend(dict(sorted(table.by_value.items()))))
    if is_indexed:
        unlisted = f"value {min(mask.colors.keys() - table.by_value.keys())}"
    else:
        unlisted = f"colour #{max({*mask.colors.values()} - table.by_color.keys()):06x}"
    raise UnusableFileError(
        f"{mask.path} has the {unlisted}, which {table.path.name} does not list. Add it there, or "
        "move that file away if it belongs to other masks."
    )


def _encode_pixels(
    runs: RunLengthMask, palette: np.ndarray | None, path: Path, is_sharp: bool
) -> tuple[RunLengthMask, bool]:
    """Return one number for each run, and whether that is a color, as 0xRRGGBB."""
    stored = runs.values
    if stored.dtype.kind == "f" and not (np.isfinite(stored) & (stored == np.rint(stored))).all():
        raise UnusableFileError(
            f"{path} holds fractions, but a mask needs whole numbers. If it was resized, do that "
            "by nearest neighbour."
        )
    stored = stored.astype({"f": np.int32, "b": np.uint8}.get(stored.dtype.kind, stored.dtype))
    indexed = replace(runs, values=stored[:, 0])
    if palette is not None and len(np.unique(indexed.values)) > MAX_PLAIN_INDICES:
        colored = replace(runs, values=palette[indexed.values])  # perhaps an anti-aliased drawing
        sharpened = undo_antialiasing(colored, path, is_color=True)
        return (indexed, False) if sharpened is colored else (sharpened, True)
    if is_sharp or palette is not None:
        return indexed, False
    if stored.shape[1] > 1:
        colors = _pack_samples(stored)
        if (colors % GRAY).any():
            return undo_antialiasing(replace(runs, values=colors), path, is_color=True), True
        indexed = replace(runs, values=(colors // GRAY).astype(np.uint8))  # gray, saved as RGB
    return undo_antialiasing(indexed, path, is_color=False), False


def _pack_rgb(rgb: np.ndarray) -> np.ndarray:
    return rgb.astype(np.int32) @ np.array([65536, 256, 1], np.int32)


def _pack_samples(stored: np.ndarray) -> np.ndarray:
    """Return gray or RGB values, with or without alpha, as 0xRRGGBB or `TRANSPARENT`."""
    rgb = stored[:, :3] if stored.shape[1] > 2 else stored[:, [0, 0, 0]]
    colors = _pack_rgb(rgb >> 8 if rgb.max() > 255 else rgb)
    if stored.shape[1] in (2, 4):
        alpha = stored[:, -1]
        if alpha.any() or np.ptp(colors) == 0:  # some programs write zero for "no alpha"
            colors[alpha <= alpha.max() // 2] = TRANSPARENT
    return colors


def resolve_class_keys(masks: list[MaskImage], known_names: set[str]) -> list[ClassKeys]:
    """Return what each mask's codes stand for: a label, or a color or name still to be numbered.

    `known_names` are the names that classes have already, which may be colors.
    """
    colors = {color for mask in masks for color in mask.colors.values()}
    color_names = {f"#{color:06x}" for color in colors if color > 0} or {"#000000"}
    has_known_colors = bool(color_names & known_names)
    uses_colors = has_known_colors or _needs_colors(masks, colors)
    # Unpainted pixels are black, unless black is also used as a paint.
    keeps_transparent = "transparent" in known_names
    keeps_transparent |= any({TRANSPARENT, 0} <= set(mask.colors.values()) for mask in masks)
    is_gray = all(max(color, 0) % GRAY == 0 for color in colors)

    def resolve_key(mask: MaskImage, code: int, color: int) -> int | str:
        if mask.color_names and not has_known_colors:
            return mask.color_names[max(color, 0)]
        if mask.legend or not uses_colors:
            return code
        if color == TRANSPARENT and keeps_transparent:
            return "transparent"
        if is_gray and not (has_known_colors or keeps_transparent):
            return max(color, 0) // GRAY
        return f"#{max(color, 0):06x}"

    return [{n: resolve_key(mask, n, color) for n, color in mask.colors.items()} for mask in masks]


def _needs_colors(masks: list[MaskImage], colors: set[int]) -> bool:
    """Return whether classes are identified by color, because numbers are absent or conflict."""
    # Programs that trim each file's palette give one index to different colors.
    entries = {entry for mask in masks if mask.has_palette for entry in mask.colors.items()}
    if len(entries) > len(dict(entries)) or not all(mask.is_numbered for mask in masks):
        return True
    # A 1-bit file among files of 0 and 255 has the same colors under other numbers.
    repeats_color = any(len(set(mask.colors.values())) < len(mask.colors) for mask in masks)
    return not repeats_color and len(colors) < len({n for mask in masks for n in mask.colors})
