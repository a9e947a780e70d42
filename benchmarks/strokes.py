"""Learning from strokes: CokeNetSegmenter against a random forest on multiscale filters.

    python benchmarks/strokes.py DATA --sets superalloy uhcs pores --seeds 0 1 2

DATA/SET holds train/ and test/, each with images/ and masks/, and strokes/: masks named after some
training images, in which 99 is unlabelled. The set "pores" is simulated. Each run prints one line
of JSON, and has a process of its own, so that it pays for its own compilation. Choose settings with
`--score-on validation`, which scores the training images that have no strokes.
"""

import time

import numpy as np
from measuring import compare_models
from scipy import ndimage
from skimage.draw import ellipse
from skimage.feature import multiscale_basic_features
from skimage.morphology import skeletonize
from skimage.segmentation import find_boundaries
from sklearn.ensemble import RandomForestClassifier

from coalscope import CokeNetSegmenter, io, metrics

UNLABELED = 99
PORE = 0
WALL = 1


def read_set(directory, score_on):
    """Return the images with strokes, their strokes, the images to score on, and their masks."""
    pairs = io.find_pairs(directory / "train/images", directory / "strokes").pairs
    painted = [image for image, _ in pairs]
    split = directory / ("test" if score_on == "test" else "train")
    scored = [
        p for p in io.find_pairs(split / "images", split / "masks").pairs if p[0] not in painted
    ]
    return [
        [np.asarray(read(pair[side])) for pair in group]
        for group in (pairs, scored)
        for side, read in enumerate((io.read_image, io.read_mask))
    ]


def simulate_section(rng, side=384):
    """Return a noisy image of sharp pores, with walls down to three pixels, and its mask."""
    pores = np.zeros((side, side), bool)
    for _ in range(45):
        pore = np.zeros_like(pores)
        radius = rng.uniform(6, 45)
        axes = radius, radius * rng.uniform(0.6, 1)
        pore[ellipse(*rng.uniform(0, side, 2), *axes, pore.shape, rng.uniform(0, np.pi))] = True
        if pores.any():
            pore &= ndimage.distance_transform_edt(~pores) > 3
        pores |= ndimage.binary_opening(pore, iterations=2)
    mosaic = ndimage.gaussian_filter(rng.normal(size=pores.shape), 2.5)
    image = np.where(pores, 60, 160 + 15 * mosaic / mosaic.std()) + rng.normal(0, 8, pores.shape)
    return image.clip(0, 255).astype(np.uint8), np.where(pores, PORE, WALL).astype(np.uint8)


def simulate_strokes(mask, rng, count=3, margin=7):
    """Return wandering strokes, which keep five pixels from every edge."""
    strokes = np.full_like(mask, UNLABELED)
    for label in (PORE, WALL):
        is_interior = ndimage.distance_transform_edt(np.pad(mask == label, 1))[1:-1, 1:-1] > margin
        path = np.zeros_like(is_interior)
        for point in rng.choice(np.argwhere(is_interior), count).astype(float):
            for angle in rng.normal(rng.uniform(0, 2 * np.pi) * np.eye(60)[0], 0.2).cumsum():
                next_point = point + np.array([np.sin(angle), np.cos(angle)])
                if is_interior[*next_point.astype(int)]:
                    path[*next_point.astype(int)] = True
                    point = next_point
        strokes[ndimage.binary_dilation(path, iterations=2)] = label
    return strokes


def simulate_pores(seed):
    rng = np.random.default_rng(seed)
    images, masks = zip(*[simulate_section(rng) for _ in range(6)], strict=True)
    return images[:2], [simulate_strokes(mask, rng) for mask in masks[:2]], images[2:], masks[2:]


def score_outlines(truth, masks):
    """Return the outline within a pixel of the truth, the thin walls kept, and porosity's error."""
    is_near = []
    is_retained = []
    for true, predicted in zip(truth, masks, strict=True):
        outlines = [
            find_boundaries(mask, mode="inner", background=WALL) for mask in (true, predicted)
        ]
        for source, target in (outlines, outlines[::-1]):
            is_near.append(ndimage.distance_transform_edt(~target)[source] <= 1)
        thin = skeletonize(true == WALL) & (ndimage.distance_transform_edt(true == WALL) <= 2)
        is_retained.append(predicted[thin] == WALL)
    return {
        "outline_within_a_pixel": np.concatenate(is_near).mean(),
        "thin_walls_kept": np.concatenate(is_retained).mean(),
        "porosity_error": 100 * (np.equal(masks, PORE).mean() - np.equal(truth, PORE).mean()),
    }


def run_coalscope(images, strokes, scored, seed, arguments):
    model = CokeNetSegmenter(
        max_time=arguments.max_time, ignore_label=UNLABELED, random_state=seed, verbose=False
    )
    start_time = time.perf_counter()
    model.set_params(**arguments.options).fit(images, strokes)
    details = {"seconds": time.perf_counter() - start_time, "steps": model.n_steps_}
    return model.predict(scored), details


def run_forest(images, strokes, scored, seed, arguments):
    """As in ilastik: 100 trees on smoothed intensity, edges and curvature at five scales."""

    def compute_features(image):
        return multiscale_basic_features(np.atleast_3d(image), sigma_min=1, channel_axis=-1)

    start_time = time.perf_counter()
    X = np.concatenate(
        [compute_features(x)[y != UNLABELED] for x, y in zip(images, strokes, strict=True)]
    )
    forest = RandomForestClassifier(n_jobs=-1, random_state=seed)
    forest.fit(X, np.concatenate([y[y != UNLABELED] for y in strokes]))
    details = {"seconds": time.perf_counter() - start_time}
    tables = ((compute_features(x).reshape(-1, X.shape[1]), x.shape[:2]) for x in scored)
    return [forest.predict(table).reshape(shape) for table, shape in tables], details


MODELS = {"coalscope": run_coalscope, "forest": run_forest}


def run_benchmark(arguments, name, seed, model):
    simulated = name == "pores"
    *data, truth = (
        simulate_pores(seed) if simulated else read_set(arguments.data / name, arguments.score_on)
    )
    masks, details = MODELS[model](*data, seed, arguments)
    iou = metrics.segmentation_scores(truth, masks)["iou"]
    setting = {"set": name, "model": model, "seed": seed, "scored_on": arguments.score_on}
    scores = {"mean_iou": iou.mean(), "iou": iou.round(4).tolist()}
    return setting | scores | (score_outlines(truth, masks) if simulated else {}) | details


if __name__ == "__main__":
    compare_models(
        __doc__, run_benchmark, MODELS, ["superalloy", "uhcs", "lumenstone", "pores"], max_time=60
    )
