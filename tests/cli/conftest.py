import shutil

import pytest
from typer.testing import CliRunner

from coalscope.cli import app


@pytest.fixture(scope="session")
def run_command():
    """A function that runs a command, checks its exit status, and returns its result."""

    def invoke_command(*args, status=0):
        result = CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke_command


@pytest.fixture
def working_directory(template_directory, tmp_path, monkeypatch):
    """A fresh copy of the module's `template_directory`, as the working directory."""
    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "copy"))
    return tmp_path / "copy"
