"""The conversion of any fitted estimator to an `InferenceModel`."""

from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from coalscope._utils.errors import CoalscopeError
from coalscope.inference.plan import DEFAULT_OPTIONS, InferenceOptions
from coalscope.inference.predictor import InferenceModel


def is_segmenter(estimator: BaseEstimator) -> bool:
    """Return whether `estimator` labels pixels, as opposed to patches."""
    return hasattr(estimator, "tile_function")


def get_inference_model(
    estimator: BaseEstimator, options: InferenceOptions = DEFAULT_OPTIONS
) -> InferenceModel:
    """Return a segmenter's model, or a classifier with the window and stride of `options`."""
    if not hasattr(estimator, "predict"):
        raise TypeError(
            f"model must be an estimator, not {estimator!r}. Open it with coalscope.load."
        )
    if not hasattr(estimator, "classes_"):
        raise NotFittedError(f"This {type(estimator).__name__} has no classes_ yet. Fit it first.")
    window, stride = options.window, options.stride
    if is_segmenter(estimator):
        if window or stride:
            raise CoalscopeError(
                f"window={window} and stride={stride} are for classifiers, and this model is a "
                "segmenter. Leave them out."
            )
        return estimator.get_model()
    # Imported here because a segmenter's start-up should not pay for the texture features.
    from coalscope.texture.maps import patch_size
    from coalscope.texture.windowed import WindowedClassifier

    window = patch_size(estimator) if window is None else window
    if window is None or window < 1 or (stride is not None and stride < 1):
        raise CoalscopeError(
            "This patch classifier needs window= (--window), the side in pixels of the patches it "
            f"was fitted on, and a positive stride if any. Got window={window}, stride={stride}."
        )
    return WindowedClassifier.from_estimator(estimator, window, stride or window)
