"""Tiles cut from one image are stitched back into it."""

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage import data as sample_images

from coalscope import CoalscopeError, io
from coalscope._utils.hashing import hash_file
from coalscope.io.tile_positions import get_stitched_tile_ids, read_tile_configuration
from coalscope.mosaic.stitching import stitch_tiles

SECTION = np.maximum(sample_images.gravel(), 1)
TILE_SIZE = (130, 170)
GRID = np.array([(112 * row, 150 * column) for row in range(4) for column in range(3)])
CORNERS = GRID + np.random.default_rng(0).integers(0, 5, GRID.shape)
CORNERS -= CORNERS.min(axis=0)
SNAKE_ORDER = [0, 1, 2, 5, 4, 3, 6, 7, 8, 11, 10, 9]


def crop_tiles(section=SECTION, corners=CORNERS, size=TILE_SIZE):
    return [section[y : y + size[0], x : x + size[1]].copy() for y, x in corners]


@pytest.fixture
def stitch(tmp_path):
    def stitch_arrays(tiles, metadata=None, **options):
        for index, tile in enumerate(tiles):
            fields = metadata[index] if metadata else {}
            tifffile.imwrite(tmp_path / f"tile_{index + 1}.tif", tile, ome=True, metadata=fields)
        return stitch_tiles(tmp_path, tmp_path / "mosaic.ome.tif", **options)

    return stitch_arrays


def get_position_errors(result, expected):
    differences = np.array(list(result.positions.values())) - expected
    return np.abs(differences - np.median(differences, axis=0)).max(axis=1)


@pytest.mark.parametrize(
    "section",
    [
        SECTION,
        np.dstack([SECTION, SECTION, 255 - SECTION]) * np.uint16(16),
        SECTION / np.float32(255),
    ],
)
def test_stitch_restores_section_and_marks_gaps(stitch, tmp_path, section):
    order = np.random.default_rng(0).permutation(len(CORNERS))
    result = stitch(crop_tiles(section, CORNERS[order]), pixel_size=0.5)
    assert_array_equal(list(result.positions.values()), CORNERS[order])
    mosaic = io.read_image(tmp_path / "mosaic.ome.tif")
    is_covered = np.zeros(mosaic.shape[:2], bool)
    for y, x in CORNERS:
        is_covered[y : y + TILE_SIZE[0], x : x + TILE_SIZE[1]] = True
    assert_array_equal(mosaic.has_data, is_covered)
    assert_array_equal(mosaic[is_covered], section[np.nonzero(is_covered)])
    assert (mosaic.pixel_size, mosaic.dtype, result.failed) == (0.5, section.dtype, [])


def test_stitch_writes_pyramid_and_keeps_black_as_data(stitch, tmp_path):
    section = np.uint8(
        128
        + 400
        * gaussian_filter(np.random.default_rng(0).normal(size=(100, 1100)), 2).clip(-0.3, 0.3)
    )
    section[30:60, 500:620] = 0
    stitch(crop_tiles(section, [(0, 0), (0, 500)], (100, 600)))
    assert type(io.read_image(tmp_path / "mosaic.ome.tif")) is np.ndarray
    with tifffile.TiffFile(tmp_path / "mosaic.ome.tif") as tiff:
        full, half = (level.asarray() for level in tiff.series[0].levels)
    assert_array_equal(full, np.maximum(section, 1))
    assert np.abs(half - full.reshape(50, 2, 550, 2).mean(axis=(1, 3))).max() <= 0.5


def test_stitch_skips_earlier_mosaic_and_records_tiles(stitch, tmp_path):
    first = stitch(crop_tiles()[:2])
    assert get_stitched_tile_ids(tmp_path / "mosaic.ome.tif") == set(map(hash_file, first.done))
    with pytest.raises(FileExistsError):
        stitch([])
    assert stitch([], overwrite=True) == first
    with pytest.raises(CoalscopeError, match="one of the tiles"):
        stitch_tiles(tmp_path, first.done[0], overwrite=True)


@pytest.mark.parametrize("order", [list(range(12)), SNAKE_ORDER])
@pytest.mark.parametrize("blank", [0, 4, 11])
def test_stitch_positions_featureless_tile_by_neighbors(stitch, order, blank):
    tiles = crop_tiles(corners=CORNERS[order])
    tiles[blank] = np.uint8(np.random.default_rng(0).normal(90, 2, TILE_SIZE))
    result = stitch(tiles)
    errors = get_position_errors(result, CORNERS[order])
    assert errors[blank] <= 4 and not np.delete(errors, blank).any()
    assert [path.name for path in result.estimated] == [f"tile_{blank + 1}.tif"]
    assert f"tile_{blank + 1}.tif" in result.notes[0]


@pytest.mark.parametrize("index", [4, 12])
def test_stitch_names_foreign_tile(stitch, index):
    tiles = crop_tiles()
    tiles[index : index + 1] = [sample_images.grass()[:130, :170]]
    result = stitch(tiles)
    (problem,) = result.problems
    assert f"tile_{index + 1}.tif cannot be placed" in problem
    assert not get_position_errors(result, np.delete(CORNERS, [index][: index < 12], 0)).any()


