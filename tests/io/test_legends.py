"""Classes keep their meaning from the file onwards."""

import json
import tracemalloc

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image
from scipy.ndimage import gaussian_filter

from coalscope import io
from coalscope._utils.batch import BatchResult
from coalscope.data import Legend

LINE, OTHER_LINE, BOX = [[5, 10], [55, 10]], [[5, 30], [55, 30]], [[0, 20], [20, 39]]


@pytest.fixture
def write_labelme(tmp_path):
    def write_file(*shapes, name="a.json", encoding="utf-8", size=(40, 60)):
        shapes = [{"label": n, "shape_type": kind, "points": points} for n, kind, points in shapes]
        document = {"shapes": shapes, "imageHeight": size[0], "imageWidth": size[1]}
        (tmp_path / name).write_text(json.dumps(document, ensure_ascii=False), encoding)
        return tmp_path / name

    return write_file


@pytest.fixture
def read_qupath(tmp_path):
    def read_features(*features, **options):
        (tmp_path / "a.geojson").write_text(json.dumps(features))
        return count_areas(io.MaskSet(tmp_path / "a.geojson", shapes=[(20, 20)], **options)[0])

    return read_features


def create_square(name, corner, side, plane=None, id=None, **properties):
    ring = (corner + side * np.array([[0, 0], [1, 0], [1, 1], [0, 1]])).tolist()
    named = {"classification": {"name": name} if isinstance(name, str) else name}
    geometry = {"type": "Polygon", "coordinates": [ring], "plane": plane}
    return {"id": id, "geometry": geometry, "properties": named | properties}


def count_areas(mask):
    return {mask.legend.names[n]: int((mask == n).sum()) for n in mask.legend.classes}


def test_blank_around_strokes_is_unlabeled(write_labelme):
    path = write_labelme(
        ("pore", "line", LINE), ("wall", "point", [[30, 30]]), ("bar", "rectangle", BOX)
    )
    mask = io.read_mask(path)
    assert list(count_areas(mask)) == ["bar", "pore", "wall"]
    assert mask.legend.having("unlabelled") == [mask[39, 59]] == [0]
    assert_array_equal(io.read_mask(path, names=io.class_names(path)), mask)
    assert "background" in count_areas(io.read_mask(path, strokes=False))


@pytest.mark.parametrize("names", [{0: "background", 1: "pore", 2: "wall"}, Legend.of([0, 1, 2])])
def test_strokes_preserve_existing_class_zero(write_labelme, names):
    mask = io.read_mask(
        write_labelme(("pore", "line", LINE), ("wall", "line", OTHER_LINE)), names=names
    )
    assert mask.legend.classes == [0, 1, 2]
    assert mask.legend.having("unlabelled") == [mask[0, 0]]


def test_ambiguous_blank_requires_strokes_argument(write_labelme):
    shapes = ("crack", "line", LINE), ("pore", "rectangle", BOX)
    with pytest.raises(ValueError, match=r"a\.json.*crack.*strokes=True.*--ignore-label.*--name"):
        io.read_mask(write_labelme(*shapes))
    assert list(count_areas(io.read_mask(write_labelme(*shapes), strokes=True))) == [
        "crack",
        "pore",
    ]
    outlined = io.read_mask(
        write_labelme(*shapes, ("_background_", "rectangle", [[50, 35], [52, 37]]))
    )
    assert sum(count_areas(outlined).values()) == outlined.size
    stroked = io.read_mask(write_labelme(*shapes, ("_background_", "point", [[45, 30]])))
    assert count_areas(stroked)["background"] == pytest.approx(np.pi * 5.5**2, rel=0.1)


def test_mixed_area_and_stroke_files_are_ambiguous(write_labelme):
    strokes = write_labelme(("pore", "line", LINE), ("wall", "line", OTHER_LINE))
    with pytest.raises(ValueError, match="unlabelled, or a class"):
        io.read_masks([strokes, write_labelme(("pore", "rectangle", BOX), name="b.json")])


@pytest.mark.parametrize("pair", [("coal/unlabelled", "coal/strokes"), ("coke", "coke_strokes")])
def test_real_strokes_have_unlabeled_blank(data, pair):
    for mask in io.read_pairs(data / pair[0], data / pair[1])[1]:
        assert "background" not in count_areas(mask)
        assert 0 < sum(count_areas(mask).values()) < 0.2 * mask.size


