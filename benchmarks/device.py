"""Check that this machine's device agrees with its CPU, and time it beside PyTorch.

    python benchmarks/device.py
    python benchmarks/device.py --parts segmenter --model ore.model --image field.jpg

The peer is a ResNet-18 U-Net on the same device: in bfloat16 on a GPU, channels-last, with batch
normalization folded, and with batched tiles that are blended on the device. It assesses nothing,
so `predict` is also timed without its assessment. Each time is the median of warm calls.
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import tifffile
from measuring import make_noise, measure_seconds
from mosaic import TILE_SIZE, make_texture, write_label_tiff, write_source

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the device

import jax

import coalscope
from coalscope import GLCM, MFDFA2D, CokeNetSegmenter, MaceralClassifier, io
from coalscope.data import Micrograph
from coalscope.datasets import make_inertinite
from coalscope.inference import model as model_module
from coalscope.inference import sliding_window
from coalscope.inference.plan import ImagePlan, plan_inference
from coalscope.mosaic import segment_file

# The largest absolute difference from the CPU, in features or in probabilities.
TOLERANCES = {"MFDFA2D": 1e-4, "GLCM": 1e-4, "MaceralClassifier": 1e-3, "CokeNetSegmenter": 2e-2}
MIN_LABEL_AGREEMENT = 0.999


def compute_outputs(model, images):
    return (getattr(model, "predict_proba", None) or model.transform)(images)


def check_agreement(model, images, directory):
    """Compare `model`'s outputs with those of a process that has only the CPU."""
    name = type(model).__name__
    coalscope.save(model, directory / "reference.model")
    (directory / "images").write_bytes(pickle.dumps(images))
    command = [sys.executable, __file__, "--reference", directory]
    with subprocess.Popen(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}) as process:
        actual = compute_outputs(model, images)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    expected = np.load(directory / "expected.npy")
    difference = np.abs(actual - expected).max()
    print(f"{name} differs from the CPU by {difference:.1g} (limit {TOLERANCES[name]:g})")
    if not isinstance(model, CokeNetSegmenter):
        return difference <= TOLERANCES[name]
    agreement = (actual.argmax(-1) == expected.argmax(-1)).mean()
    print(f"{name}: {agreement:.3%} of labels equal the CPU's (limit {MIN_LABEL_AGREEMENT:.1%})")
    return difference <= TOLERANCES[name] and agreement >= MIN_LABEL_AGREEMENT


def write_reference(directory):
    images = pickle.loads((directory / "images").read_bytes())
    model = coalscope.load(directory / "reference.model")
    np.save(directory / "expected.npy", compute_outputs(model, images))


def compare_speed(title, calls, repeat_count):
    """Time `calls` in rotation, and print each one's speed relative to the first."""
    times = [[measure_seconds(call) for call in calls.values()] for _ in range(1 + repeat_count)]
    medians = np.median(times[1:], axis=0)
    print(title)
    for name, median in zip(calls, medians, strict=True):
        print(f"  {name}: {median * 1e3:.1f} ms, {medians[0] / median:.2f}x", flush=True)


def create_peer(class_count):
    """Return PyTorch's function from an image to its labels."""
    import torch
    import torch_models

    torch.backends.cudnn.benchmark = True
    placement = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    network = torch_models.build_network(torch_models.ResNetUNet, 3, class_count).eval()
    network = torch_models.fold_batch_norm(network).to(*placement)
    return partial(torch_models.predict_tiled, network.to(memory_format=torch.channels_last))


