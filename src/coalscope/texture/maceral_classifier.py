"""A classifier of image patches."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from statistics import median_low
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import config_context
from sklearn.base import ClassifierMixin
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from coalscope._utils.errors import CoalscopeError
from coalscope._utils.hashing import hash_object
from coalscope._utils.parallel import map_parallel
from coalscope.conditions import (
    Assessment,
    Conditions,
    Light,
    Sample,
    Shading,
    read_mirror,
    remove_shading,
)
from coalscope.conditions.resampling import resample_image
from coalscope.data import Micrograph
from coalscope.data.intensity import IntensityStatistics
from coalscope.io.dataset import Image, ImageDataset, Images, MappedDataset
from coalscope.texture.degradations import EVERYDAY, degrade_image, resolve_degradation_names
from coalscope.texture.folds import CrossValidation, RandomState, check_folds, check_labels
from coalscope.texture.kernel_classifier import KernelClassifier
from coalscope.texture.patch_features import TONE_NAMES, PatchFeatures, is_exposure_dependent
from coalscope.texture.tones import Tones
from coalscope.texture.transformer import ImageEstimator

_MAX_DEGRADED_COUNT = 1000  # images that get degraded copies; more add no accuracy
_MAX_SAMPLED_COUNT = 400  # images from which the conditions are learnt
_MAX_DISTANCE_RATIO = 1.05  # a correction that moves images farther from the training set is wrong


class MaceralClassifier(ClassifierMixin, ImageEstimator):
    """A classifier of image patches that tunes itself and gives calibrated probabilities.

    It learns from `PatchFeatures`, so its prediction survives flips and quarter turns. New images
    are first brought to the bit depth, pixel size and light of the training images. One patch can
    seldom tell a brighter lamp from a brighter phase, so give `predict` each patch's specimen as
    `groups`.

    Parameters
    ----------
    degradations : bool or sequence of str, default=("soft_focus", "sensor_noise", "jpeg")
        Also train on a degraded copy of each image for each of these names. They may include those
        in `robustness.DEGRADATIONS`, which are much stronger. True is all eight, and False none.
    cv : int, splitter or iterable of splits, default=5
        The folds for tuning and calibration. An integer gives stratified folds, which keep each
        of `groups` whole. Copies share their original's fold.
    random_state : int, RandomState or None, default=0
    match_light : bool, default=True
        Whether to undo a change of exposure, white balance or gamma. Switch it off if you
        calibrate your own light. Bit depth and pixel size are matched either way.
    n_jobs : int, optional
        Threads. By default, one for each core.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted classes.
    pipeline_ : Pipeline
        The fitted features, scaler and kernel classifier. On its own it corrects nothing.
    best_params_ : dict
        What the tuning chose. "emphasis" is the weight of brightness and colour against texture.
        At 0, nothing that changes with exposure counts.
    patch_size_ : (int, int)
        The usual height and width of the training images.
    pixel_size_ : float or None
        The side of a pixel in µm, if the training images stated it.
    conditions_ : Conditions or None
        Their bit depth, light and material. With None, nothing is corrected.

    Examples
    --------
    >>> from coalscope.datasets import load_texture_patches
    >>> X, X_test, y, y_test = load_texture_patches()
    >>> model = MaceralClassifier().fit(X[::6], y[::6])
    >>> model.predict(X_test[[0, 40]]).tolist()
    ['brick', 'grass']
    """

    pixel_size_: float | None = None
    conditions_: Conditions | None = None

    def __init__(
        self,
        degradations: bool | Sequence[str] = tuple(EVERYDAY),
        cv: CrossValidation = 5,
        random_state: RandomState = 0,
        match_light: bool = True,
        n_jobs: int | None = None,
    ) -> None:
        self.degradations = degradations
        self.cv = cv
        self.random_state = random_state
        self.match_light = match_light
        self.n_jobs = n_jobs

    @config_context(transform_output="default")
    def fit(
        self, X: Images, y: ArrayLike, groups: ArrayLike | None = None, mirror: Image | None = None
    ) -> Self:
        """Learn from labelled patches.

        Parameters
        ----------
        X : array of shape (n, H, W) or (n, H, W, C), or a list of arrays, Micrographs or paths
            The patches.
        y : array-like of shape (n,)
            Their classes.
        groups : array-like of shape (n,), optional
            Each patch's specimen. Patches of one specimen share a fold.
        mirror : path or array, optional
            An image of a mirror or a standard under the light of `X`.

        Returns
        -------
        self
            The fitted classifier.
        """
        shading = read_mirror(mirror)
        patches = _remove_shading(ImageDataset.with_cache(X), shading)
        degradation_names = resolve_degradation_names(self.degradations)
        labels = check_labels(y, len(patches), self.cv)
        seed = check_random_state(self.random_state).randint(2**31)
        cv = self.cv
        if groups is None and isinstance(cv, Integral):
            cv = StratifiedKFold(cv, shuffle=True, random_state=seed)
        folds = check_folds(cv, labels, groups)

        sizes = map_parallel(lambda i: patches[i].pixel_size, range(len(patches)), self.n_jobs)
        self.pixel_size_ = median_low([size for size in sizes if size] or [0]) or None
        images = _resample_images(patches, self.pixel_size_)
        features = PatchFeatures(standardize=False, flips=1, joint_color=True, n_jobs=self.n_jobs)
        clean = features.fit_transform(images)
        names = features.get_feature_names_out().tolist()
        copied = _sample_stratified(labels, _MAX_DEGRADED_COUNT)
        degraded = [
            _compute_degraded_features(features, images, copied, name, seed)
            for name in degradation_names
        ]
        table = np.vstack([clean, *degraded])
        source_rows = np.concatenate([np.arange(len(clean)), *[copied] * len(degraded)])
        is_finite = np.isfinite(table).all(axis=1)  # blur can make a faint patch flat

        tone_columns = np.flatnonzero([name.startswith(TONE_NAMES) for name in names])
        exposure_columns = np.flatnonzero([is_exposure_dependent(name) for name in names])
        scaler = StandardScaler().fit(clean)
        classifier = KernelClassifier(tone_columns, seed, exposure_columns)
        classifier.fit(scaler.transform(table[is_finite]), labels, folds, source_rows[is_finite])
        self.pipeline_ = Pipeline([("features", features), ("scale", scaler), ("rbf", classifier)])
        self.classes_ = classifier.classes_
        self.best_params_ = classifier.best_params_
        self.patch_size_ = features.patch_size_
        samples = self._sample_images(patches, _sample_stratified(labels, _MAX_SAMPLED_COUNT))
        self.conditions_ = Conditions.from_samples(samples, mirror=shading)
        self.tones_ = Tones.from_features(clean, names, labels)
        self.model_id_ = hash_object([self.pipeline_, self.conditions_])
        return self

    def predict_proba(
        self, X: Images, groups: ArrayLike | None = None, mirror: Image | None = None
    ) -> np.ndarray:
        """Return the probability of each class. They even out far from all training images.

        Parameters
        ----------
        X : collection of images
            In any form that `fit` accepts.
        groups : array-like of shape (n,), optional
            Each patch's specimen. Patches of one specimen may share a correction of the light. By
            default each patch is treated by itself.
        mirror : path or array, optional
            An image of a mirror or a standard under the light of `X`. If `fit` had one too, the
            correction is measured from the pair.

        Returns
        -------
        ndarray of shape (n_images, n_classes)
            In the order of `classes_`.
        """
        return self._predict_corrected(X, groups, mirror)[0]

    def predict(
        self, X: Images, groups: ArrayLike | None = None, mirror: Image | None = None
    ) -> np.ndarray:
        """Return each image's most probable class, even if `assess` would find it unfamiliar.

        Parameters
        ----------
        X : collection of images
            In any form that `fit` accepts.
        groups : array-like of shape (n,), optional
            Each patch's specimen. Patches of one specimen may share a correction of the light. By
            default each patch is treated by itself.
        mirror : path or array, optional
            An image of a mirror or a standard under the light of `X`. If `fit` had one too, the
            correction is measured from the pair.

        Returns
        -------
        ndarray of shape (n_images,)
            Values of `classes_`.
        """
        indices = self.predict_proba(X, groups, mirror).argmax(axis=1)
        return self.classes_[indices]

    def assess(
        self, X: Images, groups: ArrayLike | None = None, mirror: Image | None = None
    ) -> list[Assessment]:
        """Tell what `predict` corrects in each image, and which are unlike the training images.

        Parameters
        ----------
        X : collection of images
            In any form that `fit` accepts.
        groups : array-like of shape (n,), optional
            Each patch's specimen. Patches of one specimen may share a correction of the light. By
            default each patch is treated by itself.
        mirror : path or array, optional
            An image of a mirror or a standard under the light of `X`. If `fit` had one too, the
            correction is measured from the pair.

        Returns
        -------
        list of Assessment
            With `corrections` in words, and `familiarity`.
        """
        probabilities, assessments = self._predict_corrected(X, groups, mirror, assess_all=True)
        return [assessments.get(index, Assessment()) for index in range(len(probabilities))]

    def _predict_corrected(
        self, X: Images, groups: ArrayLike | None, mirror: Image | None, assess_all: bool = False
    ) -> tuple[np.ndarray, dict[int, Assessment]]:
        """Return the probabilities, and the assessments of the images whose tone is an outlier."""
        check_is_fitted(self)
        shading = read_mirror(mirror)
        images = _remove_shading(ImageDataset.with_cache(X), shading)
        group_ids = _validate_groups(groups, len(images))
        table, statistics = self._extract_features(images)
        probabilities, distances = self._classify_features(table)
        if (conditions := self.conditions_) is None:
            return probabilities, {}

        def assess_images(indices: list[int]) -> dict[int, Assessment]:
            assessments = conditions.assess_samples(
                self._sample_images(images, indices),
                groups=[group_ids[index] for index in indices],
                match_light=self.match_light,
                mirror=shading,
            )
            return dict(zip(indices, assessments, strict=True))

        is_measured = shading is not None and conditions.mirror is not None
        is_outlier = self.tones_.find_outliers(table, probabilities, group_ids) | is_measured
        # At another bit depth, one class can have the tone of another.
        storage = conditions.dtype, self.pipeline_[0].intensity_.step
        is_outlier |= [(entry.dtype, entry.step) != storage for entry in statistics]
        assessments = assess_images(np.flatnonzero(is_outlier).tolist())
        members = defaultdict[tuple[Hashable, Light], list[int]](list)
        for index, assessment in assessments.items():
            if not assessment.light.is_same:
                members[group_ids[index], assessment.light].append(index)
        for (_, light), indices in members.items():
            corrected = MappedDataset(images, partial(_correct_light, light), indices)
            new_table, _ = self._extract_features(corrected)
            new_probabilities, new_distances = self._classify_features(new_table)
            # Blur and noise change an image's colors too, and can be mistaken for its light.
            is_closer = new_distances.mean() <= _MAX_DISTANCE_RATIO * distances[indices].mean()
            if is_closer or is_measured or light.white != light.trained_white:
                probabilities[indices] = new_probabilities
            else:
                assessments |= {index: _drop_correction(assessments[index]) for index in indices}
        if assess_all:
            inliers = assess_images(np.flatnonzero(~is_outlier).tolist())
            assessments |= {index: _drop_correction(inliers[index]) for index in inliers}
        return probabilities, assessments

    def _extract_features(
        self, images: ImageDataset
    ) -> tuple[np.ndarray, list[IntensityStatistics]]:
        """Return the features of `images` without any correction, and their intensities."""
        features = self.pipeline_[0]
        features.n_jobs = self.n_jobs
        resampled = _resample_images(images, self.pixel_size_)
        table, statistics = features._compute_raw_features(resampled)
        if self.conditions_ is None:
            features.intensity_.check_images(statistics, images.get_name)
        return table, statistics

    @config_context(transform_output="default")
    def _classify_features(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities, and the distances from the training set."""
        _, scaler, classifier = self.pipeline_
        # A flat image's undefined features are imputed with the mean. Its others are outliers.
        scaled = np.nan_to_num(scaler.transform(table))
        return classifier.predict_proba(scaled), classifier.compute_nearest_distance(scaled)

    def _sample_images(self, images: ImageDataset, indices: Sequence[int]) -> list[Sample]:
        def sample_image(index: int) -> Sample:
            return Sample.from_image(images[index], self.pixel_size_)

        return list(map_parallel(sample_image, indices, self.n_jobs))


