"""The forms of X that estimators accept, and the messages for the others."""

import numpy as np
import pandas as pd
import pytest

from coalscope import CoalscopeError, io
from coalscope.io.dataset import ImageDataset


@pytest.mark.parametrize("convert", [str, lambda path: path])
def test_dataset_accepts_one_column_of_paths(tmp_path, convert):
    paths = [tmp_path / "a.png", tmp_path / "b.png"]
    for value, path in enumerate(paths):
        io.write_mask(path, [[value]])
    table = pd.DataFrame({"path": map(convert, paths)})
    for X in (table, table["path"], table.to_numpy()):
        assert [image[:].item() for image in ImageDataset(X)] == [0, 1]


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.ones((5, 4096)), r"\(5, 4096\).*\(n, H, W\).*flattened"),
        (pd.DataFrame(np.ones((5, 64))), "flattened"),
        (list(np.ones((5, 4096))), r"\(H, W\).*\(4096,\).*flattened"),
        (np.ones((5, 3, 64, 64)), r"\(3, 64, 64\).*channels first.*\(H, W, C\)"),
        ([np.ones((1, 64, 64))], "channels first"),
        (np.ones((64, 64, 3)), "one image"),
        (pd.DataFrame({"path": ["a.png"], "class": ["pore"]}), "column of paths"),
    ],
)
def test_dataset_names_cause_of_wrong_shape(X, message):
    with pytest.raises(CoalscopeError, match=message):
        ImageDataset(X)[0]
