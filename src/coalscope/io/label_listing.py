"""Listing the masks and label files of a directory tree by specimen, with the missing fields."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from coalscope import io
from coalscope._utils import hashing
from coalscope._utils.atomic_write import FilePath
from coalscope._utils.errors import USER_ERRORS, remove_directories
from coalscope.io.label_provenance import LABELS_SUFFIX, Provenance, get_labels_path
from coalscope.io.listing import (
    IMAGE_SUFFIXES,
    MASK_SUFFIXES,
    get_natural_sort_key,
    is_annotation,
    list_files,
)
from coalscope.io.pairing import find_pairs
from coalscope.io.run_record import (
    RUN_RECORD_NAME,
    InputRecord,
    read_run_record,
    resolve_image_path,
)
from coalscope.io.specimens import (
    REPORT_RECORD_NAME,
    FieldFile,
    FieldListing,
    MissingField,
    MissingStatus,
    Patterns,
    add_unreadable_files,
    apply_overlaps,
    apply_patterns,
    describe_duplicate,
    get_field_name,
    join_name,
    name_default_specimen,
    remove_stitched_tiles,
    walk_specimen_directories,
)
from coalscope.io.tile_positions import get_stitched_tile_ids

type _Member = FieldFile | MissingField

_REASONS = {  # why an input of this status has no labels
    "pending": "{} has no labels: coalscope segment stopped before it. Run it again.",
    "done": "The labels of {} were removed. Run coalscope segment again.",
}
_ADDED_REASON = "{} has no labels: it was added after coalscope segment ran. Run it again."


def list_label_fields(
    masks: FilePath, images: FilePath | None = None, patterns: Patterns | None = None
) -> FieldListing:
    """List masks by specimen, each with its image, and name every field that is left out.

    A field's specimen is the first of these: the matching one of `patterns`, the one that the user
    named in `segment`, its subdirectory, and its image's. Stale labels are left out, and so are
    further copies of a field within a specimen. No pixels are decoded.

    Parameters
    ----------
    masks : path
        A mask or a label file, or a directory that is searched recursively.
    images : path, optional
        Their images, in the same subdirectories. Label files record the path of theirs.
    patterns : dict, optional
        As for `assign_specimens`.

    Returns
    -------
    FieldListing
    """
    root = Path(masks)
    builder = _ListingBuilder()
    listing = builder.listing
    if root.is_file():
        builder.add_directory(root, Path(images) if images else None, "")
    else:
        for directory, subdirectory in walk_specimen_directories(root, listing.notes, "masks"):
            if not images or not subdirectory:
                builder.add_directory(directory, Path(images) if images else None, subdirectory)
            elif directory.resolve() != Path(images).resolve() or root.samefile(images):
                builder.add_directory(directory, Path(images, subdirectory), subdirectory)
    if not listing.fields and not listing.missing:
        raise FileNotFoundError(
            f"{root} holds no images ({', '.join(MASK_SUFFIXES)}). {' '.join(listing.notes)}"
        )
    builder.remove_stale_labels()
    builder.add_new_images()
    remove_stitched_tiles(listing)
    builder.name_specimens(root, patterns)
    builder.remove_copies()
    builder.restore_overlaps()
    return listing


class _ListingBuilder:
    """Holds a listing with what the run records say of its members, while it is completed."""

    def __init__(self) -> None:
        self.listing = FieldListing()
        self._records: dict[FieldFile, InputRecord] = {}
        self._source_images: dict[_Member, Path] = {}  # as recorded; they may no longer exist
        self._recorded_images: dict[Path, str] = {}  # with their hashes
        self._image_directories: dict[Path, tuple[str, list[InputRecord]]] = {}

    def add_directory(self, masks: Path, images: Path | None, subdirectory: str) -> None:
        """Add the masks directly in a directory, or a single one, and its run record."""
        fields = self._list_masks(masks, images, subdirectory)
        for field in fields:
            field.provenance = provenance = Provenance.from_file(field.path)
            if provenance and provenance.image:
                self._source_images[field] = resolve_image_path(provenance.image, field.path.parent)
            if provenance:
                _set_specimen(field, provenance.specimen, bool(provenance.options.get("specimen")))
        self.listing.fields += fields
        directory = masks if masks.is_dir() else masks.parent
        fields_by_name = {field.path.name: field for field in fields}
        image_ids = {field.provenance.image_id for field in fields if field.provenance}
        records = read_run_record(directory)
        for record in records:
            image = resolve_image_path(record.image, directory)
            self._recorded_images[image] = record.image_id
            if record.is_from_directory and masks.is_dir() and image.exists():
                _, siblings = self._image_directories.setdefault(image.parent, (subdirectory, []))
                siblings.append(record)
            labels = fields_by_name.get(get_labels_path(Path(record.image), directory).name)
            was_renamed = not labels and record.status == "done" and record.image_id in image_ids
            if labels or (masks.is_dir() and not was_renamed):
                self._apply_record(record, labels, directory, subdirectory)
        if masks.is_dir() and not records:
            add_unreadable_files(self.listing, masks, subdirectory)

    def _list_masks(self, masks: Path, images: Path | None, subdirectory: str) -> list[FieldFile]:
        """Pair masks with images. Unless images lie among them, all the files are masks."""
        files = list_files(masks, MASK_SUFFIXES) if masks.is_dir() else [masks]
        files = [path for path in files if path.name != REPORT_RECORD_NAME]
        files.sort(key=get_natural_sort_key)
        pairs: list[tuple[Path | None, Path]] = [(None, path) for path in files]
        if images and subdirectory and not images.is_dir():
            images = None
        if files and (images or (files[1:] and not all(map(is_annotation, files)))):
            pairing = find_pairs(images or masks, masks)
            for mask, message in pairing.clashes.items():
                reason = remove_directories(message, mask, (images or masks) / mask.name)
                name = join_name(subdirectory, mask)
                self.listing.missing.append(
                    MissingField(mask, name, "failed", reason, subdirectory)
                )
            if images or pairing.pairs:
                unpaired = [] if images and images.is_file() else pairing.lone_masks
                pairs = [*pairing.pairs, *((None, mask) for mask in unpaired)]
                if masks.is_dir() and not (masks / RUN_RECORD_NAME).exists():
                    self.listing.notes += [
                        f"{join_name(subdirectory, image)} has no mask, and is not measured."
                        for image in pairing.lone_images
                    ]
        indices = {path: index for index, path in enumerate(files)}
        pairs = sorted((pair for pair in pairs if pair[1] in indices), key=lambda p: indices[p[1]])
        has_shared_mask = len({mask for _, mask in pairs}) < len(pairs)  # a COCO file
        return [
            FieldFile(
                mask,
                join_name(subdirectory, image if image and has_shared_mask else mask),
                subdirectory,
                image=image,
            )
            for image, mask in pairs
        ]

    def _apply_record(
        self, record: InputRecord, field: FieldFile | None, directory: Path, subdirectory: str
    ) -> None:
        """Attach `record` to the `field` that it produced, or else list its image as missing."""
        image = resolve_image_path(record.image, directory)
        provenance = field.provenance if field else None
        is_finished = record.status == "done" or (
            record.status == "pending" and provenance and provenance.job_id == record.job_id
        )
        if field and is_finished:
            self._records[field] = record
            self._source_images[field] = image
            field.specimen = subdirectory
            _set_specimen(field, record.specimen, record.has_named_specimen)
            return
        if field and provenance and provenance.image_id == record.image_id:
            is_own = field not in self._records  # a copy of the image may have produced it
        else:
            is_own = field is not None and self._source_images.get(field) == image
        if is_own and field in self.listing.fields:
            self.listing.fields.remove(field)  # the labels of an earlier run
        if record.status == "done" and not image.exists():
            return  # the user withdrew the field
        status: MissingStatus = "failed" if record.status == "done" else record.status
        reason = _REASONS.get(record.status, "").format(record.name) or record.reason
        missing = MissingField(image, join_name(subdirectory, image), status, reason, subdirectory)
        _set_specimen(missing, record.specimen, record.has_named_specimen)
        self._source_images[missing] = image
        self.listing.missing.append(missing)

    def remove_stale_labels(self) -> None:
        """Leave out labels whose image has changed or gone. If all were moved away, none is."""
        fields = [
            (field, field.provenance)
            for field in self.listing.fields
            if field.provenance and field.provenance.image_id and field in self._source_images
        ]
        for field, _ in fields:
            if self._source_images[field].is_file():
                field.image = self._source_images[field]
        present_directories = {field.image.parent for field, _ in fields if field.image}
        hash_images = cache(_hash_images)
        current_fields: dict[tuple[str, str, int | None], FieldFile] = {}
        fields.sort(key=lambda pair: (not pair[0].image, -pair[0].path.stat().st_mtime))
        for field, provenance in fields:
            image = field.image or self._source_images[field]
            key = (field.specimen, provenance.image_id, provenance.options.get("plane"))
            fault = ""
            if field.image:
                fault = "has changed" if hashing.hash_file(image) != provenance.image_id else ""
            elif key in current_fields and not self._is_same_batch(field, current_fields[key]):
                fault = f"was renamed, and has the labels {current_fields[key].path.name}"
            elif image.parent in present_directories:
                field.image = hash_images(image.parent).get(provenance.image_id)
                fault = "" if field.image else "is gone"
            if fault:
                self._mark_stale(field, f"its image {image.name} {fault}")
            else:
                current_fields[key] = field

    def add_new_images(self) -> None:
        """List as pending the images that were added to a directory after `segment` read it."""
        new_images = [
            image
            for directory in self._image_directories
            for image in list_files(directory, IMAGE_SUFFIXES)
            if image not in self._recorded_images and not image.name.endswith(LABELS_SUFFIX)
        ]
        known_ids = self._collect_known_image_ids() if new_images else set()
        for image in new_images:
            with suppress(OSError):  # an unreadable file is pending too
                if hashing.hash_file(image) in known_ids:
                    continue
            subdirectory, siblings = self._image_directories[image.parent]
            name = join_name(subdirectory, image)
            missing = MissingField(image, name, "pending", _ADDED_REASON.format(name), subdirectory)
            if len({record.specimen for record in siblings}) == 1:
                _set_specimen(missing, siblings[0].specimen, siblings[0].has_named_specimen)
            self._source_images[missing] = image
            self.listing.missing.append(missing)

    def _collect_known_image_ids(self) -> set[str]:
        """Return the hashes of the inputs of `segment`, their mirrors and their stitched tiles."""
        image_ids = set(self._recorded_images.values())
        for field in self.listing.fields:
            if field.provenance:
                image_ids |= {field.provenance.image_id, field.provenance.options.get("mirror", "")}
        for image in filter(Path.is_file, self._recorded_images):
            image_ids.update(get_stitched_tile_ids(image))
        return image_ids

    def _is_same_batch(self, first: FieldFile, second: FieldFile) -> bool:
        """Return whether one run had both images, which are then copies and not one renamed."""
        if first not in self._records or second not in self._records:
            return False
        return self._records[first].batch_id == self._records[second].batch_id

    def _mark_stale(self, field: FieldFile, cause: str) -> None:
        remedy = "Run coalscope segment again" if field.image else "Delete it, or restore the image"
        reason = f"{field.name} is stale, and is left out: {cause}. {remedy}."
        missing = MissingField(
            field.path, field.name, "stale", reason, field.specimen, field.has_named_specimen
        )
        self._source_images[missing] = self._source_images[field]
        self.listing.fields.remove(field)
        self.listing.missing.append(missing)

    def name_specimens(self, root: Path, patterns: Patterns | None) -> None:
        """Apply `patterns`, separate the labels of different image directories, and name all."""
        apply_patterns(self.listing, patterns)
        members: list[_Member] = [*self.listing.fields, *self.listing.missing]
        groups: dict[str, list[_Member]] = {}
        for member in members:
            if not member.has_named_specimen and member in self._source_images:
                groups.setdefault(member.specimen, []).append(member)
        for group in groups.values():
            names = name_directories(self._source_images[member].parent for member in group)
            if len(names) > 1:
                for member in group:
                    member.specimen = names[self._source_images[member].parent]
                self.listing.notes.append(
                    f"The labels of the image directories {', '.join(names.values())} are separate "
                    "specimens. To pool them, name their specimen with --specimen."
                )
        unnamed = [member for member in groups.get("", ()) if not member.specimen]
        name_default_specimen(
            self.listing, self._source_images[unnamed[0]].parent if unnamed else root
        )

    def remove_copies(self) -> None:
        """Keep one of each specimen's copies of a file: a retouched one, or the shortest name."""
        originals: dict[tuple[str, int | None], dict[str, FieldFile]] = {}
        duplicates = set()
        for field in sorted(self.listing.fields, key=_rank_copy):
            provenance = field.provenance or Provenance()
            key = provenance.image_id or _hash_mask_and_image(field)
            copies = originals.setdefault((key, provenance.options.get("plane")), {})
            is_identified = bool(provenance.image_id or field.image)
            if field.specimen in copies and (is_identified or _has_several_classes(field.path)):
                self.listing.notes.append(
                    describe_duplicate(field.name, copies[field.specimen].name)
                )
                duplicates.add(field)
                continue
            if copies and is_identified:
                original = next(iter(copies.values()))
                self.listing.notes.append(
                    f"{get_field_name(field.name)} of {field.specimen} is the same image as "
                    f"{get_field_name(original.name)} of {original.specimen}. Check its specimen."
                )
            copies[field.specimen] = field
        self.listing.fields = [field for field in self.listing.fields if field not in duplicates]

    def restore_overlaps(self) -> None:
        """Apply the recorded overlaps of each specimen whose fields were searched together."""
        for fields in self.listing.group_by_specimen().values():
            records = [self._records[field] for field in fields if field in self._records]
            batch_ids = {record.batch_id for record in records}
            if len(records) < len(fields) or len(batch_ids) > 1 or "" in batch_ids:
                continue
            indices = {record.image_id: index for index, record in enumerate(records)}
            overlaps = [
                (indices[overlap.image_id], index, overlap.box, overlap.is_duplicate)
                for index, record in enumerate(records)
                for overlap in record.overlaps
                if overlap.image_id in indices
            ]
            apply_overlaps(self.listing, fields, overlaps)


