"""Whether an image, once its light is undone, is familiar, doubtful or unfamiliar."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from coalscope.conditions.assessment import Assessment, Familiarity
from coalscope.conditions.illumination import IlluminationModel
from coalscope.conditions.light import Light
from coalscope.conditions.novelty import NoveltyDetector, WindowDistances
from coalscope.conditions.sample import Sample, match_channel_count
from coalscope.data import BoundingBox

_MIN_SIDE = 16  # pixels; a smaller image shows too little to be refused
_MIN_FIELD_WINDOWS = 25  # an image of fewer windows is a crop
_MAX_DARK_BRIGHTNESS = 0.7  # of resin and pores, over the training images' mean
_MAX_BLANK_NOISE = 0.1  # of the white level; stronger noise is a texture
_MIN_INLIER_FRACTION = 0.5  # of an image's colors, below which its texture must match closely
_MIN_EXPLAINED_FRACTION = 0.15  # of an image's colors, below which it is refused outright
_MIN_NOVEL_FRACTION = 0.03  # of an image's area, for a novel region to be reported
_MAX_GRAY_TINT = 0.12  # the range of the log gains that a gray image may be given
# The factor on the refusal margin, interpolated by `_Comparison._compute_suspicion`. An image whose
# finest detail matches, with little correction, is from the same instrument and preparation, and
# its unusual structure probably reflects its composition.
_MARGIN_FACTOR_BY_SUSPICION = {0.75: 2.2, 1.2: 0.9, 1.5: 0.4}
_MAX_DETAIL_SUSPICION = 1.2  # noise and blur alone must not narrow the margin further
_MAX_NOISE_SUSPICION = 1.3  # nor must noise and the outlying colors that it causes
_USUAL_OUTLIER_FRACTION = 0.03  # of the colors, which raises no suspicion
_SUSPICION_PER_OUTLIER = 5.0  # for each unit of the fraction beyond that
_SUSPICION_PER_EXPOSURE = 0.35  # for each unit of the mean log gain
_USUAL_TINT = 0.07  # the range of the log gains that raises no suspicion
_SUSPICION_PER_TINT = 4.0  # some white balance gives any material a training color
_SUSPICION_PER_GAMMA = 0.7  # for each unit of the logarithm of the fitted gamma
_COLOR_SUSPICION = 0.4  # for a gray image, or one whose colors are mostly outliers


def assess_image(
    sample: Sample,
    light: Light,
    novelty_detector: NoveltyDetector,
    illumination: IlluminationModel | None,
    is_measured: bool = False,
) -> Assessment:
    """Compare an image under a given light with the training images."""
    if not len(sample.boxes) or min(sample.image_size) * sample.scale < _MIN_SIDE:
        return Assessment(light, scale=sample.scale, measured=is_measured)
    comparison = _Comparison(sample, light, novelty_detector, illumination, is_measured)
    familiarity, reason = comparison.get_familiarity()
    if familiarity == "unfamiliar" and sample.channels > len(light.gains):
        reason = f"it has {sample.channels} channels, and they have {len(light.gains)}"
    elif familiarity == "unfamiliar" and sample.channels == 1 < len(light.gains):
        reason += ", in one grey channel"
    return Assessment(
        light,
        familiarity,
        reason,
        strangeness=comparison.novelty_score,
        doubtful_share=round(float(comparison.is_novel.mean()), 3),
        doubtful_regions=_merge_boxes(sample.boxes[comparison.is_novel].tolist()),
        scale=sample.scale,
        measured=is_measured,
    )


def _merge_boxes(boxes: list[list[int]]) -> tuple[BoundingBox, ...]:
    """Merge the boxes that adjoin along a row."""
    merged: list[BoundingBox] = []
    for top, left, bottom, right in boxes:
        if merged and (merged[-1].top, merged[-1].right) == (top, left):
            left = merged.pop().left
        merged.append(BoundingBox(top, left, bottom, right))
    return tuple(merged)


@dataclass
class _Comparison:
    sample: Sample
    light: Light
    detector: NoveltyDetector
    illumination: IlluminationModel | None
    is_measured: bool

    def get_familiarity(self) -> tuple[Familiarity, str]:
        noise = np.median(self.sample.textures.mean_gradient[:, 0])
        is_blank = self.sample.is_featureless and noise < _MAX_BLANK_NOISE * self.light.white
        if is_blank and not self._is_uniform_phase():
            return "unfamiliar", "it is blank"
        if self.inlier_fractions.mean() < _MIN_EXPLAINED_FRACTION:
            return "unfamiliar", "no light explains its colours"
        if self._is_other_material():
            return "unfamiliar", "it shows another material"
        if is_blank:
            return "doubtful", "it shows one even phase, or nothing"
        if self.novelty_score > 1:
            return "doubtful", "its texture or sharpness differs from the training images'"
        if self.is_novel.mean() >= _MIN_NOVEL_FRACTION:
            return "doubtful", f"{self.is_novel.mean():.0%} of it is unlike the training images"
        if self.lacks_color:
            return "doubtful", "it is grey, and the training images are coloured"
        if self.light.is_extreme and not self.is_measured:
            return "doubtful", "its light is very far from the training images'"
        return "familiar", ""

    @cached_property
    def distances(self) -> WindowDistances:
        return self.detector.compute_distances(self.sample.textures, self.light)

    @cached_property
    def novelty_score(self) -> float:
        tolerance = 1 + 0.25 / len(self.sample.boxes)  # a mean of few windows varies more
        return round(
            float(self.distances.overall.mean() / self.detector.doubt_distance / tolerance), 2
        )

    @cached_property
    def fitted_tint(self) -> float:
        """The range of the estimated log gains."""
        return 0.0 if self.is_measured else float(np.ptp(np.log(self.light.gains)))

    @cached_property
    def lacks_color(self) -> bool:
        """Whether the image is gray, although every training image has color."""
        is_gray = self.sample.channels == 1 < len(self.light.gains)
        return is_gray and self.illumination is not None and not self.illumination.has_gray_image

    @cached_property
    def inlier_fractions(self) -> np.ndarray:
        """The fraction of each window's colors that the training images have."""
        if self.illumination is None:
            return np.ones(len(self.sample.boxes))
        colors = match_channel_count(self.sample.colors, len(self.light.gains))
        is_missing = np.isnan(colors[..., 0]) | self.sample.is_saturated
        colors = np.where(is_missing[..., None], self.light.white, colors)
        is_inlier = self.illumination.mixture.find_inliers(np.log(self.light.relative(colors)))
        return (is_inlier | is_missing).mean(axis=1)

    @cached_property
    def is_known_phase(self) -> np.ndarray:
        """Whether each window lies within one known phase, and so has no structure to compare."""
        return self.sample.textures.find_uniform() & (self.inlier_fractions > 0.5)

    @cached_property
    def is_novel(self) -> np.ndarray:
        """Whether each window is very novel, or novel together with its neighbors."""
        distances = self.distances.structure * ~self.is_known_phase
        is_far = distances > self.detector.region_distance
        cells = tuple(np.unique(edge, return_inverse=True)[1] for edge in self.sample.boxes.T[:2])
        grid = np.zeros([indices.max() + 1 for indices in cells], bool)
        grid[cells] = is_far
        # A morphological opening by a square of 2 x 2 windows.
        eroded = np.pad(grid[1:, 1:] & grid[1:, :-1] & grid[:-1, 1:] & grid[:-1, :-1], 1)
        opened = eroded[1:, 1:] | eroded[1:, :-1] | eroded[:-1, 1:] | eroded[:-1, :-1]
        is_very_far = distances > self.detector.window_distance
        return opened[cells] | is_very_far | (is_far & (self.inlier_fractions < 0.3))

    def _is_uniform_phase(self) -> bool:
        # A whole field of resin or pore can be featureless, but not one of a reflecting phase.
        brightness = self.light.relative(self.sample.textures.mean_color.mean()).mean()
        is_reflecting = brightness > _MAX_DARK_BRIGHTNESS * self.detector.mean_brightness
        if is_reflecting and not self.is_measured and len(self.sample.boxes) >= _MIN_FIELD_WINDOWS:
            return False
        has_known_color = bool(self.inlier_fractions.mean() > _MIN_INLIER_FRACTION)
        textures = self.sample.textures
        return has_known_color and self.detector.is_known_uniform_phase(textures, self.light)

    def _compute_suspicion(self) -> float:
        """Sum the evidence of another material that does not depend on the composition."""
        detail_distances = np.sqrt(
            (self.distances.overall**2 - self.distances.structure**2).clip(0)
        )
        outlier_excess = max(0, 1 - self.inlier_fractions.mean() - _USUAL_OUTLIER_FRACTION)
        suspicion = min(detail_distances.mean(), _MAX_DETAIL_SUSPICION)
        suspicion = min(suspicion + _SUSPICION_PER_OUTLIER * outlier_excess, _MAX_NOISE_SUSPICION)
        if self.lacks_color or self.inlier_fractions.mean() < _MIN_INLIER_FRACTION:
            suspicion += _COLOR_SUSPICION
        if not self.is_measured:
            suspicion += _SUSPICION_PER_TINT * max(0, self.fitted_tint - _USUAL_TINT)
            suspicion += _SUSPICION_PER_EXPOSURE * abs(np.log(self.light.gains).mean())
            suspicion += _SUSPICION_PER_GAMMA * abs(np.log(self.light.gamma))
        return suspicion

    def _is_other_material(self) -> bool:
        """Compare the mean distance in structure with the refusal threshold."""
        if self.lacks_color and self.fitted_tint > _MAX_GRAY_TINT:
            return True  # all of its resemblance in color was fitted
        margin = self.detector.refusal_distance - self.detector.baseline_distance
        factors = _MARGIN_FACTOR_BY_SUSPICION
        margin *= np.interp(self._compute_suspicion(), list(factors), list(factors.values()))
        tolerance = 1 + 0.5 / len(self.sample.boxes) ** 0.5  # a mean of few windows varies more
        threshold = (self.detector.baseline_distance + margin) * tolerance
        distances = self.distances.structure
        if len(distances) < _MIN_FIELD_WINDOWS or self.sample.is_featureless:
            # It may lie inside a phase that is too small to fill any training window.
            distances = np.where(
                self.is_known_phase, distances.clip(max=0.95 * threshold), distances
            )
        return bool(distances.mean() > threshold)
