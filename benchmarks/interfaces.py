"""Time a feature as a function, as an estimator and as a command.

    python benchmarks/interfaces.py [FEATURE ... | all] [--sizes small usual tenfold]

Each call gets a new process, in which it runs twice on each size, always on new pixels. Reading the
arrays and loading the models is timed only for a command, whose first run has no cached kernels.
"against first row" is the time that the largest input adds to the smallest, relative to the
feature's first row, so it excludes start-up.
"""

import argparse
import inspect
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from measuring import measure_seconds, read_peak_mib, run_in_subprocess, time_call
from PIL import Image

import coalscope
from coalscope import io, measure, mfdfa, mosaic, report, texture


class InputSize(NamedTuple):
    patch_count: int
    field_shape: tuple[int, int]
    step_count: int


SIZES = {  # nothing was tuned on these
    "small": InputSize(32, (310, 350), 10),
    "usual": InputSize(200, (1090, 1330), 20),
    "tenfold": InputSize(2000, (3447, 4206), 200),
}
PATCH_SHAPE = (173, 191)
WINDOW = 173  # pixels
CLASS_COUNT = 4
TILE_FRACTION = 0.6  # of the field's side, so that its four tiles overlap by a third
NETWORK_TILE_SHAPE = (1, 384, 384, 3)
COMMAND_SCRIPT = """
import atexit
from measuring import read_peak_mib
from coalscope.cli import main
atexit.register(lambda: print(read_peak_mib()))
main()
"""


class Inputs:
    """One directory of inputs. A timed function's parameters are named after its attributes."""

    def __init__(self, directory, size):
        self.directory = directory
        self.size = SIZES[size]
        self.output = directory / "output"
        self.field_path = directory / "field.tif"
        self.mask_path = directory / "field_mask.png"
        self.tile_directory = directory / "tiles"

    patches = cached_property(lambda self: io.read_class_folders(self.directory / "classes"))
    paths = cached_property(lambda self: io.list_images(self.directory / "patches"))
    field = cached_property(lambda self: io.read_image(self.field_path))
    mask = cached_property(lambda self: io.read_mask(self.mask_path))
    classifier = cached_property(lambda self: coalscope.load(self.directory.parent / "classifier"))
    segmenter = cached_property(lambda self: coalscope.load(self.directory.parent / "segmenter"))


