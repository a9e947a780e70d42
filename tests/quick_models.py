"""A two-layer network of the user's own, which compiles quickly, and images that it can learn."""

import numpy as np
from flax import nnx
from scipy import ndimage

from coalscope import CokeNetSegmenter, networks
from coalscope.data import Micrograph
from coalscope.segmentation.config import TrainingConfig
from coalscope.segmentation.sampling import CropSampler
from coalscope.segmentation.training_set import Example, estimate_preprocessing

SMALL_RUN = {"max_steps": 60, "crop_size": 32, "batch_size": 2, "random_state": 0, "tile_size": 128}


def create_two_layer_network(channels, outputs, *, rngs):
    return nnx.Sequential(
        networks.ConvBlock(channels, 8, size=1, rngs=rngs), networks.Conv(8, outputs, rngs=rngs)
    )


def create_small_segmenter(**settings):
    return CokeNetSegmenter(
        **{"network": create_two_layer_network, "learning_rate": 0.1, **SMALL_RUN, **settings}
    )


def make_blobs(shape=(96, 96), classes=2, seed=0):
    """Return a noisy 8-bit image, and the class indices that set its brightness."""
    rng = np.random.default_rng(seed)
    relief = ndimage.gaussian_filter(rng.normal(size=shape), 3)
    labels = np.digitize(relief, np.quantile(relief, np.arange(1, classes) / classes))
    return np.uint8(40 + 160 * labels / (classes - 1) + rng.uniform(-5, 5, shape)), labels


def create_sampler(images, masks, is_sparse=False, **settings):
    """Return a sampler of 32-pixel crops from images of shape (H, W, C) with two classes."""
    preprocessing = estimate_preprocessing([Micrograph.of(image) for image in images])
    examples = list(map(Example, images, masks, strict=True))
    config = TrainingConfig(crop_size=32, **settings)
    return CropSampler(examples, 2, preprocessing, config, is_sparse)
