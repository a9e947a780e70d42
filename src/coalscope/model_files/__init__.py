"""Saving an estimator as one file, and loading it without running code from the file."""

import io
import json
import os
import zlib
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import BadZipFile, ZipFile

import numpy as np
from sklearn.base import BaseEstimator

from coalscope._utils.atomic_write import PROJECT_MODEL_NAME, open_atomic
from coalscope._utils.errors import CoalscopeError
from coalscope.model_files.migration import migrate_estimator
from coalscope.model_files.portable import make_portable_copy, restore_network
from coalscope.model_files.stored_types import (
    UntrustedTypeError,
    deserialize_estimator,
    strip_module_paths,
)

FORMAT_VERSION = 3
_HEADER_NAME = "coalscope.json"


def save(
    estimator: BaseEstimator, path: str | os.PathLike[str], *, trusted: Iterable[Any] = ()
) -> None:
    """Write an estimator, with all that it has learnt, to one file.

    The file appears whole or not at all, and only once it is known to load.

    Parameters
    ----------
    estimator : estimator
        Any of coalscope's, or a scikit-learn pipeline or search built from them.
    path : path
        The file to write. An existing file is replaced.
    trusted : iterable of classes, functions or their full names
        Further types that the estimator holds. `load` will need the same list.

    Raises
    ------
    ValueError
        If the estimator holds something that `load` would refuse.

    Examples
    --------
    >>> import tempfile
    >>> from coalscope import MFDFA2D
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save(MFDFA2D(features="paper"), f"{directory}/a.model")
    """
    import skops.io
    from skops.io.exceptions import UnsupportedTypeException

    if not isinstance(estimator, BaseEstimator):
        raise TypeError(f"save takes an estimator and then a path, but got {estimator!r} first.")
    try:
        archive = strip_module_paths(io.BytesIO(skops.io.dumps(make_portable_copy(estimator))))
        deserialize_estimator(archive, trusted)
    except UntrustedTypeError as error:
        raise CoalscopeError(f"{path} was not written, as it would not load. {error}") from None
    except (AttributeError, RecursionError, TypeError, UnsupportedTypeException) as error:
        raise CoalscopeError(f"{path} was not written, as it would not load: {error}") from error
    with ZipFile(archive, "a") as members:
        members.writestr(_HEADER_NAME, json.dumps(_build_header(estimator), indent=2, default=str))
    with open_atomic(path, overwrite=True) as partial:
        partial.write_bytes(archive.getbuffer())


def load(path: str | os.PathLike[str], *, network: Any = None, trusted: Iterable[Any] = ()) -> Any:
    """Read an estimator that `save` wrote. Only trusted types are built, and nothing is unpickled.

    Parameters
    ----------
    path : path
        A model file, or the directory of ``coalscope label``.
    network : optional
        For a segmenter that was given a network of your own: the same ``network=`` argument.
        The file holds its weights but not its code.
    trusted : iterable of classes, functions or their full names
        Further types that the file may hold. Trusting a type lets the file import and call it.

    Returns
    -------
    estimator
        What was saved, migrated to the current format.

    Raises
    ------
    ValueError
        If the file is no model, is cut short, is of a newer format or names an untrusted type.

    Examples
    --------
    >>> import tempfile
    >>> from coalscope import MFDFA2D
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save(MFDFA2D(features="paper"), f"{directory}/a.model")
    ...     load(f"{directory}/a.model")
    MFDFA2D(features='paper')
    """
    if Path(path).is_dir() and not (path := Path(path, PROJECT_MODEL_NAME)).exists():
        raise CoalscopeError(
            f"{Path(path).parent} is a directory that holds no {PROJECT_MODEL_NAME}. "
            "Name a model file, or paint at least two classes in coalscope label."
        )
    with Path(path).open("rb") as file:
        header = _read_header(file, path)
        try:
            estimator = deserialize_estimator(file, trusted)
        except UntrustedTypeError as error:
            raise CoalscopeError(f"{path} was not loaded. {error}") from None
        except (AttributeError, ImportError, KeyError, TypeError, ValueError) as error:
            raise CoalscopeError(
                f"{path} cannot be read here ({error}). It was written by {header.get('versions')}."
            ) from error
    restore_network(estimator, network, path)
    migrate_estimator(estimator, header["format"])
    return estimator


def load_calibration(calibration: Any) -> Any:
    """Return a fitted `ReflectanceCalibration`, given either itself or the path of its file."""
    is_path = isinstance(calibration, str | os.PathLike)
    estimator = load(calibration) if is_path else calibration
    if not hasattr(estimator, "standards_"):
        raise CoalscopeError(
            f"{calibration} is not a fitted calibration. Make one with: coalscope calibrate"
        )
    return estimator


def _build_header(estimator: BaseEstimator) -> dict[str, Any]:
    return {
        "format": FORMAT_VERSION,
        "estimator": type(estimator).__name__,
        "classes": np.asarray(getattr(estimator, "classes_", []), dtype=object).tolist(),
        "versions": {name: version(name) for name in ("coalscope", "scikit-learn", "skops")},
    }


def _read_header(file: BinaryIO, path: object) -> dict[str, Any]:
    try:
        with ZipFile(file) as members:
            header = json.loads(members.read(_HEADER_NAME))
            is_newer = header["format"] > FORMAT_VERSION
            if members.testzip():
                raise BadZipFile("a checksum is wrong")
    except (
        BadZipFile,
        EOFError,
        KeyError,
        NotImplementedError,
        OSError,
        TypeError,
        ValueError,
        zlib.error,
    ) as error:
        raise CoalscopeError(
            f"{path} is not a coalscope model file, or it is truncated or damaged. "
            "Copy it again, or write it with coalscope.save."
        ) from error
    if is_newer:
        raise CoalscopeError(
            f"{path} is in format version {header['format']}, newer than the version "
            f"{FORMAT_VERSION} that this coalscope reads. Upgrade coalscope."
        )
    return header
