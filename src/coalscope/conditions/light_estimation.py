"""Estimating each field's light from its own pixels, and sharing an estimate within a specimen.

Fields of one specimen may differ in material, as the coals of a blend do. The contrast between two
fields is then no contrast between two phases, so pooled colors alone can suggest a change that
never happened. A shared change therefore starts only from fields that need one by themselves, and
another field adopts it only if its own pixels support it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from coalscope.conditions.color_mixture import LogColors, WeightedColors
from coalscope.conditions.illumination import (
    DECISIVE_LOG_ODDS,
    DRIFT,
    EXPOSURE,
    Change,
    IlluminationModel,
    LightFit,
    fit_hypotheses,
    is_single_known_phase,
    is_single_phase,
    is_within_drift,
    refine_change,
    run_em,
)
from coalscope.conditions.light import Light
from coalscope.conditions.novelty import NoveltyDetector
from coalscope.conditions.sample import Sample

_SHARED_LAMP_LOG_ODDS = 2.0  # that a field has the light of most fields of its specimen
_TEXTURE_WEIGHT = 20.0  # nats for each unit of the log distance from the training windows
_RELIABLE_WINDOW_COUNT = 16  # the mean distance of fewer windows is noisy, and weighs less
_MAX_TIE_LOG_ODDS = 1.0  # the most by which the colors may be against a change
_MIN_TEXTURE_DISTANCE = 0.1  # keeps its logarithm finite
_MAX_TEXTURE_RATIO = 0.65  # by this factor a distance must fall for texture alone to decide
_HARMFUL_BRIGHTNESS = 0.2  # an error in log brightness that can change labels
_HARMFUL_TINT = 0.04  # likewise, in the norm of the log channels' differences from their mean
_DOMINANT_FRACTION = 0.8  # of one phase, beside which the others cannot verify a large correction
_LARGE_EXPOSURE = 0.4  # in the mean log gain: a factor of 1.5
_MAX_SINGLE_PHASE_TINT = 0.2  # the range of the log gains; halved under a large exposure
_MAX_TINT_ONLY_CHANGE = 0.1  # in the mean shift and the stretch of a mere white balance
_MAX_POOLED_WEIGHT = 4  # fields of a specimen are correlated, and count as at most this many
_WINDOWS_PER_FIELD = 128  # a mosaic counts as several fields
_MAX_SHARED_LIGHTS = 4  # in one specimen; further fields keep their own estimates
_REFIT_COUNT = 3  # of a shared change, to the fields that support it


class LightEstimate(NamedTuple):
    """A field's light, and how certain it is."""

    light: Light
    log_odds: float = 0.0  # against no change
    alternative: Light | None = None  # a very different light that is nearly as probable
    field_count: int = 1  # the fields on which it rests; a mosaic counts as several


