"""The distinction between a user's error, which is printed on one line, and a bug."""

import os
import re
from pathlib import Path


class CoalscopeError(ValueError):
    """An invalid input, file or parameter. The message names the cause and the remedy.

    The command line prints it on one line. Any other `ValueError` is a bug, and shows a traceback.

    Examples
    --------
    >>> issubclass(CoalscopeError, ValueError)
    True
    """


USER_ERRORS = (CoalscopeError, OSError, ImportError, MemoryError, FloatingPointError)


def format_error(error: Exception, path: Path | None = None) -> str:
    """Format `error` as one line, prefixed with `path` unless the message already names it."""
    message = " ".join(str(error).split()) or type(error).__name__
    if isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}."
    return message if path is None or path.name in message else f"{path}: {message}"


def remove_directories(message: str, *paths: Path) -> str:
    """Remove the directories of `paths` from `message`, for a record that may be shared."""
    directories = {
        str(directory)
        for path in paths
        for directory in (path.parent, path.parent.absolute(), path.parent.resolve())
        if directory.name
    }
    for directory in sorted(directories, key=len, reverse=True):
        message = re.sub(rf"(?<![\w./\\-]){re.escape(directory + os.sep)}", "", message)
    return message
