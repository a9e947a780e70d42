"""The report's sentences: caveats and notes for the customer, and advice for the analyst."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from coalscope.io.label_provenance import LABELS_SUFFIX
from coalscope.report.context import ReportContext
from coalscope.report.fields import Field
from coalscope.report.formatting import format_count, format_names
from coalscope.report.tables import TARGET_HALF_WIDTH, Tables, select_rows

_LOW_IOU = 0.6  # below it, a model's fraction of a class is often wrong by a third or more
_MIN_CUT_PORE_FRACTION = 0.1  # of the pore area: less hardly moves the median
_FIGURE_ORDER = (
    "missing",
    "fields",
    "reflectance",
    "composition",
    "size",
)  # of caveats on the first page
# The step to which a forecast is rounded, and the count beyond which it is mere extrapolation.
_FORECAST_SCALES = {"point": (10, 1000), "field": (1, 100)}
_LISTED_REGION_COUNT = 3  # on the terminal; regions.csv lists them all
_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z]\w*[ ,]|\d+%? )")  # not within "no. 4.png"


class Caveat(NamedTuple):
    """A limit on a `figure`. Specimens that share a `text` are listed under one copy of it."""

    figure: str
    text: str  # a sentence without its full stop
    detail: str = ""  # what is particular to one specimen

    def format_sentence(self) -> str:
        """Join the text and the detail."""
        return f"{self.text}: {self.detail}." if self.detail else f"{self.text}."


def collect_caveats(context: ReportContext, tables: Tables) -> dict[str, list[Caveat]]:
    """Return the caveats of each specimen."""
    caveats = {}
    for specimen in context.specimen_names:
        own_tables = select_rows(tables, specimen)
        fields = context.specimens.get(specimen, [])
        entries = [*_list_field_caveats(context, specimen, own_tables)]
        if fields:
            entries += [
                *_list_sampling_caveats(own_tables),
                *_list_model_caveats(context, fields, specimen in context.checked_points),
                *_list_size_caveats(own_tables),
                *_list_reflectance_caveats(context, fields, own_tables),
            ]
        caveats[specimen] = list(dict.fromkeys(entries))
    return caveats


def merge_caveats(caveats: dict[str, list[Caveat]]) -> list[tuple[str, list[str]]]:
    """Return each caveat once, as a sentence, with the specimens that it applies to."""
    details: dict[str, dict[str, str]] = defaultdict(dict)
    pairs = [(specimen, caveat) for specimen, entries in caveats.items() for caveat in entries]
    for specimen, caveat in sorted(pairs, key=lambda pair: _FIGURE_ORDER.index(pair[1].figure)):
        details[caveat.text][specimen] = caveat.detail
    merged = []
    for text, by_specimen in details.items():
        if len(distinct := set(by_specimen.values())) == 1:
            detail = distinct.pop()
        else:
            detail = ", ".join(f"{name} ({value})" for name, value in by_specimen.items())
        merged.append((Caveat("", text, detail).format_sentence(), list(by_specimen)))
    return merged


def _list_field_caveats(context: ReportContext, specimen: str, tables: Tables) -> Iterator[Caveat]:
    fields = context.specimens.get(specimen, [])
    if "missing" in tables:
        names = [
            name.rpartition("/")[2].removesuffix(LABELS_SUFFIX)
            for name in tables["missing"]["file"]
        ]
        detail = f"{len(names)} of {len(names) + len(fields)}, namely {format_names(names)}"
        yield Caveat("missing", "Fields are missing from the results", detail)
    yield from _report_fields(
        "fields",
        "Fields overlap; the shared area is counted once, and it cuts any pore that crosses it"
        if context.pore_labels
        else "Fields overlap; the shared area is counted once",
        fields,
        lambda field: field.repeated_boxes,
    )
    unsampled = set(context.find_unsampled_fields(specimen))
    text = "Fields were added after the points were checked, and count only in the intervals"
    yield from _report_fields("composition", text, fields, lambda field: field in unsampled)
    own_fields = set(fields)
    other_ids = {field.content_id for field in context.fields if field not in own_fields}
    text = "The same field is also in another specimen"
    yield from _report_fields("fields", text, fields, lambda field: field.content_id in other_ids)
    if any(field.pixel_size for field in fields):
        text = "A pixel size is unknown, so every pixel has the same weight"
        yield from _report_fields("composition", text, fields, lambda field: not field.pixel_size)


def _list_sampling_caveats(tables: Tables) -> Iterator[Caveat]:
    resampled = tables["composition"]["resampled"].iloc[0]
    verification = tables["verification"].iloc[0]
    if "block" in resampled:
        yield Caveat(
            "composition", "The results rest on one field, and hold only for material like it"
        )
    elif re.search(r"\b2 fields", resampled):
        yield Caveat("composition", "Two fields are too few to show how the specimen varies")
    if verification["status"] == "verified":
        yield from _list_precision_caveats(verification)
    if "lab_count" in tables and len(rows := tables["lab_count"].query("differs")):
        pairs = (
            f"{row['class']} {row['lab_percent']:.1f}% against {row['percent']:.1f}% here"
            for row in rows.to_dict("records")
        )
        yield Caveat("composition", "The laboratory's point count disagrees", "; ".join(pairs))


def _list_precision_caveats(verification: pd.Series) -> Iterator[Caveat]:
    if verification["unidentified_percent"] > 0:
        yield Caveat(
            "composition",
            "Part of the area was not identified at the checked points, which widens the intervals",
            f"{verification['unidentified_percent']:.1f}%",
        )
    if verification["half_width"] <= TARGET_HALF_WIDTH:
        return
    additions = []
    for noun, (step, limit) in _FORECAST_SCALES.items():
        if (count := verification[f"more_{noun}s"]) > limit:
            additions.append(f"over {limit:,} more {noun}s")
        elif count > 0:
            additions.append(format_count(math.ceil(count / step) * step, f"more {noun}"))
    if additions:
        text = (
            f"An interval is wider than ±{TARGET_HALF_WIDTH:g} percentage points. Approximate "
            "effort to narrow it"
        )
        yield Caveat("composition", text, ", ".join(additions))


def _list_model_caveats(
    context: ReportContext, fields: list[Field], is_verified: bool
) -> Iterator[Caveat]:
    for familiarity, degree in ("doubtful", "partly unlike"), ("unfamiliar", "unlike"):
        flagged = [field for field in fields if field.assessment.get("familiarity") == familiarity]
        text = f"Fields are {degree} the model's training images"
        yield from _report_fields("composition", text, fields, flagged.__contains__)
    models = {f.provenance.model_id: f.provenance.training for f in fields if f.provenance}
    if len(models) > 1:
        yield Caveat("composition", f"The fields were labelled by {len(models)} different models")
    for training in models.values():
        if not training.get("finished", True):
            yield Caveat("composition", "The model's training was stopped before it had finished")
        if is_verified:  # the checked points measure the model's error on this specimen
            continue
        counted = {context.legend.names[label] for label in context.legend.counted}
        scores = training.get("held_out_iou", {}) | training.get("test", {}).get("iou", {})
        scores = {context.rename_class(name): iou for name, iou in scores.items()}
        scores = {name: iou for name, iou in scores.items() if name in counted}
        if untested := [name for name, iou in scores.items() if iou is None]:
            yield Caveat("composition", f"The model is untested on {', '.join(untested)}")
        if low := {name: iou for name, iou in scores.items() if iou is not None and iou < _LOW_IOU}:
            text = "The model's overlap (IoU) with reference labels is low"
            yield Caveat("composition", text, _format_scores(low, str))


def _list_size_caveats(tables: Tables) -> Iterator[Caveat]:
    if (pores := tables.get("pores")) is None:
        return
    areas = pores.filter(like="area_").sum(axis=1)
    cut_fraction = areas[pores["touches_edge"].astype(bool)].sum() / areas.sum()
    if cut_fraction >= _MIN_CUT_PORE_FRACTION:
        text = (
            "Pores cut by the edge of a field are not sized, so large pores are under-represented. "
            "Their fraction of the pore area"
        )
        yield Caveat("size", text, f"{cut_fraction:.0%}")
    if "area_px2" in pores and pores["area_px2"].notna().any():
        yield Caveat("size", "Lengths are in pixels, because the pixel size is unknown")


def _list_reflectance_caveats(
    context: ReportContext, fields: list[Field], tables: Tables
) -> Iterator[Caveat]:
    if not context.calibration:
        return
    if context.calibration.has_drifted_:
        failed = context.calibration.drift_checks_.query("not ok")
        worst = failed.loc[failed["drift"].abs().idxmax()]
        detail = f"the standard of {worst['certified']:g}% read {worst['measured']:.3f}%"
        yield Caveat("reflectance", "The calibration failed a later check for drift", detail)
    for sentences in tables["reflectance"]["caveats"] if "reflectance" in tables else ():
        for sentence in filter(None, _SENTENCE_END.split(sentences)):
            yield Caveat("reflectance", sentence.removesuffix("."))
    failed_paths = dict(context.batch.failed)
    read_files = set(tables["readings"]["file"]) if "readings" in tables else set()
    yield from _report_fields(
        "reflectance",
        "The reflectance of some fields could not be read",
        fields,
        lambda field: field.path in failed_paths and field.file_name not in read_files,
    )


def _report_fields(
    figure: str, text: str, fields: list[Field], predicate: Callable[[Field], object]
) -> Iterator[Caveat]:
    """Yield one caveat that names the `fields` for which `predicate` holds, if there are any."""
    if flagged := list(filter(predicate, fields)):
        names = format_names([field.name for field in flagged])
        detail = f"fields {names}" if flagged[1:] else f"field {names}"
        yield Caveat(figure, text, "every field" if len(flagged) == len(fields) > 1 else detail)


def _group_by_sentence(
    context: ReportContext, list_sentences: Callable[[Field], Iterable[str]]
) -> list[str]:
    """Return each distinct sentence once, after the names of the fields that it applies to."""
    groups = defaultdict(list)
    for field in context.fields:
        for sentence in list_sentences(field):
            groups[sentence].append(field)
    field_count = len(context.fields)
    lines = []
    for sentence, fields in groups.items():
        names = format_names([field.qualified_name for field in fields])
        lines.append(f"{'Every field' if len(fields) == field_count > 1 else names}: {sentence}.")
    return lines


def describe_conditions(context: ReportContext) -> list[str]:
    """State what was corrected, out of distribution, retouched or excluded in each field."""

    def list_sentences(field: Field) -> Iterator[str]:
        if corrections := field.assessment.get("corrections"):
            yield f"corrected before labelling ({corrections})"
        if field.assessment.get("familiarity", "familiar") != "familiar":
            yield field.assessment["reason"]
        if field.provenance and field.provenance.retouched:
            yield "the analyst retouched the model's labels"
        if field.provenance and field.provenance.excluded_boxes:
            yield "the analyst excluded a region"

    return _group_by_sentence(context, list_sentences)


def collect_notes(context: ReportContext) -> list[str]:
    """Return the notes on the inputs: duplicates, checked points and conflicting pixel sizes."""

    def list_conflicts(field: Field) -> Iterator[str]:
        sizes = [f"{size:.4g} µm, {origin}" for origin, size in field.pixel_sizes.items()]
        for unused in sizes[1:]:
            yield f"the pixel size used is {sizes[0]}, and not {unused}"

    return context.batch.notes + _group_by_sentence(context, list_conflicts)


def describe_missing_fields(context: ReportContext) -> list[tuple[str, str]]:
    """Return (specimen, reason) for the missing fields. Those that share a reason are one entry."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for entry in context.missing:
        reason = strip_remedy(entry.reason)
        prefixes = (name for name in (entry.name, entry.path.name) if reason.startswith(name))
        name = next(prefixes, "")
        groups[entry.specimen, reason.removeprefix(name)].append(name)
    entries = []
    for (specimen, predicate), names in groups.items():
        subject = f"Each of {', '.join(names)}" if names[1:] and all(names) else names[0]
        entries.append((specimen, subject + predicate))
    return entries


