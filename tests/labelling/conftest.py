from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from quick_models import make_blobs

from coalscope import CokeNetSegmenter, io
from coalscope.io.label_provenance import Provenance
from coalscope.labelling import project


@pytest.fixture(autouse=True)
def true_numbers(tmp_path, monkeypatch):
    """Two fields of three grey levels in images/, and the class number of each pixel."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    numbers = []
    for seed, (name, shape) in enumerate({"a": (96, 128), "b": (80, 100)}.items()):
        image, labels = make_blobs(shape, classes=3, seed=seed)
        Image.fromarray(image).save(f"images/{name}.png")
        numbers.append(np.uint8(labels + 1))
    return numbers


@pytest.fixture
def strokes(true_numbers):
    """Every twelfth row of the first field."""
    return true_numbers[0] * (np.arange(96) % 12 == 5)[:, None]


@pytest.fixture
def small_estimator(monkeypatch):
    """A small network, with a shorter schedule."""
    monkeypatch.setattr(project, "STEPS_AFTER_CHANGE", 160)
    settings = {"widths": (8, 8), "crop_size": 32, "batch_size": 4, "optimizer": "adam"}
    return CokeNetSegmenter(**settings, learning_rate=0.05, tile_size=128, random_state=0)


class Specimen:
    """Fields of three vertical bands, whose labels misplace one boundary by `error` pixels."""

    NAMES = ("resin", "vitrinite", "inertinite")

    def __init__(self):
        self.true_masks = {}

    def write_field(self, name, seed, error=15):
        rng = np.random.default_rng(seed)
        boundary = 55 + seed
        true_mask, labels = (
            np.tile(np.digitize(np.arange(100), [10, edge]).astype(np.uint8), (80, 1))
            for edge in (boundary, boundary + error)
        )
        image_path = Path(f"images/{name}.png")
        label_path = Path(f"labels/{name}_labels.ome.tif")
        for path in image_path, label_path:
            path.parent.mkdir(parents=True, exist_ok=True)
        noise = rng.integers(60, size=true_mask.shape, dtype=np.uint8)
        Image.fromarray(80 * true_mask + noise).save(image_path)
        provenance = Provenance(model_id=str(error)).with_image(image_path, label_path).to_json()
        names = dict(enumerate(self.NAMES))
        io.write_mask(label_path, labels, names=names, provenance=provenance, overwrite=True)
        self.true_masks[image_path.resolve()] = true_mask

    def get_true_name(self, point):
        return self.NAMES[self.true_masks[point.image_path.resolve()][point.row, point.column]]

    def get_true_percent(self):
        """Return the percentage of vitrinite, without the resin."""
        masks = np.array(list(self.true_masks.values()))
        return 100 * np.sum(masks == 1) / np.sum(masks > 0)

    def record_answers(self, session, point_count):
        points = []
        for _ in range(point_count):
            points.append(session.current_point)
            session.record_answer(self.get_true_name(points[-1]))
        return points


@pytest.fixture
def specimen():
    """Three fields in images/, with their labels in labels/."""
    specimen = Specimen()
    for seed, name in enumerate("abc"):
        specimen.write_field(name, seed)
    return specimen
