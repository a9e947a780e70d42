"""A disk cache of traced networks, beside JAX's cache of compiled kernels.

JAX finds a cached kernel only after the function has been traced and lowered. For a network, that
means importing Flax and building the module, which take longer than labelling a field. A trace that
`jax.export` has serialized needs neither.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from threading import Lock
from typing import Any

import jax
from jax import export

from coalscope._utils.atomic_write import open_atomic
from coalscope._utils.hashing import hash_bytes, hash_file, hash_parts

_MAX_FILE_COUNT = 128  # of about 60 kB each; beyond it, the oldest are deleted
_SOURCE_PATTERNS = "networks/*.py", "inference/forward.py", "inference/architecture.py"

_functions: dict[Hashable, Callable[..., jax.Array]] = {}
_lock = Lock()


def call_with_cached_trace(
    function: Callable[..., jax.Array], key: Hashable | None, *arguments: Any
) -> jax.Array:
    """Return ``function(*arguments)``, through a stored trace if JAX has a cache directory.

    The `repr` of `key` must identify `function`, whose code must lie in `_SOURCE_PATTERNS`. With no
    `key`, nothing is stored.
    """
    directory = jax.config.jax_compilation_cache_dir
    if key is None or not directory or "://" in directory:
        return function(*arguments)
    leaves, structure = jax.tree.flatten(arguments)
    signature = (
        key,
        structure,
        tuple((leaf.shape, leaf.dtype) for leaf in leaves),
        jax.config.jax_default_matmul_precision,
        jax.config.jax_enable_x64,
    )

    def call_flat(*leaves: jax.Array) -> jax.Array:
        return function(*jax.tree.unflatten(structure, leaves))

    with _lock:
        if signature not in _functions:
            path = Path(directory, "traces", hash_parts([_hash_environment(), repr(signature)]))
            if not (trace := _read_trace(path)):
                trace = export.export(jax.jit(call_flat))(*leaves)
                _write_trace(path, trace)
            _functions[signature] = jax.jit(trace.call)
    return _functions[signature](*leaves)


@cache
def _hash_environment() -> str:
    """Hash what a trace depends on besides its signature: source files, versions and platform."""
    package = Path(__file__).parents[1]
    sources = sorted(path for pattern in _SOURCE_PATTERNS for path in package.glob(pattern))
    versions = [jax.__version__, version("flax"), jax.default_backend()]
    return hash_parts([*versions, *map(hash_file, sources)])


def _read_trace(path: Path) -> export.Exported | None:
    """Return the trace in a file, or None if it is missing or fails its checksum."""
    try:
        checksum, _, data = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return export.deserialize(bytearray(data)) if checksum == hash_bytes(data).encode() else None


def _write_trace(path: Path, trace: export.Exported) -> None:
    data = bytes(trace.serialize())
    with suppress(OSError):  # without the file, the next process only traces again
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_atomic(path, overwrite=True) as partial:
            partial.write_bytes(hash_bytes(data).encode() + b"\n" + data)
        files = sorted(path.parent.iterdir(), key=lambda file: file.stat().st_mtime)
        for file in files[:-_MAX_FILE_COUNT]:
            file.unlink()
