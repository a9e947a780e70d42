import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from coalscope import io


@pytest.fixture
def write_image(tmp_path):
    def write_image(name, value=0, size=(6, 4)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", size, value).save(tmp_path / name)
        return tmp_path / name

    return write_image


def test_read_class_folders_labels_by_directory(tmp_path, write_image):
    paths = [
        write_image("fusinite/IMG.TIF", 1),
        write_image("fusinite/day 2/b.png", 2),
        write_image("丝质体/c.bmp", 3),
    ]
    write_image(".ipynb_checkpoints/d.png")
    for name in ("Thumbs.db", ".DS_Store", "._x.png", "notes.txt"):
        (tmp_path / "fusinite" / name).write_text("litter")
    X, y = io.read_class_folders(tmp_path)
    assert [image[0, 0] for image in X] == [1, 2, 3]
    assert y.tolist() == ["fusinite", "fusinite", "丝质体"]
    assert io.read_class_folders(tmp_path, paths=True)[0] == paths
    assert io.list_images(tmp_path / "fusinite") == io.list_images(paths[0]) == paths[:1]
    with pytest.raises(FileNotFoundError, match="no class folders"):
        io.read_class_folders(tmp_path / "丝质体")


def test_pairs_are_matched_by_name(tmp_path, write_image):
    pairs = {
        "a.jpg": "a.png",
        "b.TIF": "B_mask.PNG",
        "c.1.png": "c.1.tif",
        "c.2.ome.tif": "c.2-labels.png",
        "d_img.tif": "d_masks.tif",
        "e.tif": "e_Simple Segmentation.tif",
        "f_0000.png": "f.png",
        "g.png": "g.png",
        "g_0000.png": "g_0000.png",
        "image_7.png": "mask_7.png",
        "r\u00e9sine.png": "re\u0301sine.png",
    }
    for value, (image, mask) in enumerate(pairs.items()):
        write_image(f"images/{image}", value)
        write_image(f"masks/{mask}", value)
    X, y = io.read_pairs(tmp_path / "images", tmp_path / "masks")
    assert len(X) == len(pairs)
    assert_array_equal(X, y)


def test_read_pairs_accepts_one_directory(tmp_path, write_image):
    image, mask = write_image("a.png"), write_image("a_mask.png")
    assert io.read_pairs(tmp_path, tmp_path, paths=True) == ([image], [mask])


def test_rotated_jpeg_aligns_with_labelme_shapes(tmp_path):
    upright = np.zeros((32, 16), np.uint8)
    upright[:8, :8] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "a.JPG", exif=exif)
    shape = {"label": "pore", "points": [[0, 0], [7, 7]], "shape_type": "rectangle"}
    (tmp_path / "a.json").write_text(
        json.dumps({"shapes": [shape], "imageHeight": 32, "imageWidth": 16})
    )
    (image,), (mask,) = io.read_pairs(tmp_path)
    assert_array_equal(image > 127, mask)


@pytest.mark.parametrize("paths", [False, True])
@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"masks/b.png": (6, 4)}, r"a\.jpg has no mask.*a_mask\.png"),
        ({"masks/a.png": (4, 6)}, r"a\.jpg is 6 x 4 .*a\.png is 4 x 6"),
        ({"masks/a.png": (6, 4), "masks/a_mask.png": (6, 4)}, "several masks"),
        ({"masks/a.png": (6, 4), "images/a.tif": (6, 4)}, r"both .*a\.jpg and .*a\.tif"),
    ],
)
def test_invalid_pair_error_names_both_files(tmp_path, write_image, files, message, paths):
    write_image("images/a.jpg")
    for name, size in files.items():
        write_image(name, size=size)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        io.read_pairs(tmp_path / "images", tmp_path / "masks", paths=paths)


def test_read_pairs_warns_of_images_without_masks(tmp_path, write_image):
    images = [write_image(f"{name}.png") for name in "abcd"]
    masks = [write_image("a_mask.png"), write_image("c_mask.png")]
    (tmp_path / "settings.json").write_text("{}")
    with pytest.warns(UserWarning, match="2 of 4 .* b, d"):
        assert io.read_pairs(tmp_path, paths=True) == (images[::2], masks)
    misspelled = write_image("bb_mask.png")
    assert io.find_pairs(tmp_path).lone_masks == [misspelled, tmp_path / "settings.json"]
    with pytest.raises(FileNotFoundError, match=r"b\.png has no mask.*bb_mask\.png"):
        io.read_pairs(tmp_path)


def test_mask_inherits_image_pixel_size(tmp_path):
    for name, size in {"a.tif": 0.25, "a_mask.tif": 1}.items():
        Image.new("L", (6, 4)).save(tmp_path / name, dpi=(25400 / size,) * 2)
    (image,), (mask,) = io.read_pairs(tmp_path)
    assert image.pixel_size == mask.pixel_size == 0.25


@pytest.mark.parametrize(
    "pair",
    [("a_0000.png", "a.png"), ("a.png", "a_segmented.png"), ("a.tif", "a ground truth.png")],
)
def test_find_pairs_accepts_tool_affixes(tmp_path, pair):
    for name in pair:
        io.write_mask(tmp_path / name, [[0, 1]], pixel_size=1e-4)
    assert io.find_pairs(tmp_path).pairs == [tuple(tmp_path / name for name in pair)]
