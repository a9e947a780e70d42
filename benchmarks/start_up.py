"""The time of a command on one field with cached kernels, beside importing JAX and scikit-learn.

    python benchmarks/start_up.py [--shapes]

With --shapes, it also counts the network's compilations for 80 images of 80 sizes.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from measuring import measure_seconds
from mosaic import make_texture
from PIL import Image

from coalscope import CokeNetSegmenter, MaceralClassifier, save
from coalscope.datasets import make_inertinite
from coalscope.inference.forward import compute_probabilities

FIELD_SIZE = 849, 1132  # a color field of about a megapixel
BASELINE = "import jax, sklearn.base"
COMMANDS = {
    BASELINE: ["-c", BASELINE],
    "segment": ["-m", "coalscope.cli", "segment", "segmenter", "field.png", "-o", "out"],
    "classify": ["-m", "coalscope.cli", "classify", "classifier", "patch.png", "-o", "out/a.csv"],
}


def time_commands(segmenter, image, directory):
    X, y = make_inertinite(5, random_state=0)
    save(segmenter, directory / "segmenter")
    save(MaceralClassifier().fit(X, y), directory / "classifier")
    Image.fromarray(image[: FIELD_SIZE[0], : FIELD_SIZE[1]]).save(directory / "field.png")
    Image.fromarray(X[0]).save(directory / "patch.png")
    run = partial(subprocess.run, cwd=directory, check=True, capture_output=True)
    times = {name: [] for name in COMMANDS}
    for _ in range(6):
        for name, arguments in COMMANDS.items():
            shutil.rmtree(directory / "out", ignore_errors=True)
            times[name].append(measure_seconds(run, [sys.executable, *arguments]))
    medians = {name: np.median(values[1:]) for name, values in times.items()}
    for name, median in medians.items():
        print(f"{name}: {median:.2f} s, {median / medians[BASELINE]:.2f}x")


def count_compilations(segmenter, image):
    sizes = np.random.default_rng(0).integers(100, 1400, (80, 2))
    initial_count = compute_probabilities._cache_size()
    elapsed = measure_seconds(
        segmenter.predict, [image[:height, :width] for height, width in sizes]
    )
    count = compute_probabilities._cache_size() - initial_count
    print(f"80 sizes: {count} compilations of the network, {elapsed:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", action="store_true")
    arguments = parser.parse_args()
    texture = make_texture()
    segmenter = CokeNetSegmenter(max_steps=20, verbose=False)
    segmenter.fit([texture], [texture[..., 0] > 128])
    image = np.tile(texture, (3, 3, 1))
    with tempfile.TemporaryDirectory() as directory:
        time_commands(segmenter, image, Path(directory))
    if arguments.shapes:
        count_compilations(segmenter, image)


if __name__ == "__main__":
    main()
