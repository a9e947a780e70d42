"""Time `stitch_tiles` on a simulated stage scan, beside m2stitch, and measure both errors.

    python benchmarks/stitching.py                 # 3 x 3 tiles of 5 megapixels
    python benchmarks/stitching.py --grid 10 10 --peer PYTHON_WITH_M2STITCH

coalscope reads JPEG tiles, positions them with no prior, blends them and writes the pyramid.
m2stitch is told each tile's grid cell and nominal position, and only reads and positions them.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

TILE_SIZE = np.array([2048, 2448])
OVERLAP = 0.1  # of each side
STAGE_ERROR = 10  # pixels, at most
PERIODS = (1531, 1201)  # pixels; coprime, so that the sum of two periodic fields never repeats


def write_tiles(directory, grid_shape):
    """Write RGB tiles of a porous texture, with shading and noise, and return their corners."""
    rng = np.random.default_rng(0)
    fields = [rng.standard_normal((period, period), np.float32) for period in PERIODS]
    fields = [
        25 * gaussian_filter(field, 12, mode="wrap") + gaussian_filter(field, 2, mode="wrap")
        for field in fields
    ]
    cells = np.array(list(np.ndindex(*grid_shape)))
    corners = (cells * TILE_SIZE * (1 - OVERLAP)).astype(int)
    corners += rng.integers(0, 2 * STAGE_ERROR + 1, corners.shape)
    y, x = np.ix_(*(np.linspace(-1, 1, side, dtype=np.float32) for side in TILE_SIZE))
    shading = 1 - 0.1 * (y**2 + x**2)
    for index, corner in enumerate(corners):
        rows, columns = map(np.arange, corner, corner + TILE_SIZE, strict=True)
        a, b = (field[rows % len(field)][:, columns % len(field)] for field in fields)
        gray = (100 + 70 * np.tanh(3 * (a + b)) + 30 * np.sin(9 * a * b)) * shading
        gray += 2 * rng.standard_normal(gray.shape, np.float32)
        pixels = np.dstack([(gray * gain).clip(0, 255).astype(np.uint8) for gain in (1, 0.95, 0.8)])
        Image.fromarray(pixels).save(directory / f"tile_{index:03}.jpg", quality=90)
    return corners


def run_coalscope(directory, grid_shape):
    from coalscope.mosaic import stitch_tiles

    result = stitch_tiles(directory, directory / "mosaic.ome.tif", verbose=False)
    return list(result.positions.values())


def run_m2stitch(directory, grid_shape):
    import m2stitch

    tiles = np.array([Image.open(path).convert("L") for path in sorted(directory.glob("*.jpg"))])
    cells = np.array(list(np.ndindex(*grid_shape)))
    table, _ = m2stitch.stitch_images(
        tiles,
        position_indices=cells,
        position_initial_guess=cells * TILE_SIZE * (1 - OVERLAP),
        row_col_transpose=False,
        ncc_threshold=0.1,  # with its defaults, it finds no pair in these tiles
    )
    return table[["y_pos", "x_pos"]].to_numpy().tolist()


def measure_run(name, directory, grid_shape):
    """Run one stitcher in this process, and print its positions and costs as JSON."""
    start = time.perf_counter()
    positions = {"coalscope": run_coalscope, "m2stitch": run_m2stitch}[name](directory, grid_shape)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    peak_kib = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    costs = {
        "seconds": round(time.perf_counter() - start, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_mib": peak_kib // 1024,
    }
    print(json.dumps([positions, costs]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grid", nargs=2, type=int, default=[3, 3], help="rows and columns")
    parser.add_argument("--peer", help="a Python interpreter that has m2stitch")
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.run:
        measure_run(arguments.run[0], Path(arguments.run[1]), arguments.grid)
        return
    with TemporaryDirectory() as directory:
        corners = write_tiles(Path(directory), arguments.grid)
        for name, python in {"coalscope": sys.executable, "m2stitch": arguments.peer}.items():
            if python:
                options = ["--run", name, directory, "--grid", *map(str, arguments.grid)]
                output = subprocess.check_output([python, __file__, *options])
                positions, costs = json.loads(output.splitlines()[-1])
                errors = positions - corners
                max_error = float(np.abs(errors - errors[0]).max())
                print(name, len(corners), "tiles", costs | {"max_error_pixels": max_error})


if __name__ == "__main__":
    main()
