import errno
import subprocess
import sys

import pytest

from coalscope._utils.atomic_write import open_atomic

KILLED = """
import os, sys
from coalscope._utils.atomic_write import open_atomic
with open_atomic(sys.argv[1]) as partial:
    partial.write_text("half")
    os._exit(1)
"""


def test_second_run_is_refused_before_it_starts(tmp_path):
    with open_atomic(tmp_path / "a") as partial:
        with pytest.raises(FileExistsError, match="another run"), open_atomic(tmp_path / "a", True):
            pass
        partial.write_text("first")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["first"]


def test_concurrent_write_keeps_both_files(tmp_path):
    with (
        pytest.raises(FileExistsError, match="The result is in"),
        open_atomic(tmp_path / "a") as actual,
    ):
        actual.write_text("ours")
        (tmp_path / "a").write_text("theirs")
    assert sorted(path.read_text() for path in tmp_path.iterdir()) == ["ours", "theirs"]


def test_open_atomic_removes_stale_temporary_files(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED, tmp_path / "a"], check=False)
    assert list(tmp_path.iterdir()) and not (tmp_path / "a").exists()
    with open_atomic(tmp_path / "a") as partial:
        partial.write_text("whole")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"]


def test_full_disk_names_the_target(tmp_path):
    with pytest.raises(OSError, match=r"No space.*a\.model"), open_atomic(tmp_path / "a.model"):
        raise OSError(errno.ENOSPC, "No space left on device")
