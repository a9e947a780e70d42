"""Time and peak memory from a mosaic TIFF to a label TIFF, beside a PyTorch ResNet-18 U-Net.

    python benchmarks/mosaic.py                                    # 2,000 x 2,000 pixels
    python benchmarks/mosaic.py --size 12144 12659 --parts speed memory growth

Prints one line of JSON for each run. Each is a fresh process, timed from start to exit, so imports,
loading and compilation count. PyTorch runs eagerly on 768-pixel tiles that overlap by a quarter,
and holds the whole mosaic in memory. The network's cost does not depend on its weights, so ours is
trained only enough to draw regions that compress as real ones do, and PyTorch's not at all.
"growth" at ten times the paper's area needs about 8 GB of free disk.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import tifffile
from measuring import read_peak_mib, time_call

TILE_SIZE = 512  # pixels; of the source TIFF, and the period of its texture
TORCH_TILE_SIZE = 768  # pixels, as in the Coke-Net paper
TORCH_STEP = 576  # pixels; an overlap of a quarter


def make_texture():
    """Return a noisy RGB image of blobs, which is periodic."""
    from scipy.ndimage import gaussian_filter

    rng = np.random.default_rng(0)
    blobs = gaussian_filter(rng.normal(size=(TILE_SIZE, TILE_SIZE)), 12, mode="wrap")
    values = 128 + 40 * blobs[..., None] / blobs.std() + rng.normal(0, 3, (*blobs.shape, 3))
    return values.clip(0, 255).astype(np.uint8)


def write_source(path, size, layout, image=None):
    """Write a deflate-compressed mosaic that repeats a 512 x 512 `image`, encoding it once."""
    from imagecodecs import zlib_encode

    height, width = size
    image = make_texture() if image is None else np.ascontiguousarray(image)
    if layout == "tiled":
        segments = [zlib_encode(image)] * (-(-height // TILE_SIZE) * -(-width // TILE_SIZE))
        options = {"tile": (TILE_SIZE, TILE_SIZE)}
    else:
        strips = [zlib_encode(row.tobytes()) for row in image[:, np.arange(width) % TILE_SIZE]]
        segments = [strips[row % TILE_SIZE] for row in range(height)]
        options = {"rowsperstrip": 1}
    tifffile.imwrite(
        path,
        iter(segments),
        shape=(*size, 3),
        dtype=np.uint8,
        compression="zlib",
        bigtiff=True,
        **options,
    )


def write_label_tiff(path, labels):
    """Write the peer's output: tiled and compressed as ours is, but without a pyramid."""
    options = {"tile": (256, 256), "compression": "zlib", "compressionargs": {"level": 1}}
    tifffile.imwrite(path, labels, **options)


def fit_model(directory, class_count):
    from coalscope import CokeNetSegmenter, save

    image = make_texture()
    mask = np.digitize(image[..., 0], np.linspace(70, 186, class_count + 1)[1:-1])
    model = CokeNetSegmenter(max_steps=20, validation_fraction=0, random_state=0, verbose=False)
    save(model.fit([image], [mask]), directory / "segmenter.model")


def run_coalscope(directory, class_count):
    from coalscope import load
    from coalscope.mosaic import segment_file

    model = load(directory / "segmenter.model")
    target = directory / "labels.tif"
    segment_file(model, directory / "source.tif", target, overwrite=True, verbose=False)


def run_torch(directory, class_count):
    import torch
    import torch_models

    model = torch_models.build_network(torch_models.ResNetUNet, 3, class_count).eval()
    image = tifffile.imread(directory / "source.tif")
    total = np.zeros((*image.shape[:2], class_count), np.float32)
    starts = [
        [*range(0, side - TORCH_TILE_SIZE, TORCH_STEP), side - TORCH_TILE_SIZE]
        for side in image.shape[:2]
    ]
    with torch.inference_mode():
        for top, left in product(*starts):
            region = np.s_[top : top + TORCH_TILE_SIZE, left : left + TORCH_TILE_SIZE]
            batch = torch_models.to_tensor((image[region][None].astype(np.float32) - 128) / 64)
            total[region] += model(batch).softmax(1)[0].permute(1, 2, 0).numpy()
    write_label_tiff(directory / "labels.tif", total.argmax(axis=-1).astype(np.uint8))


CHILD_JOBS = {"fit": fit_model, "coalscope": run_coalscope, "torch-resnet18-unet": run_torch}


def run_child(name, directory, class_count):
    options = ["--child", name, "--directory", str(directory), "--classes", str(class_count)]
    command = [sys.executable, __file__, *options]
    process, elapsed = time_call(subprocess.run, command, check=True, stdout=subprocess.PIPE)
    return {"seconds": round(elapsed, 1), "peak_mib": round(float(process.stdout))}


def list_runs(arguments):
    """List each (model, layout, size) that the chosen parts ask for, once."""
    size = tuple(arguments.size)
    larger_size = tuple(round(side * arguments.area**0.5) for side in size)
    parts = {
        "speed": [("coalscope", "tiled", size), ("torch-resnet18-unet", "tiled", size)],
        "memory": [("coalscope", layout, size) for layout in arguments.layouts],
        "growth": [("coalscope", layout, larger_size) for layout in arguments.layouts],
    }
    return dict.fromkeys(run for part in arguments.parts for run in parts[part])


def main():
    layouts = ["tiled", "striped"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=["speed", "memory", "growth"], default=["speed"]
    )
    parser.add_argument("--layouts", nargs="+", choices=layouts, default=layouts)
    parser.add_argument("--size", nargs=2, type=int, default=[2000, 2000], metavar=("H", "W"))
    parser.add_argument("--area", type=float, default=10, help="the area factor of 'growth'")
    parser.add_argument("--classes", type=int, default=2)
    parser.add_argument("--directory", type=Path, help="where the temporary files go")
    parser.add_argument("--child", choices=CHILD_JOBS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        CHILD_JOBS[arguments.child](arguments.directory, arguments.classes)
        print(read_peak_mib())
        return
    with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
        run_child("fit", directory, arguments.classes)
        for model, layout, size in list_runs(arguments):
            write_source(Path(directory, "source.tif"), size, layout)
            result = run_child(model, directory, arguments.classes)
            print(json.dumps({"model": model, "layout": layout, "size": size} | result), flush=True)


if __name__ == "__main__":
    main()
