"""Repeat the multifractal maceral study on a directory that holds one subdirectory for each class.

    python examples/maceral_study.py patches/ results/
    python examples/maceral_study.py --synthetic results/

It plots each class's spectra, measures the descriptors' stability, and compares the three MF-DFA
descriptors with the four GLCM statistics under the pairwise SVM. Tables are printed and saved,
with the figures, in the results directory, which must be new or empty.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from sklearn.pipeline import make_pipeline

from coalscope import GLCM, MFDFA2D, PairwiseSVC, io, metrics, mfdfa, plots
from coalscope.datasets import make_inertinite
from coalscope.texture.robustness import accuracy_under_degradation, feature_stability

DESCRIPTORS = {"MF-DFA": MFDFA2D(features="paper"), "GLCM": GLCM(correlation="paper")}


def split_by_class(y, train_count, test_count, seed):
    """Draw training and test images from each class; a small class is split in the same ratio."""
    rng = np.random.default_rng(seed)
    train = []
    test = []
    for name in np.unique(y):
        rows = rng.permutation(np.flatnonzero(y == name))[: train_count + test_count]
        cut = len(rows) * train_count // (train_count + test_count)
        train += list(rows[:cut])
        test += list(rows[cut:])
    return train, test


def convert_to_gray(image):
    return image if image.ndim == 2 else image[..., :3] @ [0.299, 0.587, 0.114]


def plot_spectra(examples):
    """Yield the paper's Figures 2 and 3, and the fits behind them."""
    results = {name: mfdfa.spectrum(convert_to_gray(image)) for name, image in examples.items()}
    yield "fluctuations", plots.fluctuations(next(iter(results.values())))
    for plot in (plots.hurst, plots.mass_exponents, plots.singularity_spectrum):
        ax = None
        for name, result in results.items():
            ax = plot(result, label=name, ax=ax)
        yield plot.__name__, ax


def measure_stability(examples):
    """Yield the paper's Figures 7 and 10, as the mean over one image of each class."""
    errors = pd.concat(feature_stability(d, list(examples.values())) for d in DESCRIPTORS.values())
    yield "relative errors", errors
    yield "stability", plots.stability_bars(errors)


def compare_classifiers(X, y, train, test):
    """Yield the paper's Tables 3 to 5, and the accuracy on degraded test images."""
    X_train, X_test = [X[i] for i in train], [X[i] for i in test]
    accuracy = {}
    for name, descriptors in DESCRIPTORS.items():
        model = make_pipeline(descriptors, PairwiseSVC()).fit(X_train, y[train])
        yield f"{name}: machines", model[-1].choices_
        yield f"{name}: scores", metrics.classification_scores(y[test], model.predict(X_test))
        accuracy[name] = accuracy_under_degradation(model, X_test, y[test])
    yield "accuracy under degradation", pd.DataFrame(accuracy)


def run_study(X, y, train, test):
    yield from compare_classifiers(X, y, train, test)
    examples = {name: X[list(y).index(name)] for name in np.unique(y)}
    yield from plot_spectra(examples)
    features = MFDFA2D(features="paper", standardize=False).fit_transform(X)
    yield "descriptors", plots.descriptor_scatter(features, y)
    yield from measure_stability(examples)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("directory", type=Path, nargs="?")
    parser.add_argument("results", type=Path)
    parser.add_argument("--synthetic", action="store_true", help="use generated images, not coal")
    parser.add_argument("--train", type=int, default=40, help="training images a class")
    parser.add_argument("--test", type=int, default=20, help="test images a class")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.synthetic == bool(args.directory):
        parser.error("give either a directory of classes or --synthetic, and a results directory")
    if args.results.exists() and any(args.results.iterdir()):
        parser.error(f"{args.results} is not empty; name a new results directory")
    return args


def main():
    args = parse_arguments()
    if args.synthetic:
        X, y = make_inertinite(args.train + args.test, random_state=args.seed)
    else:
        X, y = io.read_class_directorys(args.directory)
    train, test = split_by_class(y, args.train, args.test, args.seed)
    source = "Synthetic images" if args.synthetic else args.directory.resolve().name
    text = [f"{source}: {len(train)} images for training, {len(test)} for testing"]
    args.results.mkdir(parents=True, exist_ok=True)
    for title, result in run_study(X, y, train, test):
        if isinstance(result, pd.DataFrame):
            text.append(f"{title}\n{result.round(4).to_string()}")
        else:
            result.set_title(source, parse_math=False)
            result.figure.savefig(args.results / f"{title}.png", dpi=150)
            plt.close(result.figure)
    (args.results / "tables.txt").write_text("\n\n".join(text) + "\n", encoding="utf-8")
    print(*text, sep="\n\n")


if __name__ == "__main__":
    main()
