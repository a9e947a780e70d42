import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from coalscope.data import Legend, Micrograph, tag_array
from coalscope.data.tagged import map_labels, remap_labels

MODEL = Legend({0: "#000000", 1: "vitrinite", 2: "liptinite"}).renamed({"#000000": "resin"})


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({1: "liptinite", 2: "vitrinite"}, {1: 2, 2: 1}),
        ({7: "#000000"}, {7: 0}),
        ({1: "1", 2: "2", 5: "5"}, {1: 1, 2: 2, 5: 5}),
        ({0: "pyrite", 1: "vitrinite"}, {0: 3, 1: 1}),
    ],
)
def test_joined_matches_by_name_then_value(names, expected):
    joined, mapping = MODEL.joined(Legend(names))
    assert mapping == expected
    assert joined.names.items() >= MODEL.names.items()
    mask = remap_labels(np.array([list(names)]), mapping, joined)
    assert mask.tolist() == [list(expected.values())] and mask.legend == joined


def test_palette_depends_only_on_label():
    palette = Legend.of([0, 1, 85, 128, 170, 255]).palette
    assert len(set(palette.values())) == 6
    assert Legend.of([85, 255]).palette.items() <= palette.items()
    assert Legend.of([99]).palette.items() <= Legend.of([0, 11, 99]).palette.items()
    assert len(set(Legend.of(range(255)).palette.values())) == 255


def test_with_spare_adds_unlabelled_value():
    legend, label = MODEL.with_spare("no data")
    assert (label, legend.classes, legend.having("unlabelled")) == (255, [0, 1, 2], [255])
    assert legend.with_spare("no data")[1] == 255


@pytest.mark.parametrize(
    "transform", [np.ndarray.view, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), np.rot90]
)
def test_tagged_copy_keeps_legend(transform):
    assert transform(tag_array(np.eye(3, dtype=int), legend=MODEL)).legend == MODEL


def test_arithmetic_gives_plain_arrays():
    mask = tag_array(np.eye(3, dtype=int), legend=MODEL)
    assert type(mask + 1) is type(mask == 1) is np.ndarray and type(mask.sum()) is np.int64


def test_tagged_crop_slices_has_data():
    has_data = np.arange(24).reshape(4, 6) % 5 > 0
    image = tag_array(np.zeros((4, 6, 3)), pixel_size=2.0, has_data=has_data)
    crop = Micrograph.of(image[1:, ::-1].copy())
    assert crop.pixel_size == 2
    assert_array_equal(crop[:2].has_data, has_data[1:3, ::-1])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({1: "1", 2: "vitrinite"}, {2: 1, 1: 3}),
        ({1: "Liptinite", 2: "VITRINITE"}, {1: 2, 2: 1}),
        ({4: "Resin", 5: "resin"}, {5: 0, 4: 4}),
    ],
)
def test_joined_mapping_is_injective(names, expected):
    assert MODEL.joined(Legend(names))[1] == expected


def test_joined_renumbers_conflicting_unlabelled_value():
    strokes = Legend({0: "unlabelled", 1: "wall"}, roles={0: "unlabelled"})
    joined, expected = Legend.of([0, 1]).joined(strokes)
    assert expected == {0: 255, 1: 1} and joined.classes == [0, 1]


def test_joined_matches_renamed_color():
    assert Legend({0: "#000000"}).joined(MODEL)[0] == MODEL
    other = Legend({0: "#000000"}).renamed({"#000000": "pore"})
    assert MODEL.joined(other)[1] == {0: 3}
    assert Legend.of([0, 255]).renamed({"#ffffff": "pore"}).names == {0: "0", 255: "pore"}


@pytest.mark.parametrize(
    "transform",
    [copy.copy, lambda x: x[..., 1], lambda x: x[:, :, [2, 1, 0]], lambda x: x.astype(float)],
)
def test_tagged_channel_and_cast_keep_metadata(transform):
    has_data = np.arange(24).reshape(4, 6) % 5 > 0
    image = transform(tag_array(np.zeros((4, 6, 3), np.uint8), pixel_size=2.0, has_data=has_data))
    assert image.pixel_size == 2
    assert_array_equal(image.has_data, has_data)
    assert image[0].has_data is image[::2].pixel_size is None


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("vitrinite", ["telocollinite", "Vitrinite: Fused", "vitrinite A", "Huminite", "镜质组"]),
        ("liptinite", ["resinite", "Exinite", "sporinite (mega)"]),
        ("inertinite", ["semi-fusinite", "Semifusinite", "inertinite_2"]),
        ("mineral", ["dolomite", "Mineral\N{NO-BREAK SPACE}matter", "clay_minerals", "sulphides"]),
        ("pore", ["Pores", "void"]),
        ("excluded", ["resin", "Epoxy Resin", "mounting_medium", "RESIN ", "scalebar"]),
        ("other", ["semivitrinite", "semi vitrinite", "pore wall", "binder", "mineral-free", "3"]),
    ],
)
def test_role_is_inferred_from_name(role, names):
    assert set(Legend(dict(enumerate(names))).get_roles().values()) == {role}


def test_role_follows_renaming_groups_and_overrides():
    legend = Legend.of([0, 1, 2], {1: "smooth"}, {"gels": ["smooth"], "vitrinite": ["gels"]})
    legend = legend.renamed({0: "resin", 2: "pore"})
    assert (legend.counted, legend.having("vitrinite")) == ([1, 2], [1])
    assert legend.with_roles({"resin": "Other", 1: "mineral"}).get_roles() == {
        "resin": "other",
        "smooth": "mineral",
        "pore": "pore",
    }
    without_pores = legend.marked("pore", "excluded")
    assert (without_pores.counted, without_pores.having("pore")) == ([1], [2])
    with pytest.raises(ValueError, match="role of 'resin' must be one of vitrinite"):
        legend.with_roles({"resin": "glue"})


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int16, np.int64, np.float32])
def test_map_labels_swaps_widens_and_fills(dtype):
    array = np.array([[0, 1, 2, 200]], dtype)
    assert map_labels(array, {0: 1, 1: 0, 2: 300, -5: 7}).tolist() == [[1, 0, 300, 200]]
    assert map_labels(array, {200: 3}, default=-1).tolist() == [[-1, -1, -1, 3]]
    assert map_labels(array, {}, default=9, dtype=np.int32).dtype == np.int32
