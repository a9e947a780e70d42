"""The accuracy of the texture classifiers, and the stability of the paper's descriptors.

python benchmarks/texture_accuracy.py DATA [--parts accuracy conditions stability]
"""

import argparse
import re
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import ndimage
from skimage.feature import local_binary_pattern
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from coalscope import GLCM, MFDFA2D, MaceralClassifier, io
from coalscope.texture.robustness import feature_stability

TRAIN_COUNT = 40  # images of each class
TEST_COUNT = 20
SPLIT_COUNT = 5
PATCH_SIDE = 227
MAX_PATCHES_PER_IMAGE = 12
CHANGES = {
    "unchanged": lambda image: image,
    "exposure x0.6": lambda image: 0.6 * image,
    "red x1.06, blue x0.92": lambda image: image * [1.06, 1, 0.92],
    "gamma 1.4": lambda image: 255 * (image / 255) ** 1.4,
    "blur of one pixel": lambda image: ndimage.gaussian_filter(image / 1, (1, 1, 0)),
}


def generate_splits(images, labels):
    """Yield training and test indices. No test image was used to choose the defaults."""
    rng = np.random.default_rng(2027)
    is_full_size = np.array([image.shape == (200, 200) for image in images])
    development = []
    for label in np.unique(labels):
        members = np.flatnonzero(is_full_size & (labels == label))
        development.extend(rng.permutation(members)[: min(TRAIN_COUNT, len(members) - TEST_COUNT)])
    for seed in range(SPLIT_COUNT):
        rng = np.random.default_rng(seed)
        train = []
        test = []
        for label in np.unique(labels):
            members = np.flatnonzero(labels == label)
            held_out = rng.permutation(np.setdiff1d(members, development))[:TEST_COUNT]
            test.extend(held_out)
            train.extend(rng.permutation(np.setdiff1d(members, held_out))[:TRAIN_COUNT])
        yield train, test


def compute_lbp_histograms(image):
    """Return histograms of uniform local binary patterns at radii 1, 2 and 3."""
    codes = {r: local_binary_pattern(image, 8 * r, r, "uniform").astype(int) for r in (1, 2, 3)}
    counts = [np.bincount(code.ravel(), minlength=8 * r + 2) for r, code in codes.items()]
    return np.concatenate(counts) / image.size


def measure_accuracy(data):
    grid = {"svc__C": 4.0 ** np.arange(6), "svc__gamma": 4.0 ** np.arange(-6, 0)}
    search = GridSearchCV(make_pipeline(StandardScaler(), SVC()), grid)
    rows = []
    for set_name in "neu", "kth_tips":
        images, y = io.read_class_folders(data / set_name)
        y = np.asarray(y)
        contenders = {
            "the paper's three descriptors": (search, MFDFA2D("paper").fit_transform(images)),
            "GLCM": (search, GLCM().fit_transform(images)),
            "local binary patterns": (search, [*map(compute_lbp_histograms, images)]),
            "MFDFA2D()": (search, MFDFA2D(standardize=False).fit_transform(images)),
            "MaceralClassifier()": (MaceralClassifier(), images),
        }
        for train, test in generate_splits(images, y):
            for name, (model, X) in contenders.items():
                fitted = clone(model).fit([X[i] for i in train], y[train])
                rows.append((set_name, name, 100 * fitted.score([X[i] for i in test], y[test])))
    table = pd.DataFrame(rows, columns=["set", "model", "accuracy"])
    return table.pivot_table("accuracy", "model", "set", sort=False)


def measure_conditions(data):
    """Score central patches of `mudstone` in five folds by specimen, with changed test images."""
    paths, y = io.read_class_folders(data / "mudstone", paths=True)
    specimens = np.array([re.search(r"\d+", Path(path).name)[0] for path in paths], int)
    X = np.array([io.read_image(path) for path in paths])
    top, left = (np.array(X.shape[1:3]) - PATCH_SIDE) // 2
    X = X[:, top : top + PATCH_SIDE, left : left + PATCH_SIDE]
    rows = []
    for train, test in StratifiedGroupKFold(5, shuffle=True, random_state=0).split(X, y, specimens):
        model = MaceralClassifier().fit(X[train], y[train], groups=specimens[train])
        for name, change in CHANGES.items():
            images = [np.rint(change(image)).clip(0, 255).astype(np.uint8) for image in X[test]]
            alone = model.predict(images) == y[test]
            grouped = model.predict(images, groups=[0] * len(test)) == y[test]
            rows += [(name, *pair) for pair in zip(alone, grouped, strict=True)]
    table = pd.DataFrame(rows, columns=["change", "each alone", "as one group"])
    return 100 * table.groupby("change", sort=False).mean()


def extract_patches(path):
    """Return disjoint patches from a centered grid."""
    image = np.asarray(io.read_image(path))
    tops, lefts = (
        range(length % PATCH_SIDE // 2, length - PATCH_SIDE + 1, PATCH_SIDE)
        for length in image.shape[:2]
    )
    patches = [image[y : y + PATCH_SIDE, x : x + PATCH_SIDE] for y in tops for x in lefts]
    count = min(MAX_PATCHES_PER_IMAGE, len(patches))
    return [patches[index] for index in np.linspace(0, len(patches) - 1, count).astype(int)]


def measure_stability(data):
    """Return relative errors in per cent on coal patches, under the worst degradation."""
    directories = data / "coal/labelled/images", data / "coal/unlabelled"
    paths = [path for directory in directories for path in io.list_images(directory)]
    X = [patch for path in paths for patch in extract_patches(path)]
    transformers = MFDFA2D(features="paper"), GLCM(correlation="paper")
    columns = {
        summary: pd.concat(feature_stability(t, X, summary=summary) for t in transformers).max(
            axis=1
        )
        for summary in ("mean", "max")
    }
    return 100 * pd.DataFrame(columns).rename_axis(f"{len(X)} patches")


PARTS = {
    "accuracy": measure_accuracy,
    "conditions": measure_conditions,
    "stability": measure_stability,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of image sets")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    for part in arguments.parts:
        print(part, PARTS[part](arguments.data).round(1).to_string(), sep="\n", flush=True)
