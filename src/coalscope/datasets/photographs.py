"""Patches of the three real textures that scikit-image ships."""

from numbers import Integral

import numpy as np
from skimage import data, util
from sklearn.utils import check_scalar


def load_texture_patches(size: int = 64) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return X_train, X_test, y_train, y_test from photographs of brick, grass and gravel.

    Training patches tile the left half of each 512x512 photograph and test patches the right half,
    so no two share a pixel. Nothing is downloaded.

    Parameters
    ----------
    size : int
        The side of a patch.

    Returns
    -------
    X_train, X_test : arrays of shape (n, size, size)
        The patches.
    y_train, y_test : arrays of str
        Their classes.

    Examples
    --------
    >>> X_train, X_test, y_train, y_test = load_texture_patches()
    >>> X_train.shape, np.unique(y_test).tolist()
    ((96, 64, 64), ['brick', 'grass', 'gravel'])
    """
    check_scalar(size, "size", Integral, min_val=1, max_val=256)
    photographs = {"brick": data.brick(), "grass": data.grass(), "gravel": data.gravel()}
    train, test = (
        np.concatenate(
            [_extract_patches(np.hsplit(p, 2)[half], size) for p in photographs.values()]
        )
        for half in (0, 1)
    )
    labels = np.repeat(list(photographs), len(train) // len(photographs))
    return train, test, labels, labels.copy()


def _extract_patches(image: np.ndarray, size: int) -> np.ndarray:
    return util.view_as_windows(image, size, step=size).reshape(-1, size, size)
