"""Tables with a row for each image: its features, or its class.

Each row ends in a stamp of two hashes. The first is the `Provenance.job_id` of the run that wrote
it. The second covers the row itself: if it matches, the row is unedited and may be replaced.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import xxhash
from sklearn.base import BaseEstimator

import coalscope
from coalscope._utils import hashing
from coalscope._utils.atomic_write import FilePath, open_atomic
from coalscope._utils.batch import BatchResult, run_batch
from coalscope._utils.errors import CoalscopeError
from coalscope._utils.progress import create_progress_bar
from coalscope.io.dataset import ImageDataset
from coalscope.io.label_provenance import Provenance, get_relative_path
from coalscope.io.listing import get_natural_sort_key
from coalscope.io.specimens import (
    DEFAULT_SPECIMEN,
    FieldListing,
    Patterns,
    list_image_fields,
    name_default_specimen,
)
from coalscope.io.spreadsheets import encode_csv, escape_formula
from coalscope.mosaic.models import is_segmenter
from coalscope.workflows.models import (
    Model,
    compute_jointly,
    get_specimen_arguments,
    load_fitted_model,
)

type _Row = dict[str, str]
type _RowKey = tuple[str, str]  # the cells "folder" and "file"
type _Values = Mapping[str, object]
type _ComputeRows = Callable[[BatchResult], Mapping[Path, _Values]]

_LAST_COLUMNS = ["folder", "stamp"]


def features(
    images: FilePath, output: FilePath, kind: str = "texture", *, plane: int | None = None
) -> BatchResult:
    """Write each image's multifractal features, unstandardized, to a CSV file.

    The scales are fitted to all the images, so that their rows can be compared. If any image is
    new or has changed, all are measured again. The rows of other directories stay.

    Parameters
    ----------
    images : path
        An image, or a directory that is searched with its subdirectories.
    output : path
        The table to write or to update. One that was edited is refused.
    kind : {"texture", "paper", "hurst"}
        The `features` of `MFDFA2D`.
    plane : int, optional
        The index of the image to read in each stack.

    Returns
    -------
    BatchResult
        An unusable file is among its failures, and stops no other.

    Examples
    --------
    >>> len(features("patches/coarse", "features.csv", "paper").done)
    5
    """
    listing = list_image_fields(images)
    extractor = coalscope.MFDFA2D(features=kind, standardize=False)

    def extract_features(dataset: ImageDataset) -> list[_Values]:
        table = extractor.fit_transform(dataset)
        return [dict(zip(extractor.get_feature_names_out(), row, strict=True)) for row in table]

    paths = [field.path for field in listing.fields]
    compute_rows = partial(compute_jointly, extract_features, paths, plane)
    run = Provenance(options={"kind": kind, "plane": plane})
    return _update_table(Path(output), Path(images), listing, run, compute_rows)


def classify(
    model: Model,
    images: FilePath,
    output: FilePath,
    *,
    specimens: Patterns | None = None,
    plane: int | None = None,
    mirror: FilePath | None = None,
) -> BatchResult:
    """Write each image's class, with its probabilities, to a CSV file.

    A `MaceralClassifier` corrects the light of each specimen's images to that of its training
    images. The column `familiarity` marks those that are out of distribution, and `conditions`
    says what was corrected and what is doubtful.

    If any image, option or the model has changed, all the images are classified again. The rows of
    other directories stay.

    Parameters
    ----------
    model : estimator or path
        A fitted classifier, or its file.
    images : path
        An image, or a directory. Each of its subdirectories is a specimen.
    output : path
        The table to write or to update. One that was edited is refused.
    specimens : dict of str to list of str, optional
        Patterns for the file names of each specimen, in place of the directories.
    plane : int, optional
        The index of the image to read in each stack.
    mirror : path, optional
        An image of a mirror or a standard under the light of `images`, as for
        `MaceralClassifier.predict`.

    Returns
    -------
    BatchResult
        An unusable file is among its failures, and stops no other.

    Examples
    --------
    >>> len(classify("maceral.model", "patches/coarse", "classes.csv").done)
    5
    """
    classifier = load_fitted_model(model)
    if is_segmenter(classifier):
        raise CoalscopeError(f"{model} is a segmenter. Use it with: coalscope segment")
    listing = list_image_fields(images, specimens, exclude=[mirror])
    name_default_specimen(listing, Path(images))

    def compute_rows(result: BatchResult) -> dict[Path, _Values]:
        rows: dict[Path, _Values] = {}
        groups = listing.group_by_specimen().items()
        for specimen, fields in create_progress_bar(groups, "Classifying", unit="specimen"):
            paths = [field.path for field in fields]
            predict = partial(_predict_rows, classifier, specimen, mirror)
            rows |= compute_jointly(predict, paths, plane, result)
        unfamiliar = [path for path, row in rows.items() if row.get("familiarity") == "unfamiliar"]
        if unfamiliar:
            result.notes.append(
                f"{len(unfamiliar)} of {len(rows)} images, such as {unfamiliar[0].name}, are "
                "unlike the training images. They are marked unfamiliar: distrust their classes."
            )
        return rows

    options = {
        "plane": plane,
        "mirror": mirror and hashing.hash_file(Path(mirror)),
        "specimens": [field.specimen for field in listing.fields],
    }
    get_specimen_arguments(classifier, 0, mirror)  # an unusable option is one error
    run = Provenance.from_model(classifier, "", options)
    return _update_table(Path(output), Path(images), listing, run, compute_rows)


def _predict_rows(
    classifier: BaseEstimator, specimen: str, mirror: FilePath | None, images: ImageDataset
) -> list[_Values]:
    """Classify the `images` of one specimen."""
    X = ImageDataset.with_cache(images)
    arguments = get_specimen_arguments(classifier, len(X), mirror)
    if hasattr(classifier, "predict_proba"):
        probabilities = classifier.predict_proba(X, **arguments)
        table = pd.DataFrame(probabilities, columns=classifier.classes_).add_prefix("p_").round(4)
        table.insert(0, "class", classifier.classes_[probabilities.argmax(axis=1)])
    else:
        table = pd.DataFrame({"class": classifier.predict(X, **arguments)})
    if specimen != DEFAULT_SPECIMEN:
        table.insert(0, "specimen", specimen)
    if getattr(classifier, "conditions_", None):
        assessments = classifier.assess(X, **arguments)
        table["familiarity"] = [assessment.familiarity for assessment in assessments]
        table["conditions"] = [a.describe() or "as in training" for a in assessments]
    return table.to_dict("records")  # type: ignore[return-value]


def _update_table(
    target: Path, images: Path, listing: FieldListing, run: Provenance, compute_rows: _ComputeRows
) -> BatchResult:
    """Replace the rows of `images` in `target`, unless all are current. Other rows stay."""
    result = listing.create_result()
    keys = {field.path: _get_row_key(field.path, target) for field in listing.fields}
    target.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(target, lambda path: _read_rows(path) is not None) as partial_path:
        image_ids = run_batch(hashing.hash_file, keys, BatchResult())  # errors recur on reading
        job_id = replace(
            run, image_id=hashing.hash_parts([run.version, *image_ids.values()])
        ).job_id
        rows = _read_rows(target) or {}
        # Tables of version 0.2.0 have the relative path wherever the images are.
        own_keys = {
            *keys.values(),
            *rows.keys() & {_get_relative_key(path, target) for path in keys},
        }
        if images.is_dir():  # the rows of images that have been removed go too
            directories = {key[0] for key in (*own_keys, _get_row_key(images / "*", target))}
            own_keys |= {key for key in rows if key[0] in directories}
        if all(key in rows and rows[key]["stamp"].startswith(job_id) for key in own_keys):
            result.kept += keys
            return result
        rows = {key: row for key, row in rows.items() if key not in own_keys}
        for path, values in compute_rows(result).items() if keys else ():
            directory, name = keys[path]
            cells = {_format_cell(column): _format_cell(value) for column, value in values.items()}
            row = {"file": name, **cells, "folder": directory}
            rows[directory, name] = row | {"stamp": f"{job_id}-{_hash_row(row)}"}
            result.done.append(path)
        if result.done:
            _write_rows(partial_path, rows)
    return result


def _get_row_key(image: Path, target: Path) -> _RowKey:
    """Return the cells that identify `image`. They never spell out the user's directory tree."""
    directory, name = _get_relative_key(image, target)
    source = image.parent.resolve()
    table_parents = target.resolve().parents
    ancestor = next((path for path in (source, *source.parents) if path in table_parents), None)
    if ancestor is None or ancestor == ancestor.parent or ancestor in Path.home().parents:
        directory = _format_cell(f"{source.name} ({xxhash.xxh32_hexdigest(directory.encode())})")
    return directory, name


