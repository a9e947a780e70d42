import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import uniform_filter
from scipy.spatial.distance import cdist
from sklearn.metrics import r2_score

from coalscope._utils.validation import convert_to_gray
from coalscope.datasets import cascade_hurst, make_brownian_relief, make_cascade
from coalscope.io import read_image, read_pairs
from coalscope.mfdfa import spectrum

SCALES, Q = [4, 6, 9], [-3, 0, 3]
seeds = st.integers(0, 2**32 - 1)


def make_noise(seed, shape=(40, 40)):
    return np.random.default_rng(seed).random(shape, np.float32)


def hurst(image):
    return spectrum(image, SCALES, Q, "bilinear").h


def test_cascades_follow_theory():
    q, scales = np.arange(-5.0, 6), [8, 16, 32, 64]
    h = np.mean([spectrum(make_cascade(8, random_state=k), scales, q).h for k in range(8)], axis=0)
    np.testing.assert_allclose(h, cascade_hurst(q), atol=0.1)


def compute_expected_log_f2(s, exponent):
    """F² is a quadratic form of the pixels, so their covariance gives its mean at any size."""
    points = np.indices((s, s)).reshape(2, -1).T
    covariance = -(cdist(points, points) ** (2 * exponent)) / 2
    design, summing = reference.build_design_matrix(s, "bilinear"), np.kron(*[np.tri(s)] * 2)
    residual = summing - design @ (np.linalg.pinv(design) @ summing)
    return np.log(np.sum(residual @ covariance * residual) / s**2) / 2


@pytest.mark.parametrize("exponent", [0.2, 0.5, 0.8])
def test_brownian_relief_follows_theory(exponent):
    scales = [8, 16, 32]
    surfaces = [make_brownian_relief(256, exponent, seed) for seed in range(16)]
    results = [spectrum(z, scales, [-2, 0, 2], "bilinear") for z in surfaces]
    squares = np.mean([np.exp(2 * result.log_fluctuations[:, 2]) for result in results], axis=0)
    expected = [compute_expected_log_f2(s, exponent) for s in scales]
    np.testing.assert_allclose(np.log(squares) / 2, expected, atol=0.05)
    # At these scales the slope falls short of its limit, H + 2, by up to 0.13.
    slope = np.polyfit(np.log(scales), expected, 1)[0]
    assert abs(slope - (exponent + 2)) < 0.13
    np.testing.assert_allclose(np.mean([result.h for result in results], axis=0), slope, atol=0.05)


@given(seeds, st.floats(1e-20, 1e20))
def test_gain_changes_no_exponent(seed, gain):
    np.testing.assert_allclose(
        hurst(make_noise(seed) * np.float32(gain)), hurst(make_noise(seed)), atol=1e-4
    )


@given(seeds)
def test_transposing_changes_no_exponent(seed):
    np.testing.assert_allclose(hurst(make_noise(seed).T), hurst(make_noise(seed)), atol=1e-5)


@pytest.mark.filterwarnings("error")
def test_under_the_callers_jit_and_vmap():
    images = np.stack([make_noise(0), make_noise(1)])
    expected = [hurst(image) for image in images]
    with jax.numpy_rank_promotion("raise"):
        np.testing.assert_allclose(jax.vmap(jax.jit(hurst))(images), expected, atol=1e-6)
    traced_q = jax.jit(lambda image, q: spectrum(image, SCALES, q, "bilinear").h)
    np.testing.assert_allclose(traced_q(images[0], jnp.array(Q)), expected[0], atol=1e-6)
    assert not jax.config.jax_enable_x64


@pytest.mark.filterwarnings("error")
def test_gradient_matches_finite_differences_beside_flat_windows():
    image, direction = make_noise(0), make_noise(1) - 0.5
    image[:12, :12] = direction[:12, :12] = 0
    gradient = jax.grad(jax.jit(lambda x: jax.vmap(hurst)(x).sum()))(image[None])[0]
    ahead, behind = (
        reference.analyze_image(image + step * direction.astype(float), SCALES, Q, "bilinear")[
            "h"
        ].sum()
        for step in (1e-6, -1e-6)
    )
    assert (gradient * direction).sum() == pytest.approx((ahead - behind) / 2e-6, rel=1e-3)


