"""Bringing a directory of label files up to date with a directory of images."""

from __future__ import annotations  # `inspect.signature` would evaluate the type-only imports

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sklearn.base import BaseEstimator

from coalscope._utils import hashing
from coalscope._utils.atomic_write import FilePath
from coalscope._utils.batch import BatchResult
from coalscope._utils.errors import CoalscopeError
from coalscope.conditions import Assessment, UnfamiliarImageError
from coalscope.data.legend import Names
from coalscope.inference.plan import ImagePlan, plan_inspected
from coalscope.io.label_provenance import Provenance, get_labels_path, get_relative_path
from coalscope.io.run_record import InputRecord, RecordedOverlap, read_run_record, update_run_record
from coalscope.io.specimens import (
    FieldFile,
    FieldListing,
    MissingField,
    apply_overlaps,
    describe_duplicate,
    find_field_overlaps,
    format_shared_error,
    list_image_fields,
)
from coalscope.mosaic.files import LabelOptions
from coalscope.mosaic.workers import (
    ImageWorker,
    LabelConflictError,
    LabelTask,
    TaskRunner,
    create_conflict_error,
)

if TYPE_CHECKING:
    from distributed import Client

_MAX_NAMES_IN_NOTE = 3


def segment_files(
    model: BaseEstimator,
    sources: FilePath | Iterable[FilePath],
    folder: FilePath,
    client: Client | None = None,
    *,
    groups: Sequence[Hashable] | None = None,
    names: Names | None = None,
    pixel_size: float | None = None,
    window: int | None = None,
    stride: int | None = None,
    plane: int | None = None,
    mirror: FilePath | None = None,
    match_light: bool = True,
    force: bool = False,
    overwrite: bool = False,
    verbose: bool | None = None,
) -> list[Path]:
    """Label many images. A second run labels only those whose labels are missing or stale.

    Each directory of images is a specimen, and only the images of one specimen may share a light
    correction. Each label file records its correction, and a doubtful image also gives a warning.

    Parameters
    ----------
    model : estimator
        As for `segment_file`.
    sources : path or iterable of paths
        Images, or a directory that is searched with its subdirectories.
    folder : path
        The output directory, where ``K1/a.tif`` becomes ``K1/a_labels.ome.tif``.
    client : dask.distributed.Client, optional
        Gives each image to one task, and runs a lost worker's task again. Every worker must see
        the files under the same paths.
    groups : sequence, optional
        Each image's specimen, in place of its directory.
    names, pixel_size, window, stride, plane, mirror, match_light, force, verbose
        As for `segment_file`.
    overwrite : bool, default=False
        Whether to label every image again, and to replace files that coalscope did not write.
        Labels that were retouched in ``coalscope label`` are always kept.

    Returns
    -------
    list of Path
        The label files, in the order of the sources.

    Raises
    ------
    ExceptionGroup
        The errors of the images that failed, after the others have been finished.

    Examples
    --------
    >>> import tempfile, tifffile
    >>> from coalscope import CokeNetSegmenter, datasets
    >>> image, mask = datasets.make_coke_section((64, 64), random_state=0)
    >>> model = CokeNetSegmenter(widths=(4, 8), max_steps=2).fit([image], [mask])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     tifffile.imwrite(f"{directory}/a.tif", image)
    ...     [path.name for path in segment_files(model, directory, f"{directory}/labels")]
    ['a_labels.ome.tif']
    """
    options = LabelOptions(
        pixel_size=pixel_size,
        plane=plane,
        mirror=mirror,
        match_light=match_light,
        force=force,
        window=window,
        stride=stride,
        names=names,
        overwrite=overwrite,
        verbose=verbose,
    )
    listing = list_image_fields(sources, exclude=[mirror])
    assign_groups(listing, groups)
    result = update_label_directory(model, listing, Path(folder), options, client)
    labels = {field.path: _get_output_path(field, Path(folder)) for field in listing.fields}
    for image in result.done:
        if (provenance := Provenance.from_file(labels[image])) and provenance.assessment:
            Assessment.from_json(provenance.assessment).heed(str(image), force=True)
    if result.failed:
        failed = ", ".join(get_labels_path(image, Path()).name for image, _ in result.failed)
        raise ExceptionGroup(f"Not written: {failed}", [error for _, error in result.failed])
    return list(labels.values())


def assign_groups(listing: FieldListing, groups: Sequence[Hashable] | None) -> None:
    """Name the specimen of each field of `listing` after its value in `groups`, if given."""
    if groups is None:
        return
    if len(groups) != len(listing.fields):
        raise CoalscopeError(
            f"groups has {len(groups)} values, but there are {len(listing.fields)} images. "
            "Give one specimen for each image."
        )
    for field, group in zip(listing.fields, groups, strict=True):
        field.specimen = str(group)
        field.has_named_specimen = True


