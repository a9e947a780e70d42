"""How a segmenter copes with other lights, magnifications and materials.

    python benchmarks/conditions.py DATA MODELS [PART ...]

The parts are light, shading, blend, crops, sizes, material and time; the default is time, which
alone needs a quiet machine. MODELS is a directory in which each set's model, SET.model, is trained
with the defaults unless it is there.
"""

import copy
import sys
import warnings
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from io import BytesIO
from pathlib import Path
from timeit import repeat

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage import data as skimage_data
from sklearn.datasets import load_sample_images

from coalscope import CokeNetSegmenter, io, load, metrics, save
from coalscope.conditions import Conditions, DoubtfulImageWarning, Sample, read_mirror
from coalscope.data import Micrograph

DATA_DIRECTORY, MODEL_DIRECTORY = map(Path, sys.argv[1:3])
SET_NAMES = "lumenstone", "superalloy", "uhcs"
SLIGHT_TINT = (1.03, 1, 0.96)
WARM_TINT = (1.06, 1, 0.92)
LIGHTS = {  # gains and gamma
    "same": (1, 1),
    "x0.6": (0.6, 1),
    "red x1.03, blue x0.96": (SLIGHT_TINT, 1),
    "red x1.06, blue x0.92": (WARM_TINT, 1),
    "gamma 1.4": (1, 1.4),
}
CROP_SIZE = 128  # pixels
MIN_CROP_PURITY = 0.97
MIRROR_LEVEL = 200  # of 255
PYRRHOTITE = 5  # its label in lumenstone
FOREIGN_PATTERNS = {
    "lumenstone": "lumenstone/test/images/*",
    "superalloy": "superalloy/test/images/*",
    "uhcs": "uhcs/test/images/*",
    "coal": "coal/[ur]*/*",
    "coke": "coke/*",
    "mudstone": "mudstone/*/*",
    "neu": "neu/*/*",
    "kth_tips": "kth_tips/*/*",
}
MAX_FOREIGN_IMAGES = 10  # of each set
PHOTOGRAPH_NAMES = (
    "astronaut",
    "camera",
    "chelsea",
    "coffee",
    "coins",
    "rocket",
    "hubble_deep_field",
)


@cache
def get_model(name):
    path = MODEL_DIRECTORY / f"{name}.model"
    if not path.exists():
        parts = ("unlabelled", "strokes") if name == "coal" else ("train/images", "train/masks")
        pairs = io.read_pairs(*(DATA_DIRECTORY / name / part for part in parts))
        save(CokeNetSegmenter(random_state=0).fit(*pairs), path)
    return load(path).set_params(force=True)


@cache
def read_split(name, split="test"):
    directory = DATA_DIRECTORY / name / split
    images, masks = io.read_pairs(directory / "images", directory / "masks")
    return [np.asarray(image) for image in images], [np.asarray(mask) for mask in masks]


def disable_matching(model):
    return copy.copy(model).set_params(match_light=False)


def quantize_values(values):
    return np.uint8(np.rint(values).clip(0, 255))


def apply_light(image, gains, gamma=1):
    return quantize_values(255 * np.multiply(gains, (image / 255) ** gamma))


def compress_jpeg(image):
    Image.fromarray(image).save(file := BytesIO(), "JPEG", quality=40)
    return np.asarray(Image.open(file))


def format_counts(assessments):
    counts = Counter(assessment.familiarity for assessment in assessments)
    return f"{counts['unfamiliar']} refused and {counts['doubtful']} doubtful of {len(assessments)}"


def list_lights(image):
    return {
        name: light for name, light in LIGHTS.items() if image.ndim == 3 or not np.ndim(light[0])
    }


