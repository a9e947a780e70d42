"""The types that a model file may hold, and deserializing them."""

import io
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, BinaryIO
from zipfile import ZipFile

from coalscope.model_files.fast_reader import UnsupportedNodeError, read_simple_archive
from coalscope.model_files.migration import STORED_TYPE_MODULES, get_current_type_name
from coalscope.model_files.portable import get_qualified_name

# What else a file may name, beyond the scikit-learn estimators and NumPy types that skops trusts.
_TRUSTED_NAMES_BY_MODULE = {
    "builtins": "range",
    "numpy": "dtype",
    "sklearn.calibration": "_CalibratedClassifier _SigmoidCalibration _TemperatureScaling",
    "sklearn.feature_selection._univariate_selection": "f_classif",
    "sklearn.metrics._scorer": "_PassthroughScorer _Scorer",
    "sklearn.model_selection._split": (
        "GroupKFold GroupShuffleSplit KFold LeaveOneGroupOut LeaveOneOut LeavePGroupsOut "
        "PredefinedSplit RepeatedKFold RepeatedStratifiedKFold ShuffleSplit StratifiedGroupKFold "
        "StratifiedKFold StratifiedShuffleSplit"
    ),
    "sklearn.utils._bunch": "Bunch",
    "sklearn.utils._metadata_requests": "MetadataRequest MethodMetadataRequest",
}
# The scikit-learn types inside coalscope's estimators, which the fast reader also builds.
_SIMPLE_SKLEARN_TYPES = (
    "sklearn.kernel_approximation.Nystroem",
    "sklearn.pipeline.Pipeline",
    "sklearn.preprocessing._data.StandardScaler",
)
_COALSCOPE_TYPES = [f"coalscope.{module}.{name}" for name, module in STORED_TYPE_MODULES.items()]


class UntrustedTypeError(Exception):
    """A file names a type that is not known to be safe."""


def deserialize_estimator(archive: BinaryIO, trusted: Iterable[Any]) -> Any:
    """Return the estimator in `archive`, or raise `UntrustedTypeError` before building anything."""
    archive = _rewrite_types(archive, _resolve_type)
    with suppress(UnsupportedNodeError), ZipFile(archive) as members:
        return read_simple_archive(members, [*_COALSCOPE_TYPES, *_SIMPLE_SKLEARN_TYPES])
    import skops.io  # imports all of scikit-learn: a fifth of a command's start-up

    try:
        return skops.io.load(archive, trusted=list_trusted_names(trusted))
    except skops.io.exceptions.UntrustedTypesFoundException as error:
        remedy = "If you trust them, list them as trusted=[...] in both save and load."
        raise UntrustedTypeError(f"{error} {remedy}") from None


def strip_module_paths(archive: BinaryIO) -> io.BytesIO:
    """Copy `archive` with coalscope's types under their bare names, so that they may move."""
    return _rewrite_types(archive, lambda name: ("coalscope", name))


def list_trusted_names(user_types: Iterable[Any]) -> list[str]:
    """Return the qualified names of the types that are trusted by default, and of `user_types`."""
    from sklearn import metrics

    default_names = [
        f"{module}.{name}"
        for module, names in _TRUSTED_NAMES_BY_MODULE.items()
        for name in names.split()
    ]
    scores = [value for name, value in vars(metrics).items() if name.endswith(("_score", "_loss"))]
    extra_names = [
        value if isinstance(value, str) else get_qualified_name(value)
        for value in [*scores, *user_types]
    ]
    return [*default_names, *_COALSCOPE_TYPES, *extra_names]


def _resolve_type(name: str) -> tuple[str, str]:
    return f"coalscope.{STORED_TYPE_MODULES[name]}", name


def _rewrite_types(archive: BinaryIO, rewrite: Callable[[str], tuple[str, str]]) -> io.BytesIO:
    """Copy `archive`, giving each of coalscope's types the module and name from `rewrite`."""

    def rewrite_node(node: dict[str, Any]) -> dict[str, Any]:
        is_coalscope = str(node.get("__module__")).split(".")[0] == "coalscope"
        if is_coalscope and (name := get_current_type_name(node["__class__"])):
            node["__module__"], node["__class__"] = rewrite(name)
        return node

    with ZipFile(archive) as source, ZipFile(copy := io.BytesIO(), "w") as target:
        for member in source.namelist():
            data: bytes | str = source.read(member)
            if member == "schema.json":
                data = json.dumps(json.loads(data, object_hook=rewrite_node))
            target.writestr(member, data)
    return copy
