"""The inputs from which an output was computed, and whether that output is still current."""

import ast
import json
import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from coalscope import __version__
from coalscope._utils import hashing
from coalscope._utils.errors import USER_ERRORS
from coalscope.data.bounding_box import BoundingBox
from coalscope.io import label_files

CELL = 32  # pixels; the side of a cell of the uncertainty map
LABELS_SUFFIX = "_labels.ome.tif"
UNCERTAINTY_DIRECTORY = "uncertainty"

type OutputStatus = Literal["missing", "foreign", "edited", "stale", "current"]

_JSON_KEYS = {  # attribute: key
    "model": "model",
    "model_id": "model_id",
    "estimator": "estimator",
    "version": "version",
    "options": "options",
    "settings": "settings",
    "cell_size": "cell",
    "image": "image",
    "image_id": "image_id",
    "specimen": "specimen",
    "training": "training",
    "excluded_boxes": "left_out",
    "scale_bar": "scale_bar",
    "retouched": "retouched",
    "assessment": "conditions",
    "output_id": "output_id",
}
# These never change a prediction, and `checkpoint` is a path of the user's.
_RUNTIME_PARAMETERS = ("checkpoint", "force", "n_jobs", "verbose")
_JOB_ID_LENGTH = 16  # hexadecimal digits


@dataclass(frozen=True)
class Provenance:
    """The model, image and options behind an output. A label file stores its own.

    Attributes
    ----------
    model, model_id, estimator : str
        The model's file name, the hash of its learned state, and its parameters as text.
    version : str
        The version of coalscope that wrote the output.
    options : dict
        The options of the run that change the output.
    settings : dict
        The model's scalar parameters, and hashes of its classes and marks.
    cell_size : int
        The side of a cell of the uncertainty map, in pixels.
    image, image_id : str
        The image's path relative to the output's directory, and the hash of its file.
    specimen : str
        From ``options["specimen"]`` or the image's subdirectory, and otherwise empty.
    training : dict
        The model's ``trained_on_``, with its held-out IoU.
    excluded_boxes : tuple of BoundingBox
        The regions that the user marked as no data.
    scale_bar : float or None
        The pixel size in µm that the user measured on a scale bar.
    retouched : bool
        Whether the user edited the labels.
    assessment : dict or None
        From `Assessment.as_json`, for a model that has conditions.
    output_id : str
        The hash of the output's file, if this record is stored outside that file.
    """

    model: str = ""
    model_id: str = ""
    estimator: str = ""
    version: str = __version__
    options: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    cell_size: int = CELL
    image: str = ""
    image_id: str = ""
    specimen: str = ""
    training: dict[str, Any] = field(default_factory=dict)
    excluded_boxes: tuple[BoundingBox, ...] = ()
    scale_bar: float | None = None
    retouched: bool = False
    assessment: dict[str, Any] | None = None
    output_id: str = ""

    @classmethod
    def from_file(cls, labels: Path) -> Self | None:
        """Read the provenance of a label file, or return None if coalscope did not label it."""
        try:
            return cls.from_json(label_files.provenance(labels) or "")
        except USER_ERRORS:  # the file is damaged or unreadable
            return None

    @classmethod
    def from_json(cls, text: str) -> Self | None:
        """Parse the result of `to_json`, or return None for any other text."""
        try:
            record = json.loads(text)
            values = {name: record[key] for name, key in _JSON_KEYS.items() if key in record}
            values["model_id"] = record["model_id"]  # the one key that is required
            boxes = record.get("left_out", ())
            values["excluded_boxes"] = tuple(BoundingBox(*box) for box in boxes)
        except KeyError, TypeError, ValueError:
            return None
        if "settings" not in values:  # written before version 0.3.0
            values["settings"] = _parse_settings(values.get("estimator", ""))
        return cls(**values)

    @classmethod
    def from_model(cls, model: Any, model_name: str, options: dict[str, Any]) -> Self:
        """Describe a fitted estimator and the `options` that it is run with."""
        parameters = {
            name: getattr(value, "__name__", value)
            for name, value in model.get_params(deep=False).items()
            if name not in _RUNTIME_PARAMETERS
        }
        arguments = ", ".join(f"{name}={value!r}" for name, value in parameters.items())
        return cls(
            model=model_name,
            model_id=hashing.get_model_id(model),
            estimator=" ".join(f"{type(model).__name__}({arguments})".split()),
            options=_normalize_json(options),
            settings=_normalize_json(_get_settings(model)),
            training=_normalize_json(_get_training_record(model)),
        )

    @property
    def job_id(self) -> str:
        """One hash of `model_id`, `image_id`, `options` and `settings`."""
        inputs = [self.model_id, self.image_id, self.options, self.settings]
        text = json.dumps(inputs, sort_keys=True, default=str)
        return hashing.hash_parts([text])[:_JOB_ID_LENGTH]

    def with_image(self, image: Path, labels: Path) -> Self:
        """Return a copy with the hash of `image`, and its path relative to the file `labels`."""
        relative_path = get_relative_path(image, labels.parent)
        return replace(self, image=relative_path, image_id=hashing.hash_file(image))

    def to_json(self) -> str:
        """Serialize the provenance."""
        return json.dumps({key: getattr(self, name) for name, key in _JSON_KEYS.items()})

    def has_same_inputs(self, other: Provenance) -> bool:
        """Return whether both describe the same output, wherever the files have been moved.

        An option or setting that only one of them records, as another version does, is ignored.
        """
        return (
            self.model_id == other.model_id
            and self.image_id == other.image_id
            and _are_consistent(self.options, other.options)
            and _are_consistent(self.settings, other.settings)
            and self.training.get("test") == other.training.get("test")
        )


