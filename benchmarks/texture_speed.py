"""Time the texture estimators beside their fastest peers.

    python benchmarks/texture_speed.py [mfdfa glcm classifier gpu]

Every timed call gets new images, so that no cache serves it. Contenders alternate, so that they
share the machine's other load. `gpu` needs a CUDA device.
"""

import sys

import numpy as np
from measuring import RNG, make_noise, measure_seconds
from scipy import ndimage

from coalscope import GLCM, MFDFA2D, MaceralClassifier

PATCH_SHAPE = (227, 227)
ROUND_COUNT = 8  # the first round compiles, and is discarded


def compare_speed(title, contenders, make_images, image_count):
    """Print each contender's median time for an image, and its speed relative to the first."""
    times = {name: [] for name in contenders}
    for _ in range(ROUND_COUNT):
        for name, function in contenders.items():
            times[name].append(measure_seconds(function, make_images(image_count)))
    milliseconds = {name: 1e3 * np.median(times[name][1:]) / image_count for name in times}
    baseline = next(iter(milliseconds.values()))
    for name, value in milliseconds.items():
        first_call = f"first call {times[name][0]:.1f} s"
        print(f"{title}, {name}: {value:.3f} ms, {baseline / value:.2f}x, {first_call}", flush=True)


def make_bytes(count):
    return make_noise(count, *PATCH_SHAPE)


def make_floats(count):
    return (make_bytes(count) - RNG.random((count, *PATCH_SHAPE))) / 255


def make_color_patches(count):
    """Return images of two alternating textures."""
    images = make_noise(count, *PATCH_SHAPE, 3)
    images[1::2] = ndimage.uniform_filter(images[1::2], (1, 3, 3, 1))
    return images


def compare_mfdfa(peer_name, compute_peer_hurst, image_count):
    for title, make_images in ("8-bit", make_bytes), ("floats", make_floats):
        sample = make_images(2)
        hurst = MFDFA2D("hurst", standardize=False).fit(sample)

        def run_peer(images, hurst=hurst):
            return compute_peer_hurst(images, hurst.scales_, hurst.q_)

        np.testing.assert_allclose(run_peer(sample), hurst.transform(sample), atol=1e-4)
        contenders = {
            peer_name: run_peer,
            'MFDFA2D("hurst")': hurst.transform,
            "MFDFA2D()": MFDFA2D(standardize=False).fit(sample).transform,
        }
        compare_speed(title, contenders, make_images, image_count)


def time_mfdfa():
    from mfdfa_baselines import compute_hurst_with_numba

    compare_mfdfa("numba", compute_hurst_with_numba, 64)


def time_mfdfa_on_gpu():
    from mfdfa_baselines import compute_hurst_with_torch

    compare_mfdfa("PyTorch", compute_hurst_with_torch, 1024)


def time_glcm():
    from skimage.feature import graycomatrix, graycoprops

    def run_scikit_image(images):
        for image in images:
            matrix = graycomatrix(image // 16, [1], np.arange(4) * np.pi / 4, 16, True, True)
            for name in "ASM", "entropy", "contrast", "correlation":
                graycoprops(matrix, name)

    contenders = {"scikit-image": run_scikit_image, "GLCM": GLCM().fit(make_bytes(2)).transform}
    compare_speed("GLCM", contenders, make_bytes, 256)


def time_classifier():
    import torch
    from torch import nn
    from torch_models import ResNetUNet

    encoder = ResNetUNet(3, 2)
    stem = encoder.stem, nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 2)
    network = nn.Sequential(*stem, *encoder.stages, *head).eval()
    network.to(memory_format=torch.channels_last)

    @torch.inference_mode()
    def run_resnet(images):
        batches = torch.from_numpy(images).permute(0, 3, 1, 2).split(16)
        return torch.cat([network(batch / 255).argmax(dim=1) for batch in batches])

    classifier = MaceralClassifier().fit(make_color_patches(40), np.arange(40) % 2)
    contenders = {"ResNet-18": run_resnet, "MaceralClassifier": classifier.predict}
    compare_speed("Classification", contenders, make_color_patches, 64)


PARTS = {
    "mfdfa": time_mfdfa,
    "glcm": time_glcm,
    "classifier": time_classifier,
    "gpu": time_mfdfa_on_gpu,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or ["mfdfa", "glcm", "classifier"]:
        PARTS[part]()
