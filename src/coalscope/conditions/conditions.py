"""What a model stores about its training images, and how it assesses new ones."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
from threadpoolctl import ThreadpoolController

from coalscope._utils.errors import CoalscopeError
from coalscope.conditions.assessment import Assessment
from coalscope.conditions.color_mixture import WeightedColors
from coalscope.conditions.familiarity import assess_image
from coalscope.conditions.illumination import (
    DECISIVE_LOG_ODDS,
    MIN_INLIER_FRACTION,
    IlluminationModel,
    fit_hypotheses_coarsely,
    is_single_phase,
)
from coalscope.conditions.light import Light
from coalscope.conditions.light_estimation import (
    FieldEvidence,
    LightEstimate,
    estimate_shared_lights,
)
from coalscope.conditions.novelty import NoveltyDetector
from coalscope.conditions.sample import Sample, match_channel_count
from coalscope.conditions.shading import Shading
from coalscope.data.intensity import IntensityRange, infer_white_levels

_MIN_COLOR_COUNT = 16  # an image with fewer usable colors says nothing about its light
_OTHER_DEPTH_LOG_ODDS = 4.0  # against any white level but the most plausible
_MAX_NEGATIVE_FRACTION = 0.05  # of the peak; lower values are no amounts of light
_MAX_SINGLE_COLOR_DIVERSITY = 1.7  # one color then covers about three quarters of an image
_MIN_CONFIRMING_FIELDS = 3  # that must agree on a light to rule out each one's alternative

_get_thread_controller = cache(ThreadpoolController)


@contextmanager
def _use_single_blas_thread() -> Iterator[None]:
    """The matrices are small: more threads would only spin, and take cores from the network."""
    with _get_thread_controller().limit(limits=1):
        yield


@dataclass(frozen=True, eq=False)
class Conditions:
    """The bit depth, light and material of a model's training images.

    Attributes
    ----------
    intensity : IntensityRange
    channels : int
    illumination : IlluminationModel or None
        None if the values are no amounts of light, as in standardized images.
    novelty_detector : NoveltyDetector
    fingerprints : tuple of str
        Of the training images' samples.
    mirror : Shading or None
        The mirror or standard that was imaged under the training images' light.

    Examples
    --------
    >>> noise = np.random.default_rng(0).normal(0, 4, (2, 256, 256))
    >>> fields = (np.where(np.indices((256, 256)).sum(0) % 90 < 30, 60, 180) + noise).astype("u1")
    >>> conditions = Conditions.from_samples([Sample.from_image(fields[0])])
    >>> dim_field = (0.7 * fields[1]).round().astype("u1")
    >>> conditions.assess_samples([Sample.from_image(dim_field)])[0].describe()
    'corrected: exposure x0.70'
    """

    intensity: IntensityRange
    channels: int
    illumination: IlluminationModel | None
    novelty_detector: NoveltyDetector
    fingerprints: tuple[str, ...]
    mirror: Shading | None = None

    @classmethod
    @_use_single_blas_thread()
    def from_samples(
        cls, samples: Sequence[Sample], initial: Self | None = None, mirror: Shading | None = None
    ) -> Self:
        """Learn the conditions of training images.

        Parameters
        ----------
        samples : sequence of Sample
            One for each training image.
        initial : Conditions, optional
            Those of a model whose training continues. The images that it has not seen are added.
        mirror : Shading, optional
            A mirror or standard under the images' light. By default, that of `initial`.

        Returns
        -------
        Conditions
        """
        fingerprints = initial.fingerprints if initial else ()
        unique_samples = {sample.fingerprint: sample for sample in samples if len(sample.boxes)}
        samples = [sample for key, sample in unique_samples.items() if key not in fingerprints]
        if initial and not samples:
            return replace(initial, mirror=mirror) if mirror else initial
        if not samples:
            raise CoalscopeError("The training images hold no data. Check their has_data masks.")
        if initial:
            intensity = initial.intensity
            channels = initial.channels
            lights = [initial.get_depth_conversion(sample) for sample in samples]
        else:
            intensity = IntensityRange.from_images(sample.statistics for sample in samples)
            channels = max(sample.channels for sample in samples)
            whites = infer_white_levels([sample.statistics for sample in samples])
            lights = [_make_depth_conversion(intensity, channels, white) for white in whites]
        textures = [sample.textures for sample in samples]
        return cls(
            intensity,
            channels,
            _fit_illumination(samples, lights, initial.illumination if initial else None),
            NoveltyDetector.from_textures(
                textures, lights, initial.novelty_detector if initial else None
            ),
            tuple(dict.fromkeys([*fingerprints, *unique_samples])),
            mirror or (initial.mirror if initial else None),
        )

    @property
    def dtype(self) -> str:
        """The dtype of the training images, and so of corrected images."""
        return self.intensity.finest_dtype

    @property
    def white(self) -> float:
        """The white level of the training images."""
        return self.intensity.get_white(self.dtype)

    def get_depth_conversion(self, sample: Sample) -> Light:
        """Return the `Light` that changes only an image's bit depth, to the training images'."""
        return self._select_depth_conversion(sample, infer_white_levels([sample.statistics])[0])

    @_use_single_blas_thread()
    def assess_samples(
        self,
        samples: Sequence[Sample],
        *,
        groups: Sequence[Hashable] | None = None,
        match_light: bool = True,
        mirror: Shading | None = None,
    ) -> list[Assessment]:
        """Compare images with the training images, and find the correction of each.

        Parameters
        ----------
        samples : sequence of Sample
            One for each image, taken after any flat-field correction.
        groups : sequence, optional
            Each image's specimen, within which images may share a correction. By default each
            image is assessed by itself.
        match_light : bool, default=True
            If False, no light is estimated, and an image whose light differs is doubtful.
        mirror : Shading, optional
            A mirror or standard under the images' light. If the training images have one too,
            the gains are the ratio of the two.

        Returns
        -------
        list of Assessment
        """
        if groups is not None and len(groups) != len(samples):
            raise CoalscopeError(
                f"groups has {len(groups)} entries, but there are {len(samples)} images. "
                "Give one specimen for each image."
            )
        indices_by_group: dict[Hashable, list[int]] = {}
        for index, group in enumerate(range(len(samples)) if groups is None else groups):
            indices_by_group.setdefault(group, []).append(index)
        assessments: dict[int, Assessment] = {}
        for indices in indices_by_group.values():
            group_samples = [samples[index] for index in indices]
            group_assessments = self._assess_group(group_samples, match_light, mirror)
            assessments.update(zip(indices, group_assessments, strict=True))
        return [
            replace(assessments[index], shading=bool(mirror and mirror.size == sample.image_size))
            for index, sample in enumerate(samples)
        ]

    def _assess_group(
        self, samples: list[Sample], match_light: bool, mirror: Shading | None
    ) -> list[Assessment]:
        whites = infer_white_levels([sample.statistics for sample in samples])
        lights = list(map(self._select_depth_conversion, samples, whites, strict=True))
        if mirror and self.mirror:
            return [
                self._assess_measured(sample, self._measure_light(sample, light, mirror))
                for sample, light in zip(samples, lights, strict=True)
            ]
        assessments = self._assess_estimated(samples, lights)
        return assessments if match_light else list(map(_discard_estimate, assessments))

    def _assess_estimated(self, samples: list[Sample], lights: list[Light]) -> list[Assessment]:
        fields = list(map(self._get_evidence, samples, lights, strict=True))
        assessments = list(map(self._assess_alone, samples, lights, fields, strict=True))
        # An image of another material has no part in the light of the others.
        estimates = estimate_shared_lights(
            [
                field
                for field, assessment in zip(fields, assessments, strict=True)
                if field and assessment.familiarity != "unfamiliar"
            ]
        )
        consensus, confirming_count = _find_consensus(estimates)
        shared_estimates = [estimate for estimate in estimates.values() if estimate.field_count > 1]
        largest = max(shared_estimates, key=lambda estimate: estimate.field_count, default=None)
        # For the images that say nothing about their light, or are unfamiliar by themselves.
        default_light = consensus or (largest.light if largest else None)
        for index, (sample, field) in enumerate(zip(samples, fields, strict=True)):
            if field in estimates:
                light = estimates[field].light
            elif default_light and sample.fingerprint not in self.fingerprints:
                light = _copy_gains(default_light, lights[index])
            else:
                continue
            if light != assessments[index].light:
                shared = assess_image(sample, light, self.novelty_detector, self.illumination)
                assessments[index] = (
                    assessments[index] if shared.familiarity == "unfamiliar" else shared
                )
            if field in estimates:
                is_confirmed = consensus and _copy_gains(consensus, light).is_near(light)
                reason = _describe_uncertainty(
                    field, estimates[field], confirming_count if is_confirmed else 0
                )
                assessments[index] = _add_doubt(assessments[index], reason)
        return assessments

    def _assess_alone(
        self, sample: Sample, base_light: Light, field: FieldEvidence | None
    ) -> Assessment:
        light = field.estimate.light if field else base_light
        assessment = assess_image(sample, light, self.novelty_detector, self.illumination)
        if field and field.is_overcorrected and assessment.familiarity != "unfamiliar":
            reason = "it shows one phase, of a colour that they lack"
            assessment = replace(assessment, familiarity="unfamiliar", reason=reason)
        # A correction that leaves an image unfamiliar had no basis.
        return (
            replace(assessment, light=base_light)
            if assessment.familiarity == "unfamiliar"
            else assessment
        )

    def _assess_measured(self, sample: Sample, light: Light) -> Assessment:
        """Assess under a measured light, which cannot show a change of gamma or of the standard."""
        detector = self.novelty_detector
        assessment = assess_image(sample, light, detector, self.illumination, is_measured=True)
        field = self._get_evidence(sample, light)
        if field and field.estimate.log_odds > 2 * DECISIVE_LOG_ODDS:
            return _add_doubt(
                assessment, "its colours differ in a way that the mirror does not show"
            )
        return assessment

    def _measure_light(self, sample: Sample, light: Light, mirror: Shading) -> Light:
        """Return `light` with the ratio of `mirror` to the training mirror as its gains."""

        def get_relative_level(shading: Shading, dtype: str, white: float) -> np.ndarray:
            # A mirror that is stored like its images has their white level, however dark it is.
            level = np.divide(shading.level, white if shading.dtype == dtype else shading.white)
            return match_channel_count(level, self.channels)

        assert self.mirror is not None
        level = get_relative_level(mirror, sample.statistics.dtype, light.white)
        gains = level / get_relative_level(self.mirror, self.dtype, self.white)
        return replace(light, gains=tuple(gains.round(4).tolist()))

    def _get_evidence(self, sample: Sample, light: Light) -> FieldEvidence | None:
        """Return None for a training image, and for one that any light could make any phase."""
        if (
            not self.illumination
            or sample.is_featureless
            or sample.fingerprint in self.fingerprints
        ):
            return None
        field = FieldEvidence(sample, light, self.illumination, self.novelty_detector)
        return field if len(field.log_colors) >= _MIN_COLOR_COUNT else None

    def _select_depth_conversion(self, sample: Sample, inferred_white: float) -> Light:
        """Select among the white levels that an image might have, by the evidence for each."""
        whites = self.intensity.list_candidate_whites(sample.statistics, inferred_white)
        lights = [_make_depth_conversion(self.intensity, self.channels, white) for white in whites]
        if self.illumination is None or len(lights) == 1:
            return lights[0]
        mixture = self.illumination.mixture
        log_colors = sample.get_log_colors(lights[0])
        if len(log_colors) < _MIN_COLOR_COUNT:
            return lights[0]
        # One known phase could pass for another at another depth, so its colors are no evidence.
        is_known = mixture.find_inliers(log_colors).mean() > MIN_INLIER_FRACTION
        if is_known and (lights[0].is_same or is_single_phase(log_colors)):
            return lights[0]

        def compute_evidence(light: Light) -> float:
            colors = WeightedColors.from_log_colors(sample.get_log_colors(light))
            evidence = max(fit.evidence for fit in fit_hypotheses_coarsely(mixture, colors))
            return evidence - _OTHER_DEPTH_LOG_ODDS * (light != lights[0])

        return max(lights, key=compute_evidence)


def _fit_illumination(
    samples: Sequence[Sample], lights: Sequence[Light], initial: IlluminationModel | None
) -> IlluminationModel | None:
    images, crops = [], []
    for sample, light in zip(samples, lights, strict=True):
        if sample.textures.quantiles.min() < -_MAX_NEGATIVE_FRACTION * sample.statistics.peak:
            return None
        # What the training camera saturated is part of what the training images look like.
        log_colors = sample.get_log_colors(light, include_saturated=True)
        images.append(log_colors)
        crops += np.array_split(log_colors, max(1, len(sample.boxes) // 2))
    images = [image for image in images if len(image) >= _MIN_COLOR_COUNT]
    crops = [crop for crop in crops if len(crop) >= _MIN_COLOR_COUNT]
    return IlluminationModel.from_colors(images, crops, initial) if images else initial


def _make_depth_conversion(intensity: IntensityRange, channel_count: int, white: float) -> Light:
    dtype = intensity.finest_dtype
    return Light((1.0,) * channel_count, 1.0, white, intensity.get_white(dtype), dtype)


def _describe_uncertainty(
    field: FieldEvidence, estimate: LightEstimate, confirming_count: int
) -> str:
    """Return why a field's light is uncertain, or "" if it is not."""
    if confirming_count >= _MIN_CONFIRMING_FIELDS:
        return ""
    if estimate.light.gamma != 1 and estimate.field_count < _MIN_CONFIRMING_FIELDS:
        return f"its gamma is uncertain, unless {_MIN_CONFIRMING_FIELDS} fields of a specimen agree"
    if estimate.alternative:
        alternative = _describe_gains(estimate.alternative) or "no change"
        return f"its light is uncertain ({alternative} would explain it too)"
    # Without color there is no tint to mistake, and a patch classifier expects one phase.
    if confirming_count or field.sample.channels == 1 or not _is_single_color(field):
        return ""
    diversities = (
        WeightedColors.from_log_colors(image[::4]).diversity
        for image in field.illumination.image_colors
    )
    if np.median([*diversities]) < 2 * _MAX_SINGLE_COLOR_DIVERSITY:
        return ""
    return "it shows one phase, which another light could make look like another"