def test_ignored_areas_are_unlabeled(write_labelme, read_qupath):
    mask = io.read_mask(write_labelme(("__ignore__", "rectangle", BOX)))
    assert count_areas(mask) == {"background": 40 * 60 - 21 * 20}
    actual = read_qupath(
        create_square("Region*", 0, 18),
        create_square("pore", 2, 10),
        create_square("Ignore*", 3, 2),
    )
    assert actual == {"background": 300, "pore": 96}


def test_qupath_classes_keep_their_parents(read_qupath):
    legacy_class = {"name": "Fused", "parentClass": {"name": "Vitrinite"}}
    actual = read_qupath(
        create_square(legacy_class, 0, 2), create_square({"names": ["Inertinite", "Fused"]}, 5, 3)
    )
    assert actual == {"background": 387, "Inertinite: Fused": 9, "Vitrinite: Fused": 4}


@pytest.mark.parametrize(
    "other",
    [
        {"objectType": "tile"},
        {"objectType": "cell"},
        {"object_type": "detection"},
        {"id": "PathDetectionObject"},
        {"plane": {"c": -1, "z": 1, "t": 0}},
        {"plane": {"c": -1, "z": 0, "t": 2}},
    ],
)
def test_qupath_skips_detections_and_other_planes(read_qupath, other):
    actual = read_qupath(
        create_square("pore", 0, 10, objectType="annotation"), create_square("wall", 2, 3, **other)
    )
    assert actual == {"background": 300, "pore": 100}


def test_qupath_plane_is_selectable(read_qupath):
    features = create_square("pore", 0, 10), create_square("wall", 2, 3, plane={"z": 1})
    assert read_qupath(*features, plane=1) == {"background": 391, "wall": 9}
    with pytest.raises(ValueError, match="plane 0"):
        read_qupath(features[1])


def test_gbk_annotation_error_suggests_utf_8(write_labelme):
    with pytest.raises(ValueError, match=r"a\.json.*UTF-8"):
        io.read_mask(write_labelme(("镜质体", "rectangle", BOX), encoding="gbk"))


@pytest.mark.parametrize(
    "values",
    [(0, 3, 7), (0, 2, 4), (0, 1, 3, 5, 7), (0, 10, 20), (0, 4), (0, 10, 40), (0, 1, 2, 255)],
)
@pytest.mark.parametrize("side", [130, 300, 800])
@pytest.mark.parametrize("smoothing", ["BILINEAR", "LANCZOS"])
def test_interpolated_index_mask_is_rejected(tmp_path, values, side, smoothing):
    fields = gaussian_filter(np.random.default_rng(0).random((len(values), 200, 200)), (0, 6, 6))
    image = Image.fromarray(np.uint8(values)[fields.argmax(axis=0)])
    image.resize((side, side), Image.Resampling.NEAREST).save(tmp_path / "sharp.png")
    assert np.unique(io.read_mask(tmp_path / "sharp.png")).tolist() == list(values)
    image.resize((side, side), Image.Resampling[smoothing]).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match=r"a\.png.*resized"):
        io.read_mask(tmp_path / "a.png")


