"""Fields that overlap or repeat are found, and distinct fields are not."""

from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from coalscope import io
from coalscope.io.overlaps import find_overlaps


def create_texture(seed, size=(200, 260)):
    rng = np.random.default_rng(seed)
    grains = 80 * (gaussian_filter(rng.normal(size=size), 4) > 0)
    return np.uint8(80 + gaussian_filter(grains + rng.normal(0, 20, size), 1))


def compress_jpeg(pixels):
    Image.fromarray(pixels).save(buffer := BytesIO(), "JPEG", quality=40)
    return np.array(Image.open(buffer))


def test_overlaps_give_offset_and_shared_box():
    section = create_texture(0, (400, 500))
    fields = [section[:200, :260], create_texture(1), section[30:230, 220:480] * 0.7]
    (overlap,) = find_overlaps(fields)
    assert (overlap.first, overlap.second, overlap.is_duplicate) == (0, 2, False)
    assert overlap.offset == pytest.approx((30, 220), abs=0.5)
    assert overlap.box == (0, 0, 170, 40)
    assert overlap.fraction == pytest.approx(170 * 40 / (200 * 260))


@pytest.mark.parametrize(
    "save_again",
    [
        np.copy,
        compress_jpeg,
        np.rot90,
        np.fliplr,
        lambda pixels: pixels.astype(np.uint16) * 257,
        lambda pixels: np.array(Image.fromarray(pixels).resize((390, 300)).convert("RGB")),
    ],
)
def test_overlaps_recognize_duplicate(save_again):
    fields = [create_texture(0), create_texture(1), save_again(create_texture(0))]
    (overlap,) = find_overlaps(fields)
    assert (*overlap[:2], overlap.fraction, overlap.is_duplicate) == (0, 2, 1, True)


@pytest.mark.parametrize("contrast", [1, 0])
def test_overlaps_ignore_shared_scale_bar_shading_and_dust(contrast):
    rng = np.random.default_rng(0)
    y, x = np.indices((200, 260))
    dust = gaussian_filter(1.0 * (rng.random(y.shape) < 2e-4), 3)
    shading = 1 - ((y - 100) ** 2 + (x - 130) ** 2) / 6e4 - 10 * dust
    banner = create_texture(99, (30, 260))
    fields = []
    for seed in range(12):
        texture = 120 + contrast * (create_texture(seed) - 120.0)
        fields.append(np.uint8(texture * shading + rng.normal(0, 2, y.shape)))
        fields[-1][-30:] = banner
        fields[-1][20:26, 150:240] = 255
    assert find_overlaps(fields) == []


def test_overlaps_skip_unreadable_and_blank_images(tmp_path):
    (tmp_path / "damaged.png").write_bytes(b"\x89PNG")
    blank = np.zeros((200, 260), np.uint8)
    fields = [tmp_path / "damaged.png", blank, create_texture(0), [[1]], create_texture(0)]
    assert [overlap[:2] for overlap in find_overlaps(fields)] == [(2, 4)]


def test_overlaps_of_real_fields(data):
    tiles = io.list_images(data / "tiles/dendrite")
    others = io.list_images(data / "coke")
    pairs = {overlap[:2] for overlap in find_overlaps(tiles + others)}
    assert pairs >= {(index, index + 1) for index in range(7)}
    assert max(map(max, pairs)) == 7
    assert find_overlaps(io.list_images(data / "coal/labelled/images")) == []  # equal scale bars


def test_overlaps_find_side_that_is_mostly_pore():
    section = 1.0 * create_texture(0, (400, 500))
    section[110:] = 10
    rng = np.random.default_rng(0)
    fields = [section[:, left : left + 280] + rng.normal(0, 1, (400, 280)) for left in (0, 220)]
    (overlap,) = find_overlaps(fields)
    assert overlap.offset == pytest.approx((0, 220), abs=0.5)