def test_no_q_is_dropped_and_zero_takes_the_logarithmic_mean():
    result = spectrum(make_noise(0), SCALES, [-1, 0, 1], "bilinear")
    expected = [
        np.log(reference.compute_window_fluctuations(make_noise(0), s, "bilinear")).mean()
        for s in SCALES
    ]
    assert result.h.shape == (3,)
    assert result.f[1] == 2
    np.testing.assert_allclose(result.log_fluctuations[:, 1], expected, atol=1e-5)


def test_r_squared_is_that_of_the_straight_line():
    result = spectrum(make_noise(0), SCALES, Q, "bilinear")
    for logs, r_squared in zip(
        np.asarray(result.log_fluctuations).T, result.r_squared, strict=True
    ):
        line = np.polyval(np.polyfit(np.log(SCALES), logs, 1), np.log(SCALES))
        assert r_squared == pytest.approx(r2_score(logs, line), abs=1e-5)


def test_block_of_zeros_leaves_negative_q_finite():
    image = np.random.default_rng(0).integers(0, 256, (227, 227), dtype=np.uint8)
    image[96:108, 96:108] = 0
    result = spectrum(image, q=[-5])
    assert np.isfinite(result.h).all()
    assert (
        result.flat_windows
        == reference.analyze_image(image, range(6, 57), [-5])["flat_windows"]
        > 0
    )


def test_spectrum_reports_a_non_concave_result(data):
    patch = convert_to_gray(read_image(data / "coal/labelled/images/008.jpg"))[150:377, 150:377]
    result = spectrum(patch)
    assert result.f.max() == pytest.approx(2.31, abs=0.03)
    assert not result.concave
    assert spectrum(make_cascade(8, random_state=0), [8, 16, 32, 64], np.arange(-5.0, 6)).concave


def test_real_inertinite_falls_in_the_ranges_of_the_papers_table_1(data):
    ends = []
    for image, mask in zip(*read_pairs(*sorted(data.glob("coal/labelled/*"))), strict=True):
        share = uniform_filter((mask == 1).astype(float), 227)[113:-113, 113:-113]
        if share.max() > 0.25:
            top, left = np.unravel_index(share.argmax(), share.shape)
            result = spectrum(convert_to_gray(image)[top : top + 227, left : left + 227])
            ends.append((result.alpha.min(), result.alpha.max(), result.f.max()))
    assert np.all(np.median(ends, axis=0) >= [1.8717, 2.2427, 1.9946])
    assert np.all(np.median(ends, axis=0) <= [1.9615, 2.7293, 1.9992])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"image": np.ones((16, 16))}, r"16x16.*from 6.*at least 28x28"),
        ({"scales": [6, 41]}, r"40x40.*scale 41.*at most 40"),
        ({"scales": [8]}, r"two different scales, such as .*not \[8\]"),
        ({"scales": [2, 8]}, r"Scale 2.*3 or more"),
        ({"scales": [4.5, 8]}, "whole numbers"),
        ({"q": [np.nan]}, "finite"),
        ({"detrend": "cubic"}, "detrend must be one of"),
        ({"corners": 2}, "1 or 4"),
        ({"mask": np.ones((3, 3))}, r"mask has shape \(3, 3\)"),
        ({"image": np.ones((40, 40, 3))}, "one gray image"),
        ({"image": np.broadcast_to(np.uint8(0), (9000, 9000))}, "limit"),
    ],
)
def test_errors_name_the_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        spectrum(**{"image": make_noise(0)} | arguments)


def test_mfdfa_imports_neither_flax_nor_matplotlib():
    program = "import sys; from coalscope import MFDFA2D; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "jax" in modules
    assert not {"flax", "matplotlib"} & set(modules)


def test_repr_is_one_line():
    text = repr(spectrum(np.ones((32, 32), np.uint8), scales=[5, 7], q=[2]))
    assert text == "Spectrum(2 scales from 5 to 7, 1 q from 2 to 2, alpha from 2.060 to 2.060)"
