"""Mean IoU of CokeNetSegmenter and of a PyTorch U-Net that trains for the same time.

    python benchmarks/segmentation.py DATA --sets superalloy uhcs --seeds 0 1 2

DATA/SET holds train/ and test/, each with images/ and masks/. Each run prints one line of JSON,
and has a process of its own, so that it pays for its own compilation. Choose settings with
`--score-on validation`, which never opens test/. For the default `fit` of 1,500 steps, add
`--models coalscope --options "{'max_time': None}"`.
"""

import math
import time

import numpy as np
from measuring import compare_models, measure_seconds

from coalscope import io, metrics

# The U-Net's recipe.
CROP_SIZE = 128  # pixels
BATCH_SIZE = 8
LEARNING_RATE = 2e-3


def read_pairs(directory):
    images, masks = io.read_pairs(directory / "images", directory / "masks")
    return list(images), list(masks)


def read_split(directory, score_on):
    """Return images and masks to train on, and to score on: test/, val/ or a quarter of train/."""
    images, masks = read_pairs(directory / "train")
    if score_on == "test" or (directory / "val").is_dir():
        return (images, masks), read_pairs(directory / ("test" if score_on == "test" else "val"))
    validation = images[1::4], masks[1::4]
    del images[1::4], masks[1::4]
    return (images, masks), validation


def run_coalscope(training, images, seed, max_time, options):
    from coalscope import CokeNetSegmenter

    model = CokeNetSegmenter(max_time=max_time, random_state=seed, verbose=False)
    model.set_params(**options)
    details = {
        "seconds": measure_seconds(model.fit, *training),
        "steps": model.n_steps_,
        "options": options,
    }
    masks = model.predict(images)
    return masks, details | measure_grid_sensitivity(model, images, masks)


def measure_grid_sensitivity(model, images, masks):
    """Return the shares of pixels that change when the seams move, and when the image does."""

    def compare_masks(first, second):
        differences = [(a != b).ravel() for a, b in zip(first, second, strict=True)]
        return np.concatenate(differences).mean()

    def measure_shift(offset):
        shifted_masks = model.predict([image[offset:, offset:] for image in images])
        inner = np.s_[32:, 32:]  # at the new edge, the network really does see less
        return compare_masks(
            [m[inner] for m in shifted_masks], [m[offset:, offset:][inner] for m in masks]
        )

    changes = {"changed_by_shift_96": measure_shift(96), "changed_by_shift_37": measure_shift(37)}
    smaller_tiles = model.set_params(tile_size=256).predict(images)
    return changes | {"changed_by_tile_256": compare_masks(masks, smaller_tiles)}


def run_torch(training, images, seed, max_time, options):
    import torch
    import torch_models

    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    classes = np.unique(np.concatenate([np.unique(mask) for mask in training[1]]))
    pairs = [
        (np.atleast_3d(x), np.searchsorted(classes, y)) for x, y in zip(*training, strict=True)
    ]
    pixels = np.concatenate([x[::4, ::4].reshape(-1, x.shape[2]) for x, _ in pairs])
    mean = pixels.mean(axis=0)
    std = pixels.std(axis=0)

    def standardize(x):
        return ((x - mean) / std).astype(np.float32)

    model = torch_models.build_network(torch_models.UNet, len(mean), len(classes))
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    start_time = time.perf_counter()  # PyTorch is not charged for setting up
    steps = 0
    while (progress := (time.perf_counter() - start_time) / max_time) < 1:
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 + math.cos(math.pi * progress)) / 2
        x, y = map(
            np.stack, zip(*[sample_crop(pairs, rng) for _ in range(BATCH_SIZE)], strict=True)
        )
        optimizer.zero_grad()
        compute_torch_loss(
            model(torch_models.to_tensor(standardize(x))), torch.from_numpy(y)
        ).backward()
        optimizer.step()
        steps += 1
    details = {"seconds": time.perf_counter() - start_time, "steps": steps}
    masks = [
        classes[torch_models.predict_image(model, standardize(np.atleast_3d(x)))] for x in images
    ]
    return masks, details


def sample_crop(pairs, rng):
    image, labels = pairs[rng.integers(len(pairs))]
    top, left = rng.integers(np.array(labels.shape) - CROP_SIZE + 1)
    window = np.s_[top : top + CROP_SIZE, left : left + CROP_SIZE]
    turns = rng.integers(4)
    direction = rng.choice([1, -1])
    image, labels = (np.rot90(a[window][::direction], turns) for a in (image, labels))
    return image * rng.uniform(0.9, 1.1), labels


def compute_torch_loss(logits, labels):
    """Return cross-entropy plus Dice."""
    from torch.nn import functional

    p = logits.softmax(dim=1)
    truth = functional.one_hot(labels, p.shape[1]).permute(0, 3, 1, 2)
    dice = (2 * (p * truth).sum((0, 2, 3)) + 1) / ((p + truth).sum((0, 2, 3)) + 1)
    return functional.cross_entropy(logits, labels) + 1 - dice.mean()


MODELS = {"coalscope": run_coalscope, "torch-unet": run_torch}


def run_benchmark(arguments, name, seed, model):
    training, (images, truth) = read_split(arguments.data / name, arguments.score_on)
    masks, details = MODELS[model](training, images, seed, arguments.max_time, arguments.options)
    iou = metrics.segmentation_scores(truth, masks)["iou"]
    setting = {"set": name, "model": model, "seed": seed, "max_time": arguments.max_time}
    scores = {"scored_on": arguments.score_on, "mean_iou": iou.mean(), "iou": iou.round(4).tolist()}
    return setting | scores | details


if __name__ == "__main__":
    compare_models(
        __doc__,
        run_benchmark,
        MODELS,
        ["superalloy", "uhcs", "lumenstone", "lumenstone_s1"],
        max_time=180,
    )