def measure_light():
    """Print the mean IoU with no matching, as one specimen, and with each field by itself."""
    for name in SET_NAMES:
        model = get_model(name)
        images, masks = read_split(name)
        specimens = [name] * len(images)
        for light_name, light in list_lights(images[0]).items():
            X = [apply_light(image, *light) for image in images]
            print(
                f"{name}, {light_name}: unmatched {disable_matching(model).score(X, masks):.3f}, "
                f"one specimen {model.score(X, masks, specimens):.3f}, "
                f"alone {model.score(X, masks):.3f} ({format_counts(model.assess(X))})",
                flush=True,
            )


def measure_shading():
    """Print the mean IoU of lumenstone with corners 25% darker, without and with a mirror."""
    model = get_model("lumenstone")
    images, masks = read_split("lumenstone")
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in masks[0].shape), indexing="ij")
    lamp = (1 - 0.125 * (x**2 + y**2))[..., None]
    X = [apply_light(image, lamp) for image in images]
    mirror = quantize_values(MIRROR_LEVEL * lamp)
    print(f"shaded {model.score(X, masks):.3f}, mirror {model.score(X, masks, mirror=mirror):.3f}")


def measure_blend():
    """Print class percentages where the fields of one specimen differ in rank, or in light."""
    coals = [io.read_image(path) for path in io.list_images(DATA_DIRECTORY / "coal/reflectance")]
    model = get_model("coal")
    (vitrinite,) = (label for label, name in model.class_names_.items() if name == "vitrinite")
    for gain in 1, 0.7:
        X = [apply_light(np.asarray(image), gain) for image in coals]
        for mode, groups in {"alone": None, "one specimen": [0] * len(X)}.items():
            percents = [
                f"{100 * np.mean(mask == vitrinite):.1f}" for mask in model.predict(X, groups)
            ]
            print(f"three coals x{gain}, {mode}: vitrinite {', '.join(percents)}%")
    model = get_model("lumenstone")
    images, masks = read_split("lumenstone")
    for name, indices in {"first three": (0, 1, 2), "last three": (3, 4, 5)}.items():
        X = [
            apply_light(x, SLIGHT_TINT) if index in indices else x for index, x in enumerate(images)
        ]
        groups = [0] * len(X)
        labels = model.predict(X, groups)
        assessments = model.assess(X, groups)
        corrected = [index for index, result in enumerate(assessments) if result.corrections]
        print(
            f"lumenstone, {name} tinted: mean IoU {metrics.mean_iou(masks, labels):.3f}, "
            f"corrected {corrected}, {format_counts(assessments)}"
        )


