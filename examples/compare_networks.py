"""Make the Coke-Net paper's ablation and comparison tables from your own images and masks.

    python examples/compare_networks.py TRAIN TEST --max-steps 3000 --seeds 0 1 2

TRAIN and TEST each hold images/ and masks/. Give --max-steps to compare the networks
after equal training, and --max-time to compare them at equal cost. "late gain" is how much the
validation IoU rose over the last fifth of a run: near 0, training has levelled off.
"""

import argparse
from pathlib import Path

import pandas as pd
from joblib import Parallel, delayed

from coalscope import CokeNetSegmenter, io, metrics

ABLATION = {
    "U-Net": ("unet", "cross-entropy"),
    "U-Net + CBAM": ("unet-cbam", "cross-entropy"),
    "U-Net + Multi-Scale + CBAM": ("unet-multiscale-cbam", "cross-entropy"),
    "Coke-Net, as published": ("cokenet-paper", "focal"),
}
COMPARISON = {
    "U-Net++": ("unet++", "cross-entropy"),
    "Attention U-Net": ("attention-unet", "cross-entropy"),
    "TransUNet": ("transunet", "cross-entropy"),
    "Coke-Net, as published": ("cokenet-paper", "focal"),
    "Coke-Net, coalscope's default": ("cokenet", "focal+dice"),
}


def score_network(name, train, test, seeds, **settings):
    """Return a row for each seed."""
    network, loss = (ABLATION | COMPARISON)[name]
    rows = []
    training, (images, masks) = (io.read_pairs(x / "images", x / "masks") for x in (train, test))
    if network == "cokenet":
        settings["widths"] = None
    for seed in seeds:
        model = CokeNetSegmenter(network, loss=loss, random_state=seed, force=True, **settings)
        predicted = model.fit(*training).predict(images)
        table = metrics.segmentation_scores(masks, predicted, model.ignore_label)
        # The paper scores the foreground. With more than two classes, take the mean over them.
        summary = table.iloc[-1] if len(model.classes_) == 2 else table.mean()
        curve = model.history_["validation_iou"]
        progress = {
            "steps": model.n_steps_,
            "late gain": curve[-1] - curve[len(curve) * 4 // 5 - 1],
        }
        rows.append({"network": name, **summary, "worst class": table["iou"].min(), **progress})
        print(f"{name}, seed {seed}: IoU {summary['iou']:.3f}", flush=True)
    return rows


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train", type=Path)
parser.add_argument("test", type=Path)
parser.add_argument("--max-time", type=float, help="seconds for each network")
parser.add_argument("--max-steps", type=int)
parser.add_argument("--crop-size", type=int, default=CokeNetSegmenter().crop_size)
parser.add_argument("--widths", type=int, nargs="+", help="of all but coalscope's default network")
parser.add_argument("--ignore-label", type=int)
parser.add_argument("--seeds", "--random-state", type=int, nargs="+", default=[0])
parser.add_argument("--jobs", type=int, default=1, help="networks to train at once")
options = vars(parser.parse_args())

results = Parallel(options.pop("jobs"))(
    delayed(score_network)(n, **options) for n in ABLATION | COMPARISON
)
runs = pd.DataFrame([row for rows in results for row in rows]).groupby("network")
table = runs.mean().assign(lowest=runs["iou"].min(), highest=runs["iou"].max()).round(3)
for title, names in {"Ablation": ABLATION, "Comparison": COMPARISON}.items():
    print(title, table.loc[list(names)].to_string(), sep="\n", end="\n\n")
