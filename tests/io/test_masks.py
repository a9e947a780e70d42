import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from coalscope import io

COLORS = np.array([[0, 0, 0], [0, 160, 40], [220, 30, 30]], np.uint8)


def create_disks(scale=1):
    """Class 2 as a large disc and class 1 as a small one, on class 0."""
    y, x = (np.indices((96 * scale, 128 * scale)) + 0.5) / scale
    return np.uint8(2 * (np.hypot(y - 48, x - 45) < 34) + (np.hypot(y - 30, x - 106) < 15))


LABELS = create_disks()


@pytest.fixture
def save_image(tmp_path):
    def save_image(array, name="mask.png", palette=None, **options):
        image = Image.fromarray(array)
        if palette is not None:
            image.putpalette(palette.tobytes())
        image.save(tmp_path / name, **options)
        return tmp_path / name

    return save_image


@pytest.mark.parametrize("values", [(0, 1, 2), (0, 85, 255), (7, 3, 1)])
@pytest.mark.parametrize("form", ["L", "RGB", "RGBA", "LA"])
def test_gray_values_are_labels_in_every_mode(save_image, values, form):
    mask = np.uint8(values)[LABELS]
    path = save_image(np.array(Image.fromarray(mask).convert(form)))
    assert_array_equal(io.read_mask(path), mask)
    assert io.class_names(path) is None


@pytest.mark.parametrize(
    "mask", [LABELS > 0, LABELS * np.uint16(1000), LABELS - np.int32(1), np.float32(LABELS)]
)
def test_tiff_mask_accepts_any_dtype(tmp_path, mask):
    tifffile.imwrite(tmp_path / "a.tif", mask)
    assert_array_equal(io.read_mask(tmp_path / "a.tif"), mask)
    assert io.read_mask(tmp_path / "a.tif").dtype.kind in "iu"


def test_fractional_mask_is_rejected(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.float32(LABELS / 4))
    with pytest.raises(ValueError, match="whole numbers"):
        io.read_mask(tmp_path / "a.tif")


def test_color_table_is_shared_across_files(save_image):
    masks = [LABELS, LABELS & 2, LABELS * 0]
    paths = [save_image(COLORS[mask], f"{index}.png") for index, mask in enumerate(masks)]
    assert_array_equal(io.read_masks(paths), masks)
    names = io.class_names(paths)
    assert names == {0: "#000000", 1: "#00a028", 2: "#dc1e1e"}
    assert_array_equal(io.read_mask(paths[1], names=names), masks[1])
    with pytest.raises(ValueError, match=r"0\.png has the class '#00a028'"):
        io.read_mask(paths[0], names=io.class_names(paths[1]))


