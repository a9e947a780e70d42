"""A report's directory: which files may be replaced, and replacing them together."""

import json
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from coalscope._utils import hashing
from coalscope._utils.atomic_write import open_atomic
from coalscope.io.specimens import REPORT_RECORD_NAME
from coalscope.report.context import ReportContext
from coalscope.report.settings import HEADER_FIELDS

_IDENTITY_SETTINGS = ("sample", "client", "report_number", "revision")
_REMEDY = "Choose another directory, or add overwrite=True (--overwrite)."


class OutputDirectory:
    """A locked directory. The files staged in it are renamed when `stack` closes without error.

    report.json is renamed first. It has the hashes of both the old and the new files, so a run
    that stops between two renames leaves nothing that the next run would refuse to replace.
    """

    def __init__(self, path: Path, overwrite: bool, stack: ExitStack) -> None:
        self.path = path
        self._overwrite = overwrite
        if not path.exists():
            path.mkdir(parents=True)
            stack.callback(_remove_empty_directory, path)
        self._files = stack.enter_context(ExitStack())
        self._previous = _read_record(path / REPORT_RECORD_NAME)
        if (path / REPORT_RECORD_NAME).exists() and not (self._previous or overwrite):
            raise FileExistsError(f"{path / REPORT_RECORD_NAME} is not from coalscope. {_REMEDY}")
        self._partial_record = stack.enter_context(
            open_atomic(path / REPORT_RECORD_NAME, overwrite=True)
        )

    def check_identity(self, context: ReportContext) -> None:
        """Raise `FileExistsError` if the directory holds the report of another sample or client."""
        if self._overwrite or not self._previous:
            return
        for name in _IDENTITY_SETTINGS:
            previous = self._previous.get("settings", {}).get(name)
            if previous and previous != (current := getattr(context.settings, name)):
                raise FileExistsError(
                    f"{self.path} holds a report whose {HEADER_FIELDS[name].lower()} is "
                    f"{previous!r}, not {current!r}. {_REMEDY}"
                )
        if specimen := self._find_replaced_specimen(context):
            raise FileExistsError(
                f"{self.path} holds a report of other fields (specimen {specimen!r}). {_REMEDY}"
            )

    def _find_replaced_specimen(self, context: ReportContext) -> str | None:
        """Return a specimen of the previous report that shares no field with the new one."""
        if "inputs" in self._previous:
            current: set[object] = {field.content_id for field in context.fields}
            rows = [(row["specimen"], row["id"]) for row in self._previous["inputs"]]
        else:  # before 0.3.0, only a file's name and its pixel counts identify a field
            current = {
                (field.path.name, field.count_pixels([label]))
                for field in context.fields
                for label in field.tally.counts
            }
            rows = [
                (row["specimen"], (row["file"], row["pixels"]))
                for row in self._previous.get("fields", ())
            ]
        shared = {specimen for specimen, identity in rows if identity in current}
        return next((specimen for specimen, _ in rows if specimen not in shared), None)

    def remove_stale_reports(self, current_names: Collection[str]) -> None:
        """Stage the removal of the previous run's specimen reports that this run does not write.

        Edited files are never removed. They raise `FileExistsError`, unless `overwrite` is set.
        """
        current = [self.path / name for name in current_names if (self.path / name).exists()]
        for name in self._previous.get("specimen_reports", ()):
            directory = self.path / Path(name).name
            record = _read_record(directory / REPORT_RECORD_NAME)
            if not record.get("is_specimen_report") or any(map(directory.samefile, current)):
                continue
            unedited = _hash_unedited_files(directory, record)
            edited = [name for name in record["files"] if name not in unedited]
            edited = [name for name in edited if (directory / name).exists()]
            if edited and not self._overwrite:
                raise FileExistsError(
                    f"{directory / edited[0]} was edited, and its report would be stale. Move it "
                    "away, or add overwrite=True (--overwrite) to leave it there."
                )
            self._files.callback(_remove_empty_directory, directory)
            self._stage_deletion([directory / name for name in (*unedited, REPORT_RECORD_NAME)])

    def _stage_deletion(self, paths: list[Path]) -> None:
        self._files.push(lambda error, *_: None if error else _delete_files(paths))

    def stage_files(self, record: dict[str, Any], files: dict[str, bytes]) -> None:
        """Stage `files`, and `record` with their hashes. Obsolete, unedited files are removed."""
        unedited = _hash_unedited_files(self.path, self._previous)
        edited = [name for name in files.keys() - unedited.keys() if (self.path / name).is_file()]
        if edited and not self._overwrite:
            raise FileExistsError(
                f"{self.path / min(edited)} was edited, or is not from coalscope. {_REMEDY}"
            )
        self._stage_deletion([self.path / name for name in unedited.keys() - files.keys()])
        for name, data in files.items():
            self._files.enter_context(open_atomic(self.path / name, True)).write_bytes(data)
        record["files"] = {name: hashing.hash_bytes(data) for name, data in files.items()}
        record["replaced"] = unedited
        text = json.dumps(record, indent=1, ensure_ascii=False, default=str)
        self._partial_record.write_bytes(text.encode("utf-8", "backslashreplace"))


def _read_record(path: Path) -> dict[str, Any]:
    """Return the contents of a report.json, or {} if it is missing or not from coalscope."""
    with suppress(OSError, ValueError):
        record = json.loads(path.read_bytes())
        if isinstance(record, dict) and "coalscope" in record and "files" in record:
            return record
    return {}


def _hash_unedited_files(directory: Path, record: dict[str, Any]) -> dict[str, str]:
    """Return the name and hash of each file in `directory` that still matches `record`."""
    recorded = [record.get(key, {}) for key in ("files", "replaced")]
    recorded_hashes = {value for hashes in recorded for value in hashes.values()}
    paths = sorted({directory / Path(name).name for hashes in recorded for name in hashes})
    hashes = {path.name: hashing.hash_file(path) for path in paths if path.is_file()}
    return {name: value for name, value in hashes.items() if value in recorded_hashes}


def _remove_empty_directory(directory: Path) -> None:
    if not any(directory.iterdir()):
        directory.rmdir()


def _delete_files(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
