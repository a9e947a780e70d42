"""The stored names of model format 3, and the migration from formats 1 and 2.

Nothing outside this module knows an earlier format. To rename a stored type or attribute, add it
to `RENAMES`. To restructure one, extend `_migrate_to_format_3`.
"""

from dataclasses import replace
from typing import Any

from sklearn.base import BaseEstimator

from coalscope._utils.hashing import hash_object
from coalscope.conditions.novelty import compute_refusal_thresholds
from coalscope.data import Legend
from coalscope.data.intensity import DTYPE_MAXIMA, IntensityRange
from coalscope.data.labels import encode_classes
from coalscope.model_files.portable import walk_objects

# A file stores each type under its bare name. This is the module that defines it.
STORED_TYPE_MODULES = {
    "CokeNetSegmenter": "segmentation.estimator",
    "ColorMixture": "conditions.color_mixture",
    "Conditions": "conditions.conditions",
    "Depth": "model_files.migration",
    "GLCM": "texture.glcm",
    "IlluminationModel": "conditions.illumination",
    "IntensityRange": "data.intensity",
    "KernelClassifier": "texture.kernel_classifier",
    "Legend": "data.legend",
    "MFDFA2D": "texture.mfdfa2d",
    "MaceralClassifier": "texture.maceral_classifier",
    "Mark": "data.marks",
    "NetworkPlaceholder": "model_files.portable",
    "NoveltyDetector": "conditions.novelty",
    "PairwiseSVC": "texture.pairwise_svc",
    "PatchFeatures": "texture.patch_features",
    "Preprocessing": "inference.preprocessing",
    "ReflectanceCalibration": "reflectance.calibration",
    "Response": "reflectance.response",
    "Shading": "conditions.shading",
    "Tones": "texture.tones",
    "macro_f": "metrics",
    "mean_iou": "metrics",
    "score_composition": "metrics",
    "score_dice": "metrics",
    "score_iou": "metrics",
}

# From format 2 to format 3: {old type name: (new type name, {old attribute: new attribute})}.
RENAMES: dict[str, tuple[str, dict[str, str]]] = {
    "Colours": ("ColorMixture", {"shares": "weights"}),
    "Conditions": (
        "Conditions",
        {
            "depth": "intensity",
            "lighting": "illumination",
            "material": "novelty_detector",
            "seen": "fingerprints",
        },
    ),
    "Intensity": (
        "IntensityRange",
        {"plain_white": "default_white", "dimmest": "min_peak", "brightest": "max_peak"},
    ),
    "Lighting": (
        "IlluminationModel",
        {
            "colours": "mixture",
            "caution": "temperature",
            "small_caution": "crop_temperature",
            "images": "image_colors",
        },
    ),
    "Material": (
        "NoveltyDetector",
        {
            "points": "features",
            "owners": "image_indices",
            "brightness": "mean_brightness",
            "has_plain": "has_uniform_windows",
            "doubtful": "doubt_distance",
            "unfamiliar": "region_distance",
            "odd_window": "window_distance",
        },
    ),
    "_OwnNetwork": ("NetworkPlaceholder", {}),
}
_FORMAT_2_TYPE_NAMES = {new_name: old_name for old_name, (new_name, _) in RENAMES.items()}
_PARAMETERS_ADDED_IN_FORMAT_2 = {"force": False, "match_light": True, "n_jobs": None}
_TYPES_WITH_MODEL_ID = ("CokeNetSegmenter", "MaceralClassifier")


class Depth:
    """Format 2's record of a bit depth, which `_migrate_conditions` makes an `IntensityRange`."""

    dtype: str
    white: float
    step: int


def get_current_type_name(stored_name: str) -> str | None:
    """Return the current name of a type in a file of any format, or None if it is unknown."""
    name = RENAMES[stored_name][0] if stored_name in RENAMES else stored_name
    return name if name in STORED_TYPE_MODULES else None


