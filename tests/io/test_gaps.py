"""Pixels that hold no data: marked gaps, vendors' data bars and a stitcher's fill."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image
from scipy.ndimage import gaussian_filter

from coalscope import Micrograph, io, measure
from coalscope.io.dataset import ImageDataset

GRAY = np.random.default_rng(0).integers(1, 255, (64, 96), dtype=np.uint8)
SCANNED = np.kron([[1, 1, 1], [1, 0, 1]], np.ones((32, 32))) > 0
ALPHA = SCANNED * np.uint8(255)


def assert_has_data(path, expected=SCANNED):
    image = io.read_image(path)
    assert_array_equal(image.has_data, expected)
    assert np.isfinite(image).all()
    with io.open_image(path) as raster:
        assert_array_equal(raster.micrograph()[20:50, 10:40].has_data, expected[20:50, 10:40])
        assert_array_equal(raster.micrograph().has_data[40:, 40:60], expected[40:, 40:60])


def test_czi_unscanned_area_has_no_data():
    assert_has_data(Path(__file__).parent / "czi/missing_tile.czi")
    with io.open_image(Path(__file__).parent / "czi/missing_tile.czi") as raster:
        assert not raster[40:, 40:60].any()


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("channels", [1, 3])
def test_transparent_pixels_have_no_data(tmp_path, name, channels):
    Image.fromarray(np.dstack([GRAY] * channels + [ALPHA])).save(tmp_path / name)
    assert_has_data(tmp_path / name)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("alpha", [0, 255])
def test_constant_alpha_is_ignored(tmp_path, name, alpha):
    Image.fromarray(np.dstack([GRAY, np.full_like(GRAY, alpha)])).save(tmp_path / name)
    assert type(io.read_image(tmp_path / name)) is np.ndarray


@pytest.mark.parametrize(("mode", "key"), [("L", 0), ("P", 0), ("RGB", (0, 0, 0))])
def test_transparent_color_key_has_no_data(tmp_path, mode, key):
    Image.fromarray(GRAY * SCANNED).convert(mode).save(tmp_path / "a.png", transparency=key)
    assert_has_data(tmp_path / "a.png")


def test_sparse_tiff_tiles_have_no_data(tmp_path):
    tiles = (GRAY[:32, :32] if is_scanned else None for is_scanned in SCANNED[::32, ::32].flat)
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=GRAY.shape, dtype="u1", tile=(32, 32))
    assert_has_data(tmp_path / "a.tif")


@pytest.mark.parametrize("key", [np.uint8(255), np.float32("nan"), np.float32(-3.4e38)])
def test_gdal_no_data_value_is_masked(tmp_path, key):
    tags = [(42113, "s", 0, str(key))]
    tifffile.imwrite(tmp_path / "a.tif", np.where(SCANNED, GRAY, key), extratags=tags)
    assert_has_data(tmp_path / "a.tif")


def test_fei_data_bar_is_cropped_from_image_and_mask(data, tmp_path):
    path = data / "formats/FEI-Helios-Ebeam-8bits.tif"
    assert_array_equal(io.read_image(path), tifffile.imread(path)[:442])
    Image.new("L", (512, 471)).save(tmp_path / "a.png")
    (tmp_path / "a.json").write_text(
        json.dumps({"shapes": [], "imageHeight": 471, "imageWidth": 512})
    )
    for name in ("a.png", "a.json"):
        assert io.read_pairs(path, tmp_path / name)[1][0].shape == (442, 512)


def test_zeiss_panel_holds_no_data(data):
    has_data = io.read_image(data / "formats/test_tiff_Zeiss_SEM_1k.tif").has_data
    assert has_data[:691].all() and not has_data[691:].any()


def test_olympus_preview_is_skipped(data):
    path = data / "formats/olympus_SIS.tif"
    assert_array_equal(io.read_image(path), tifffile.imread(path, key=1))


def test_mask_inherits_image_gaps(tmp_path):
    Image.fromarray(np.dstack([GRAY, ALPHA])).save(tmp_path / "img1.png")
    Image.fromarray(np.uint8(GRAY * SCANNED > 100)).save(tmp_path / "mask1.png")
    _, y = io.read_pairs(tmp_path)
    assert measure.porosity(y, 0)["percent"] == pytest.approx(100 * (GRAY[SCANNED] <= 100).mean())
    with io.open_image(tmp_path / "img1.png") as raster:
        assert_array_equal(raster.stored(slice(30, 40), slice(20, 50))[..., 1], ALPHA[30:40, 20:50])


def create_section(size=(240, 320)):
    """Return noisy RGB grains, of which the darkest are clipped to black."""
    rng = np.random.default_rng(0)
    grains = gaussian_filter(rng.normal(size=size), 6)
    levels = np.select([grains < -0.04, grains < 0.02], [-20, 90], 170)
    noisy = gaussian_filter(levels * 1.0, 1)[..., None] + rng.normal(0, 2, (*size, 3))
    return np.uint8(noisy.clip(0, 255))


@pytest.mark.parametrize("value", [0, 255, 128, (40, 0, 200)])
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_flat_fill_has_no_data(tmp_path, name, value):
    pixels = create_section()
    expected = np.ones(pixels.shape[:2], bool)
    expected[-17:] = expected[:, -40:] = expected[:90, -75:] = False
    pixels[~expected] = value
    Image.fromarray(pixels).save(tmp_path / name)
    assert (io.read_image(tmp_path / name).has_data != expected).mean() <= (value == 0) * 0.003
    assert_array_equal(ImageDataset([pixels])[0].has_data, io.read_image(tmp_path / name).has_data)
    assert ImageDataset([Micrograph(pixels)])[0].has_data is None


def test_flat_fill_survives_jpeg(tmp_path):
    pixels = np.pad(create_section(), [(21, 0), (35, 0), (0, 0)], constant_values=255)
    Image.fromarray(pixels).save(tmp_path / "a.jpg", quality=90)
    expected = np.pad(np.ones((240, 320), bool), [(21, 0), (35, 0)])
    assert (io.read_image(tmp_path / "a.jpg").has_data != expected).mean() < 0.003


def test_flat_or_saturated_phase_is_data():
    section = create_section()
    y, x = np.indices((240, 320))[..., None]
    images = [
        np.uint8((section * 3.0).clip(0, 255)),
        np.where(np.hypot(y, x) < 150, 0, section),
        np.where(x < 60 + 25 * np.sin(y / 30), 255, section),
        np.uint8((section / 8 + 800 - 8 * x).clip(0, 255)),
        np.uint8(200 * SCANNED.repeat(2, axis=0)),  # a drawing
        np.zeros((64, 64)),
    ]
    assert [image.has_data is None for image in ImageDataset(images)] == [True] * len(images)