def update_label_directory(
    estimator: BaseEstimator,
    listing: FieldListing,
    output_directory: Path,
    options: LabelOptions,
    client: Client | None = None,
    model_name: str = "",
) -> BatchResult:
    """Label the images of `listing` whose labels are missing or stale, and record every input."""
    update = _DirectoryUpdate(estimator, listing, output_directory.resolve(), options, client)
    update.check_outputs(model_name)
    update.save_records()
    try:
        for tasks in update.plan_changed_specimens():
            update.record_overlaps(tasks)
        update.label_images()
    finally:
        update.save_records()
    update.result.notes += _describe_tasks(update.tasks.values(), listing, update.result)
    return update.result


class _DirectoryUpdate:
    """The state of one call of `update_label_directory`. Its dicts are keyed by image path."""

    def __init__(
        self,
        estimator: BaseEstimator,
        listing: FieldListing,
        output_directory: Path,
        options: LabelOptions,
        client: Client | None,
    ) -> None:
        self.result = listing.create_result()
        self.tasks: dict[Path, LabelTask] = {}
        self._estimator = estimator
        self._runner = TaskRunner(estimator, options, client, self.result)
        self._fields = {field.path: field for field in listing.fields}
        self._labels: dict[Path, Path] = {}
        self._records: dict[Path, InputRecord] = {}
        inputs: list[FieldFile | MissingField] = [*listing.fields, *listing.missing]
        for file in inputs:
            labels = self._labels[file.path] = _get_output_path(file, output_directory)
            self._records[file.path] = InputRecord(
                get_relative_path(file.path, labels.parent),
                specimen=file.specimen,
                has_named_specimen=file.has_named_specimen,
                is_from_directory=listing.is_from_directory,
            )
        _ = options.shading  # an unusable mirror is one error, and not one for each image

    def check_outputs(self, model_name: str) -> None:
        """Find the status of every label file, and restore the records that still hold."""
        worker = self._runner.worker
        options = worker.options.to_provenance(worker.model)
        run = Provenance.from_model(self._estimator, model_name, options)
        tasks = []
        for image, field in self._fields.items():
            named = {"specimen": field.specimen if field.has_named_specimen else None}
            expected = replace(run, specimen=field.specimen, options=run.options | named)
            tasks.append(LabelTask(image, self._labels[image], expected))
        checked = self._runner.map_tasks(ImageWorker.check_status, tasks)
        owners: dict[Path, Path] = {}
        for image, task in checked.items():
            with self.result.attempt(image):
                if (owner := owners.setdefault(task.labels, image)) != image:
                    raise create_conflict_error(task.labels, owner.name)
                self.tasks[image] = task
        previous_records = {
            (directory, record.name, record.image_id): record
            for directory in {task.labels.parent for task in self.tasks.values()}
            for record in read_run_record(directory)
        }
        for image, task in self.tasks.items():
            record = self._records[image]
            record.image_id = task.expected.image_id
            record.job_id = (
                task.recorded if task.is_kept and task.recorded else task.expected
            ).job_id
            previous = previous_records.get((task.labels.parent, record.name, record.image_id))
            if task.is_kept and previous and _is_still_valid(previous, record):
                record.status = "done"
                record.batch_id = previous.batch_id
                record.overlaps = previous.overlaps

    def plan_changed_specimens(self) -> list[list[LabelTask]]:
        """Plan all the images of each specimen that has changed, and return the usable ones.

        A new image can change the light correction of the others, whose labels are then stale.
        """
        specimens: dict[Hashable, list[LabelTask]] = {}
        for image, task in self.tasks.items():
            specimens.setdefault(_get_specimen_key(self._fields[image]), []).append(task)
        changed = [tasks for tasks in specimens.values() if self._has_changed(tasks)]
        tasks = [task for tasks in changed for task in tasks]
        for task in tasks:
            self._records[task.image].status = "pending"
        inspections = self._runner.map_tasks(ImageWorker.inspect_image, tasks, "Assessing")
        if inspections:
            worker = self._runner.worker
            groups = [_get_specimen_key(self._fields[image]) for image in inspections]
            plans = plan_inspected(worker.model, [*inspections.values()], worker.options, groups)
            for image, plan in zip(inspections, plans, strict=True):
                with self.result.attempt(image):
                    self._apply_plan(self.tasks[image], plan)
        for image, _ in self.result.failed:
            self.tasks.pop(image, None)
        return [[task for task in tasks if task.image in self.tasks] for tasks in changed]

    def _has_changed(self, tasks: list[LabelTask]) -> bool:
        batch_ids = {self._records[task.image].batch_id for task in tasks}
        return len(batch_ids) > 1 or "" in batch_ids

    def _apply_plan(self, task: LabelTask, plan: ImagePlan) -> None:
        if task.status == "current" and _has_other_correction(task.recorded, plan.assessment):
            task.status = "stale"
            self._records[task.image].job_id = ""  # the old labels have the expected one
            plan.check()
            self.result.notes.append(
                f"{self._fields[task.image].name} is labelled again: its light correction is no "
                "longer the one that its labels were made with."
            )
        if not task.is_kept:
            plan.check()
        task.plan = plan

    def record_overlaps(self, tasks: list[LabelTask]) -> None:
        """Record which of one specimen's images repeat or overlap others, and add notes."""
        originals: dict[str, FieldFile] = {}  # of each set of identical files, the shortest name
        for task in sorted(tasks, key=lambda task: len(task.image.name)):
            field = self._fields[task.image]
            if (original := originals.setdefault(task.expected.image_id, field)) is not field:
                self.result.notes.append(describe_duplicate(field.name, original.name))
        image_ids = list(dict.fromkeys(task.expected.image_id for task in tasks))
        fields = [originals[image_id] for image_id in image_ids]
        images = [field.path for field in fields]
        overlaps = find_field_overlaps(self._runner.worker.select_images(images)) if images else []
        apply_overlaps(FieldListing(list(fields), notes=self.result.notes), fields, overlaps)
        if overlapping := [field.name for field in fields if field.repeated_boxes]:
            self.result.notes.append(
                f"{_join_names(overlapping)}: overlapping an earlier field. Each area is counted "
                "once, but pores and walls are cut at the borders of the fields. To join the "
                "fields into one mosaic, run coalscope stitch."
            )
        recorded: dict[str, list[RecordedOverlap]] = {image_id: [] for image_id in image_ids}
        for first, second, box, is_duplicate in overlaps:
            recorded[image_ids[second]].append(RecordedOverlap(image_ids[first], box, is_duplicate))
        batch_id = hashing.hash_bytes("".join(image_ids).encode())
        for task in tasks:
            self._records[task.image].batch_id = batch_id
            self._records[task.image].overlaps = tuple(recorded[task.expected.image_id])

    def label_images(self) -> None:
        """Write the label files that are missing or stale."""
        pending = [task for task in self.tasks.values() if not task.is_kept]
        self.result.kept += [image for image, task in self.tasks.items() if task.is_kept]
        if pending:
            self.save_records()
        self.result.done += self._runner.map_tasks(ImageWorker.label_image, pending, "Segmenting")

    def save_records(self) -> None:
        """Write the status of every input to the run record in the directory of its labels."""
        for image in *self.result.kept, *self.result.done:
            self._records[image].status = "done"
        conflicts = set()
        for image, error in self.result.failed:
            record = self._records[image]
            record.status = "refused" if isinstance(error, UnfamiliarImageError) else "failed"
            record.reason = format_shared_error(error, image, self._labels[image])
            if isinstance(error, LabelConflictError):
                conflicts.add(image)
        directories: dict[Path, list[Path]] = {}
        for image, labels in self._labels.items():
            directories.setdefault(labels.parent, []).append(image)
        for directory, images in directories.items():
            # A run into the directory of other images leaves no trace in their report.
            if not conflicts.issuperset(images):
                update_run_record(directory, [self._records[image] for image in images])


