import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A copy of a small laboratory directory. Its segmenter has the classes pore and wall."""
    samples = Path(__file__).parents[1] / "released/format_1"
    monkeypatch.chdir(shutil.copytree(samples, tmp_path / "lab"))
    return tmp_path / "lab"
