import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from scipy.ndimage import gaussian_filter

import coalscope

settings.register_profile("coalscope", derandomize=True, deadline=None, max_examples=15)
settings.load_profile("coalscope")
os.environ.setdefault("MPLBACKEND", "Agg")


@pytest.fixture(scope="session")
def data():
    """The folder of public image sets, which is kept outside the project."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs ../shared/data")
    return directory


@pytest.fixture(scope="session")
def image():
    noise = gaussian_filter(np.random.default_rng(0).normal(size=(203, 333, 3)), (3, 3, 0))
    return (128 + 500 * noise).clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="session")
def segmenter(image):
    """Barely trained, so that its labels are full of near ties that any change of tiles flips."""
    mask = np.array([0, 3, 7])[image.argmax(axis=-1)]
    model = coalscope.CokeNetSegmenter(
        widths=(4, 8),
        max_steps=8,
        crop_size=32,
        batch_size=2,
        optimizer="adam",
        learning_rate=0.02,
        tile_size=64,
        validation_fraction=0,
        random_state=0,
    )
    return model.fit([image], [mask])
