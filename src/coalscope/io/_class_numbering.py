"""Assigning one label to each class over a whole set of mask files."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from unicodedata import normalize

from coalscope.data.counting import align_legends
from coalscope.data.legend import Legend, Names
from coalscope.io._antialiasing import GRAY
from coalscope.io._mask_images import ClassKeys, MaskImage, resolve_class_keys
from coalscope.io.annotations import BACKGROUND, UNLABELLED, Annotation, is_blank_unlabeled
from coalscope.io.raster import UnusableFileError

type MaskSource = Annotation | MaskImage


def assign_labels(
    sources: Sequence[MaskSource], strokes: bool | None, like: Names | None = None
) -> tuple[Legend, list[dict[int, int]]]:
    """Return a set's own legend, and the label of each file's codes.

    The classes of `like` resolve what the files leave ambiguous. A dict must list every class.
    """
    reference = Legend.of((), like)
    known_names = {name for n, name in reference.drawn_as.items() if n in reference.given_names}
    known_names |= {*reference.names.values()} if reference.given_names else set()
    tables = _list_class_keys(sources, known_names, strokes)
    if like and not isinstance(like, Legend):
        _check_names_listed(sources, tables, {*reference.names.values()})
    names = {key for table in tables for key in table.values() if isinstance(key, str)}
    named = _create_named_legend(names, known_names)
    numbered = [
        Legend.of([n for n in table.values() if isinstance(n, int)], _get_file_legend(source, like))
        for source, table in zip(sources, tables, strict=True)
    ]
    legend, (named_mapping, *mappings) = align_legends([named, *numbered])
    by_name: dict[int | str, int] = {name: named_mapping[n] for n, name in named.names.items()}
    labels = [
        {code: (by_name | mapping)[key] for code, key in table.items()}
        for table, mapping in zip(tables, mappings, strict=True)
    ]
    return replace(legend, drawn_as=_get_index_colors(sources, tables) | legend.drawn_as), labels


def _get_index_colors(sources: Sequence[MaskSource], tables: list[ClassKeys]) -> dict[int, str]:
    """Return the color of each palette index or bit that is a label, if no two share one."""
    colors = {
        code: f"#{color:06x}"
        for source, table in zip(sources, tables, strict=True)
        if isinstance(source, MaskImage)
        for code, color in source.colors.items()
        if table[code] == code and color != code * GRAY
    }
    return colors if len({*colors.values()}) == len(colors) else {}


def _list_class_keys(
    sources: Sequence[MaskSource], known_names: set[str], strokes: bool | None
) -> list[ClassKeys]:
    annotations = [source for source in sources if isinstance(source, Annotation)]
    images = [source for source in sources if isinstance(source, MaskImage)]
    unnamed = [m for m in images if not (m.color_names or (m.legend and m.legend.given_names))]
    if annotations and unnamed and not known_names:
        raise UnusableFileError(
            f"{unnamed[0].path} is an image but {annotations[0].path} is an annotation, so their "
            "classes cannot be matched. Use one kind of mask, or pass names={label: class name}."
        )
    strokes = is_blank_unlabeled(annotations, known_names) if strokes is None else strokes
    blank = UNLABELLED if strokes else BACKGROUND
    image_keys = iter(resolve_class_keys(images, known_names))
    return [
        next(image_keys)
        if isinstance(source, MaskImage)
        else dict(enumerate([blank, *source.names]))
        for source in sources
    ]


def _check_names_listed(
    sources: Sequence[MaskSource], tables: list[ClassKeys], known_names: set[str]
) -> None:
    for source, table in zip(sources, tables, strict=True):
        for name in table.values():
            if isinstance(name, str) and name not in {*known_names, BACKGROUND, UNLABELLED}:
                raise UnusableFileError(
                    f"{source.path} has the class {name!r}, which is not among "
                    f"{sorted(known_names)}. Correct the file, or add the class to names."
                )


def _create_named_legend(names: set[str], known_names: set[str]) -> Legend:
    """Number names and colors in sorted order, after the blank."""
    spellings: dict[str, str] = {}
    for name in sorted(names | (known_names if names else set())):
        first = spellings.setdefault(normalize("NFKC", name).casefold().rstrip("."), name)
        if first != name and not {first, name} <= known_names:
            raise UnusableFileError(
                f"The annotations have the classes {first!r} and {name!r}, which look like one "
                "class typed twice. Spell them alike or, if they differ, pass both in names."
            )
    blank = [name for name in (BACKGROUND, "transparent", UNLABELLED) if name in names][:1]
    table = dict(enumerate(blank + sorted(names - {*blank, UNLABELLED})))
    colors = {label: name for label, name in table.items() if re.fullmatch("#[0-9a-f]{6}", name)}
    legend = Legend(table, colours=colors)
    return legend.with_spare(UNLABELLED)[0] if UNLABELLED in names else legend


def _get_file_legend(source: MaskSource, names: Names | None) -> Legend:
    """Return a label file's own legend, less the classes that a dict of other `names` renames."""
    legend = source.legend or Legend()
    table = names if isinstance(names, Mapping) else {}
    retained = {n: v for n, v in legend.names.items() if n not in table or v in table.values()}
    return Legend.of(legend.names, replace(legend, names=retained))
