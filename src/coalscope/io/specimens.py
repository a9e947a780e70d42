"""Listing the images of a directory tree by specimen."""

import fnmatch
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from coalscope._utils.atomic_write import PROJECT_MODEL_NAME, FilePath
from coalscope._utils.batch import BatchResult
from coalscope._utils.errors import CoalscopeError, format_error, remove_directories
from coalscope._utils.hashing import hash_file
from coalscope.data.bounding_box import BoundingBox
from coalscope.data.selection import COMMAS, normalize_name
from coalscope.io.dataset import ImageDataset
from coalscope.io.label_provenance import LABELS_SUFFIX, UNCERTAINTY_DIRECTORY, Provenance
from coalscope.io.listing import (
    IMAGE_SUFFIXES,
    find_unreadable_images,
    get_natural_sort_key,
    list_files,
    list_visible_entries,
)
from coalscope.io.run_record import RUN_RECORD_NAME
from coalscope.io.tile_positions import get_stitched_tile_ids

type Patterns = Mapping[str, str | Sequence[str]]
# The earlier index, the later index, the box in the later field, and whether it is a duplicate.
type FieldOverlap = tuple[int, int, BoundingBox, bool]
type MissingStatus = Literal["refused", "failed", "pending", "stale"]

DEFAULT_SPECIMEN = "All fields"
REPORT_RECORD_NAME = "report.json"  # no mask, although it has the suffix of an annotation
# Subdirectories that are no specimens. Leica's software writes its logo to MetaData.
_SIDE_DIRECTORIES = {
    "images": ("masks", "metadata", "standards", "strokes", "true_masks"),
    "masks": ("images", "metadata", "standards", "strokes"),
}


@dataclass(eq=False)
class FieldFile:
    """An image or a mask, with its specimen.

    Attributes
    ----------
    path : Path
    name : str
        Its POSIX path relative to the listed directory, which is unique in the listing.
    specimen : str
    has_named_specimen : bool
        Whether `specimen` comes from a pattern, and not from a directory.
    image : Path or None
        The image itself, or the image of a mask if it can be found.
    provenance : Provenance or None
        That of a label file.
    repeated_boxes : tuple of BoundingBox, or None
        The regions that earlier fields of the specimen also show. None if that was not checked.
    """

    path: Path
    name: str
    specimen: str = ""
    has_named_specimen: bool = False
    image: Path | None = None
    provenance: Provenance | None = None
    repeated_boxes: tuple[BoundingBox, ...] | None = None


@dataclass(eq=False)
class MissingField:
    """An input file that is in no result.

    Attributes
    ----------
    path : Path
    name, specimen, has_named_specimen
        As in `FieldFile`.
    status : {"refused", "failed", "pending", "stale"}
        A pending image was not reached before `segment` stopped.
    reason : str
        A sentence that names the file, and none of the user's directories.
    """

    path: Path
    name: str
    status: MissingStatus
    reason: str
    specimen: str = ""
    has_named_specimen: bool = False


@dataclass
class FieldListing:
    """The usable files of a directory tree, specimens in natural order, and the others."""

    fields: list[FieldFile] = field(default_factory=list)
    missing: list[MissingField] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_from_directory: bool = False  # and not from paths that the user chose

    def create_result(self) -> BatchResult:
        """Return a result that starts with `notes`, and with the `missing` files as failures."""
        result = BatchResult(notes=list(self.notes))
        for file in self.missing:
            message = file.reason.replace(file.path.name, str(file.path), 1)
            result.failed.append((file.path, CoalscopeError(message)))
        return result

    def group_by_specimen(self) -> dict[str, list[FieldFile]]:
        """Return the fields of each specimen."""
        groups: dict[str, list[FieldFile]] = {}
        for field_file in self.fields:
            groups.setdefault(field_file.specimen, []).append(field_file)
        return groups


def list_image_fields(
    images: FilePath | Iterable[FilePath],
    patterns: Patterns | None = None,
    *,
    exclude: Collection[FilePath | None] = (),
) -> FieldListing:
    """List images by specimen: the matching one of `patterns`, or else their subdirectory.

    Parameters
    ----------
    images : path or iterable of paths
        An image, a directory that is searched recursively, or the images themselves.
    patterns : dict, optional
        As for `assign_specimens`.
    exclude : collection of paths
        Files that are no fields, such as the mirror, if they lie in the directory.

    Returns
    -------
    FieldListing
        Images with neither a pattern nor a subdirectory have the specimen "".
    """
    listing = FieldListing()
    if isinstance(images, Iterable) and not isinstance(images, str):
        paths = list(dict.fromkeys(map(Path, images)))
        listing.fields = [FieldFile(path, path.name, image=path) for path in paths]
    elif (root := Path(images)).is_file():
        listing.fields = [FieldFile(root, root.name, image=root)]
    else:
        listing.is_from_directory = True
        excluded = {Path(path).resolve() for path in exclude if path}
        for directory, specimen in walk_specimen_directories(root, listing.notes):
            _add_images(listing, directory, specimen, excluded)
        remove_stitched_tiles(listing)
        if not listing.fields and not listing.missing:
            raise FileNotFoundError(
                f"{root} holds no images ({', '.join(IMAGE_SUFFIXES)}). "
                f"Label files and the mirror do not count. {' '.join(listing.notes)}"
            )
    apply_patterns(listing, patterns)
    return listing


