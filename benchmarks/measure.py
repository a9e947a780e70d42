"""Time and peak memory of the measurements on a coke-like mask of a mosaic's size.

python benchmarks/measure.py [--shape 12144 12659] [--pore-size 40]
"""

import argparse

import numpy as np
from measuring import read_peak_mib, time_call
from PIL import Image

from coalscope import measure


def make_coke_mask(shape, pore_size):
    """Half pore (0), the rest in two textures (1 and 2), with small pores in the walls."""
    rng = np.random.default_rng(0)

    def threshold_noise(size, level=128):
        coarse = rng.integers(0, 256, (shape[0] // size + 2, shape[1] // size + 2), np.uint8)
        return np.asarray(Image.fromarray(coarse).resize(shape[::-1], Image.BICUBIC)) > level

    mask = threshold_noise(pore_size // 2) + np.uint8(1)
    mask[threshold_noise(pore_size) | threshold_noise(max(pore_size // 6, 1), 250)] = 0
    return mask


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=[12144, 12659])
    parser.add_argument("--pore-size", type=int, default=40, help="in pixels")
    args = parser.parse_args()
    mask = make_coke_mask(args.shape, args.pore_size)
    steps = {
        "composition": lambda: measure.composition(mask),
        "point count": lambda: measure.point_count(mask, min(args.shape) / 25),
        "sample points": lambda: measure.sample_points(mask, 500, random_state=0),
        "pores": lambda: measure.pores(mask, 0, pixel_size=0.5),
        "wall thickness": lambda: measure.wall_thickness(mask, 0, pixel_size=0.5),
    }
    total = 0
    for name, step in steps.items():
        table, elapsed = time_call(step)
        total += elapsed
        peak = read_peak_mib() / 1024
        print(f"{name:15}{elapsed:7.2f} s  peak {peak:.2f} GiB  {len(table)} rows")
    print(f"{'all':15}{total:7.2f} s")


if __name__ == "__main__":
    main()