@dataclass(eq=False)
class FieldEvidence:
    """What one field's pixels say about its light. `base_light` converts only the bit depth."""

    sample: Sample
    base_light: Light
    illumination: IlluminationModel
    novelty_detector: NoveltyDetector

    def __post_init__(self) -> None:
        self._distances: dict[Light, float] = {}
        self.field_count = max(1, len(self.sample.boxes) // _WINDOWS_PER_FIELD)

    @cached_property
    def log_colors(self) -> LogColors:
        return self.sample.get_log_colors(self.base_light)

    @cached_property
    def colors(self) -> WeightedColors:
        return WeightedColors.from_log_colors(self.log_colors)

    @cached_property
    def temperature(self) -> float:
        return self.illumination.get_temperature(len(self.sample.boxes))

    @cached_property
    def is_single_known_phase(self) -> bool:
        return is_single_known_phase(self.illumination.mixture, self.colors, self.temperature)

    @cached_property
    def unchanged_score(self) -> float:
        """The log evidence that the light has not changed."""
        return self.score_change(np.zeros(len(self.base_light.gains) + 1))

    @cached_property
    def estimate(self) -> LightEstimate:
        """The light of the field by itself."""
        if self.is_single_known_phase:
            return self._estimate_from_texture()
        fits = fit_hypotheses(self.illumination.mixture, self.colors, self.temperature)
        fits[0] = fits[0]._replace(change=_remove_tint(fits[0].change))
        unchanged_evidence = fits[0].evidence
        self.unchanged_score = unchanged_evidence + self._score_texture(fits[0].change)
        scores = [fit.evidence + self._score_texture(fit.change) for fit in fits]
        # Texture favors the best-represented light, so it only breaks a tie with no change.
        best_score = max(
            score
            for fit, score in zip(fits, scores, strict=True)
            if fit.evidence > unchanged_evidence - _MAX_TIE_LOG_ODDS
        )
        plausible_fits = [
            fit
            for fit, score in zip(fits, scores, strict=True)
            if score > best_score - DECISIVE_LOG_ODDS
        ]
        best_fit = fits[scores.index(best_score)]
        if best_fit.hypothesis != DRIFT and self.field_count > 1:
            best_fit = _select_pooled_fit(
                [fit for fit in fits if fit.hypothesis != DRIFT], self.field_count
            )
        change = self._get_final_change(best_fit)
        rivals = [fit.change for fit in plausible_fits if fit is not best_fit]
        rivals = [rival for rival in rivals if self._is_harmful_difference(rival - change)]
        return LightEstimate(
            self.get_light(change),
            best_score - self.unchanged_score if change.any() else 0.0,
            self.get_light(rivals[0]) if rivals else None,
            self.field_count,
        )

    @property
    def needs_change(self) -> bool:
        """Whether the field by itself is corrected for more than its bit depth."""
        return self.estimate.light != self.base_light

    @property
    def is_informative(self) -> bool:
        """Whether the field can tell a lamp from a grain, which one known phase cannot."""
        return self.needs_change or not self.is_single_known_phase

    @property
    def is_overcorrected(self) -> bool:
        """Whether one phase needs a correction so large that it would fit any material."""
        log_gains = np.log(self.estimate.light.gains)
        max_tint = _MAX_SINGLE_PHASE_TINT / (2 if abs(log_gains.mean()) > _LARGE_EXPOSURE else 1)
        return bool(
            np.ptp(log_gains) > max_tint
            and is_single_phase(self.colors.log_colors, _DOMINANT_FRACTION)
        )

    def get_light(self, change: Change) -> Light:
        """Return a change as a `Light`, rounded so that its JSON record repeats it exactly."""
        gamma = 1 / (1 + change[-1])
        gains = (np.exp(-gamma * change[:-1]) * self.base_light.gains).round(3).clip(1e-3)
        return replace(self.base_light, gains=tuple(gains.tolist()), gamma=round(float(gamma), 3))

    def score_change(self, change: Change) -> float:
        """Return the log evidence for a given change, allowing the usual drift about it."""
        mixture = self.illumination.mixture
        (fit,) = run_em(
            mixture, self.colors, self.temperature, [(DRIFT, change)], prior_mean=change
        )
        return fit.evidence + self._score_texture(change + _remove_tint(fit.change - change))

    def _score_texture(self, change: Change) -> float:
        distance = self._get_mean_distance(self.get_light(change))
        reliability = min(1, len(self.sample.boxes) / _RELIABLE_WINDOW_COUNT) ** 0.5
        return -_TEXTURE_WEIGHT * reliability / self.temperature * float(np.log(distance))

    def _get_mean_distance(self, light: Light) -> float:
        if light not in self._distances:
            distance = self.novelty_detector.compute_mean_distance(self.sample.textures, light)
            self._distances[light] = max(distance, _MIN_TEXTURE_DISTANCE)
        return self._distances[light]

    def _get_final_change(self, fit: LightFit) -> Change:
        if fit.hypothesis == DRIFT:
            return np.zeros_like(fit.change)
        change = refine_change(self.illumination.mixture, self.colors, self.temperature, fit)
        return np.zeros_like(change) if is_within_drift(change) else change

    def _estimate_from_texture(self) -> LightEstimate:
        """The gray of a fine texture says little about the exposure, but its contrast says more."""
        textures = self.sample.textures
        distance = self._get_mean_distance(self.base_light)
        if (
            textures.find_uniform().mean() >= 0.5
            or distance <= self.novelty_detector.doubt_distance
        ):
            return LightEstimate(self.base_light)
        level = np.abs(textures.quantiles).mean() / self.base_light.white
        shift = np.log(
            self.novelty_detector.mean_brightness / level * np.mean(self.base_light.gains)
        )
        direction = np.append(np.ones(len(self.base_light.gains)), 0)
        offsets = EXPOSURE.exposure * np.linspace(-0.5, 0.5, 5)
        lights = [self.get_light((shift + offset) * direction) for offset in offsets]
        light = min(lights, key=self._get_mean_distance)
        if self._get_mean_distance(light) < _MAX_TEXTURE_RATIO * distance:
            return LightEstimate(light, alternative=self.base_light)
        return LightEstimate(self.base_light)

    def _is_harmful_difference(self, difference: Change) -> bool:
        log_colors = self.colors.log_colors
        errors = difference[-1] * log_colors + difference[:-1]
        brightness_errors = errors.mean(axis=1)
        tint_errors = np.linalg.norm(errors - brightness_errors[:, None], axis=1)
        # A ratio matters less in a dark phase, whose stored values it hardly moves.
        weights = np.exp(2 * log_colors.mean(axis=1))
        return bool(
            np.average(brightness_errors**2, weights=weights) > _HARMFUL_BRIGHTNESS**2
            or np.average(tint_errors**2, weights=weights) > _HARMFUL_TINT**2
        )


class _Cluster(NamedTuple):
    """A change, the fields that adopt it, and each candidate's log odds for it against none."""

    change: Change
    members: list[FieldEvidence]
    log_odds: dict[FieldEvidence, float]
    is_decisive: bool = False


def estimate_shared_lights(fields: Sequence[FieldEvidence]) -> dict[FieldEvidence, LightEstimate]:
    """Return the estimate of each field of one specimen, shared wherever the field supports it."""
    estimates = {field: field.estimate for field in fields}
    informative_count = sum(field.is_informative for field in fields)
    pending = list(fields)
    for _ in range(_MAX_SHARED_LIGHTS):
        seeds = [field for field in pending if field.needs_change]
        if not seeds or len(pending) < 2:
            break
        cluster = _fit_cluster(seeds, pending, informative_count)
        if not cluster.members:  # the seeds' lights differ so much that a compromise suits none
            seeds = [max(seeds, key=lambda field: field.estimate.log_odds)]
            cluster = _fit_cluster(seeds, pending, informative_count)
        settled = set(cluster.members or seeds)
        pending = [field for field in pending if field not in settled]
        if len(cluster.members) > 1:
            count = sum(field.field_count for field in settled if field.is_informative)
            for field in settled:
                estimates[field] = LightEstimate(field.get_light(cluster.change), field_count=count)
        for field in pending if cluster.is_decisive else ():
            if not field.needs_change and cluster.log_odds[field] > 0:  # inclined, but undecided
                alternative = field.get_light(cluster.change)
                estimates[field] = field.estimate._replace(alternative=alternative)
    return estimates


def _fit_cluster(
    seeds: list[FieldEvidence], candidates: list[FieldEvidence], informative_count: int
) -> _Cluster:
    """Alternately fit a change to the voters, and select the candidates that support it."""
    voters = seeds
    for _ in range(_REFIT_COUNT):
        change = _fit_pooled_change(voters)
        if is_within_drift(change):
            return _Cluster(change, [], {})
        cluster = _select_supporters(change, candidates, informative_count)
        previous_voters = set(voters)
        voters = [field for field in cluster.members if field.is_informative]
        if not voters or set(voters) == previous_voters:
            break
    return cluster


def _select_supporters(
    change: Change, candidates: list[FieldEvidence], informative_count: int
) -> _Cluster:
    """Select the fields that need about this change, and those whose own pixels support it."""
    log_odds = {field: field.score_change(change) - field.unchanged_score for field in candidates}
    anchors = [
        field
        for field in candidates
        if field.needs_change
        and log_odds[field] > max(0, field.estimate.log_odds - DECISIVE_LOG_ODDS)
    ]
    is_decisive = sum(field.estimate.log_odds for field in anchors) > 2 * DECISIVE_LOG_ODDS
    is_majority = 2 * len(anchors) > informative_count
    # Another rank of coal imitates an exposure or a gamma, but not a white balance.
    is_tint_only = max(abs(change[:-1].mean()), abs(change[-1])) < _MAX_TINT_ONLY_CHANGE

    def get_required_log_odds(field: FieldEvidence) -> float:
        if field.is_single_known_phase:
            return -_SHARED_LAMP_LOG_ODDS if is_decisive and is_majority else np.inf
        return 0.0 if is_decisive and (is_majority or is_tint_only) else np.inf

    followers = [
        field
        for field in candidates
        if not field.needs_change and log_odds[field] > get_required_log_odds(field)
    ]
    return _Cluster(change, anchors + followers, log_odds, is_decisive)


def _remove_tint(drift: Change) -> Change:
    """Return the part of a drift that a model tolerates: that in brightness, but not in tint."""
    return np.append(np.full(len(drift) - 1, drift[:-1].mean()), drift[-1])


def _fit_pooled_change(fields: list[FieldEvidence]) -> Change:
    illumination = fields[0].illumination
    log_colors = np.concatenate([field.log_colors for field in fields])
    colors = WeightedColors.from_log_colors(log_colors, len(fields))
    temperature = illumination.get_temperature(sum(len(field.sample.boxes) for field in fields))
    unchanged, *fits = fit_hypotheses(illumination.mixture, colors, temperature)
    if not fits:
        return np.zeros_like(unchanged.change)
    best_fit = _select_pooled_fit(fits, len(fields))
    return refine_change(illumination.mixture, colors, temperature, best_fit)


def _select_pooled_fit(fits: list[LightFit], field_count: int) -> LightFit:
    """Select a fit to the colors of several fields, whose likelihood counts several times."""
    extra_weight = min(field_count, _MAX_POOLED_WEIGHT) - 1
    return max(fits, key=lambda fit: fit.evidence + extra_weight * fit.log_likelihood)
