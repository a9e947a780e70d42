"""The accuracy of reflectance, on simulated cameras and on three real fields.

    python benchmarks/reflectance.py DATA [--trials 400]

DATA holds flat_field/mirror.png, whose shading the cameras have, and coal/reflectance.
"""

import argparse
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import ndimage

from coalscope import ReflectanceCalibration, io
from coalscope.datasets import Camera, make_coal_reflectance
from coalscope.reflectance import blend_components, read_spots, summarize

SHAPE = (318, 424)
STANDARDS = [0, 0.59, 0.90, 1.72]
SPREAD = 0.05


def calibrate_camera(camera, rng):
    return ReflectanceCalibration().fit(camera.standards(STANDARDS, SHAPE, rng), STANDARDS)


@cache
def make_section(number):
    """A field whose vitrinite is 1% throughout, and the number of each piece of vitrinite."""
    percent, mask = make_coal_reflectance(SHAPE, 1.0, spread=0, random_state=number)
    return percent, mask, ndimage.label(mask > 0)[0]


def read_field(number, camera, calibration, draw_reflectance, rng):
    """Give each grain a reflectance. Return the readings, and the vitrinite's true values."""
    percent, mask, grains = make_section(number)
    true = draw_reflectance(grains.max() + 1)[grains]
    image = camera.photograph(percent * np.where(grains > 0, true, 1), rng)
    return read_spots(image, mask, calibration), true[mask == 1]


def read_specimen(camera, calibration, draw_reflectance, rng, fields=12):
    readings, true = zip(
        *(read_field(n, camera, calibration, draw_reflectance, rng) for n in range(fields)),
        strict=True,
    )
    return readings, np.concatenate(true)


def measure_accuracy(cameras, rng):
    rows = {}
    for name, camera in cameras.items():
        calibration = calibrate_camera(camera, rng)
        for mean in 0.4, 0.7, 1.0, 1.5, 2.0, 2.5:
            draw_reflectance = lambda count, mean=mean: rng.normal(mean, 0.03 + 0.03 * mean, count)  # noqa: E731
            readings, true = read_specimen(camera, calibration, draw_reflectance, rng)
            result = summarize(readings)
            errors = result["mean"] - true.mean(), result["std"] - true.std()
            rows[name, mean] = *errors, result["readings"], len(blend_components(readings))
    return pd.DataFrame(rows, ["error in mean", "error in std", "readings", "coals"]).T


def measure_coverage(camera, trials, rng, pool=400):
    """Specimens are drawn from pools of fields, each pool under a calibration of its own."""
    rows = {}
    for name, between in {"fields alike": 0, "fields that differ": SPREAD}.items():
        calibration, fields = calibrate_camera(camera, rng), []
        for n in range(pool):
            draw_reflectance = lambda count: rng.normal(rng.normal(1, between), SPREAD, count)  # noqa: B023, E731
            fields.append(read_field(n % 24, camera, calibration, draw_reflectance, rng)[0])
        rows[name] = {}
        for count in 1, 2, 3, 5, 10:
            result = (
                summarize([fields[n] for n in rng.choice(pool, count)]) for _ in range(trials)
            )
            rows[name][count] = 100 * np.mean(
                [summary["low"] <= 1 <= summary["high"] for summary in result]
            )
    return pd.DataFrame(rows).T.rename_axis(columns="fields")


def measure_blends(camera, rng):
    rows, calibration = [], calibrate_camera(camera, rng)
    for low in 0.6, 0.9, 1.3:
        for spread in 0.04, 0.06, 0.08:

            def draw_reflectance(count, low=low, spread=spread):
                in_second = rng.permutation(count) + rng.random() < 0.3 * count
                return rng.normal(low + 0.3 * in_second, spread)

            result = blend_components(
                read_specimen(camera, calibration, draw_reflectance, rng, fields=72)[0]
            )
            rows.append([low, spread, len(result), *result["mean"][:2], result["percent"].iloc[0]])
    return pd.DataFrame(rows, columns=["lower", "spread", "coals", "mean 1", "mean 2", "share 1"])


def measure_real_fields(directory):
    """Read grey levels by spots, and draw a line through those of the outer two fields.

    There are no masks, so vitrinite is what lies within 15% of a field's median grey.
    """
    blank = [np.full((8, 8), value, np.uint8) for value in (0, 100)]
    gray_calibration = ReflectanceCalibration(gamma=1).fit(blank, [0, 100])
    gray_levels = {}
    for certified in 0.7, 1.16, 1.79:
        image = io.read_image(directory / f"{certified}.png")
        mask = np.abs(image[..., 1] / np.median(image[..., 1]) - 1) < 0.15
        gray_levels[certified] = summarize(read_spots(image, mask, gray_calibration, of=1))
    table = pd.DataFrame(gray_levels).T[["mean", "readings"]].astype(float)
    line = np.polyfit(table["mean"].iloc[[0, 2]], table.index[[0, 2]], 1)
    return table.assign(on_line=np.polyval(line, table["mean"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--only", nargs="+", default=["accuracy", "coverage", "blends", "real"])
    args, rng = parser.parse_args(), np.random.default_rng(0)
    # The mirror is stored with a gamma, so the light falls off faster than its image does.
    light = (io.read_image(args.data / "flat_field" / "mirror.png")[..., 1] / 255) ** 2.2
    shading = ndimage.zoom(
        ndimage.gaussian_filter(light, 1), np.divide(SHAPE, light.shape), order=1
    )
    default_camera = Camera(gamma=2.2, black_level=12, noise=2, blur=1.2, shading=shading)
    cameras = {
        "gamma 2.2, 8 bits": default_camera,
        "linear, 8 bits": Camera(1, 10, noise=1, blur=1.2, shading=shading),
        "gamma 1.5, 12 bits": Camera(1.5, 5, noise=3, blur=2, shading=shading, bits=12),
    }
    parts = {
        "accuracy": lambda: measure_accuracy(cameras, rng),
        "coverage": lambda: measure_coverage(default_camera, args.trials, rng),
        "blends": lambda: measure_blends(default_camera, rng),
        "real": lambda: measure_real_fields(args.data / "coal" / "reflectance"),
    }
    for name in args.only:
        print(f"{name}\n{parts[name]().round(3).to_string()}\n", flush=True)


if __name__ == "__main__":
    main()
