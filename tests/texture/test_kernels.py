"""The pure JAX functions: against slow transcriptions, under jit and vmap, and ready for a GPU."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy import stats
from skimage import data

from coalscope import GLCM, MFDFA2D
from coalscope.mfdfa.cells import Cells
from coalscope.mfdfa.fluctuations import compute_fluctuations
from coalscope.mfdfa.layout import Scale, build_layout
from coalscope.texture import (
    PatchFeatures,
    extraction,
    glcm_statistics,
    joint_moments,
    kernels,
    local_patterns,
)
from coalscope.texture.moments import JOINT_TERMS, moments
from coalscope.texture.patterns import PATTERN_NAMES

X = data.gravel()[:192, :64].reshape(3, 64, 64)


def test_patterns_match_a_count_pixel_by_pixel():
    image = np.pad(X[0].astype(int), 1, "reflect")
    rings = [(0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0)]
    codes, slopes = [], []
    for i, j in np.ndindex(64, 64):
        near = image[i : i + 3, j : j + 3]
        bits = [near[at] > near[1, 1] for at in rings]
        codes.append(sum(bits) if np.sum(bits != np.roll(bits, 1)) <= 2 else 9)
        slopes.append(np.hypot(near[1, 2] - near[1, 0], near[2, 1] - near[0, 1]) / 2 / 255)
    actual = np.asarray(local_patterns(X[0]))
    np.testing.assert_allclose(actual[:10] ** 2, np.bincount(codes) / 64**2, atol=1e-6)
    assert np.exp(actual[PATTERN_NAMES.index("steepness_r1")]) == pytest.approx(
        np.mean(slopes), 1e-4
    )


def test_joint_moments_are_means_of_products_in_each_window():
    planes = [X[0] / 255, (X[1] / 255) ** 2 + X[0] / 510, X[2] / 255]
    with jax.enable_x64(True):
        actual = joint_moments(planes, cells=Cells(16, 2))[1, 2]
    z = [stats.zscore(plane[16:48, 32:], axis=None) for plane in planes]
    expected = [np.prod([z[k] for k in term], axis=0).mean() for term in JOINT_TERMS]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_mask_leaves_pixels_out():
    mask = np.pad(np.ones((40, 50), bool), ((0, 24), (0, 14)))
    for kernel in glcm_statistics, moments:
        np.testing.assert_allclose(kernel(X[0], mask), kernel(X[0, :40, :50]), atol=1e-5)


@pytest.mark.parametrize("transformer", [GLCM(), PatchFeatures(flips=1)])
def test_many_sizes_share_one_compilation_and_keep_their_features(transformer):
    images = [data.gravel()[: 64 + k, : 100 - k] for k in range(1, 6)]
    transformer.set_params(standardize=False).fit(X).transform(images[:1])
    with jax.no_tracing():
        padded = transformer.transform(images[1:])
    if isinstance(transformer, GLCM):
        np.testing.assert_allclose(padded[-1], glcm_statistics(images[-1]), atol=1e-5)
    else:
        unpadded = local_patterns(np.float32(images[-1] / 255))
        np.testing.assert_allclose(padded[-1, -100:-4], unpadded, atol=1e-4)


def test_accelerator_path_matches_the_cpu_path(monkeypatch):
    transformers = [item.fit(X) for item in (GLCM(standardize=False), MFDFA2D(standardize=False))]
    images = np.concatenate([X, X // 2, X // 3, X // 4])
    expected = [transformer.transform(images) for transformer in transformers]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(kernels, "_ACCELERATOR_BATCH_SIZE", 16)
    extraction.FEATURE_CACHE.clear()
    for transformer, table in zip(transformers, expected, strict=True):
        actual = transformer.set_params(n_jobs=1).transform(images)
        np.testing.assert_allclose(actual, table, atol=1e-3)
    extraction.FEATURE_CACHE.clear()


@pytest.mark.parametrize("kernel", [local_patterns, moments])
def test_kernel_supports_vmap(kernel):
    np.testing.assert_allclose(jax.jit(jax.vmap(kernel))(X)[1], kernel(X[1]), atol=2e-3)


@pytest.mark.parametrize(
    "kernel",
    [
        local_patterns,
        partial(local_patterns, cells=Cells(16, 2)),
        glcm_statistics,
        moments,
        lambda image: joint_moments([image, image.T, image[::-1]]),
        lambda image: compute_fluctuations(
            image, None, build_layout((64, 64), (Scale(4, 1), Scale(9, 4))), np.ones(2), ("plane",)
        ),
    ],
)
def test_kernel_lowers_for_cuda(kernel):
    with jax.enable_x64(True):
        exported = jax.export.export(
            kernels.compile_batched_kernel(kernel, True), platforms=["cuda"]
        )(X, 3)
    assert exported.platforms == ("cuda",)
    assert all(len(result.shape) > 1 and result.shape[0] == 3 for result in exported.out_avals)