def benchmark_segmenter(arguments, directory):
    field = np.asarray(io.read_image(arguments.image)) if arguments.image else make_texture()
    if arguments.model:
        segmenter = coalscope.load(arguments.model)
    else:
        segmenter = CokeNetSegmenter(max_steps=200, random_state=0, verbose=False)
        segmenter.fit([field], [field[..., 0] > 128])
    agrees = check_agreement(segmenter, [field], directory)
    predict_with_peer = create_peer(len(segmenter.classes_))

    padding = [(0, max(0, arguments.size - side)) for side in field.shape[:2]]
    image = np.pad(field, [*padding, (0, 0)], "symmetric")[
        : arguments.size, : arguments.size
    ].copy()
    (plan,) = plan_inference(segmenter.get_model(), [image])
    calls = {
        "PyTorch": partial(predict_with_peer, image),
        "predict": partial(segmenter.predict, [image]),
        "without assessment": partial(
            segmenter.get_model().create_predictor().predict_image, Micrograph(image), plan
        ),
    }
    compare_speed(f"{arguments.size} x {arguments.size} in memory", calls, arguments.repeats)

    source, target = directory / "mosaic.tif", directory / "labels.tif"
    write_source(source, arguments.mosaic, "tiled", field[:TILE_SIZE, :TILE_SIZE])
    # Untrained weights give noise, which compresses slowly, so the peer writes our labels.
    segment_file(segmenter, source, target, force=True, verbose=False)
    labels = np.asarray(io.read_mask(target))

    def segment_with_peer():
        predict_with_peer(tifffile.imread(source, maxworkers=os.cpu_count()))
        write_label_tiff(directory / "peer.tif", labels)

    options = {"force": True, "overwrite": True, "verbose": False}
    calls = {
        "PyTorch": segment_with_peer,
        "segment_file": partial(segment_file, segmenter, source, target, **options),
    }
    height, width = arguments.mosaic
    compare_speed(f"{height} x {width} from file to file", calls, arguments.repeats)
    return agrees


def benchmark_patches(arguments, directory):
    gray, y = make_inertinite(5, random_state=0)
    color = np.stack([gray, gray // 2, 255 - gray], axis=-1)
    agreements = []
    for model, images in [
        (MFDFA2D("paper", standardize=False), gray),
        (GLCM(standardize=False), gray),
        (MaceralClassifier(), color),
    ]:
        agreements.append(check_agreement(model.fit(images, y), images, directory))
        shape = 512, 227, 227, *images.shape[3:]
        times = [measure_seconds(compute_outputs, model, make_noise(*shape)) for _ in range(4)]
        print(f"  {np.median(times[1:]) / shape[0] * 1e3:.3f} ms a 227 x 227 patch", flush=True)
    return all(agreements)


def benchmark_host(arguments, directory):
    """Measure the work outside the jitted functions, by replacing them with stored results."""
    field = make_texture()
    segmenter = CokeNetSegmenter(widths=(4, 8), max_steps=2, force=True, verbose=False)
    segmenter.fit([field], [field[..., 0] > 128])
    image = np.tile(field, (arguments.size // TILE_SIZE, arguments.size // TILE_SIZE, 1))
    predictor = segmenter.get_model().create_predictor()
    calls = {
        "predict": partial(segmenter.predict, [image]),
        "without assessment": partial(predictor.predict_image, Micrograph(image), ImagePlan()),
    }
    with (
        patch.object(
            model_module,
            "call_with_cached_trace",
            replay_result(model_module.call_with_cached_trace),
        ),
        patch.object(sliding_window, "blend_batch", replay_result(sliding_window.blend_batch)),
    ):
        print(f"{arguments.size} x {arguments.size}, outside the jitted functions")
        for name, call in calls.items():
            times = timeit.repeat(call, timer=time.process_time, repeat=4, number=1)
            rate = image[..., 0].size / np.median(times[1:]) / 1e6
            print(f"  {name}: {rate:.0f} megapixels a CPU second", flush=True)
    return True


def replay_result(function):
    """Return a function that calls `function` once, and from then on returns that result."""
    results = []

    def call_once(*arguments):
        if not results:
            results.append(function(*arguments))
        return results[0]

    return call_once


PARTS = {"segmenter": benchmark_segmenter, "patches": benchmark_patches, "host": benchmark_host}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--model", type=Path, help="a segmenter of RGB images; or one is trained")
    parser.add_argument("--image", type=Path, help="a field for it, of at least 512 x 512 pixels")
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--mosaic", nargs=2, type=int, default=[12144, 12659], metavar=("H", "W"))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--reference", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.reference:
        write_reference(arguments.reference)
        return
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, JAX {jax.__version__}")
    with tempfile.TemporaryDirectory() as directory:
        agreements = [PARTS[part](arguments, Path(directory)) for part in arguments.parts]
    if not all(agreements):
        sys.exit("The device disagrees with the CPU.")


if __name__ == "__main__":
    main()
