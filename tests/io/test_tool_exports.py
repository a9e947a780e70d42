"""The exports of COCO tools, ImageJ, CVAT, Roboflow, ilastik, Label Studio and LabelMe."""

import json

import numpy as np
import pytest
import roifile
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image
from scipy.ndimage import gaussian_filter

from coalscope import CoalscopeError, io

Y, X = np.indices((20, 30))
RING = (np.hypot(Y - 9, X - 17) < 8) & (np.hypot(Y - 7, X - 16) > 2.5) | (X < 2)
RING_COUNTS = "0X1V5oNUK4M2O0OGM42K040L040L040MN427001N101N3LP3"  # as pycocotools encodes RING
LABELS = np.uint8((X >= 10).astype(int) + (X >= 25))
LABELMAP = "# label:color_rgb:parts:actions\nbackground:0,0,0::\nwall:9,0,200::\n孔:0,128,0::\n"


def count_classes(mask):
    return {mask.legend.names[n]: int((mask == n).sum()) for n in np.unique(mask)}


@pytest.fixture
def write_coco(tmp_path):
    def write_file(*objects):
        images = [
            {"id": index, "file_name": f"images\\{name}.jpg", "height": 20, "width": 30}
            for index, name in enumerate("abc")
        ]
        for name in "abc":
            Image.new("L", (30, 20)).save(tmp_path / f"{name}.png")
        keys = "image_id", "category_id", "segmentation"
        document = {
            "images": images,
            "categories": [{"id": 7, "name": "pore"}, {"id": 3, "name": "wall"}],
            "annotations": [dict(zip(keys, values, strict=True)) for values in objects],
        }
        (tmp_path / "_annotations.coco.json").write_text(json.dumps(document))
        return tmp_path / "_annotations.coco.json"

    return write_file


def test_coco_file_pairs_with_each_annotated_image(write_coco, tmp_path):
    path = write_coco(
        (0, 7, [[2, 2, 6, 2, 6, 5, 2, 5], [20, 0, 30, 0, 30, 1, 20, 1]]),
        (0, 3, [[0, 0, 10, 0, 10, 10, 0, 10]]),
        (1, 3, {"size": [20, 30], "counts": [5, 30, 565]}),
    )
    for masks in (None, path):
        with pytest.warns(UserWarning, match="2 of 3.*none for c"):
            _, (a, b) = io.read_pairs(tmp_path, masks)
        assert count_classes(a) == {"background": 490, "pore": 22, "wall": 88}
        assert_array_equal(np.flatnonzero(b.T == 2), range(5, 35))
    assert io.class_names(path) == {0: "background", 1: "pore", 2: "wall"}
    with pytest.raises(CoalscopeError, match=r"annotates 2 images.*read_pairs"):
        io.read_mask(path)


def test_coco_compressed_runs_are_decoded(write_coco):
    path = write_coco((2, 7, {"size": [20, 30], "counts": RING_COUNTS}))
    assert_array_equal(io.read_mask(path), RING)


def test_coco_bounding_boxes_are_rejected(write_coco):
    with pytest.raises(CoalscopeError, match="only a bounding box"):
        io.read_mask(write_coco((0, 7, [])))


def test_imagej_rois_are_classed_by_name_or_group(tmp_path):
    Image.new("L", (300, 200)).save(tmp_path / "a.tif")
    box = {"top": 20, "bottom": 120}
    ring = [
        0,
        200,
        0,
        1,
        290,
        0,
        1,
        290,
        90,
        1,
        200,
        90,
        4,
        0,
        210,
        10,
        1,
        220,
        10,
        1,
        220,
        20,
        1,
        210,
        20,
        4,
    ]
    rois = [
        roifile.ImagejRoi(roitype=roifile.ROI_TYPE.OVAL, name="pore-1", left=10, right=90, **box),
        roifile.ImagejRoi(
            roitype=roifile.ROI_TYPE.RECT,
            name="0070-0105",
            left=100,
            right=110,
            group=2,
            version=228,
            **box,
        ),
        roifile.ImagejRoi.frompoints([[0, 150], [40, 150], [40, 160], [0, 160]], name="class 1"),
        roifile.ImagejRoi(
            roitype=roifile.ROI_TYPE.RECT,
            name="wall",
            multi_coordinates=np.float32(ring),
            shape_roi_size=len(ring),
        ),
    ]
    roifile.roiwrite(tmp_path / "a_RoiSet.zip", rois)
    counts = count_classes(io.read_pairs(tmp_path)[1][0])
    assert counts["pore"] == pytest.approx(np.pi * 40 * 50, rel=0.003)
    assert (counts["group 2"], counts["class 1"], counts["wall"]) == (1000, 400, 8000)
    assert count_classes(io.read_mask(tmp_path / "a_RoiSet.zip")) == counts


def test_imagej_lines_are_strokes(tmp_path):
    lines = [
        roifile.ImagejRoi(roitype=roifile.ROI_TYPE.LINE, name=name, x1=0, x2=29, y1=y, y2=y)
        for name, y in {"pore": 8, "wall": 30}.items()
    ]
    roifile.roiwrite(tmp_path / "a.zip", lines)
    mask = io.read_mask(tmp_path / "a.zip", shape=(40, 30))
    assert count_classes(mask) == {"unlabelled": 600, "pore": 300, "wall": 300}


def test_imagej_real_roi_set(data):
    expected = np.zeros((300, 200), bool)
    expected[174:262, 24:88] = expected[80:149, 88:157] = True
    assert_array_equal(io.read_mask(data / "formats/two_rois.zip", shape=(300, 200)), expected)


