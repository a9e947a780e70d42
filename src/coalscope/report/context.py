"""The fields of each specimen, counted under one legend, with one mask in memory at a time."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from coalscope import io, measure, reflectance
from coalscope._utils.batch import BatchResult
from coalscope._utils.errors import CoalscopeError
from coalscope._utils.progress import create_progress_bar
from coalscope._utils.validation import check_pixel_size
from coalscope.data import Legend, tag_array
from coalscope.data.labels import NO_DATA, mask_invalid_pixels
from coalscope.data.selection import infer_strokes_option
from coalscope.io.checked_points import CheckedPoints, read_checked_points
from coalscope.io.label_listing import list_label_fields
from coalscope.io.label_provenance import get_uncertainty_path
from coalscope.io.listing import get_natural_sort_key
from coalscope.io.specimens import MissingField, format_shared_error, mark_overlaps
from coalscope.report.classes import configure_legend
from coalscope.report.fields import Field, open_field, parse_boxes
from coalscope.report.settings import Settings
from coalscope.report.uncertain_regions import find_uncertain_regions

# An alias is evaluated lazily, so a report with no calibration never imports scikit-learn.
type Calibration = reflectance.ReflectanceCalibration


@dataclass
class ReportContext:
    """The inputs of a report, with the classes of its settings resolved to labels."""

    settings: Settings
    masks: io.MaskSet
    legend: Legend
    pore_labels: list[int]
    missing: list[MissingField]  # the inputs that are in no result
    batch: BatchResult  # notes, and the errors that left their field in the results
    verbose: bool | None
    calibration: Calibration | None = None
    specimens: dict[str, list[Field]] = field(default_factory=dict)
    checked_points: dict[str, CheckedPoints] = field(default_factory=dict)  # verified specimens

    @property
    def fields(self) -> list[Field]:
        """The fields of all specimens."""
        return [member for fields in self.specimens.values() for member in fields]

    @property
    def specimen_names(self) -> list[str]:
        """Every specimen, including those of which no field could be measured."""
        names = {*self.specimens, *(entry.specimen for entry in self.missing)}
        return _sort_specimens(names, self.settings)

    def get_status(self, specimen: str) -> str:
        """Return "verified", "unverified" (a model's labels), or "supplied" (other masks)."""
        if specimen in self.checked_points:
            return "verified"
        return "unverified" if self.has_model_labels(specimen) else "supplied"

    def find_unsampled_fields(self, specimen: str) -> list[Field]:
        """Return the fields of a verified specimen that were added after its points were drawn."""
        checked = self.checked_points.get(specimen)
        if checked is None or checked.table is None:
            return []
        fields = self.specimens[specimen]
        return [fields[i] for i in measure.find_unsampled_fields(checked.table, len(fields))]

    def has_model_labels(self, specimen: str) -> bool:
        """Return whether a coalscope model labelled any field of `specimen`."""
        return any(member.provenance for member in self.specimens[specimen])

    def rename_class(self, stored_name: str) -> str:
        """Translate a class name in the masks or in their model's record to the report's name."""
        stored = self.masks.legend
        names_by_priority = [{n: str(n) for n in stored.names}, stored.drawn_as, stored.names]
        labels = {name: label for names in names_by_priority for label, name in names.items()}
        return self.legend.names[labels[stored_name]] if stored_name in labels else stored_name

    def read_mask(self, member: Field) -> np.ndarray:
        """Return a field's labels, with no data in its gaps, its overlaps and `leave_out`."""
        labels = tag_array(np.asarray(self.masks[member.mask_index]), legend=self.legend)
        for box in *parse_boxes(self.settings.leave_out, labels.shape), *member.repeated_boxes:
            labels = mask_invalid_pixels(labels, box.to_slices())
        if member.image and member.has_gaps:
            with io.open_image(member.image, plane=member.plane) as raster:
                has_data = raster.micrograph().data_in()
            if has_data is not None:
                labels = mask_invalid_pixels(labels, ~has_data)
        return labels

    def select_specimen(self, specimen: str) -> Self:
        """Return the context of a report that names no other specimen than `specimen`."""
        fields = self.specimens[specimen]
        paths = {path for member in fields for path in (member.path, member.image)}
        longest_first = sorted(self.specimen_names, key=len, reverse=True)
        mention = re.compile(rf"(?<!\w)({'|'.join(map(re.escape, longest_first))})(?!\w)")
        notes = [note for note in self.batch.notes if set(mention.findall(note)) == {specimen}]
        failed = [(path, error) for path, error in self.batch.failed if path in paths]
        return replace(
            self,
            specimens={specimen: fields},
            missing=[entry for entry in self.missing if entry.specimen == specimen],
            batch=BatchResult(failed=failed, notes=notes),
        )

    def list_errors(self) -> list[str]:
        """Format the errors in `batch` without the user's directories."""
        paths = [path for member in self.fields for path in (member.path, member.image) if path]
        messages = (format_shared_error(error, path, *paths) for path, error in self.batch.failed)
        return list(dict.fromkeys(messages))


def build_context(
    masks: Path, images: Path | None, settings: Settings, show_progress: bool
) -> ReportContext:
    """List and count every mask, so that an error in `settings` shows before the slow work."""
    check_pixel_size(settings.pixel_size)
    check_pixel_size(settings.default_pixel_size)
    listing = list_label_fields(masks, images, settings.specimens)
    mark_overlaps(listing, settings.plane)
    batch = BatchResult(notes=list(listing.notes))
    mask_batch = BatchResult()  # the errors that leave a field out
    fields = []
    for source in listing.fields:
        with mask_batch.attempt(source.path):
            fields.append(open_field(source, settings, batch))
            if images and not source.image:
                message = f"{source.path.name} is measured, but has no image in {images.name}."
                batch.failed.append((source.path, CoalscopeError(message)))
    mask_set, fields = _read_masks(fields, settings, mask_batch)
    errors = dict(mask_batch.failed)
    decoded_names = {member.file_name for member in fields}
    missing = listing.missing + [
        MissingField(
            path=source.path,
            name=source.name,
            specimen=source.specimen,
            reason=format_shared_error(
                errors[source.path], source.path, source.image or source.path
            ),
            status="failed",
        )
        for source in listing.fields
        if source.name not in decoded_names
    ]
    if not fields:
        reason = missing[0].reason if missing else ""
        raise CoalscopeError(f"{masks} holds no usable mask. {reason}")

    legend = mask_set.legend
    if settings.leave_out or any(member.has_gaps or member.repeated_boxes for member in fields):
        legend, _ = legend.with_spare(NO_DATA)
    legend, pore_labels = configure_legend(legend, settings)
    verbose = None if show_progress else False
    context = ReportContext(settings, mask_set, legend, pore_labels, missing, batch, verbose)
    for member in create_progress_bar(fields, "Counting", verbose):
        _count_field(context, member)
        context.specimens.setdefault(member.specimen, []).append(member)
    for name in settings.specimens:
        if name not in context.specimen_names:
            batch.failed.append((masks, CoalscopeError(f"The specimen {name} has no mask.")))
    _finalize_specimens(context)
    for specimen in context.specimens:
        _load_checked_points(context, specimen)
    return context


def _read_masks(
    fields: list[Field], settings: Settings, batch: BatchResult
) -> tuple[io.MaskSet, list[Field]]:
    """Decode the masks under one legend. Return them, and the fields that could be decoded."""
    mask_set = io.MaskSet(
        [member.path for member in fields],
        images=[member.image for member in fields],
        strokes=infer_strokes_option([*settings.names, *settings.exclude, *settings.pore]),
        plane=fields[0].plane if fields else None,
        outcome=batch,
    )
    decoded = set(zip(mask_set.paths, mask_set.images, strict=True))  # a COCO file has many images
    fields = [member for member in fields if (member.path, member.image) in decoded]
    for index, member in enumerate(fields):
        member.mask_index = index
    return mask_set, fields


def _count_field(context: ReportContext, member: Field) -> None:
    labels = context.read_mask(member)
    member.size = labels.shape
    member.tally = measure.Tally.of(labels, member.pixel_size)
    path = get_uncertainty_path(member.path)
    if member.provenance and not member.provenance.options.get("window") and path.exists():
        with context.batch.attempt(path):
            cell_size = member.provenance.cell_size
            member.regions = find_uncertain_regions(io.read_image(path), cell_size, member.size)


def _finalize_specimens(context: ReportContext) -> None:
    """Sort the specimens, and name a lone one after the sample unless `specimens` names it."""
    settings = context.settings
    if len(context.specimen_names) == 1 and settings.sample and not settings.specimens:
        context.specimens = {settings.sample: context.fields}
        context.missing = [replace(entry, specimen=settings.sample) for entry in context.missing]
    names = _sort_specimens(set(context.specimens), settings)
    context.specimens = {name: context.specimens[name] for name in names}


def _sort_specimens(names: set[str], settings: Settings) -> list[str]:
    """Sort in the order of the user's patterns, or else in natural order."""
    ordered = [name for name in settings.specimens if name in names]
    return ordered + sorted(names - set(ordered), key=get_natural_sort_key)


def _load_checked_points(context: ReportContext, specimen: str) -> None:
    fields = context.specimens[specimen]
    checked = read_checked_points([member.path for member in fields])
    context.batch.notes += [f"{specimen}: {note}" for note in checked.notes]
    if checked.table is None:
        return
    table = checked.table.assign(label=checked.table["label"].map(context.rename_class))
    table = measure.update_predictions(table, map(context.read_mask, fields), names=context.legend)
    if measure.count_answers(table):
        context.checked_points[specimen] = replace(checked, table=table)
    else:
        context.batch.notes.append(f"{specimen}: No checked point has a usable answer.")