def _add_images(listing: FieldListing, directory: Path, specimen: str, excluded: set[Path]) -> None:
    for path in list_files(directory, IMAGE_SUFFIXES):
        if not path.name.endswith(LABELS_SUFFIX) and path.resolve() not in excluded:
            name = join_name(specimen, path)
            listing.fields.append(FieldFile(path, name, specimen, image=path))
    add_unreadable_files(listing, directory, specimen)


def remove_stitched_tiles(listing: FieldListing) -> None:
    """Leave out the tiles of each mosaic in `listing` that ``coalscope stitch`` has written."""
    mosaics: dict[str, FieldFile] = {}
    for field_file in listing.fields:
        if field_file.image:
            mosaics |= dict.fromkeys(get_stitched_tile_ids(field_file.image), field_file)
    tiles: dict[FieldFile, list[FieldFile]] = {}
    for field_file in listing.fields if mosaics else ():
        with suppress(OSError):  # reported when the file is read
            if field_file.image and (mosaic := mosaics.get(hash_file(field_file.image))):
                tiles.setdefault(mosaic, []).append(field_file)
    for mosaic, members in tiles.items():
        if not mosaic.specimen and members[0].specimen:
            mosaic.specimen = members[0].specimen
            mosaic.has_named_specimen = True
        listing.fields = [field_file for field_file in listing.fields if field_file not in members]
        listing.notes.append(
            f"{get_field_name(mosaic.name)} takes the place of its {len(members)} tiles, "
            f"such as {get_field_name(members[0].name)}."
        )


def add_unreadable_files(listing: FieldListing, directory: Path, specimen: str) -> None:
    """Add the images of `directory` in unsupported formats to ``listing.missing``."""
    for path, error in find_unreadable_images(directory):
        reason = format_shared_error(error, path)
        name = join_name(specimen, path)
        listing.missing.append(MissingField(path, name, "failed", reason, specimen))


def walk_specimen_directories(
    root: Path, notes: list[str], kind: Literal["images", "masks"] = "images"
) -> Iterator[tuple[Path, str]]:
    """Yield `root` and its subdirectories in natural order, with their paths relative to `root`.

    The side directories of a tree of `kind` are skipped. Those that are the user's are named in
    `notes`, and so are empty ones.
    """
    stack = [(root, "")]
    visited = {root.resolve()}  # symbolic links can form a cycle
    while stack:
        directory, specimen = stack.pop()
        yield directory, specimen
        entries = list_visible_entries(directory)
        if specimen and not entries:
            notes.append(f"The directory {specimen} is empty.")
        children = []
        for child in sorted(filter(Path.is_dir, entries), key=get_natural_sort_key):
            if child.name == UNCERTAINTY_DIRECTORY or child.resolve() in visited:
                continue
            visited.add(child.resolve())
            name = join_name(specimen, child)
            if _is_side_directory(child, kind):
                notes.append(f"The directory {name} is no specimen, and is skipped.")
            else:
                children.append((child, name))
        stack += reversed(children)


def _is_side_directory(directory: Path, kind: str) -> bool:
    """Return whether `directory` is a labelling project, or is named like other material."""
    is_side = directory.name.lower() in _SIDE_DIRECTORIES[kind]
    if not is_side and not (directory / PROJECT_MODEL_NAME).exists():
        return False
    return kind == "images" or not any(directory.rglob(RUN_RECORD_NAME))


def join_name(subdirectory: str, path: Path) -> str:
    """Return the file name of `path`, prefixed with `subdirectory` unless that is empty."""
    return f"{subdirectory}/{path.name}" if subdirectory else path.name


def format_shared_error(error: Exception, path: Path, *other_paths: Path) -> str:
    """Format `error` about `path` as one line that holds none of the user's directories."""
    return remove_directories(format_error(error, path), path, *other_paths)


def name_default_specimen(listing: FieldListing, root: Path) -> None:
    """Name the specimen "" after `root` if there are others, and otherwise `DEFAULT_SPECIMEN`."""
    members: list[FieldFile | MissingField] = [*listing.fields, *listing.missing]
    specimens = {member.specimen for member in members} - {""}
    name = root.resolve().name if specimens else DEFAULT_SPECIMEN
    for member in members:
        member.specimen = member.specimen or (f"{name} (top level)" if name in specimens else name)