@pytest.mark.parametrize("mode", ["RGB", "P", "L"])
def test_cvat_labelmap_names_classes(tmp_path, mode):
    (tmp_path / "labelmap.txt").write_text(LABELMAP, "utf-8")
    (tmp_path / "SegmentationClass").mkdir()
    image = Image.fromarray(LABELS)
    if mode != "L":
        image.putpalette([0, 0, 0, 9, 0, 200, 0, 128, 0])
    image.convert(mode).save(path := tmp_path / "SegmentationClass/a.png")
    assert count_classes(io.read_mask(path)) == {"background": 200, "wall": 300, "孔": 100}
    assert_array_equal(
        io.read_mask(path, names={0: "background", 1: "孔", 5: "wall"})[0, 24:26], [5, 1]
    )
    (tmp_path / "labelmap.txt").write_text(LABELMAP.rpartition("孔")[0], "utf-8")
    with pytest.raises(
        CoalscopeError, match=r"(#008000|value 2), which labelmap\.txt does not list"
    ):
        io.read_mask(path)


@pytest.mark.parametrize(
    "text",
    [
        "Pixel Value, Class\n0, background\n1, wall\n2, pore",
        "class\tpixel_value\nbackground\t0\nwall\t1\npore\t2\n",
        '\ufeffsep=;\r\n"Pixel Value";"Class"\r\n2;pore\r\n;\r\n0;background\r\n1.0;"wall"\r\n',
    ],
)
def test_roboflow_classes_name_values(tmp_path, text):
    (tmp_path / "_classes.csv").write_text(text, "utf-8")
    Image.new("L", (30, 20)).save(tmp_path / "a_jpg.rf.1f.jpg")
    Image.fromarray(LABELS).save(tmp_path / "a_jpg.rf.1f_mask.png")
    _, (mask,) = io.read_pairs(tmp_path)
    assert_array_equal(mask, LABELS)
    assert mask.legend.names == {0: "background", 1: "wall", 2: "pore"}


@pytest.mark.parametrize("class_count", [1, 2, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_probability_map_is_rejected_by_cause(tmp_path, class_count, dtype):
    scores = np.exp(
        30 * gaussian_filter(np.random.default_rng(0).normal(size=(90, 90, 3)), (5, 5, 0))
    )
    scores = scores[..., : max(class_count, 2)]
    votes = np.round(50 * scores / scores.sum(axis=2, keepdims=True))
    votes[..., -1] = 50 - votes[..., :-1].sum(axis=2)
    values = (
        votes[..., :class_count].clip(0) * (5.1 if dtype == np.uint8 else 0.02) + 1e-9
    ).astype(dtype)
    options = (
        {"photometric": "minisblack", "extrasamples": ["unassalpha"]} if class_count == 2 else {}
    )
    tifffile.imwrite(tmp_path / "a.tif", values.squeeze(), **options)
    with pytest.raises(
        CoalscopeError, match=r"a\.tif holds class probabilities.*Simple Segmentation"
    ):
        io.read_mask(tmp_path / "a.tif")


def test_ilastik_real_probabilities_are_rejected(data, tmp_path):
    path = data / "formats/2d_cells_apoptotic_1channel-data_Probabilities.tif"
    Image.fromarray(np.uint8(255 * tifffile.imread(path))).save(tmp_path / "both.png")
    Image.fromarray(np.uint8(255 * tifffile.imread(path)[..., 0])).save(tmp_path / "first.png")
    for mask in (path, tmp_path / "both.png", tmp_path / "first.png"):
        with pytest.raises(CoalscopeError, match="holds class probabilities"):
            io.read_mask(mask)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("task-1-annotation-1-by-1-tag-{}-0.png", "Label Studio"),
        ("a_{}.png", "classes of one field"),
    ],
)
def test_one_file_for_each_class_is_rejected(tmp_path, pattern, message):
    for label, name in enumerate(["pore", "wall", "inert"]):
        Image.fromarray(np.uint8(255 * (label == LABELS)).repeat(4, 0)).save(
            tmp_path / pattern.format(name)
        )
    with pytest.raises(CoalscopeError, match=message):
        io.read_masks(io.list_images(tmp_path))


@pytest.mark.parametrize("orientation", [3, 6, 7])
@pytest.mark.parametrize(
    ("dtype", "version", "is_shown_upright"),
    [(np.uint16, "7.9.1", False), (np.uint16, "5.5.0", True), (np.uint8, "7.9.1", True)],
)
def test_labelme_shapes_follow_tiff_orientation(
    tmp_path, orientation, dtype, version, is_shown_upright
):
    stored = ((Y < 5) & (X < 8)).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", stored, extratags=[(274, "H", 1, orientation)])
    upright = io.read_image(tmp_path / "a.tif")
    shown = upright if is_shown_upright else stored
    corners = np.argwhere(shown)[[0, -1], ::-1].tolist()
    document = {
        "version": version,
        "shapes": [{"label": "pore", "shape_type": "rectangle", "points": corners}],
        "imagePath": "a.tif",
        "imageHeight": shown.shape[0],
        "imageWidth": shown.shape[1],
    }
    (tmp_path / "a.json").write_text(json.dumps(document))
    assert_array_equal(io.read_pairs(tmp_path)[1][0], upright)
    assert_array_equal(io.read_mask(tmp_path / "a.json"), upright)