def get_output_status(
    path: Path, recorded: Provenance | None, expected: Provenance
) -> OutputStatus:
    """Compare the `recorded` provenance of the output at `path` with the `expected` one.

    Returns
    -------
    {"missing", "foreign", "edited", "stale", "current"}
        A foreign file has no provenance, and an edited one was changed after it was written: both
        hold the user's work. A stale one was computed from other inputs.
    """
    if not path.exists():
        return "missing"
    if recorded is None:
        return "foreign"
    if recorded.retouched or (recorded.output_id and recorded.output_id != hashing.hash_file(path)):
        return "edited"
    return "current" if recorded.has_same_inputs(expected) else "stale"


def get_labels_path(image: Path, directory: Path) -> Path:
    """Return the label file of `image` in `directory`: ``a.tif`` gives ``a_labels.ome.tif``."""
    return directory / (image.stem.removesuffix(".ome") + LABELS_SUFFIX)


def get_uncertainty_path(labels: Path) -> Path:
    """Return the uncertainty map of `labels`. It is in a subdirectory, so no mask is mistaken."""
    return labels.parent / UNCERTAINTY_DIRECTORY / labels.name


def get_relative_path(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`, in POSIX form, so that both can be moved together."""
    path = path.parent.resolve() / path.name
    directory = directory.resolve()
    if path.drive != directory.drive:
        return path.as_posix()
    return Path(os.path.relpath(path, directory)).as_posix()


def _are_consistent(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return all(first[key] == second[key] for key in first.keys() & second.keys())


def _normalize_json(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` as they are read back from JSON."""
    return json.loads(json.dumps(values, default=str))


def _get_settings(model: Any) -> dict[str, Any]:
    """Return what can change a model's labels after `fit`, which `model_id_` does not cover."""
    settings = {
        name: value
        for name, value in model.get_params(deep=False).items()
        if name not in _RUNTIME_PARAMETERS and isinstance(value, int | float | str | None)
    }
    for name in "legend", "marks":
        settings[name] = hashing.hash_object(getattr(model, f"{name}_", ()))
    return settings


def _parse_settings(estimator: str) -> dict[str, Any]:
    """Recover the scalar parameters from the text of `Provenance.estimator`."""
    settings = {}
    for name, literal in re.findall(r"(\w+)=([^,()\[\]{}]+)[,)]", estimator):
        with suppress(SyntaxError, ValueError):
            settings[name] = ast.literal_eval(literal)
    return settings


def _get_training_record(model: Any) -> dict[str, Any]:
    training = dict(getattr(model, "trained_on_", {}))
    if scores := getattr(model, "validation_scores_", {}):
        training["held_out_iou"] = {
            model.legend_.names[label]: None if math.isnan(iou) else float(iou)
            for label, iou in scores.items()
        }
    return training