def _get_relative_key(image: Path, target: Path) -> _RowKey:
    relative_path = Path(get_relative_path(image, target.parent))
    return _format_cell(relative_path.parent.as_posix()), _format_cell(relative_path.name)


def _format_cell(value: object) -> str:
    text = f"{value:.9g}" if isinstance(value, float) else str(escape_formula(value))
    return text.encode("utf-8", "backslashreplace").decode()


def _hash_row(row: _Row) -> str:
    cells = sorted((column, cell) for column, cell in row.items() if cell and column != "stamp")
    return xxhash.xxh32_hexdigest(ascii(cells).encode())


def _read_rows(target: Path) -> dict[_RowKey, _Row] | None:
    """Return the rows of `target`, or None unless it is exactly as coalscope wrote it."""
    with suppress(FileNotFoundError, KeyError, ValueError):
        table = pd.read_csv(target, dtype=str, keep_default_na=False, encoding="utf-8-sig")
        rows = [
            {str(column): cell for column, cell in record.items() if cell}
            for record in table.to_dict("records")
            if any(record.values())
        ]
        if "stamp" in table and all(row["stamp"].endswith(_hash_row(row)) for row in rows):
            return {(row["folder"], row["file"]): row for row in rows}
    return None


def _write_rows(path: Path, rows: dict[_RowKey, _Row]) -> None:
    keys = sorted(rows, key=lambda key: [*map(get_natural_sort_key, key)])
    table = pd.DataFrame([rows[key] for key in keys])
    columns = [*table.columns.drop(_LAST_COLUMNS), *_LAST_COLUMNS]
    path.write_bytes(encode_csv(table[columns], guard=False))