def test_stitch_names_damaged_and_incompatible_tiles(stitch, tmp_path):
    Image.fromarray(SECTION).save(path := tmp_path / "x.png")
    path.write_bytes(path.read_bytes()[:-999])
    Image.fromarray(SECTION).convert("RGB").save(tmp_path / "y.png")
    rgb, damaged = stitch(crop_tiles()[:3]).problems
    assert "y.png is RGB" in rgb and "x.png cannot be read" in damaged


def test_stitch_rejects_unrelated_fields(stitch, tmp_path):
    with pytest.raises(CoalscopeError, match="No two tiles"):
        stitch(crop_tiles(corners=[(0, 0), (0, 300), (300, 0), (300, 300)]))
    assert not (tmp_path / "mosaic.ome.tif").exists()


@pytest.mark.parametrize("axes", [np.eye(2), -np.eye(2), [[0, 1], [-1, 0]]])
def test_stitch_uses_stage_positions_along_any_axes(stitch, axes):
    order = np.random.default_rng(1).permutation(len(CORNERS))
    tiles = crop_tiles(corners=CORNERS[order])
    tiles[2][:] = 90
    metadata = [
        {"PhysicalSizeX": 0.5, "Plane": {"PositionY": [y], "PositionX": [x]}}
        for y, x in (9000 + 0.5 * GRID[order] @ axes).tolist()
    ]
    errors = get_position_errors(stitch(tiles, metadata), CORNERS[order])
    assert errors[2] <= 4 and not np.delete(errors, 2).any()


def test_stitch_reads_tiles_from_one_file(tmp_path):
    with tifffile.TiffWriter(tmp_path / "scan.ome.tif") as tiff:
        for tile, (y, x) in zip(crop_tiles(), GRID.tolist(), strict=True):
            planes = {"PositionY": [y, y], "PositionX": [x, x]}
            tiff.write(np.stack([0 * tile, tile]), metadata={"axes": "ZYX", "Plane": planes})
    with pytest.raises(CoalscopeError, match=r"2 image.*--plane"):
        stitch_tiles(tmp_path / "scan.ome.tif", tmp_path / "a.tif")
    result = stitch_tiles(tmp_path / "scan.ome.tif", tmp_path / "a.tif", plane=1)
    assert_array_equal(list(result.positions.values()), CORNERS)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_stitch_uses_fiji_configuration_for_abutting_tiles(stitch, tmp_path, encoding):
    corners = [(130, 170), (0, 0), (130, 0)]
    lines = [f"TILE_{n}.tif; ; ({x - 50.0}, {y:e})" for n, (y, x) in enumerate(corners, 1)]
    text = "\r\n".join(["# Define the dimensions", "dim = 2", "", *lines, "lost.tif; ; (9, 9)"])
    (tmp_path / "TileConfiguration.txt").write_text(text, encoding)
    result = stitch(crop_tiles(corners=corners))
    assert list(result.positions.values()) == corners
    assert [path.name for path, _ in result.failed] == ["lost.tif"]


def test_tile_configuration_error_names_line(tmp_path):
    (tmp_path / "a.txt").write_text("dim = 2\na.tif; ; (0,0, 12,5)")
    with pytest.raises(CoalscopeError, match=r"line 2.*decimal points"):
        read_tile_configuration(tmp_path / "a.txt")


def test_stitch_removes_shading_given_mirror(stitch, tmp_path):
    y, x = np.indices(TILE_SIZE)
    shading = 1 - ((y - 65) ** 2 + (x - 85) ** 2) / 4e4
    tifffile.imwrite(tmp_path / "mirror.tif", np.uint8(200 * shading + 0.5))
    tiles = [np.uint8(tile * shading + 0.5) for tile in crop_tiles()]
    errors = []
    for mirror in (tmp_path / "mirror.tif", None):
        assert stitch(tiles, mirror=mirror, overwrite=True).positions
        mosaic = io.read_image(tmp_path / "mosaic.ome.tif")[5:460, 5:460]
        errors.append(np.abs(mosaic - 1.0 * SECTION[5:460, 5:460]).mean())
    assert errors[0] < 1 and errors[1] > 8


def test_stitch_real_tiles_within_two_pixels(data, tmp_path):
    expected = [
        (0, 0),
        (902, 1),
        (1763, 2),
        (2369, 3),
        (2364, 1209),
        (1496, 1208),
        (592, 1207),
        (-302, 1205),
    ]
    result = stitch_tiles(data / "tiles/dendrite", tmp_path / "a.tif")
    positions = np.array(list(result.positions.values()))
    assert np.abs(positions - positions[0] - expected).max() <= 2


@pytest.mark.parametrize("index", range(3))
def test_stitch_coke_tiles_within_one_pixel(data, stitch, index):
    rng = np.random.default_rng(index)
    corners = np.array([(y, x) for y in (0, 305, 610) for x in (0, 420, 840)])
    corners += rng.integers(0, 15, corners.shape)
    tiles = crop_tiles(io.read_image(io.list_images(data / "coke")[index]), corners, (350, 470))
    assert get_position_errors(stitch(tiles), corners).max() <= 1
    noisy = [
        np.uint8((tile * rng.uniform(0.8, 1) + rng.normal(0, 3, tile.shape)).clip(0, 255))
        for tile in tiles
    ]
    result = stitch(noisy, overwrite=True)
    is_estimated = np.isin(result.done, result.estimated)  # their overlaps lie inside one pore
    assert is_estimated.sum() <= 2
    assert (get_position_errors(result, corners) <= np.where(is_estimated, 15, 1)).all()