@pytest.mark.parametrize("count", [3, 8, 20])
def test_noise_and_stripes_are_not_blends(tmp_path, count):
    noise = np.random.default_rng(0).integers(0, count, (60, 60))
    for mask in map(np.uint8, (noise, np.indices((60, 60))[1] // 2 % count)):
        Image.fromarray(mask).save(tmp_path / "a.png")
        assert_array_equal(io.read_mask(tmp_path / "a.png"), mask)


@pytest.mark.parametrize("side", [7, 20])
def test_instance_labels_are_rejected(tmp_path, side):
    grains = np.kron(np.arange(side**2).reshape(side, side), np.ones((9, 9), int))
    paths = [tmp_path / "good.tif", tmp_path / "grains.tif"]
    for path, mask in zip(paths, (grains % 2, grains), strict=True):
        tifffile.imwrite(path, np.uint16(mask))
    with pytest.raises(ValueError, match=r"grains\.tif.*instance"):
        io.MaskSet(paths)
    assert io.MaskSet(paths, outcome=(outcome := BatchResult())).paths == paths[:1]
    assert [path for path, _ in outcome.failed] == paths[1:]


def test_legend_preserves_labels_and_gains_classes(tmp_path):
    Image.fromarray(np.uint8([[[0, 0, 0], [255, 0, 0], [0, 0, 255]]])).save(tmp_path / "a.png")
    legend = Legend({0: "wall", 5: "pore"}, drawn_as={0: "#ff0000", 5: "#000000"})
    mask = io.read_mask(tmp_path / "a.png", names=legend)
    assert [mask.legend.names[n] for n in mask[0]] == ["pore", "wall", "#0000ff"]
    assert mask[0, :2].tolist() == [5, 0]


def test_index_mask_preserves_values_under_color_legend(tmp_path):
    Image.fromarray(np.uint8([[0, 1]])).save(tmp_path / "a.png")
    mask = io.read_mask(tmp_path / "a.png", names=Legend({0: "#000000", 1: "#ff0000"}))
    assert mask.tolist() == [[0, 1]]


def test_label_files_of_two_models_are_matched_by_name(tmp_path):
    paths = [tmp_path / "a.png", tmp_path / "b.png"]
    io.write_mask(paths[0], [[0, 1]], names={0: "pore", 1: "wall"})
    io.write_mask(paths[1], [[0, 1]], names={0: "wall", 1: "resin"})
    names = io.class_names(paths)
    actual = [[names[n] for n in mask[0]] for mask in io.read_masks(paths)]
    assert actual == [["pore", "wall"], ["wall", "resin"]]
    assert io.read_mask(paths[1], names={0: "a", 1: "b"}).tolist() == [[0, 1]]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_label_file_round_trips_legend_and_pixel_size(tmp_path, suffix):
    names, roles = {7: "wall", 0: "hole", 255: "no data"}, {0: "pore", 255: "unlabelled"}
    legend = Legend(names, {"all": ["wall", 0]}, {7: "#123456"}, roles, {0: "#000000"})
    io.write_mask(tmp_path / f"a{suffix}", [[0, 7, 255]], names=legend, pixel_size=25)
    io.write_mask(tmp_path / f"b{suffix}", io.read_mask(tmp_path / f"a{suffix}"))
    mask = io.read_mask(tmp_path / f"b{suffix}")
    assert (mask.legend, list(mask.legend.names), mask.pixel_size) == (legend, [7, 0, 255], 25)
    with io.open_image(tmp_path / f"b{suffix}") as raster:
        assert raster.pixel_size() == 25


def test_record_disambiguates_duplicate_names():
    text = '{"coalscope": {"names": {"0": "a", "1": "a"}, "pixel_size": null, "provenance": null}}'
    assert io.Record.parse(text).legend.names == {0: "a (0)", 1: "a (1)"}


def test_mask_set_memory_is_below_mask_size(tmp_path, monkeypatch):
    monkeypatch.setattr("coalscope.data.micrograph.BLOCK_PIXELS", 2**17)
    mask = np.zeros((2000, 2000), np.uint8)
    mask[100:900, 50:60], mask[1500, 300:] = 1, 2
    colors = np.uint8([[0, 0, 0], [0, 0, 255], [255, 0, 0]])
    tifffile.imwrite(tmp_path / "a.tif", colors[mask], tile=(64, 512), compression="zstd")
    io.read_mask(tmp_path / "a.tif")  # imports take memory too
    tracemalloc.start()
    masks = io.MaskSet(tmp_path / "a.tif")
    retained, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert retained < mask.size / 20 and peak < mask.size
    assert_array_equal(masks[0], mask)


def test_unnamed_label_file_has_no_class_names(tmp_path):
    io.write_mask(tmp_path / "a.png", [[0, 1]], names=Legend.of([0, 1]))
    assert io.class_names(tmp_path / "a.png") is None


def test_mask_stack_uses_image_plane(tmp_path):
    stack = np.arange(4, dtype=np.uint8)[:, None, None] * np.ones((8, 8), np.uint8)
    for name in "a.tif", "a_mask.tif":
        tifffile.imwrite(tmp_path / name, stack, photometric="minisblack")
    assert (io.read_pairs(tmp_path, plane=2)[1][0] == 2).all()
    assert len(io.read_pairs(tmp_path, plane=2, paths=True)[1]) == 1


def test_one_bit_mask_aligns_with_0_and_255(tmp_path):
    Image.fromarray(np.eye(8, dtype=bool)).save(tmp_path / "a.png")
    assert Legend.of([0, 255]).joined(io.read_mask(tmp_path / "a.png").legend)[1] == {0: 0, 1: 255}
