"""Atomic, locked writing of files, which replaces an existing one only when allowed."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import xxhash
from filelock import FileLock, Timeout

from coalscope._utils.errors import CoalscopeError

FilePath = str | os.PathLike[str]
PROJECT_MODEL_NAME = "segmenter.model"  # the model file inside a labelling project's directory


@contextmanager
def open_atomic(
    target: FilePath,
    overwrite: bool | Callable[[Path], bool] = False,
    suffixes: tuple[str, ...] = (),
) -> Iterator[Path]:
    """Lock `target`, and yield a temporary path that replaces it if the block succeeds.

    Enter it before the work, so that a full disk or a read-only directory fails at once. If the
    block writes nothing, `target` is unchanged. `overwrite` says whether an existing file may be
    replaced, or tests whether it is coalscope's own, unedited result of the same job. `suffixes`
    restricts the name of `target`.
    """
    target = Path(target)
    hidden_name = f".{target.name[:40]}.{xxhash.xxh32_hexdigest(os.fsencode(target.name))}"
    partial, lock = (target.parent / f"{hidden_name}.{end}" for end in ("partial", "lock"))
    _check_name(target, suffixes)
    with _attribute_errors_to(target), ExitStack() as stack:
        stack.enter_context(FileLock(lock, blocking=False))
        stack.callback(_remove_files, lock, partial)
        initial_state = _get_file_state(target)
        if initial_state and not (overwrite(target) if callable(overwrite) else overwrite):
            raise FileExistsError(
                f"{target} was edited, or is not from coalscope. Move it, or choose another name."
                if callable(overwrite)
                else f"{target} exists. Choose another name, or add overwrite=True (--overwrite)."
            )
        partial.write_bytes(b"room")
        partial.unlink()
        yield partial
        if partial.exists():
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            if _get_file_state(target) not in (
                initial_state,
                None,
            ):  # another program wrote it meanwhile
                rescued = partial.replace(target.with_name(f"new {os.getpid()} {target.name}"))
                raise FileExistsError(
                    f"{target} changed during the work. The result is in {rescued}."
                )
            partial.replace(target)


def _check_name(target: Path, suffixes: tuple[str, ...]) -> None:
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a directory. Name a file in it.")
    if suffixes and target.suffix.lower() not in suffixes:
        raise CoalscopeError(f"{target} must end in {' or '.join(suffixes)}.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{target} cannot be written: {target.parent} is not a directory.")


def _remove_files(*paths: Path) -> None:
    for path in paths:
        with suppress(OSError):  # Windows keeps a lock file until its lock is released
            path.unlink()


def _get_file_state(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_mtime_ns, path.stat().st_size) if path.exists() else None


@contextmanager
def _attribute_errors_to(target: Path) -> Iterator[None]:
    """Put the target in errors that name no file, or only a hidden one."""
    try:
        yield
    except Timeout:
        raise FileExistsError(f"{target} is being written by another run. Wait for it.") from None
    except OSError as error:
        if error.errno and str(error.filename or ".lock").endswith((".lock", ".partial")):
            raise OSError(error.errno, error.strerror, str(target)) from error
        raise