def test_trimmed_palettes_are_matched_by_color(save_image):
    paths = [save_image(LABELS, "a.png", COLORS), save_image(LABELS // 2, "b.png", COLORS[[0, 2]])]
    assert_array_equal(io.read_masks(paths), [LABELS, LABELS & 2])


def test_one_bit_file_joins_set_of_0_and_255(save_image):
    mask = np.uint8(255) * (LABELS > 0)
    assert_array_equal(
        io.read_masks([save_image(mask, "a.png"), save_image(mask > 0, "b.png")]), [mask, mask]
    )
    assert_array_equal(io.read_mask(save_image(mask > 0)), LABELS > 0)


@pytest.mark.parametrize("hidden", [0, 255])
@pytest.mark.parametrize("paint", [(0, 0, 0), (255, 0, 0)])
def test_transparent_pixels_are_background(save_image, paint, hidden):
    layer = np.uint8([[hidden, hidden, hidden, 0], [*paint, 128]])[LABELS // 2]
    assert_array_equal(io.read_mask(save_image(layer)), LABELS // 2)


@pytest.mark.parametrize("quality", [40, 75, 95])
@pytest.mark.parametrize("name", ["a.jpg", "once_jpeg.png"])
def test_binary_jpeg_mask_is_recovered(save_image, quality, name):
    disk = np.uint8(255) * (LABELS == 2)
    path = save_image(disk, "a.jpg", quality=quality)
    if name.endswith("png"):
        path = save_image(io.read_image(path), name)
    assert_array_equal(io.read_mask(path), disk)


@pytest.mark.parametrize(
    "mask", [LABELS, LABELS * 127, COLORS[LABELS], np.uint8([0, 20, 255])[LABELS]]
)
def test_multiclass_jpeg_mask_is_rejected(save_image, mask):
    with pytest.raises(ValueError, match="JPEG"):
        io.read_mask(save_image(mask, "a.jpg"))


@pytest.mark.parametrize("smoothing", [Image.Resampling.BOX, Image.Resampling.LANCZOS])
@pytest.mark.parametrize("colors", [COLORS, np.uint8([0, 128, 255])])
def test_antialiased_edges_join_adjacent_classes(save_image, colors, smoothing):
    smooth = Image.fromarray(colors[create_disks(8)]).resize((128, 96), smoothing)
    values, labels = np.unique(io.read_mask(save_image(np.array(smooth))), return_inverse=True)
    assert len(values) == 3
    assert (labels != LABELS).mean() < 0.002
    assert not (labels[:, :85] == 1).any()  # no rim of the middle grey round the white disc


def test_thin_strokes_are_not_antialiasing(save_image):
    mask = np.uint8(255) * (LABELS == 2)
    for index in range(1, 6):
        mask[60 + 4 * index, 90:120] = 40 * index
    assert_array_equal(io.read_mask(save_image(mask)), mask)


def test_read_mask_preserves_instance_labels(save_image):
    grains = np.kron(np.arange(300, dtype=np.uint16).reshape(15, 20), np.ones((20, 20), np.uint16))
    assert_array_equal(io.read_mask(save_image(grains)), grains)


@pytest.mark.parametrize("name", ["a.png", "a.ome.tif", "a.TIF"])
@pytest.mark.parametrize("mask", [LABELS, LABELS > 0, LABELS * np.int64(300)])
def test_write_mask_round_trips_record(tmp_path, name, mask):
    path, names = tmp_path / name, {0: '<wall> & "µ"', 1: "孔"}
    io.write_mask(path, mask, pixel_size=33.3, names=names, provenance="model 1")
    assert_array_equal(io.read_mask(path), mask)
    assert (io.pixel_size(path), io.class_names(path), io.provenance(path)) == (
        33.3,
        names,
        "model 1",
    )
    with pytest.raises(FileExistsError, match="overwrite=True"):
        io.write_mask(path, mask)
    io.write_mask(path, mask, overwrite=True)
    assert (io.pixel_size(path), io.class_names(path), io.provenance(path)) == (None, None, None)


def test_label_tiff_is_standard_pyramid(tmp_path):
    mask = np.random.default_rng(0).integers(0, 3, (515, 2051), dtype=np.uint8)
    io.write_mask(tmp_path / "a.tif", mask, pixel_size=0.5)
    with tifffile.TiffFile(tmp_path / "a.tif") as tiff:
        assert tiff.is_ome and tiff.pages.first.is_tiled and tiff.pages.first.compression != 1
        assert 'PhysicalSizeX="0.5"' in tiff.ome_metadata
        for level, step in zip(tiff.series[0].levels, (1, 2, 4), strict=True):
            assert_array_equal(level.asarray(), mask[::step, ::step])


@pytest.mark.parametrize(
    ("name", "mask", "options", "message"),
    [
        ("a.jpg", LABELS, {}, "must end in"),
        ("a.png", LABELS / 2, {}, "integers"),
        ("a.png", LABELS - np.int32(1), {}, r"Write a \.tif"),
        ("a.tif", LABELS, {"pixel_size": -1}, "positive"),
    ],
)
def test_rejected_mask_writes_no_file(tmp_path, name, mask, options, message):
    with pytest.raises(ValueError, match=message):
        io.write_mask(tmp_path / name, mask, **options)
    assert not list(tmp_path.iterdir())