def measure_crops():
    """Print how crops of one phase fare under a warmer lamp, without and with a pair of mirrors."""
    crops = [
        image[region]
        for image, mask in zip(*read_split("lumenstone"), strict=True)
        for row, column in np.ndindex(mask.shape[0] // CROP_SIZE, mask.shape[1] // CROP_SIZE)
        for region in [np.s_[row * CROP_SIZE :, column * CROP_SIZE :]]
        if np.mean(mask[region][:CROP_SIZE, :CROP_SIZE] == PYRRHOTITE) >= MIN_CROP_PURITY
    ]
    crops = [crop[:CROP_SIZE, :CROP_SIZE] for crop in crops]
    mirror = np.full((CROP_SIZE, CROP_SIZE, 3), MIRROR_LEVEL, np.uint8)
    model = copy.copy(get_model("lumenstone"))
    model.conditions_ = replace(model.conditions_, mirror=read_mirror(mirror))
    for gains in 1, WARM_TINT:
        X = [apply_light(crop, gains) for crop in crops]
        modes = {
            "alone": {},
            "one specimen": {"groups": [0] * len(X)},
            "mirrors": {"mirror": apply_light(mirror, gains)},
        }
        for mode, options in modes.items():
            fraction = np.mean(model.predict(X, **options) == PYRRHOTITE)
            counts = format_counts(model.assess(X, **options))
            print(f"pyrrhotite crops x{gains}, {mode}: {fraction:.1%} pyrrhotite, {counts}")


def measure_sizes():
    """Print the mean IoU of superalloy at twice the magnification, and under other conditions."""
    model = copy.deepcopy(get_model("superalloy"))
    images, masks = read_split("superalloy")
    model.preprocessing_ = replace(model.preprocessing_, pixel_size=1.0)  # the set states none
    zoomed = [ndimage.zoom(x, 2, order=1, mode="reflect", grid_mode=True) for x in images]
    zoomed_masks = [mask.repeat(2, 0).repeat(2, 1) for mask in masks]
    calibrated = [Micrograph(image, pixel_size=0.5) for image in zoomed]
    other_images, other_masks = read_split("superalloy", "other_conditions")
    print(
        f"superalloy {model.score(images, masks):.3f}; twice the magnification, stated "
        f"{model.score(calibrated, zoomed_masks):.3f}, unstated "
        f"{model.score(zoomed, zoomed_masks):.3f}; other_conditions "
        f"{model.score(other_images, other_masks):.3f} "
        f"({format_counts(model.assess(other_images))})"
    )


def read_foreign_images(rng):
    images = {}
    for name, pattern in FOREIGN_PATTERNS.items():
        paths = sorted(DATA_DIRECTORY.glob(pattern))
        step = -(-len(paths) // MAX_FOREIGN_IMAGES)
        images[name] = [io.read_image(path) for path in paths[::step]]
    images["photographs"] = [
        *(getattr(skimage_data, name)() for name in PHOTOGRAPH_NAMES),
        *load_sample_images().images,
        io.read_image(DATA_DIRECTORY / "formats/Landscape_1.jpg"),
    ]
    images["blank frames"] = [io.read_image(DATA_DIRECTORY / "flat_field/mirror.png")] + [
        quantize_values(rng.normal(level, noise, (512, 512, 3)))
        for level in (0, 50, 128, 200, 255)
        for noise in (0, 2)
    ]
    return images


def measure_material():
    """Print what is refused or doubted, among a model's own images and among other materials."""
    rng = np.random.default_rng(0)
    foreign_images = read_foreign_images(rng)
    degradations = [
        lambda image: quantize_values(image + rng.normal(0, 8, image.shape)),
        partial(ndimage.gaussian_filter, sigma=1.5, axes=(0, 1)),
        compress_jpeg,
    ]
    for name in SET_NAMES:
        model = get_model(name)
        images, _ = read_split(name)
        print(f"{name}, its test images: {format_counts(model.assess(images))}")
        degraded = [degrade(image) for degrade in degradations for image in images]
        print(f"{name}, those with noise, blur or JPEG: {format_counts(model.assess(degraded))}")
        mode = "RGB" if model.n_channels_ == 3 else "L"
        for kind in sorted(foreign_images.keys() - {name}):
            X = [np.asarray(Image.fromarray(x).convert(mode)) for x in foreign_images[kind]]
            print(f"{name}, given {kind}: {format_counts(model.assess(X))}", flush=True)


def measure_time():
    """Print the time to learn lumenstone's conditions, and to assess one of its fields."""
    samples = [Sample.from_image(image) for image in read_split("lumenstone", "train")[0]]
    conditions = Conditions.from_samples(samples)
    field = read_split("lumenstone")[0][0]

    def assess_field(image):
        return conditions.assess_samples([Sample.from_image(image)])

    tasks = {
        f"learn from {len(samples)} samples": partial(Conditions.from_samples, samples),
        "learn from 4 samples": partial(Conditions.from_samples, samples[:4]),
        "sample and assess a field": partial(assess_field, field),
        "sample and assess a dim field": partial(assess_field, apply_light(field, 0.6)),
    }
    for name, task in tasks.items():
        print(f"{name}: {min(repeat(task, number=1, repeat=3)):.3f} s")


if __name__ == "__main__":
    warnings.simplefilter("ignore", DoubtfulImageWarning)
    for part in sys.argv[3:] or ["time"]:
        globals()[f"measure_{part}"]()
