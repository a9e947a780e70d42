import re
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps

from coalscope import io
from coalscope.io.listing import find_unreadable_images, get_natural_sort_key

RGB = np.random.default_rng(0).integers(0, 256, (75, 90, 3), dtype=np.uint8)
RGB_12_BIT = RGB.astype(np.uint16) * 16 + 15
CZI_DIRECTORY = Path(__file__).parent / "czi"
GRAY = RGB[..., 0]
PLANAR = {"photometric": "rgb", "planarconfig": "separate"}


def write_png_header(path, side):
    png = bytearray(imagecodecs.png_encode(GRAY.copy()))
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    path.write_bytes(png)


def assert_reads_as(path, expected, **options):
    image = io.read_image(path, **options)
    assert image.dtype == expected.dtype
    assert_array_equal(image, expected)
    with io.open_image(path, **options) as raster:
        assert (raster.shape, raster.dtype) == (expected.shape, expected.dtype)
        assert_array_equal(raster[20:70, 40:89], expected[20:70, 40:89])
        for rows in (slice(3, 40), slice(33, 34), slice(30, 999), slice(0, 17), slice(5, 5)):
            assert_array_equal(raster[rows], expected[rows])


@pytest.mark.parametrize("compression", [None, "lzw"])
@pytest.mark.parametrize(
    "layout", [{}, {"rowsperstrip": 7}, {"tile": (32, 48)}, {"tile": (16, 96)}]
)
@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (RGB, {}, RGB),
        (RGB_12_BIT, {"bigtiff": True, "byteorder": ">"}, RGB_12_BIT),
        (np.moveaxis(RGB_12_BIT, 2, 0), PLANAR, RGB_12_BIT),
        (
            np.moveaxis(RGB, 2, 0),
            {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}},
            RGB,
        ),
        (np.dstack([RGB, GRAY]), {"photometric": "rgb", "extrasamples": ["unassalpha"]}, RGB),
        (RGB[..., :2], {"photometric": "minisblack", "extrasamples": ["unassalpha"]}, GRAY),
        (255 - GRAY, {"photometric": "miniswhite"}, GRAY),
        (np.dstack([255 - RGB, 0 * GRAY]), {"photometric": "separated"}, RGB),
        (GRAY.astype(np.float32) / 7, {}, GRAY.astype(np.float32) / 7),
    ],
)
def test_tiff_layouts_read_whole_and_by_rows(
    tmp_path, stored, options, expected, layout, compression
):
    tifffile.imwrite(tmp_path / "a.tif", stored, compression=compression, **options, **layout)
    assert_reads_as(tmp_path / "a.tif", expected)


def test_palette_gives_image_colors_and_mask_indices(tmp_path):
    indices, palette = GRAY % 3, np.array([[0, 0, 0], [200, 10, 10], [10, 10, 200]], np.uint8)
    image = Image.fromarray(indices)
    image.putpalette(palette.tobytes())
    for name in ("a.png", "a.tif", "a.bmp"):
        image.save(tmp_path / name)
        assert_reads_as(tmp_path / name, palette[indices])
        assert_array_equal(io.read_mask(tmp_path / name), indices)


@pytest.mark.parametrize("image", [np.array([[256, 4095]] * 50, np.uint16), RGB_12_BIT])
def test_png_preserves_16_bits(tmp_path, image):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(image))
    assert_reads_as(tmp_path / "a.png", image)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_as_pillow_does(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RGB).save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as image:
        assert_reads_as(tmp_path / "a.jpg", np.array(ImageOps.exif_transpose(image)))