def _validate_groups(groups: ArrayLike | None, image_count: int) -> list[Hashable]:
    """Return a group for each image. By default each image is its own."""
    group_ids = [*(range(image_count) if groups is None else groups)]  # type: ignore[misc]
    if len(group_ids) != image_count:
        raise CoalscopeError(
            f"groups has {len(group_ids)} entries, but X has {image_count} images. Give one each."
        )
    return group_ids


def _correct_light(light: Light, _: int, image: Micrograph) -> Micrograph:
    return replace(image, pixels=light.undo(np.asarray(image.pixels)), white=None)


def _drop_correction(assessment: Assessment) -> Assessment:
    return replace(assessment, light=replace(assessment.light, gains=(1.0,), gamma=1.0))


def _remove_shading(images: ImageDataset, shading: Shading | None) -> ImageDataset:
    if shading is None:
        return images
    return MappedDataset(images, lambda _, image: remove_shading(image, shading))


def _resample_images(images: ImageDataset, pixel_size: float | None) -> ImageDataset:
    if pixel_size is None:
        return images
    return MappedDataset(images, lambda _, image: resample_image(image, pixel_size))


def _sample_stratified(labels: np.ndarray, max_count: int) -> list[int]:
    """Return the sorted indices of at most `max_count` images, evenly from each class."""
    ranks = np.empty(len(labels))
    for label in np.unique(labels):
        ranks[labels == label] = np.random.default_rng(0).permutation(np.sum(labels == label))
    return sorted(np.argsort(ranks, kind="stable")[:max_count].tolist())


def _compute_degraded_features(
    features: PatchFeatures, images: ImageDataset, indices: list[int], name: str, seed: int
) -> np.ndarray:
    def degrade_patch(_: int, image: Micrograph) -> Micrograph:
        return degrade_image(features.intensity_.assign_white(image), name, seed)

    return features._compute_raw_features(MappedDataset(images, degrade_patch, indices))[0]