def _hash_mask_and_image(field: FieldFile) -> str:
    try:
        return "".join(hashing.hash_file(path) for path in (field.path, field.image) if path)
    except OSError:  # reported when the mask is read
        return field.name


def _has_several_classes(mask: Path) -> bool:
    """Different fields of one class have equal masks, so only other equal masks are copies."""
    try:
        labels = io.read_mask(mask)
    except USER_ERRORS:
        return False
    return bool(labels.min() != labels.max())


def _set_specimen(member: _Member, specimen: str, is_named: bool) -> None:
    """A specimen that the user named outranks the subdirectory, which outranks any other."""
    if is_named or not member.specimen:
        member.specimen = specimen
    member.has_named_specimen = is_named


def _hash_images(directory: Path) -> dict[str, Path]:
    return {hashing.hash_file(path): path for path in list_files(directory, IMAGE_SUFFIXES)}


def _rank_copy(field: FieldFile) -> tuple[bool, int]:
    return not (field.provenance and field.provenance.retouched), len(field.name)


def name_directories(directories: Iterable[Path]) -> dict[Path, str]:
    """Name each directory by the fewest trailing components that distinguish all of them."""
    unique = list(dict.fromkeys(directories))
    for depth in range(1, max(len(directory.parts) for directory in unique) + 1):
        names = {directory: "/".join(directory.parts[-depth:]) for directory in unique}
        if len(set(names.values())) == len(unique):
            break
    return names
