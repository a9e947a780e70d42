"""Scoring a model on labelled files."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path

import numpy as np

from coalscope import io, measure, save
from coalscope._utils import hashing
from coalscope._utils.atomic_write import PROJECT_MODEL_NAME, FilePath, open_atomic
from coalscope._utils.batch import run_batch
from coalscope._utils.errors import CoalscopeError
from coalscope.data import tag_array
from coalscope.data.counting import get_ignored_values
from coalscope.data.legend import Class
from coalscope.data.selection import infer_strokes_option, list_class_names, parse_class_list
from coalscope.inference.plan import InferenceOptions, inspect_image, plan_inspected
from coalscope.io.dataset import ImageDataset
from coalscope.io.specimens import (
    DEFAULT_SPECIMEN,
    FieldFile,
    FieldListing,
    Patterns,
    add_unreadable_files,
    apply_patterns,
    describe_duplicate,
    join_name,
    name_default_specimen,
    walk_specimen_directories,
)
from coalscope.io.spreadsheets import encode_csv
from coalscope.measure.evaluation import POOLED
from coalscope.mosaic.models import get_inference_model, is_segmenter
from coalscope.workflows.models import (
    Model,
    Scored,
    compute_jointly,
    describe_class_matching,
    get_specimen_arguments,
    load_fitted_model,
)


def evaluate(
    model: Model,
    images: FilePath,
    masks: FilePath | None = None,
    *,
    output: FilePath | None = None,
    specimens: Patterns | None = None,
    exclude: Sequence[Class] = (),
    names: Mapping[Class, str] | None = None,
    plane: int | None = None,
    mirror: FilePath | None = None,
    record: bool = False,
    overwrite: bool = False,
) -> Scored:
    """Score a model on labelled images that it was not trained on.

    It also scores images that the model would refuse as out of distribution.

    Parameters
    ----------
    model : estimator or path
        A fitted classifier or segmenter, its file, or the directory of ``coalscope label``.
    images : path
        For a segmenter, an image or a directory, each of whose subdirectories is a specimen. For a
        classifier, a directory of class directories, whose subdirectories are specimens.
    masks : path, optional
        A segmenter's true masks, in the same subdirectories. By default they lie beside the images.
    output : path, optional
        A CSV file for the scores.
    specimens : dict of str to list of str, optional
        Patterns for the file names of each specimen, in place of the directories. Only the images
        of one specimen may share a light correction. A segmenter is also scored on each specimen.
    exclude : list
        Classes left out of the percentages.
    names : dict, optional
        A name for each class of the masks. Classes are matched to the model's by name where both
        have one, and otherwise by value.
    plane : int, optional
        The index of the image to read in each stack.
    mirror : path, optional
        An image of a mirror or a standard under the light of `images`, as for `segment`.
    record : bool, default=False
        Whether to store the scores in the model's file, so that reports of its labels state them.
    overwrite : bool, default=False
        Whether to replace an existing `output`.

    Returns
    -------
    Scored
        Its scores are those of `metrics.classification_scores` or `measure.evaluate`, and its
        notes say how the classes were matched. An unusable file stops no other.

    Examples
    --------
    >>> evaluate("segmenter.model", "images", "masks").scores.index.tolist()
    ['pore', 'wall']
    """
    result = Scored(model=load_fitted_model(model))
    options = InferenceOptions(plane=plane, mirror=mirror, force=True)
    with ExitStack() as stack:
        if output:
            Path(output).parent.mkdir(parents=True, exist_ok=True)
            table_path = stack.enter_context(open_atomic(output, overwrite))
        if record:
            model_path = stack.enter_context(open_atomic(_get_model_file(model), overwrite=True))
        if is_segmenter(result.model):
            listing = _list_mask_pairs(Path(images), Path(masks) if masks else None, mirror, result)
            fields = _select_fields(listing, Path(images), specimens, result)
            training_images = _score_segmenter(result, fields, names or {}, exclude, options)
        elif masks or exclude or names:
            raise CoalscopeError(
                f"{model} is a classifier. Give it a directory of class directories, and no masks, "
                "excluded classes or class names."
            )
        else:
            training_images = _score_classifier(result, Path(images), specimens, options)
        _check_independence(result, training_images, record)
        if output:
            table_path.write_bytes(encode_csv(result.scores.reset_index()))
        if record:
            training = getattr(result.model, "trained_on_", {})
            result.model.trained_on_ = training | {"test": _summarize_test(result)}
            save(result.model, model_path)
    return result


def _get_model_file(model: Model) -> Path:
    if not isinstance(model, str | PathLike):
        raise CoalscopeError("record=True needs model to be a path, and not an estimator.")
    return Path(model, PROJECT_MODEL_NAME) if Path(model).is_dir() else Path(model)


def _list_mask_pairs(
    images: Path, masks: Path | None, mirror: FilePath | None, result: Scored
) -> FieldListing:
    """List the masks that have an image, and add each image that has none to `result`."""
    listing = FieldListing()
    is_tree = images.is_dir() and not (masks and masks.is_file())
    for directory, specimen in (
        walk_specimen_directories(images, result.notes) if images.is_dir() else [(images, "")]
    ):
        if specimen and masks and masks.resolve() == directory.resolve():
            continue
        mask_source = masks / specimen if masks and is_tree else masks
        if specimen and mask_source and not mask_source.exists():
            mask_source = None
        pairs = io.find_pairs(directory, mask_source)
        listing.fields += [
            FieldFile(mask, join_name(specimen, image), specimen, image=image)
            for image, mask in pairs.pairs
        ]
        faults = {path: f"{path} has no usable mask." for path in pairs.lone_images}
        for path, message in (faults | pairs.clashes).items():
            if not (mirror and path.samefile(mirror)):
                result.failed.append((path, CoalscopeError(message)))
        if pairs.lone_masks and images.is_dir():
            unpaired = ", ".join(join_name(specimen, path) for path in pairs.lone_masks)
            result.notes.append(f"These masks have no image, and are not scored: {unpaired}.")
        add_unreadable_files(listing, directory, specimen)
    return listing


def _select_fields(
    listing: FieldListing, root: Path, patterns: Patterns | None, result: Scored
) -> list[FieldFile]:
    """Name the specimens of `listing`, and leave out the copies of a field within a specimen."""
    result.failed += listing.create_result().failed
    apply_patterns(listing, patterns)
    name_default_specimen(listing, root)
    originals: dict[tuple[str, ...], FieldFile] = {}
    for field in listing.fields:
        with result.attempt(field.image or field.path):
            key = field.specimen, hashing.hash_file(field.image or field.path)
            if (original := originals.setdefault(key, field)) is not field:
                result.notes.append(describe_duplicate(field.name, original.name))
    return list(originals.values())


def _score_classifier(
    result: Scored, images: Path, patterns: Patterns | None, options: InferenceOptions
) -> list[Path]:
    """Fill in `result`, and return the images that the classifier was trained on."""
    classifier = result.model
    mirror = options.mirror
    paths, classes = io.read_class_folders(images, paths=True)
    listing = FieldListing()
    for path in paths:
        _, *subdirectories, _ = path.relative_to(images).parts
        listing.fields.append(FieldFile(path, path.name, "/".join(subdirectories)))
    for directory, name in walk_specimen_directories(images, []):
        add_unreadable_files(listing, directory, name)
    result.failed += listing.create_result().failed
    apply_patterns(listing, patterns)
    get_specimen_arguments(classifier, 0, mirror)  # an unusable option is one error

    def predict_classes(X: ImageDataset) -> np.ndarray:
        return classifier.predict(X, **get_specimen_arguments(classifier, len(X), mirror))

    predicted: dict[Path, object] = {}
    for fields in listing.group_by_specimen().values():
        specimen_paths = [field.path for field in fields]
        predicted |= compute_jointly(predict_classes, specimen_paths, options.plane, result)
    result.done = [path for path in paths if path in predicted]
    _check_any_scored(result)
    is_scored = [path in predicted for path in paths]
    result.add_scores(classes[is_scored], np.array([predicted[path] for path in result.done], str))
    return _find_training_files(result)


def _score_segmenter(
    result: Scored,
    fields: list[FieldFile],
    names: Mapping[Class, str],
    exclude: Sequence[Class],
    options: InferenceOptions,
) -> list[Path]:
    """Fill in `result`, and return the images that the segmenter was trained on."""
    true_masks = _read_true_masks(result, fields, names, options.plane)
    specimens = {field.image: field.specimen for field in fields}
    indices = {Path(image): index for index, image in enumerate(true_masks.images) if image}
    if not indices:
        _check_any_scored(result)
    model = get_inference_model(result.model)
    dataset = ImageDataset.with_cache(list(indices), options.plane)
    _ = options.shading  # an unusable mirror is one error, and not one for each image
    inspections = run_batch(
        lambda image: inspect_image(model, dataset, indices[image], options), indices, result
    )
    groups = [specimens[image] for image in inspections]
    plans = plan_inspected(model, list(inspections.values()), options, groups) if groups else []
    plans_by_image = dict(zip(inspections, plans, strict=True))
    predictor = model.create_predictor()

    def predict_mask(path: Path) -> np.ndarray:
        plan = plans_by_image[path]
        plan.warn()
        with dataset.open(indices[path]) as image:
            labels = predictor.predict_image(image, plan).labels
            legend = predictor.get_legend(image, plan)
        return tag_array(labels, legend=legend, pixel_size=plan.pixel_size)

    predicted = run_batch(predict_mask, plans_by_image, result, "Segmenting", None)
    result.done = list(predicted)
    _check_any_scored(result)
    has_specimens = set(specimens.values()) != {DEFAULT_SPECIMEN}
    known_names = [*list_class_names(true_masks.legend), *list_class_names(result.model.legend_)]
    result.scores = measure.evaluate(
        [true_masks[indices[image]] for image in predicted],
        list(predicted.values()),
        specimens=[specimens[image] for image in predicted] if has_specimens else None,
        names=result.model.legend_,
        exclude=parse_class_list([names.get(name, name) for name in exclude], known_names),
    )
    result.overall = (result.scores.loc[POOLED] if has_specimens else result.scores)["iou"].mean()
    if result.scores["error"].isna().any():
        result.notes.append("Partly labelled masks, such as strokes, give no error in composition.")
    # A fingerprint of the pixels also finds a training image that was saved again.
    fingerprints = model.conditions.fingerprints if model.conditions else ()
    samples = {image: inspections[image].sample for image in predicted}
    seen = [
        path for path, sample in samples.items() if sample and sample.fingerprint in fingerprints
    ]
    return list(dict.fromkeys([*_find_training_files(result), *seen]))


def _read_true_masks(
    result: Scored, fields: list[FieldFile], names: Mapping[Class, str], plane: int | None
) -> io.MaskSet:
    model_legend = result.model.legend_
    masks = io.MaskSet(
        [field.path for field in fields],
        like=model_legend,
        images=[field.image for field in fields],
        strokes=infer_strokes_option(names),
        plane=plane,
        outcome=result,
    )
    legend = masks.legend.renamed(names)
    ignored = get_ignored_values(legend, model_legend, result.model.ignore_label)
    masks.legend = legend.marked(legend.names.keys() & ignored, "unlabelled")
    result.notes.insert(0, describe_class_matching(masks.legend, model_legend))
    return masks


def _check_any_scored(result: Scored) -> None:
    if not result.done:
        cause = result.problems[0] if result.failed else "No image has a mask."
        raise CoalscopeError(f"No image could be scored. {cause}")


def _find_training_files(result: Scored) -> list[Path]:
    image_ids = set(getattr(result.model, "training_files_", ()))
    return [path for path in result.done if image_ids and hashing.hash_file(path) in image_ids]


def _check_independence(result: Scored, training_images: list[Path], is_recorded: bool) -> None:
    """Refuse to record a test on training images, and otherwise add a note."""
    if not training_images:
        return
    fault = (
        f"The model was trained on {len(training_images)} of these images, "
        f"such as {training_images[0].name}"
    )
    if is_recorded:
        raise CoalscopeError(f"{fault}. Record only a test on other images.")
    result.notes.append(f"{fault}, so the scores overstate its accuracy.")


def _summarize_test(result: Scored) -> dict[str, object]:
    """Return the entry "test" of ``trained_on_``. Partial masks give no composition error."""
    scores = result.scores
    summary: dict[str, object] = {"images": len(result.done)}
    if "iou" not in scores:
        return summary | {"accuracy": float(result.overall)}
    pooled = scores.loc[POOLED] if scores.index.nlevels > 1 else scores
    summary["iou"] = pooled["iou"].dropna().to_dict()
    if scores["error"].notna().any():
        summary["error"] = float(scores["error"].abs().max())
    return summary