def list_problems(context: ReportContext) -> list[str]:
    """Return an error message for each input that could not be used, in whole or in part."""
    has_several = len(context.specimen_names) > 1
    reasons = [
        f"{entry.specimen}: {entry.reason}" if has_several else entry.reason
        for entry in context.missing
    ]
    return reasons + context.list_errors()


def collect_advice(context: ReportContext, tables: Tables) -> list[str]:
    """Return the instructions for the analyst, which the customer's documents omit."""
    advice = []
    if unverified := [
        name for name in context.specimens if context.get_status(name) == "unverified"
    ]:
        advice.append(
            f"{format_names(unverified)}: the fractions are unverified and have no interval. To "
            "verify them, check about 150 points with coalscope count, then write the report again."
        )
    if outdated := [name for name in context.specimens if context.find_unsampled_fields(name)]:
        advice.append(
            f"{format_names(outdated)}: to verify the added fields, run coalscope count again."
        )
    for row in tables.get("reflectance", pd.DataFrame()).to_dict("records"):
        if row["advice"]:
            advice.append(f"{row['specimen']}: {row['advice']}")

    def list_instructions(field: Field) -> Iterator[str]:
        if field.assessment.get("familiarity", "familiar") != "familiar":
            yield "check the labels, since the image is unlike the training images"
        if field.repeated_boxes:
            yield "to measure overlapping tiles as one field, join them with coalscope stitch"

    advice += _group_by_sentence(context, list_instructions)
    if "regions" in tables:
        regions = tables["regions"].nlargest(_LISTED_REGION_COUNT, "uncertainty")
        positions = (f"{row.file} at x={row.left}, y={row.top}" for row in regions.itertuples())
        advice.append(f"Least certain regions (more in regions.csv): {'; '.join(positions)}.")
    return advice