def migrate_estimator(estimator: Any, format_version: int) -> None:
    """Convert a deserialized `estimator`, and every object in it, to format 3 in place."""
    if format_version < 2:
        for member in _list_coalscope_objects(estimator):
            if isinstance(member, BaseEstimator):
                _migrate_to_format_2(member)
    if format_version < 3:
        objects = _list_coalscope_objects(estimator)
        # Outputs made with format 2 record this hash as the model's id, so they stay current.
        model_ids = [
            (member, hash_object(member, _FORMAT_2_TYPE_NAMES))
            for member in objects
            if type(member).__name__ in _TYPES_WITH_MODEL_ID and hasattr(member, "classes_")
        ]
        for member in reversed(objects):  # members before their owners
            _migrate_to_format_3(member)
        for member, model_id in model_ids:
            member.model_id_ = model_id


def _list_coalscope_objects(estimator: Any) -> list[Any]:
    members = {id(member): member for member in walk_objects(estimator)}.values()
    return [member for member in members if type(member).__module__.startswith("coalscope.")]


def _migrate_to_format_2(estimator: BaseEstimator) -> None:
    state = vars(estimator)
    for name in _PARAMETERS_ADDED_IN_FORMAT_2.keys() & estimator._get_param_names():
        state.setdefault(name, _PARAMETERS_ADDED_IN_FORMAT_2[name])
    if mfdfa := state.pop("mfdfa_", None):
        state |= {"scales_": mfdfa.scales_, "usual_shape_": mfdfa.usual_shape_}
    if "intensity_" in state:
        state.setdefault("patch_size_", state.pop("usual_shape_", None))
    if "class_names_" in state:
        state |= {"legend_": _pop_legend(state), "validation_scores_": {}, "trained_on_": {}}


def _pop_legend(state: dict[str, Any]) -> Legend:
    """Merge format 1's two tables of class names: one for reading masks, one for display."""
    names = state.pop("class_names_") or {}
    mask_names = state.pop("mask_names_", None) or {}
    labels, legend = encode_classes(state["classes_"])
    drawn_as = {label: name for label, name in mask_names.items() if names.get(label) != name}
    legend = replace(Legend.of((), legend.names | names), drawn_as=drawn_as)
    legend = legend.marked(legend.names.keys() & {state["ignore_label"]}, "unlabelled")
    return legend.only([*labels, *legend.having("unlabelled")])


def _migrate_to_format_3(member: Any) -> None:
    state = vars(member)
    type_name = type(member).__name__
    _, attribute_names = RENAMES.get(_FORMAT_2_TYPE_NAMES.get(type_name, type_name), ("", {}))
    state |= {new: state.pop(old) for old, new in attribute_names.items() if old in state}
    if type_name == "CokeNetSegmenter" and "weights_" in state and not state.get("conditions_"):
        state["two_tile_sides_"] = False  # 0.1.0 stored no conditions, and used one tile side
    if type_name == "Conditions":
        _migrate_conditions(state)
    if type_name == "IlluminationModel":
        del state["variety"], state["poor_fit"]
    if type_name == "NoveltyDetector":
        thresholds = compute_refusal_thresholds(member.features, member.image_indices)
        state["baseline_distance"], state["refusal_distance"] = thresholds
    if type_name == "IntensityRange" and not state.get("whites"):  # format 1 stored none
        whites = (DTYPE_MAXIMA.get(dtype, member.default_white) for dtype in member.dtypes)
        state |= {"whites": tuple(whites), "dtype_only": True}
    if isinstance(member, BaseEstimator):
        state |= type(member)().get_params(deep=False) | state


def _migrate_conditions(state: dict[str, Any]) -> None:
    depth = state["intensity"]
    state["intensity"] = IntensityRange(
        default_white=1.0 if depth.dtype in DTYPE_MAXIMA else depth.white,
        min_peak=0.0,
        max_peak=1.0,
        dtypes=(depth.dtype,),
        whites=(depth.white,),
        step=depth.step,
    )