def _get_output_path(file: FieldFile | MissingField, output_directory: Path) -> Path:
    return get_labels_path(file.path, (output_directory / file.name).parent)


def _get_specimen_key(field: FieldFile) -> Hashable:
    """Return the key of the images that may share a light correction."""
    return field.specimen if field.has_named_specimen else field.path.parent


def _is_still_valid(previous: InputRecord, record: InputRecord) -> bool:
    """Return whether `previous` recorded the same labels, assessed within the same specimen."""
    return (
        previous.status == "done"
        and previous.job_id == record.job_id
        and previous.has_named_specimen == record.has_named_specimen
        and (previous.specimen == record.specimen or not record.has_named_specimen)
    )


def _has_other_correction(recorded: Provenance | None, assessment: Assessment | None) -> bool:
    """Return whether the light differs from the recorded one, or the image is newly refused."""
    if not (recorded and recorded.assessment and assessment):
        return False
    previous = Assessment.from_json(recorded.assessment)
    is_newly_unfamiliar = assessment.familiarity == "unfamiliar" != previous.familiarity
    return is_newly_unfamiliar or not previous.light.is_near(assessment.light)


def _describe_tasks(
    tasks: Iterable[LabelTask], listing: FieldListing, result: BatchResult
) -> list[str]:
    """Return one note for each correction or doubt that occurs, and for each retouched file."""
    names = {field.path: field.name for field in listing.fields}
    done = set(result.done)
    names_by_description: dict[str, list[str]] = {}
    retouched = []
    for task in tasks:
        assessment = task.plan.assessment if task.plan and task.image in done else None
        if assessment and (description := assessment.describe()):
            names_by_description.setdefault(description, []).append(names[task.image])
        if task.status == "edited":
            retouched.append(f"{task.labels.name} was retouched, and is kept as it is.")
    notes = [f"{_join_names(names)}: {text}." for text, names in names_by_description.items()]
    return notes + retouched


def _join_names(names: list[str]) -> str:
    shown = ", ".join(names[:_MAX_NAMES_IN_NOTE])
    hidden_count = len(names) - _MAX_NAMES_IN_NOTE
    return f"{shown} and {hidden_count} more" if hidden_count > 0 else shown