def strip_remedy(message: str) -> str:
    """Return the first sentence of an error message. The rest addresses the analyst."""
    return _SENTENCE_END.split(message, maxsplit=1)[0]


def describe_models(context: ReportContext) -> list[dict[str, Any]]:
    """Return one record for each model and set of options that labelled fields."""
    records = {}
    mask_counts: Counter[tuple[str, ...]] = Counter()
    for provenance in filter(None, (field.provenance for field in context.fields)):
        options = ", ".join(
            f"{name}={value}"
            for name, value in provenance.options.items()
            if value and name != "specimen"
        )
        key = provenance.model_id, provenance.version, options, str(provenance.training)
        mask_counts[key] += 1
        records[key] = {
            "file": provenance.model,
            "id": provenance.model_id,
            # A parameter such as `checkpoint` may hold a path.
            "estimator": re.sub(r"(?<=')[^',]*[/\\]", "", provenance.estimator),
            "version": provenance.version,
            "options": options,
            "masks": mask_counts[key],
            "training": provenance.training,
            "words": describe_training(provenance.training, context.rename_class),
        }
    return list(records.values())


def describe_training(training: Mapping[str, Any], rename_class: Callable[[str], str] = str) -> str:
    """Describe a model's training set, and its scores on labels that it was not trained on.

    Examples
    --------
    >>> describe_training({"images": 40, "test": {"images": 10, "accuracy": 0.9}})
    'It was trained on 40 images. Tested on 10 other images, its accuracy was 90%.'
    """
    sentences = ["Its training set is not recorded."]
    if "images" in training:
        pixel_count = training.get("labelled_pixels")
        pixels = f", in which {pixel_count:,} pixels were labelled" if pixel_count else ""
        sentences = [f"It was trained on {format_count(training['images'], 'image')}{pixels}."]
    test = training.get("test", {})
    if (scores := training.get("held_out_iou")) and not test:
        sentences.append(
            "On labels held out from those same images, its overlap was: "
            f"{_format_scores(scores, rename_class)}."
        )
    if "held_out_accuracy" in training:
        sentences.append(
            f"Its accuracy on held-out images was {training['held_out_accuracy']:.0%}."
        )
    tested = f"Tested on {format_count(test.get('images', 0), 'other image')}"
    if "iou" in test:
        sentences.append(f"{tested}, its overlap was: {_format_scores(test['iou'], rename_class)}.")
    elif test:
        sentences.append(f"{tested}, its accuracy was {test['accuracy']:.0%}.")
    else:
        sentences.append("No test on other images is recorded.")
    if test.get("error") is not None:
        error = test["error"]
        sentences.append(f"The largest error in a fraction was {error:.1f} percentage points.")
    return " ".join(sentences)


def _format_scores(scores: Mapping[str, float | None], rename_class: Callable[[str], str]) -> str:
    return ", ".join(
        f"{rename_class(name)} {'untested' if iou is None else f'{iou:.0%}'}"
        for name, iou in scores.items()
    )
