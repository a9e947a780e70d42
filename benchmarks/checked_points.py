"""The error and coverage of a composition from checked points, with the true masks answering.

    python benchmarks/checked_points.py DATA CACHE --sets lumenstone uhcs superalloy

DATA/SET holds train/ and test/, each with images/ and masks/, and strokes/. CACHE keeps the models,
which are trained if absent (SET_masks.model, SET_strokes.model), and their
predictions. The test images of a set are the fields of one specimen. The models are:

masks, strokes  trained on the whole training masks, or on the strokes
bad             the strokes model on images of gamma 2.5, with the light correction switched off
unrelated       the masks model's outputs, turned by 180 degrees: confident, and wrong

Each line of JSON gives, in percentage points, the RMS error over classes and trials, beside that of
a plain count of random points; the mean half-width; and the lowest coverage among the classes over
0.5%, on the whole area and with the commonest class excluded as resin would be. Coverage is of the
imaged area's composition, by the points' interval alone. With `--fields N`, each trial first draws
N quarter images with replacement, and coverage is of the whole set's, by the full interval.
"""

import argparse
import json
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np

import coalscope
from coalscope import io, measure
from coalscope.data.labels import compute_entropy
from coalscope.measure.sampling import Stratification, read_risk_levels

MODELS = ("masks", "strokes", "bad", "unrelated")
TRAINING_STEPS = {"masks": 600, "strokes": 400}
BAD_GAMMA = 2.5
MIN_PERCENT = 0.5  # rarer classes are not scored for coverage
MAP_CELL = 32  # pixels; the resolution of the uncertainty maps that `coalscope segment` writes
STROKES_UNLABELLED = 99
STOPPING_STEP = 25  # points between looks at the precision


class CachedStratification(Stratification):
    """Keeps the pixels of each cell, so that repeated draws read the masks once."""

    def __init__(self, masks, maps):
        super().__init__(masks, maps, range(len(masks)), None)
        read_block = cache(lambda f, *rows: read_risk_levels(masks[f], maps[f], slice(*rows)))
        self.positions = []
        for cell in self.cells.itertuples():
            labels, levels = read_block(cell.field, cell.top, cell.bottom)
            offsets = np.argwhere((labels == cell.label) & (levels == cell.level))
            self.positions.append(offsets + np.array([cell.top, 0]))

    def locate_pixels(self, cell_indices, ranks):
        pairs = zip(cell_indices, ranks, strict=True)
        return np.array([self.positions[cell][rank] for cell, rank in pairs])


def load_model(data, cache_directory, set_name, source):
    path = cache_directory / f"{set_name}_{source}.model"
    if not path.exists():
        masks = data / set_name / ("train/masks" if source == "masks" else "strokes")
        pairs = io.find_pairs(data / set_name / "train/images", masks).pairs
        model = coalscope.CokeNetSegmenter(
            max_steps=TRAINING_STEPS[source], ignore_label=STROKES_UNLABELLED, random_state=0
        )
        model.fit([image for image, _ in pairs], [np.asarray(io.read_mask(m)) for _, m in pairs])
        coalscope.save(model, path)
    return coalscope.load(path)


def load_fields(data, cache_directory, set_name, model_name):
    """Return the true masks, the predicted masks and the uncertainty maps of the test images."""
    if model_name == "unrelated":
        truths, *outputs = load_fields(data, cache_directory, set_name, "masks")
        return truths, *([np.rot90(array, 2).copy() for array in arrays] for arrays in outputs)
    path = cache_directory / f"{set_name}_{model_name}.npz"
    if not path.exists():
        is_bad = model_name == "bad"
        model = load_model(data, cache_directory, set_name, "strokes" if is_bad else model_name)
        model.set_params(force=True, match_light=not is_bad)
        arrays = []
        test = data / set_name / "test"
        for image_path, mask_path in io.find_pairs(test / "images", test / "masks").pairs:
            image = np.asarray(io.read_image(image_path))
            image = (255 * (image / 255) ** BAD_GAMMA).astype(np.uint8) if is_bad else image
            probabilities = model.predict_proba([image])[0]
            labels = model.classes_[probabilities.argmax(axis=-1)].astype(np.uint8)
            arrays += [io.read_mask(mask_path), labels, compute_entropy(probabilities)]
        np.savez(path, *arrays)
    arrays = list(np.load(path).values())
    return arrays[::3], arrays[1::3], arrays[2::3]


def average_cells(entropy):
    edges = [np.arange(0, side, MAP_CELL) for side in entropy.shape]
    sums = np.add.reduceat(np.add.reduceat(entropy, edges[0], 0, float), edges[1], 1)
    return sums / np.outer(
        *(np.diff(e, append=n) for e, n in zip(edges, entropy.shape, strict=True))
    )


def split_quarters(arrays):
    halves = (half for array in arrays for half in np.array_split(array, 2))
    return [quarter for half in halves for quarter in np.array_split(half, 2, axis=1)]