def mark_overlaps(listing: FieldListing, plane: int | None = None) -> None:
    """Search the images of each specimen that `segment` has not searched, and apply the result."""
    for fields in listing.group_by_specimen().values():
        unchecked = [member for member in fields if member.image and member.repeated_boxes is None]
        if unchecked:
            options = (unchecked[0].provenance or Provenance()).options
            paths = [member.image for member in unchecked if member.image]
            images = ImageDataset(paths, options.get("plane", plane))
            apply_overlaps(listing, unchecked, find_field_overlaps(images))


def find_field_overlaps(images: ImageDataset) -> list[FieldOverlap]:
    """Return the overlaps among one specimen's `images`."""
    if len(images) < 2:
        return []
    from coalscope.io.overlaps import find_overlaps  # deferred: one field needs no SciPy FFT

    return [
        (overlap.first, overlap.second, overlap.box, overlap.is_duplicate)
        for overlap in find_overlaps(images)
    ]


def apply_overlaps(
    listing: FieldListing,
    fields: Sequence[FieldFile],
    overlaps: Sequence[FieldOverlap],
) -> None:
    """Remove duplicates from `listing`, and set the `repeated_boxes` of one specimen's `fields`."""
    originals = {second: first for first, second, _, is_duplicate in overlaps if is_duplicate}
    for second, first in originals.items():
        listing.notes.append(describe_duplicate(fields[second].name, fields[first].name))
        listing.fields.remove(fields[second])
    boxes: dict[int, list[BoundingBox]] = {}
    for first, second, box, _ in overlaps:
        if first not in originals and second not in originals:
            boxes.setdefault(second, []).append(box)
    for index, field_file in enumerate(fields):
        field_file.repeated_boxes = tuple(boxes.get(index, ()))


def get_field_name(name: str) -> str:
    """Return a `FieldFile.name` for messages, without the suffix of label files."""
    return name.removesuffix(LABELS_SUFFIX)


def describe_duplicate(duplicate_name: str, original_name: str) -> str:
    """Return the note for a field that is left out because it repeats another."""
    return (
        f"{get_field_name(duplicate_name)} shows the same field as "
        f"{get_field_name(original_name)}, which is counted once."
    )


def apply_patterns(listing: FieldListing, patterns: Patterns | None) -> None:
    """Assign each file that matches one of `patterns` to that specimen, in place."""
    if not patterns:
        return
    files = [[field_file.path, field_file.image] for field_file in listing.fields]
    files += [[missing.path] for missing in listing.missing]
    members: list[FieldFile | MissingField] = [*listing.fields, *listing.missing]
    for member, specimens in zip(members, _match_patterns(files, patterns), strict=True):
        if specimens or (isinstance(member, FieldFile) and not member.specimen):
            member.specimen = _get_only_match(member.path, specimens)
            member.has_named_specimen = True


def assign_specimens(fields: Sequence[Sequence[Path | None]], patterns: Patterns) -> list[str]:
    """Return each field's specimen, from the names of its files, ignoring case.

    In a pattern, ``*`` and ``?`` are wildcards, and ``K1/*`` matches within a directory. Commas and
    brackets are literal if any file then matches. Otherwise commas separate patterns, and brackets
    list characters.

    Examples
    --------
    >>> fields = [[Path("coke [1] a.tif")], [Path("b.tif")]]
    >>> assign_specimens(fields, {"A": "coke [1]*", "B": "b,c"})
    ['A', 'B']
    """
    if not patterns:
        return [DEFAULT_SPECIMEN] * len(fields)
    matches = zip(fields, _match_patterns(fields, patterns), strict=True)
    return [_get_only_match(files[0], specimens) for files, specimens in matches]


def _get_only_match(path: Path | None, specimens: list[str]) -> str:
    if len(specimens) != 1:
        matched = " and ".join(specimens) or "no specimen"
        raise CoalscopeError(f"{path} matches the patterns of {matched}. It must match one.")
    return specimens[0]


def _match_patterns(fields: Sequence[Sequence[Path | None]], patterns: Patterns) -> list[list[str]]:
    """Return all the specimens whose patterns match each field."""
    paths = [[path for path in files if path] for files in fields]
    matches: list[list[str]] = [[] for _ in fields]
    for specimen, texts in patterns.items():
        indices: set[int] = set()
        for text in [texts] if isinstance(texts, str) else texts:
            indices |= _find_matching_indices(paths, normalize_name(str(text)))
        for index in indices:
            matches[index].append(specimen)
    return matches


def _find_matching_indices(fields: list[list[Path]], text: str) -> set[int]:
    depth = text.count("/") + 1
    names = [
        [
            normalize_name("/".join(variant.parts[-depth:]))
            for path in paths
            for variant in (path, path.with_suffix(""))
        ]
        for paths in fields
    ]
    for pattern in text.replace("[", "[[]"), text:
        if indices := {index for index, name in enumerate(names) if fnmatch.filter(name, pattern)}:
            return indices
    parts = re.split(f"[{COMMAS}]", text)
    if len(parts) == 1:
        return set()
    return {index for part in parts for index in _find_matching_indices(fields, part.strip())}
