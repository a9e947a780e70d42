import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from coalscope.tiling import Tiling, blend_bands, blend_tiles


@settings(max_examples=150)
@given(
    shape=st.tuples(st.integers(1, 90), st.integers(1, 90)),
    step_count=st.integers(2, 12),
    align=st.sampled_from([1, 3, 8]),
    overlap_fraction=st.floats(0, 1),
    batch_size=st.integers(1, 3),
)
def test_blend_tiles_preserves_pointwise_function(
    shape, step_count, align, overlap_fraction, batch_size
):
    image = np.random.default_rng(0).random((*shape, 2))
    tiling = Tiling(
        step_count * align,
        int(overlap_fraction * (step_count // 2) * align),
        align,
        batch_size,
        threads=1 + step_count % 3,
    )
    np.testing.assert_allclose(blend_tiles(lambda x: x + 1, image, tiling), image + 1, rtol=1e-5)


def test_layout_is_aligned_overlapping_and_quantized():
    sides = set()
    for length in range(1, 3000, 7):
        starts, weights = Tiling(512, 32, align=32).layout(length)
        side = weights.shape[1]
        assert starts[0] == 0 and starts[-1] + side >= length
        assert not np.any(np.mod(starts, 32)) and np.all(np.diff(starts) <= side - 32)
        sides.add(side)
    assert sides == {128, *range(256, 513, 32)}


def test_blending_suppresses_border_errors():
    def apply_blur(tiles):
        return ndimage.uniform_filter(tiles, (1, 5, 5), mode="constant")

    image = np.random.default_rng(0).random((150, 170))
    assert (
        np.abs(blend_tiles(apply_blur, image, Tiling(64, 16)) - apply_blur(image[None])[0]).max()
        < 0.01
    )


def test_blend_bands_streams_in_order_with_bounded_memory():
    class Mosaic:
        shape = (3000, 40_000)

        def __getitem__(self, rows):
            values = np.arange(rows.start, rows.stop, dtype=np.uint16)[:, None]
            return np.broadcast_to(values, (len(values), self.shape[1]))

    tracemalloc.start()
    row = 0
    for top, band in blend_bands(lambda tiles: tiles, Mosaic()):
        assert top == row
        row += len(band)
        np.testing.assert_allclose(band[:, -1], np.arange(top, row), rtol=1e-5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row == 3000
    assert peak < 1.5 * 512 * 40_000 * 4  # one row of tiles in float32


@pytest.mark.parametrize(
    "settings", [{"size": 0}, {"size": 100, "align": 32}, {"overlap": 300}, {"overlap": -1}]
)
def test_tiling_rejects_invalid_parameters(settings):
    with pytest.raises(ValueError, match="tile"):
        Tiling(**settings)


def test_blend_tiles_rejects_function_that_changes_shape():
    with pytest.raises(ValueError, match="must keep"):
        blend_tiles(lambda tiles: tiles[:, ::2], np.zeros((9, 9)))


def test_two_sides_cover_every_length():
    tiling, sides = Tiling(align=32, two_sides=True), set()
    for length in range(1, 3000, 37):
        starts, weights = tiling.layout(length)
        positions = np.add.outer(starts, np.arange(weights.shape[1]))
        np.testing.assert_allclose(
            np.bincount(positions.ravel(), weights.ravel())[:length], 1, 1e-6
        )
        assert positions.max() >= length - 1 and (np.diff(starts) <= weights.shape[1] - 32).all()
        sides.add(weights.shape[1])
    assert sides == {288, 512}