def make_texture(shape, grain_size, rng):
    """Return bicubic noise with grains of `grain_size` pixels, plus pixel noise."""
    coarse_shape = (shape[0] // grain_size + 2, shape[1] // grain_size + 2)
    coarse = Image.fromarray(rng.integers(40, 216, coarse_shape, np.uint8))
    smooth = np.asarray(coarse.resize(shape[::-1], Image.BICUBIC))
    return smooth.clip(0, 247) + rng.integers(0, 8, shape, np.uint8)


def write_inputs(inputs, rng):
    directory = inputs.directory
    for name in "patches", "tiles", *(f"classes/{label}" for label in range(CLASS_COUNT)):
        (directory / name).mkdir(parents=True)
    for index in range(inputs.size.patch_count):
        label = index % CLASS_COUNT
        path = directory / f"patches/{index}.png"
        Image.fromarray(make_texture(PATCH_SHAPE, 2 + label, rng)).save(path, compress_level=1)
        (directory / f"classes/{label}" / path.name).hardlink_to(path)
    gray = make_texture(inputs.size.field_shape, 30, rng)
    field = np.dstack([gray, gray, gray // 2])
    Image.fromarray(field).save(inputs.field_path)
    Image.fromarray(np.digitize(gray, [110, 160]).astype(np.uint8)).save(inputs.mask_path)
    height, width = (int(TILE_FRACTION * side) for side in gray.shape)
    corners = product([0, len(gray) - height], [0, gray.shape[1] - width])
    for index, (top, left) in enumerate(corners):
        tile = field[top : top + height, left : left + width]
        Image.fromarray(tile).save(inputs.tile_directory / f"{index}.tif")


def write_models(directory, names):
    inputs = Inputs(directory / "small0", "small")
    if "classifier" in names:
        coalscope.save(coalscope.MaceralClassifier().fit(*inputs.patches), directory / "classifier")
    if "segmenter" in names:
        segmenter = coalscope.CokeNetSegmenter(max_steps=30, random_state=0, verbose=False)
        coalscope.save(segmenter.fit([inputs.field], [inputs.mask]), directory / "segmenter")


def compute_spectra(patches):
    return [np.asarray(mfdfa.spectrum(image).alpha) for image in patches[0]]


def fit_pairwise_svc(patches):
    _, codes = np.unique(patches[1], return_inverse=True)
    features = np.random.default_rng(0).normal(size=(len(codes), 3)) + codes[:, None]
    return coalscope.PairwiseSVC().fit(features, patches[1])


def run_network(segmenter, field):
    """Run the network on as many pixels as `field` has, with no overlap and no blending."""
    function = segmenter.tile_function()
    tile_count = -(-field.size // np.prod(NETWORK_TILE_SHAPE))
    tiles = np.resize(field, (tile_count, *NETWORK_TILE_SHAPE))
    return [np.asarray(function(tile.astype(np.float32))) for tile in tiles]


def fit_segmenter(field, mask, size):
    segmenter = coalscope.CokeNetSegmenter(max_steps=size.step_count, verbose=False)
    return segmenter.fit([field], [mask])


def segment_field(segmenter, field_path, output):
    return mosaic.segment_file(segmenter, field_path, output.with_suffix(".tif"), overwrite=True)


def evaluate_field(segmenter, field, mask):
    return measure.evaluate(mask, segmenter.predict([field]))


def stitch_field(tile_directory, output):
    return mosaic.stitch_tiles(tile_directory, output.with_suffix(".tif"), overwrite=True)


def measure_mask(mask):
    return measure.composition(mask), measure.pores(mask, 0), measure.wall_thickness(mask, 0)


def verify_composition(mask):
    points = measure.sample_points([mask], random_state=0)
    points["label"] = np.asarray(mask)[points["row"], points["column"]]
    return measure.composition([mask], checked_points=points)


def write_mask_report(mask_path, output):
    return report.write_report(mask_path, output, settings=report.Settings(pore=["0"]))


FEATURES = {  # each feature's interfaces, the lowest level first. A string is a command line
    "descriptors": {
        "function": compute_spectra,
        "estimator": lambda patches: coalscope.MFDFA2D("paper").fit_transform(patches[0]),
        "file": lambda paths: coalscope.MFDFA2D("paper").fit_transform(paths),
        "command": "features patches --features paper -o output",
    },
    "features": {
        "estimator": lambda patches: coalscope.MFDFA2D().fit_transform(patches[0]),
        "file": lambda paths: coalscope.MFDFA2D().fit_transform(paths),
        "command": "features patches -o output",
    },
    "glcm": {"estimator": lambda patches: coalscope.GLCM().fit_transform(patches[0])},
    "pairwise-svc": {"estimator": fit_pairwise_svc},
    "train-classifier": {
        "estimator": lambda patches: coalscope.MaceralClassifier().fit(*patches),
        "command": "train-classifier classes -o output",
    },
    "classify": {
        "estimator": lambda classifier, patches: classifier.predict_proba(patches[0]),
        "command": "classify ../classifier patches -o output",
    },
    "class-map": {
        "function": lambda classifier, field: texture.class_map(classifier, field, WINDOW, WINDOW),
        "command": f"segment ../classifier field.tif --window {WINDOW} --force -o output",
    },
    "train-segmenter": {
        "estimator": fit_segmenter,
        "command": "train-segmenter field.tif field_mask.png --max-steps {step_count} -o output",
    },
    "segment": {
        "function": run_network,
        "estimator": lambda segmenter, field: segmenter.predict([field]),
        "file": segment_field,
        "command": "segment ../segmenter field.tif -o output",
    },
    "evaluate": {
        "function": evaluate_field,
        "command": "evaluate ../segmenter field.tif field_mask.png -o output",
    },
    "stitch": {"function": stitch_field, "command": "stitch tiles -o output.tif --overwrite"},
    "checked-points": {"function": verify_composition},
    "report": {
        "function": measure_mask,
        "file": write_mask_report,
        "command": "report field_mask.png --pore 0 -o output",
    },
}


def iterate_inputs(directory, sizes):
    """Yield two sets of inputs of each size, after removing their earlier output."""
    for size, repeat in product(sizes, range(2)):
        inputs = Inputs(directory / f"{size}{repeat}", size)
        if inputs.output.is_dir():
            shutil.rmtree(inputs.output)
        inputs.output.unlink(missing_ok=True)
        yield inputs


def time_function(directory, feature, interface, sizes):
    function = FEATURES[feature][interface]
    times = []
    for inputs in iterate_inputs(directory, sizes):
        arguments = [getattr(inputs, name) for name in inspect.signature(function).parameters]
        times.append(measure_seconds(function, *arguments))
    return summarize_times(times, sizes, read_peak_mib())


def time_command(directory, command_line, sizes):
    times = []
    import_path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    with tempfile.TemporaryDirectory() as kernel_cache:
        variables = {"JAX_COMPILATION_CACHE_DIR": kernel_cache, "PYTHONPATH": import_path}
        for inputs in iterate_inputs(directory, sizes):
            arguments = command_line.format(step_count=inputs.size.step_count).split()
            command = [sys.executable, "-c", COMMAND_SCRIPT, *arguments]
            stdout, elapsed = time_call(
                subprocess.check_output, command, env=os.environ | variables, cwd=inputs.directory
            )
            times.append(elapsed)
    return summarize_times(times, sizes, int(stdout.split()[-1]))


def summarize_times(times, sizes, peak_memory):
    return {
        "first": times[0],
        **dict(zip(sizes, times[1::2], strict=True)),
        "peak MiB": peak_memory,
    }


def time_feature(directory, feature, sizes):
    """Return a row of times for each interface of `feature`."""
    rows = {
        interface: time_command(directory, call, sizes)
        if isinstance(call, str)
        else run_in_subprocess(time_function, directory, feature, interface, sizes)
        for interface, call in FEATURES[feature].items()
    }
    table = pd.DataFrame(rows).T
    if len(sizes) > 1:
        added_time = table[sizes[-1]] - table["small"]
        table["against first row"] = added_time / added_time.iloc[0]
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", choices=[*FEATURES, "all"], default=["report"])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["small", "usual"])
    arguments = parser.parse_args()
    features = list(FEATURES) if "all" in arguments.features else arguments.features
    sizes = list(dict.fromkeys(["small", *arguments.sizes]))
    commands = " ".join(FEATURES[feature].get("command", "") for feature in features)
    model_names = [name for name in ("classifier", "segmenter") if f"../{name}" in commands]
    rng = np.random.default_rng(1)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        for inputs in iterate_inputs(directory, sizes):
            write_inputs(inputs, rng)
        run_in_subprocess(write_models, directory, model_names)
        for feature in features:
            table = time_feature(directory, feature, sizes)
            print(f"\n{feature}, in seconds\n{table.round(2).to_string()}", flush=True)


if __name__ == "__main__":
    main()
