"""Running a job over many files, where a user error fails only its own file."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from coalscope._utils.errors import USER_ERRORS, format_error
from coalscope._utils.progress import create_progress_bar


@dataclass
class BatchResult:
    """The status of each input file of a job.

    Attributes
    ----------
    done : list of Path
        The files that were processed.
    kept : list of Path
        The files that were skipped because their outputs were current.
    failed : list of (Path, Exception)
        The files that could not be processed, each with its error.
    notes : list of str
        Messages for the user that are not errors.
    """

    done: list[Path] = field(default_factory=list)
    kept: list[Path] = field(default_factory=list)
    failed: list[tuple[Path, Exception]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @contextmanager
    def attempt(self, path: Path) -> Iterator[None]:
        """Add a user error raised in the block to `failed`, under `path`, and suppress it."""
        try:
            yield
        except USER_ERRORS as error:
            self.failed.append((path, error))

    @property
    def problems(self) -> list[str]:
        """One line for each entry of `failed`."""
        return [format_error(error, path) for path, error in self.failed]


def run_batch[Value](
    function: Callable[[Path], Value],
    paths: Collection[Path],
    result: BatchResult,
    description: str = "",
    verbose: bool | None = False,
) -> dict[Path, Value]:
    """Return ``function(path)`` for each path that succeeds, and record the others in `result`."""
    values = {}
    for path in create_progress_bar(paths, description, verbose if paths else False, unit="image"):
        with result.attempt(path):
            values[path] = function(path)
    return values
