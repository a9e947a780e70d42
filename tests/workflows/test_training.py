import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from coalscope import io, load, workflows
from coalscope._utils.errors import CoalscopeError

SHORT_RUN = {"earlier": "segmenter.model", "max_steps": 30}
KILLED_RUN_SCRIPT = f"""
import os, signal
from coalscope import workflows
from coalscope.segmentation.checkpoints import Checkpoint

def write_and_kill(*args, write=Checkpoint.write):
    write(*args)
    os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

Checkpoint.write = write_and_kill
workflows.train_segmenter("images", "masks", "new.model", **{SHORT_RUN})
"""


def test_train_segmenter_resumes_after_kill_without_blocking_other_jobs():
    assert subprocess.run([sys.executable, "-c", KILLED_RUN_SCRIPT], check=False).returncode
    (checkpoint,) = Path().glob("new.model*")
    checkpoint_bytes = checkpoint.read_bytes()
    resumed = workflows.train_segmenter("images", "masks", "new.model", **SHORT_RUN)
    assert "Resumed a run that was stopped." in resumed.notes
    assert [path.name for path in Path().glob("*new.model*")] == ["new.model"]
    whole = workflows.train_segmenter("images", "masks", "whole.model", **SHORT_RUN)
    np.testing.assert_equal(resumed.model.weights_, whole.model.weights_)

    checkpoint.write_bytes(checkpoint_bytes)
    other = SHORT_RUN | {"max_steps": 2, "overwrite": True}
    assert workflows.train_segmenter("images", "masks", "new.model", **other).model.n_steps_ == 2
    assert not checkpoint.exists()


def test_train_segmenter_fine_tunes_on_images_with_strokes():
    shutil.copy("images/a.png", "images/b.png")
    strokes = np.full((96, 96), 9, np.uint8)
    strokes[::8] = np.where(np.asarray(io.read_image("images/a.png")) > 128, 5, 7)[::8]
    Image.fromarray(strokes).save("masks/a.png")
    names = {"5": "wall", "7": "pore"}
    result = workflows.train_segmenter("images", "masks", "m", names=names, ignore="9", **SHORT_RUN)
    assert "Not used (no mask; 1 of 2 images): b.png." in result.notes
    assert load("m").class_names_ == {0: "pore", 1: "wall"}
    assert result.scores.index.tolist() == ["pore", "wall"]
    assert load("m").checkpoint is None and not load("m").warm_start


def test_train_segmenter_names_invalid_mask():
    Image.fromarray(np.arange(96 * 96, dtype=np.uint16).reshape(96, 96) // 8).save("masks/a.png")
    with pytest.raises(ValueError, match=r"a\.png"):
        workflows.train_segmenter("images", "masks", "m", **SHORT_RUN)
    assert not Path("m").exists()


@pytest.mark.parametrize(
    ("specimens", "folds"),
    [({"A": "[012]", "B": "3,4"}, 2), ({"A": "0,1", "B": "2,3", "C": "4"}, 3)],
)
def test_train_classifier_limits_folds_to_specimens(specimens, folds):
    result = workflows.train_classifier("patches", "m", specimens=specimens)
    assert load("m").cv == folds
    assert result.notes[0].startswith("Held-out scores on") and len(result.scores) == 3


def test_train_classifier_reports_single_specimen_class_as_untested():
    for path in list(Path().glob("patches/*/*.png")):
        path.rename(path.with_stem(path.parent.name + path.stem))
    result = workflows.train_classifier("patches", "m", specimens={"A": "fine*", "B": "coarse*"})
    assert "untested" in result.notes[0] and result.scores.empty
    assert load("m").classes_.tolist() == ["coarse", "fine"]


def test_train_segmenter_saves_nothing_if_max_time_leaves_too_few_steps():
    with pytest.raises(CoalscopeError, match=r"max_time=0.01 .* only 1 step.*No model was saved"):
        workflows.train_segmenter("images", "masks", "new.model", **SHORT_RUN, max_time=0.01)
    assert not [*Path().glob("*new.model*")]


def test_train_segmenter_marks_model_of_few_steps_as_untrained():
    settings = {"widths": (4, 8), "crop_size": 32, "batch_size": 2, "max_steps": 2}
    result = workflows.train_segmenter("images", "masks", "m", **settings)
    assert any("untrained after 2 step" in note for note in result.notes)
    assert (load("m").trained_on_["steps"], load("m").trained_on_["finished"]) == (2, False)


def test_train_segmenter_accounts_for_every_file():
    Image.fromarray(np.full((96, 96), 200, np.uint8)).save("images/mirror.png")
    unmasked_names = [f"field_without_any_mask_{index:02}.png" for index in range(20)]
    for name in unmasked_names:
        shutil.copy("images/a.png", f"images/{name}")
    shutil.copytree("patches/fine", "images/more")
    Path("images/slide.vsi").write_bytes(b"II*\0")
    result = workflows.train_segmenter(
        "images", "masks", "m", mirror="images/mirror.png", **SHORT_RUN
    )
    notes = " ".join(result.notes)
    assert all(name in notes for name in [*unmasked_names, "more"]) and "mirror" not in notes
    assert [path.name for path, _ in result.failed] == ["slide.vsi"]


def test_train_segmenter_stores_mirror():
    Image.fromarray(np.full((96, 96), 200, np.uint8)).save("mirror.png")
    settings = {"widths": (4, 8), "crop_size": 32, "batch_size": 2, "max_steps": 2}
    workflows.train_segmenter("images", "masks", "m", mirror="mirror.png", **settings)
    assert load("m").conditions_.mirror is not None


def test_train_classifier_accounts_for_every_file():
    shutil.copy("images/a.png", "patches/loose.png")
    Path("patches/fine/slide.vsi").write_bytes(b"II*\0")
    result = workflows.train_classifier("patches", "m")
    assert "Not used (in no class directory): loose.png." in result.notes
    assert [path.name for path, _ in result.failed] == ["slide.vsi"]


def test_train_segmenter_pairs_subdirectories():
    for directory in "images", "masks":
        Path(directory, "K2").mkdir()
        shutil.copy(f"{directory}/a.png", f"{directory}/K2/a.png")
    shutil.copy("images/a.png", "images/K2/b.png")
    result = workflows.train_segmenter("images", "masks", "m", **SHORT_RUN)
    assert result.done == [Path("images/a.png"), Path("images/K2/a.png")]
    assert "Not used (no mask; 1 of 3 images): K2/b.png." in result.notes
