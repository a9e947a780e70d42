"""`ignore_label` with masks whose numbering differs from the model's."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from quick_models import SMALL_RUN, create_small_segmenter, create_two_layer_network, make_blobs

from coalscope import Legend, io, workflows
from coalscope.data import tag_array
from coalscope.io.dataset import ImageDataset
from coalscope.segmentation.labels import MaskEncoder

IMAGE, MASK = make_blobs()
BLACK, GREEN, RED, WHITE = (0, 0, 0), (0, 200, 0), (255, 0, 0), (255, 255, 255)
TWO_CLASSES = np.array([0, 1]), Legend({0: "pore", 1: "wall"})


def write_pair(directory, mask):
    Path(directory).mkdir()
    Image.fromarray(IMAGE).save(f"{directory}/a.png")
    (mask if isinstance(mask, Image.Image) else Image.fromarray(np.uint8(mask))).save(
        f"{directory}/a_mask.png"
    )
    return directory


def write_color_pair(directory, mask, *colors):
    return write_pair(directory, np.array(colors)[mask])


def write_line_annotations(directory, *names):
    Path(directory).mkdir()
    Image.fromarray(IMAGE).save(f"{directory}/a.png")
    shapes = [
        {"label": name, "shape_type": "line", "points": [[5, 20 * n + 9], [90, 20 * n + 9]]}
        for n, name in enumerate(names)
    ]
    Path(directory, "a.json").write_text(json.dumps({"shapes": shapes}))
    return directory


def encode_masks(directory, ignore_label=None, classes=None, legend=None, paths=False):
    """Return the encoder of a directory's masks, and each pixel's class, or -1 if unlabeled."""
    X, y = io.read_pairs(directory, paths=paths)
    labels = MaskEncoder(y, ImageDataset(X), ignore_label, classes, legend)
    return labels, np.append(labels.classes, -1)[labels.encode(0, labels.masks[0])]


@pytest.mark.parametrize("paths", [False, True])
def test_ignored_color_is_matched_when_class_is_missing(paths):
    train = write_color_pair("train", np.indices(MASK.shape)[0] % 3, GREEN, RED, WHITE)
    model, _ = encode_masks(train, 2, paths=paths)
    _, actual = encode_masks(
        write_color_pair("test", MASK, RED, WHITE), 2, model.classes, model.legend, paths
    )
    assert (actual == np.where(MASK, -1, 1)).all()


@pytest.mark.parametrize("paths", [False, True])
def test_class_with_number_of_blank_is_not_ignored(paths):
    train = write_color_pair("train", np.indices(MASK.shape)[0] % 3, BLACK, GREEN, RED)
    model, _ = encode_masks(train, 0, paths=paths)
    _, actual = encode_masks(
        write_color_pair("test", MASK, GREEN, RED), 0, model.classes, model.legend, paths
    )
    assert (actual == MASK + 1).all()


@pytest.mark.parametrize("paths", [False, True])
def test_black_and_white_match_model_colors(paths):
    model = np.arange(3), Legend({0: "#000000", 1: "#ff0000", 2: "#ffffff"})
    _, actual = encode_masks(write_color_pair("test", MASK, BLACK, WHITE), None, *model, paths)
    assert (actual == 2 * MASK).all()


@pytest.mark.parametrize("paths", [False, True])
def test_palette_and_rgb_masks_match_by_color(paths):
    indexed = Image.fromarray(np.uint8(MASK))
    indexed.putpalette([*RED, *GREEN])
    directories = write_pair("indexed", indexed), write_color_pair("rgb", MASK, RED, GREEN)
    for train, test in directories, directories[::-1]:
        model, expected = encode_masks(train, paths=paths)
        assert (encode_masks(test, None, model.classes, model.legend, paths)[1] == expected).all()


@pytest.mark.parametrize("ignore_label", [None, 0])
def test_stroke_blank_is_not_class_zero(ignore_label):
    labels, actual = encode_masks(
        write_line_annotations("strokes", "pore", "wall"), ignore_label, *TWO_CLASSES, paths=True
    )
    assert actual[[0, 9, 29], 50].tolist() == [-1, 0, 1] and labels.legend == TWO_CLASSES[1]


def test_numeric_class_names_are_matched():
    model, _ = encode_masks(write_line_annotations("train", "1", "2", "3"))
    _, actual = encode_masks(
        write_line_annotations("test", "3", "2"), None, model.classes, model.legend
    )
    assert actual[[9, 29], 50].tolist() == [3, 2]
    assert io.class_names("train/a.json") == {0: "unlabelled", 1: "1", 2: "2", 3: "3"}


def test_new_text_class_is_named():
    mask = np.array(["a", "c"])[MASK]
    legend = Legend({0: "b", 1: "c"})
    labels = MaskEncoder([mask], ImageDataset([IMAGE]), None, np.array(["b", "c"]), legend)
    assert labels.legend.names == {0: "a", 1: "b", 2: "c"}


def test_too_many_classes_are_rejected():
    masks = [np.arange(200).reshape(10, 20) + first for first in (0, 200)]
    with pytest.raises(ValueError, match=r"image 1.*400 values"):
        MaskEncoder(masks, ImageDataset(masks), None)


def test_evaluate_retains_class_with_number_of_blank():
    model = create_small_segmenter(ignore_label=0).fit(
        [IMAGE], [tag_array(MASK + 1, legend=Legend({1: "a", 2: "b"}))]
    )
    result = workflows.evaluate(model, write_pair("test", MASK), names={"0": "a", "1": "b"})
    assert result.scores["true_percent"].to_dict() == {"a": 50, "b": 50}


def test_fine_tuning_ignores_blank_but_not_class_zero():
    directory = write_line_annotations("strokes", "pore", "wall")
    options = {"earlier": "segmenter.model", "ignore": "0", "max_steps": 2}
    model = workflows.train_segmenter(directory, directory, "m", **options).model
    assert model.class_names_ == {0: "pore", 1: "wall"} and model.ignore_label is None
    assert model.trained_on_["labelled_pixels"] < 0.25 * MASK.size


def test_annotation_background_is_resolved_by_ignore_or_name():
    directory = write_line_annotations("strokes", "crack")
    document = json.loads(Path("strokes/a.json").read_text())
    document["shapes"] += [
        {"label": "wall", "shape_type": "circle", "points": [[50, 50], [60, 60]]}
    ]
    Path("strokes/a.json").write_text(json.dumps(document))
    options = SMALL_RUN | {"network": create_two_layer_network, "learning_rate": 0.1}
    with pytest.raises(ValueError, match="--ignore-label background"):
        workflows.train_segmenter(directory, directory, "m", **options)
    for answer, classes in [
        ({"ignore": "background"}, ["crack", "wall"]),
        ({"names": {"background": "pore"}}, ["pore", "crack", "wall"]),
    ]:
        trained = workflows.train_segmenter(directory, directory, classes[0], **answer, **options)
        assert trained.scores.index.tolist() == classes
        assert workflows.evaluate(trained.model, directory).scores.index.tolist() == classes
