"""Files written by other programs, against another decoder or an equivalent file."""

import liffile
import nd2
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps

from coalscope import io


@pytest.fixture
def formats(data):
    return data / "formats"


@pytest.mark.parametrize(
    ("name", "mode", "tolerance"),
    [
        ("BigTIFFLong8Tiles.tif", "RGB", 0),
        ("Landscape_6.jpg", "RGB", 0),
        ("apc2016_obj3.jpg", "RGB", 0),
        ("basn0g01.png", "1", 0),
        ("basn0g16.png", "I;16", 0),
        ("basn3p08.png", "RGB", 0),
        ("basn6a08.png", "RGB", 0),
        ("boxes.tiff", "RGB", 0),
        ("cells.ome.tif", "RGB", 0),
        ("cells.tif", "RGB", 0),
        ("hopper.bmp", "RGB", 0),
        ("minisblack-1c-16b.tiff", "I;16", 0),
        ("miniswhite-1c-1b.tiff", "1", 0),
        ("pil_sample_cmyk.jpg", "RGB", 0),
        ("quad-tile.jpg.tiff", "RGB", 1),
        ("shapes_jpg.tif", "RGB", 1),
        ("shapes_lzw.tif", "RGB", 0),
        ("shapes_lzw_palette.tif", "RGB", 0),
        ("shapes_uncompressed.tif", "RGB", 0),
    ],
)
def test_read_image_matches_pillow(formats, name, mode, tolerance):
    with Image.open(formats / name) as image:
        upright = ImageOps.exif_transpose(image)
        expected = np.array(upright if mode == "I;16" else upright.convert(mode))
    image = io.read_image(formats / name)
    assert image.shape == expected.shape
    assert np.abs(image.astype(int) - expected).mean() <= tolerance


@pytest.mark.parametrize("name", ["basn2c16.png", "rgb-3c-16b.tiff"])
def test_16_bit_color_preserves_both_bytes(formats, name):
    image = io.read_image(formats / name)
    with Image.open(formats / name) as high:
        assert_array_equal(image >> 8, np.array(high))
    assert (image & 255).any()


def test_equivalent_files_read_equal(formats):
    plain = io.read_image(formats / "shapes_uncompressed.tif")
    assert np.abs(io.read_image(formats / "shapes_lzw_12bps.tif") / 4095 - plain / 255).max() < 0.01
    rotated, upright = (io.read_image(formats / f"Landscape_{n}.jpg") for n in (6, 1))
    assert np.abs(rotated.astype(int) - upright).mean() < 5


def test_sample_files_give_regions_and_pixel_sizes(formats):
    sizes = {
        "cells.ome.tif": 0.25,
        "cells.tif": 0.25,
        "RGB-8bit.czi": 13 / 12,
        "mosaic_test.czi": 13 / 12,
        "FEI-Helios-Ebeam-8bits.tif": 3.3724,
        "test_tiff_Zeiss_SEM_1k.tif": 2.615,
        "olympus_SIS.tif": 2.392792e-5,
        "Image_XY01_00001_CH1.tif": 7.54884,
        "cluster.nd2": 0.167809,
        "LeicaLASX_wavelength-sweep_example.lif": 0.104814,
    }
    for path in io.list_images(formats):
        plane = 0 if path.suffix in (".lif", ".nd2") else None
        with io.open_image(path, plane=plane) as raster:
            assert_array_equal(raster[9:30], io.read_image(path, plane=plane)[9:30])
        assert (io.pixel_size(path) or 0) == pytest.approx(sizes.get(path.name, 0), rel=1e-5)
    assert io.read_image(formats / "mosaic_test.czi").shape == (624, 1756)
    assert io.read_image(formats / "RGB-8bit.czi").shape == (624, 924, 3)
    assert io.read_image(formats / "minisblack-2c-8b-alpha.tiff").shape == (64, 64)


def test_lif_and_nd2_planes_match_whole_arrays(formats):
    path = formats / "LeicaLASX_wavelength-sweep_example.lif"
    expected = np.concatenate([liffile.imread(path, image=n).reshape(-1, 64, 64) for n in range(3)])
    for plane in (0, 21, 100, 254):
        assert_array_equal(io.read_image(path, plane=plane), expected[plane])
    expected = nd2.imread(formats / "cluster.nd2").reshape(-1, 31, 38)
    for plane in (0, 1, 59):
        assert_array_equal(io.read_image(formats / "cluster.nd2", plane=plane), expected[plane])
    assert io.read_image(formats / "cluster.nd2", plane=0).white == 4095


@pytest.mark.parametrize(
    ("name", "expected"),
    [("cluster.nd2", (-4155.5, -26057.0)), ("Image_XY01_00001_CH1.tif", (64465.9, 67406.0))],
)
def test_stage_position_is_read(formats, name, expected):
    with io.open_image(formats / name, plane=0) as raster:
        assert raster.get_stage_position() == pytest.approx(expected, abs=0.1)


def test_vsi_preview_is_rejected(formats):
    with pytest.raises(ValueError, match="Export it as TIFF from cellSens"):
        io.read_image(formats / "vsi-ets-test-jpg2k.vsi")


def test_labelme_matches_its_own_export(formats):
    actual = io.read_mask(formats / "apc2016_obj3.json")
    assert (actual != io.read_mask(formats / "apc2016_obj3_label.png")).mean() < 1e-4
    assert io.class_names(formats / "apc2016_obj3.json")[4] == "shelf"


def test_every_labelme_shape_has_its_area(formats):
    counts = np.bincount(io.read_mask(formats / "primitives.json").ravel())
    areas = dict(zip(io.class_names(formats / "primitives.json").values(), counts, strict=True))
    assert areas["rectangle"] == 101 * 101 + 152 * 103
    assert areas["circle"] == pytest.approx(np.pi * (30**2 + 41**2), rel=0.02)
    assert areas["line"] == pytest.approx(10 * np.hypot(28, 46), rel=0.1)
    assert min(areas.values()) > 0


def test_qupath_export_is_read(formats):
    path = formats / "TD_01_verysmall_mIF.geojson"
    assert io.class_names(path) == {0: "background", 1: "class_1", 2: "class_2"}
    assert set(np.unique(io.read_mask(path, shape=(1500, 1500)))) == {0, 1, 2}


@pytest.mark.parametrize(
    "name", ["superalloy/test", "uhcs/test", "lumenstone/test", "coal/labelled"]
)
def test_real_masks_are_unchanged(data, name):
    _, paths = io.read_pairs(data / name / "images", data / name / "masks", paths=True)
    for path, mask in zip(paths, io.read_masks(paths), strict=True):
        with Image.open(path) as stored:
            assert_array_equal(mask, np.array(stored))


def test_micrograph_is_rejected_as_mask(data):
    with pytest.raises(ValueError, match="photograph"):
        io.read_mask(io.list_images(data / "uhcs/test/images")[0])