def _find_consensus(estimates: dict[FieldEvidence, LightEstimate]) -> tuple[Light | None, int]:
    """Return the light on which all fields of several colors agree, and their number."""
    lights = [
        estimate.light for field, estimate in estimates.items() if not _is_single_color(field)
    ]
    if lights and all(_copy_gains(light, lights[0]).is_near(lights[0]) for light in lights):
        return lights[0], len(lights)
    return None, 0


def _is_single_color(field: FieldEvidence) -> bool:
    return field.colors.diversity < _MAX_SINGLE_COLOR_DIVERSITY


def _copy_gains(source: Light, target: Light) -> Light:
    """Return the gains and gamma of `source` with the bit depth of `target`."""
    return replace(target, gains=source.gains, gamma=source.gamma)


def _describe_gains(light: Light) -> str:
    return replace(light, white=light.trained_white).describe()


def _add_doubt(assessment: Assessment, reason: str) -> Assessment:
    if not reason or assessment.familiarity != "familiar":
        return assessment
    return replace(assessment, familiarity="doubtful", reason=reason)


def _discard_estimate(assessment: Assessment) -> Assessment:
    """Keep only the conversion of the bit depth, and doubt an image whose light differs."""
    light = _copy_gains(Light((1.0,) * len(assessment.light.gains)), assessment.light)
    if light == assessment.light:
        return assessment
    reason = f"its light differs ({_describe_gains(assessment.light)}), and light matching is off"
    return replace(assessment, light=light, familiarity="doubtful", reason=reason)