def answer_points(points, truths, classes, arguments, rng):
    """Read the truth at each point. Errors are uniform; "cannot tell" hides the second class."""
    positions = zip(points["field"], points["row"], points["column"], strict=True)
    labels = np.array([int(truths[field][row, column]) for field, row, column in positions], object)
    for index in np.flatnonzero(rng.random(len(labels)) < arguments.error_rate):
        labels[index] = int(rng.choice(classes[classes != labels[index]]))
    is_hidden = (labels == classes[1]) & (rng.random(len(labels)) < arguments.cannot_tell_rate)
    return points.assign(label=np.where(is_hidden, measure.CANNOT_TELL, labels))


def stop_at_target(points, tallies, names, target):
    """Return the first prefix, in steps of `STOPPING_STEP`, whose half-width meets `target`."""
    for count in range(STOPPING_STEP, len(points), STOPPING_STEP):
        if (
            measure.estimate_precision(tallies, points[:count], target, names=names).more_points
            == 0
        ):
            return points[:count]
    return points


def run_trials(truths, masks, maps, arguments):
    rng = np.random.default_rng(arguments.seed)
    pixel_counts = np.bincount(np.concatenate([truth.ravel() for truth in truths]))
    classes = np.argsort(-pixel_counts)[: np.count_nonzero(pixel_counts)]
    fractions = pixel_counts[classes] / pixel_counts.sum()
    accuracy = sum((a == b).sum() for a, b in zip(truths, masks, strict=True)) / pixel_counts.sum()
    true_percents = 100 * np.append(fractions, fractions[1:] / fractions[1:].sum())
    names = {int(label): str(label) for label in classes}
    if arguments.fields:
        truths, masks, maps = map(split_quarters, (truths, masks, maps))
    maps = [{"coarse": average_cells(m), "full": m, "none": None}[arguments.maps] for m in maps]
    tallies = [measure.Tally.of(mask) for mask in masks]
    fields = range(len(masks))
    design = None if arguments.fields else CachedStratification(masks, maps)
    columns = (
        ["percent", "low", "high"] if arguments.fields else ["percent", "points_low", "points_high"]
    )
    results, point_counts, model_percents = [], [], []
    for _ in range(arguments.trials):
        if design is None:
            fields = rng.integers(len(masks), size=arguments.fields)
            points = measure.sample_points(
                [masks[f] for f in fields],
                arguments.points,
                uncertainty=[maps[f] for f in fields],
                random_state=rng,
            )
        else:
            points = design.draw_points(arguments.points, rng)
        points = answer_points(points, [truths[f] for f in fields], classes, arguments, rng)
        if arguments.target:
            points = stop_at_target(points, [tallies[f] for f in fields], names, arguments.target)
        point_counts.append(len(points))
        table = measure.composition(
            [tallies[f] for f in fields], names=names, minerals=classes[0], checked_points=points
        ).loc[list(names.values())]
        model_percents.append(table["model_percent"].to_numpy())
        ratios = table.reindex(columns=["mineral_free", "mineral_free_low", "mineral_free_high"])
        results.append(np.vstack([table[columns], ratios[1:]]))
    estimates, lows, highs = np.moveaxis(results, 2, 0)
    coverage = 100 * ((lows <= true_percents) & (true_percents <= highs)).mean(axis=0)
    coverage[true_percents <= MIN_PERCENT] = np.inf
    plain = slice(len(classes))
    errors = (estimates - true_percents)[:, plain]
    plain_variance = np.mean(1e4 * fractions * (1 - fractions))
    return {
        "accuracy": 100 * accuracy,
        "points": np.mean(point_counts),
        "model_rms": np.sqrt(np.mean((np.array(model_percents) - true_percents[plain]) ** 2)),
        "rms": np.sqrt(np.mean(errors**2)),
        "plain_150": np.sqrt(plain_variance / 150),
        "plain_500": np.sqrt(plain_variance / 500),
        "largest_bias": np.abs(errors.mean(axis=0)).max(),
        "half_width": np.mean((highs - lows)[:, plain]) / 2,
        "coverage": coverage[plain].min(),
        "ratio_coverage": coverage[plain.stop :].min(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--sets", nargs="+", default=["lumenstone", "uhcs", "superalloy"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--maps", choices=["coarse", "full", "none"], default="coarse")
    parser.add_argument("--points", type=int, default=150)
    parser.add_argument("--fields", type=int, default=0)
    parser.add_argument("--target", type=float, help="stop early at this half-width")
    parser.add_argument("--error-rate", type=float, default=0)
    parser.add_argument("--cannot-tell-rate", type=float, default=0)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    for set_name, model_name in product(arguments.sets, arguments.models):
        fields = load_fields(arguments.data, arguments.cache, set_name, model_name)
        scores = {
            key: round(float(value), 2) for key, value in run_trials(*fields, arguments).items()
        }
        print(json.dumps({"set": set_name, "model": model_name} | scores), flush=True)


if __name__ == "__main__":
    main()
