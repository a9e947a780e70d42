import numpy as np
import pytest


@pytest.fixture(scope="session")
def labels(segmenter, image):
    labels = segmenter.predict([image])[0]
    assert len(np.unique(labels)) > 1
    return labels