def test_format_is_detected_from_content(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.jpg", "PNG")
    assert_reads_as(tmp_path / "a.jpg", RGB)


@pytest.mark.parametrize("thumbnail_first", [False, True])
def test_tiff_thumbnail_is_skipped(tmp_path, thumbnail_first):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for page in [RGB, RGB[:20, :31]][:: -1 if thumbnail_first else 1]:
            tiff.write(page, metadata=None)
    assert_reads_as(tmp_path / "a.tif", RGB)


@pytest.mark.parametrize(
    "options",
    [{}, {"imagej": True}, {"imagej": True, "truncate": True}, {"ome": True}, {"metadata": None}],
)
def test_stack_requires_plane(tmp_path, options):
    stack = np.stack([GRAY + index for index in range(5)])
    tifffile.imwrite(tmp_path / "stack.tif", stack, **options)
    with pytest.raises(ValueError, match=r"stack\.tif holds 5 .*plane=0 to plane=4.*--plane"):
        io.read_image(tmp_path / "stack.tif")
    assert_reads_as(tmp_path / "stack.tif", stack[3], plane=3)


def test_multiple_series_require_plane(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        tiff.write(RGB, metadata={"PhysicalSizeX": 1.0})
        tiff.write(RGB[:60], metadata={"PhysicalSizeX": 2.0})
    with pytest.raises(ValueError, match="holds 2"):
        io.read_image(tmp_path / "a.ome.tif")
    assert_reads_as(tmp_path / "a.ome.tif", RGB[:60], plane=1)
    assert io.pixel_size(tmp_path / "a.ome.tif", plane=1) == 2.0


def test_czi_mosaic_is_assembled_in_rgb_order():
    assert_reads_as(CZI_DIRECTORY / "rgb_mosaic.czi", RGB)
    assert io.pixel_size(CZI_DIRECTORY / "rgb_mosaic.czi") == pytest.approx(0.5)


def test_czi_planes_are_ordered_by_scene_then_axes():
    with pytest.raises(ValueError, match="holds 12"):
        io.read_image(CZI_DIRECTORY / "scenes.czi")
    planes = [io.read_image(CZI_DIRECTORY / "scenes.czi", plane=index) for index in range(12)]
    expected = [1000 + 100 * scene + 10 * z + channel for scene, channel, z in np.ndindex(2, 2, 3)]
    assert [np.unique(plane).item() for plane in planes] == expected
    assert (planes[0].shape, planes[-1].shape) == ((20, 30), (21, 30))


def test_webp_is_read(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.webp", lossless=True)
    assert_reads_as(*io.list_images(tmp_path), RGB)


def test_unreadable_images_are_named_with_remedy(tmp_path):
    for name, file_format in {
        "a.png": "PNG",
        "b.GIF": "GIF",
        "c.vsi": "TIFF",
        "d.001": "TIFF",
    }.items():
        Image.fromarray(RGB).save(tmp_path / name, file_format)
    (tmp_path / "notes.txt").write_text("BMP files follow tomorrow")
    failures = {path.name: str(error) for path, error in find_unreadable_images(tmp_path)}
    assert list(failures) == ["b.GIF", "c.vsi", "d.001"]
    assert "Export it as TIFF" in failures["c.vsi"] and "Rename" in failures["d.001"]
    with pytest.raises(ValueError, match=r"c\.vsi.*Export it"):
        io.read_image(tmp_path / "c.vsi")


def test_natural_sort_orders_numbers_by_value():
    assert sorted(["K10", "k2", "K1b", "10", "9"], key=get_natural_sort_key) == [
        "9",
        "10",
        "K1b",
        "k2",
        "K10",
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, None),
        *[({"resolution": (dpi, dpi)}, None) for dpi in (72, 96, 300, 600)],
        ({"resolution": (50800, 50800)}, 0.5),
        ({"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}, 0.5),
        ({"resolution": (2e4, 2e4), "resolutionunit": "NONE"}, None),
        ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": "um"}}, 0.25),
        ({"imagej": True, "resolution": (0.01, 0.01), "metadata": {"unit": "nm"}}, 0.1),
        ({"imagej": True, "resolution": (1e4, 1e4), "metadata": {"unit": "cm"}}, 1.0),
        ({"imagej": True, "resolution": (150, 150), "metadata": {"unit": "inch"}}, None),
        ({"imagej": True, "metadata": {"unit": "pixel"}}, None),
        ({"ome": True, "metadata": {"PhysicalSizeX": 40.0, "PhysicalSizeY": 40.0}}, 40.0),
        ({"ome": True, "metadata": {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm"}}, 0.25),
        *[
            ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": unit}}, 0.25)
            for unit in ("micrometre", "microns", r"\u03BCm", r"\u00B5m")
        ],
        (
            {"imagej": True, "resolution": (4, 0.004), "metadata": {"unit": "um", "yunit": "nm"}},
            0.25,
        ),
        (
            {
                "ome": True,
                "metadata": {
                    "PhysicalSizeX": 0.25,
                    "PhysicalSizeY": 250,
                    "PhysicalSizeYUnit": "nm",
                },
            },
            0.25,
        ),
    ],
)
def test_pixel_size_is_read_from_tiff_tags(tmp_path, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", GRAY, **options)
    assert io.pixel_size(tmp_path / "a.tif") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"resolution": (5e4, 4e4)}, "not square"),
        ({"ome": True, "metadata": {"PhysicalSizeX": 352.7778}}, "72 dpi"),
        ({"ome": True, "metadata": {"PhysicalSizeX": 42.333}}, "600 dpi"),
        (
            {
                "ome": True,
                "metadata": {"PhysicalSizeX": 2, "PhysicalSizeY": 2, "PhysicalSizeYUnit": "nm"},
            },
            "not square",
        ),
        (
            {"imagej": True, "resolution": (4, 4), "metadata": {"unit": "um", "yunit": "nm"}},
            "not square",
        ),
        ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": "div"}}, "'div'"),
    ],
)
def test_unusable_pixel_size_gives_none_and_warns(tmp_path, options, reason):
    tifffile.imwrite(tmp_path / "a.tif", GRAY, **options)
    with pytest.warns(UserWarning, match=reason):
        assert io.pixel_size(tmp_path / "a.tif") is None


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_large_file_opens_without_changing_pillow_limit(tmp_path, suffix):
    limit, path = Image.MAX_IMAGE_PIXELS, tmp_path / f"large{suffix}"
    options = {"compression": "packbits"} if suffix == ".tif" else {"compress_level": 1}
    Image.new("1", (13400, 13400), 1).save(path, **options)
    image = io.read_image(path)
    assert image.shape == (13400, 13400)
    assert image.all()
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("fraction", [0, 0.001, 0.6])
@pytest.mark.parametrize("name", ["cut.png", "cut.jpg", "cut.bmp", "cut.tif", "lzw.tif"])
def test_truncated_file_error_names_file(tmp_path, name, fraction):
    path = tmp_path / name
    Image.fromarray(RGB).save(path, **({"compression": "tiff_lzw"} if "lzw" in name else {}))
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"{name}.*(truncated|empty)"):
        io.read_image(path)


@pytest.mark.parametrize("side", [200_000, 2_000_000])
def test_oversized_header_is_rejected(tmp_path, side):
    write_png_header(tmp_path / "a.png", side)
    tifffile.imwrite(tmp_path / "a.tif", GRAY, compression="zlib", metadata=None)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            tiff.pages.first.tags[tag].overwrite(side, dtype=4)
    for name in ("a.png", "a.tif"):
        with pytest.raises(ValueError, match=f"{name}.*the limit is"):
            io.read_image(tmp_path / name)


def test_importing_loads_no_decoder():
    code = "import sys; from coalscope.io import read_image; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"PIL", "tifffile", "imagecodecs", "jax", "scipy"} & set(loaded.stdout.split())


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("layout", [{}, {"tile": (32, 48), "compression": "zlib"}])
def test_tiff_orientation_matches_pillow(tmp_path, orientation, layout):
    tifffile.imwrite(tmp_path / "a.tif", RGB, extratags=[(274, "H", 1, orientation)], **layout)
    image = Image.fromarray(RGB)
    image.getexif()[274] = orientation
    assert_reads_as(tmp_path / "a.tif", np.array(ImageOps.exif_transpose(image)))


def test_gray_16_bit_palette_preserves_values(tmp_path):
    table = np.tile(np.arange(2**16, dtype=np.uint16), (3, 1))
    tifffile.imwrite(tmp_path / "a.tif", RGB_12_BIT[..., 0], photometric="palette", colormap=table)
    assert_reads_as(tmp_path / "a.tif", RGB_12_BIT[..., 0])


@pytest.mark.parametrize(
    ("options", "white"),
    [
        ({}, None),
        ({"ome": True, "metadata": {"SignificantBits": 12}}, 4095),
        ({"extratags": [(281, "H", 1, 4095)]}, 4095),
        ({"extratags": [(281, "H", 1, 3907)]}, None),
    ],
)
def test_white_level_requires_stated_bit_depth(tmp_path, options, white):
    tifffile.imwrite(tmp_path / "a.tif", RGB_12_BIT[..., 0], **options)
    assert getattr(io.read_image(tmp_path / "a.tif"), "white", None) == white


@pytest.mark.parametrize("mode", ["RGBA", "P", "1"])
def test_shape_and_dtype_need_only_header(tmp_path, mode):
    Image.fromarray(RGB).convert(mode).save(path := tmp_path / "a.png")
    expected = io.read_image(path)
    path.write_bytes(path.read_bytes()[:-200])
    with io.open_image(path) as raster:
        assert (raster.micrograph().shape, raster.dtype) == (expected.shape, expected.dtype)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
@pytest.mark.parametrize("side", [50_000, 38_000])
def test_image_past_memory_cap_names_file_size_and_limit(tmp_path, side):
    write_png_header(tmp_path / "a.png", side)
    code = (
        "import resource, sys; from coalscope import io; io.read_image;"
        "resource.setrlimit(resource.RLIMIT_AS, (3 * 2**29, -1)); io.read_image(sys.argv[1])"
    )
    command = [sys.executable, "-c", code, tmp_path / "a.png"]
    error = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert re.search(rf"a\.png needs .* {side} x {side} pixels, but the limit is 1\.5 GiB", error)
