"""Content hashes of files, arrays and models."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import joblib
import numpy as np
import xxhash

# Parameters that change how a model runs, but never its results.
_RUNTIME_PARAMETERS = ("checkpoint", "force", "n_jobs", "verbose")
_OBJECT_HASH_LENGTH = 16  # hexadecimal digits


def hash_bytes(data: bytes) -> str:
    """Return the hash that `hash_file` would give for a file of these bytes."""
    return xxhash.xxh3_64_hexdigest(data)


def hash_file(path: Path) -> str:
    """Return the XXH3 hash of a file's contents."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]


def hash_parts(parts: Iterable[str | np.ndarray]) -> str:
    """Return the hash of a stream of strings and array values."""
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part.encode() if isinstance(part, str) else np.ascontiguousarray(part).data)
    return digest.hexdigest()


def hash_object(value: object, type_names: Mapping[str, str] | None = None) -> str:
    """Return a structural hash of `value`, which saving and loading preserve.

    It covers the names of types and attributes. `type_names` substitutes the names of types.
    """
    return hash_parts(_flatten_object(value, type_names or {}))[:_OBJECT_HASH_LENGTH]


def get_model_id(model: object) -> str:
    """Return the id that `fit` stored, or the structural hash of a model that stores none."""
    return getattr(model, "model_id_", None) or hash_object(model)


def _flatten_object(value: object, type_names: Mapping[str, str]) -> Iterator[str | np.ndarray]:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield repr(value.shape)
        yield value
    elif isinstance(value, dict):
        for key in sorted(value.keys() - _RUNTIME_PARAMETERS, key=str):
            yield str(key)
            yield from _flatten_object(value[key], type_names)
    elif isinstance(value, list | tuple | np.ndarray):
        for member in value:
            yield from _flatten_object(member, type_names)
    elif callable(value):
        yield getattr(value, "__name__", type(value).__name__)
    elif hasattr(value, "__dict__"):
        yield type_names.get(type(value).__name__, type(value).__name__)
        yield from _flatten_object(vars(value), type_names)
    else:
        yield str(value) if np.isscalar(value) else joblib.hash(value)
