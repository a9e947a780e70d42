"""Parsing the class names that a user types."""

import re
from collections.abc import Collection, Iterable
from unicodedata import normalize

from coalscope.data.legend import Class, Legend

COMMAS = ",\uff0c\u3001"  # of Western and Chinese keyboards


def parse_class_list(selection: Class | Iterable[Class], known: Collection[str]) -> list[Class]:
    """Split lists of classes at commas, except where a comma is part of a known name.

    Examples
    --------
    >>> parse_class_list(["mosaic, fine, resin", 2], ["mosaic, fine", "resin"])
    ['mosaic, fine', 'resin', 2]
    """
    patterns = [*map(re.escape, sorted(known, key=len, reverse=True)), f"[^{COMMAS}]*?"]
    item = re.compile(rf"\s*({'|'.join(patterns)})\s*(?:[{COMMAS}]|$)")
    texts = [selection] if isinstance(selection, str | int) else selection
    lists = (item.findall(text) if isinstance(text, str) else [text] for text in texts)
    return [name for names in lists for name in names if name != ""]


def infer_strokes_option(mentioned: Iterable[Class | None]) -> bool | None:
    """Return `strokes` for reading annotations: to mention the background makes it a class."""
    return False if {"background", "0"} & {*parse_class_list(map(str, mentioned), ())} else None


def list_class_names(legend: Legend) -> list[str]:
    """Return every name by which a legend's classes and groups are known."""
    return [*legend.names.values(), *legend.drawn_as.values(), *legend.groups]


def normalize_name(name: str) -> str:
    """Return the key by which typed names are compared: NFC-normalized and case-folded."""
    return normalize("NFC", name).casefold()  # macOS stores accents decomposed
