"""The changes of light that could explain a set of colors, and the evidence for each.

A change maps each log color z to ``(1 + stretch) * z + shift``, which undoes a gamma and a gain in
each channel. Its likelihood is that of the mapped colors under the training mixture, whose weights
are refitted, so that another composition is not mistaken for another light. Each hypothesis is a
Gaussian prior on the change. Expectation-maximization (EM) finds its mode, and the Laplace
approximation gives its marginal likelihood, which penalizes every free parameter.

References
----------
Dempster, Laird and Rubin (1977), J. R. Stat. Soc. B 39, 1-38.
Kass and Raftery (1995), Bayes factors, J. Am. Stat. Assoc. 90, 773-795.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from coalscope.conditions.color_mixture import ColorMixture, ColorSpread, LogColors, WeightedColors

type Change = Float[np.ndarray, " channels+1"]  # each channel's shift, and then the stretch
type Changes = Float[np.ndarray, "changes channels+1"]

DECISIVE_LOG_ODDS = 3.0  # 20 to 1
_HOPELESS_LOG_ODDS = 10.0  # a deficit that neither a finer fit nor texture makes up
_COARSE_ITERATIONS = 6  # of EM from every initial change, on a third of the colors
_FINE_ITERATIONS = 12  # of EM from each hypothesis's best coarse result
_WEIGHT_ITERATIONS = 3  # updates of the mixture's weights in each iteration
_STRETCH_LIMITS = (-0.7, 2.0)  # a gamma from 3.3 to 0.33
_MAX_DIVERSITY = 3  # distinct colors that agree corroborate one another, up to this many
_SINGLE_PHASE_FRACTION = 0.88  # of a field's colors that share one brightness
MIN_INLIER_FRACTION = 0.9  # of a field's colors, for its phase to be a known one
_MAX_STORED_IMAGES = 24
_MAX_CALIBRATION_IMAGES = 12
_TEMPERATURE_PER_NAT = 0.4  # of the evidence for a change in unchanged training images
_MIN_CROP_TEMPERATURE = 1.5
_CROP_WINDOW_COUNT = 6  # an image of so few windows gets nearly the crops' temperature
_MAX_GRAY_TINT = 0.02  # the log channels of a gray color differ by less


class Hypothesis(NamedTuple):
    """The prior standard deviations of a change's parameters, and the log odds against it."""

    exposure: float
    tint: float
    gamma: float
    log_odds_against: float
    warmth: float = 0.0  # of a change of color temperature, which moves red against blue

    def get_covariance(self, channel_count: int) -> np.ndarray:
        """Return the prior covariance of a `Change`."""
        covariance = np.diag([0.0] * channel_count + [self.gamma**2])
        covariance[:-1, :-1] = ColorSpread(self.exposure, self.tint).get_covariance(channel_count)
        direction = np.append(np.linspace(1, -1, channel_count), 0)
        return covariance + self.warmth**2 * np.outer(direction, direction)


# Fields differ a little under one lamp, and augmentation makes a model tolerate that much.
DRIFT = Hypothesis(exposure=0.03, tint=0.012, gamma=0.04, log_odds_against=0)
EXPOSURE = Hypothesis(exposure=0.4, tint=0, gamma=0, log_odds_against=1.5)
TINT = Hypothesis(exposure=0.04, tint=0.04, gamma=0, log_odds_against=2)
# The most common change, as a halogen lamp ages or its voltage is reset.
WARMTH = Hypothesis(exposure=0.04, tint=0.012, gamma=0, log_odds_against=0.5, warmth=0.04)
GAINS = Hypothesis(exposure=0.4, tint=0.08, gamma=0, log_odds_against=1)
GAMMA = Hypothesis(exposure=0, tint=0, gamma=0.3, log_odds_against=3)
GAINS_AND_GAMMA = Hypothesis(exposure=0.4, tint=0.08, gamma=0.3, log_odds_against=3)


class LightFit(NamedTuple):
    """The most probable change under a hypothesis, with its log evidence and log likelihood."""

    hypothesis: Hypothesis
    change: Change
    evidence: float
    log_likelihood: float


@dataclass(frozen=True, eq=False)
class IlluminationModel:
    """The training images' colors, and how far those images differ among themselves.

    Attributes
    ----------
    mixture : ColorMixture
    temperature, crop_temperature : float
        The divisor of the log likelihood of a field, and of a small crop. Each is calibrated so
        that the training images and their crops show no evidence of a change.
    image_colors : list of ndarrays
        The log colors of some training images, to which a warm start adds.
    """

    mixture: ColorMixture
    temperature: float
    crop_temperature: float
    image_colors: list[LogColors]

    @classmethod
    def from_colors(
        cls, images: list[LogColors], crops: list[LogColors], initial: Self | None = None
    ) -> Self:
        """Learn from the log colors of each training image, and of small crops of them."""
        new_count = len(images)
        images = [*images, *(initial.image_colors if initial else ())]
        colors = [WeightedColors.from_log_colors(image.astype(float)) for image in images]
        # After a warm start the new images, however few, weigh as much as the earlier ones.
        factor = max(1, len(images) / new_count - 1)
        new_colors = [
            image._replace(weights=factor * image.weights) for image in colors[:new_count]
        ]
        mixture = ColorMixture.from_colors(new_colors + colors[new_count:])
        colors = _subsample_items(colors, _MAX_STORED_IMAGES)
        crops = _subsample_items(crops, _MAX_CALIBRATION_IMAGES)
        crop_colors = [WeightedColors.from_log_colors(crop) for crop in crops]
        temperature = _calibrate_temperature(
            mixture, _subsample_items(colors, _MAX_CALIBRATION_IMAGES), quantile=0.9
        )
        crop_temperature = _calibrate_temperature(mixture, crop_colors, quantile=0.95)
        return cls(
            mixture,
            temperature,
            max(_MIN_CROP_TEMPERATURE, temperature, crop_temperature),
            [image.log_colors.astype(np.float32) for image in colors],
        )

    @property
    def has_gray_image(self) -> bool:
        """Whether some training image is gray, judged by its brighter half."""
        brighter_halves = (
            image[image.mean(axis=1) >= np.median(image.mean(axis=1))]
            for image in self.image_colors
        )
        return any(np.median(np.ptp(half, axis=1)) < _MAX_GRAY_TINT for half in brighter_halves)

    def get_temperature(self, window_count: int) -> float:
        """Return the temperature for an image of `window_count` windows."""
        crop_weight = np.clip(_CROP_WINDOW_COUNT / window_count - 0.1, 0, 1)
        return float(self.temperature + crop_weight * (self.crop_temperature - self.temperature))


def fit_hypotheses(
    mixture: ColorMixture, colors: WeightedColors, temperature: float = 1
) -> list[LightFit]:
    """Return the best fit of `DRIFT`, and then of every other hypothesis that is not hopeless."""
    unchanged, *fits = fit_hypotheses_coarsely(mixture, colors, temperature)
    min_evidence = max(fit.evidence for fit in (unchanged, *fits)) - _HOPELESS_LOG_ODDS
    fits = [fit for fit in fits if fit.evidence > min_evidence]
    initial_changes = [(fit.hypothesis, fit.change) for fit in (unchanged, *fits)]
    return run_em(mixture, colors, temperature, initial_changes)


def fit_hypotheses_coarsely(
    mixture: ColorMixture, colors: WeightedColors, temperature: float = 1
) -> list[LightFit]:
    """Return a coarse fit of every hypothesis, `DRIFT` first, from many initial changes."""
    subsample = colors._replace(log_colors=colors.log_colors[::3], weights=3 * colors.weights[::3])
    initial_changes = _list_initial_changes(mixture, colors)
    coarse_fits = run_em(mixture, subsample, temperature, initial_changes, _COARSE_ITERATIONS)
    best_fits: dict[Hypothesis, LightFit] = {}
    for fit in coarse_fits:
        if fit.evidence >= best_fits.get(fit.hypothesis, fit).evidence:
            best_fits[fit.hypothesis] = fit
    return list(best_fits.values())


def refine_change(
    mixture: ColorMixture, colors: WeightedColors, temperature: float, fit: LightFit
) -> Change:
    """Refit a change with the shades of each phase tied, so that it cannot slide among them."""
    initial_changes = [(fit.hypothesis, fit.change)]
    return run_em(mixture, colors, temperature, initial_changes, tie_shades=True)[0].change


def is_within_drift(change: Change) -> bool:
    """Return whether a change lies within two standard deviations of `DRIFT`."""
    return bool(change @ np.linalg.solve(DRIFT.get_covariance(len(change) - 1), change) < 2**2)


def is_single_phase(log_colors: LogColors, min_fraction: float = _SINGLE_PHASE_FRACTION) -> bool:
    """Return whether over `min_fraction` of the colors have one brightness."""
    brightness = log_colors.mean(axis=1)
    median = np.median(brightness)
    tolerance = 0.2 + 0.05 / np.exp(median)  # relative, plus an absolute term for dark phases
    return bool((np.abs(brightness - median) < tolerance).mean() > min_fraction)


def is_single_known_phase(
    mixture: ColorMixture, colors: WeightedColors, temperature: float
) -> bool:
    """Return whether colors are of one training phase: a brighter lamp is then a brighter grain."""
    if not is_single_phase(colors.log_colors):
        return False
    if mixture.find_inliers(colors.log_colors).mean() <= MIN_INLIER_FRACTION:
        return False
    # The mixture's broad components admit almost any tint, so that is tested separately.
    starts = [
        start for start in _list_initial_changes(mixture, colors) if start[0] in (DRIFT, TINT)
    ]
    unchanged, *tinted = run_em(mixture, colors, temperature, starts, _COARSE_ITERATIONS)
    return all(fit.evidence < unchanged.evidence + DECISIVE_LOG_ODDS for fit in tinted)


def run_em(
    mixture: ColorMixture,
    colors: WeightedColors,
    temperature: float,
    initial_changes: Sequence[tuple[Hypothesis, Change]],
    iteration_count: int = _FINE_ITERATIONS,
    *,
    prior_mean: Change | float = 0.0,
    tie_shades: bool = False,
) -> list[LightFit]:
    """Run EM from several changes at once. Every hypothesis is centered on `prior_mean`."""
    log_colors = colors.log_colors
    weights = colors.weights * min(colors.diversity, _MAX_DIVERSITY) / temperature
    hypotheses = [hypothesis for hypothesis, _ in initial_changes]
    changes = np.array([change for _, change in initial_changes])
    priors = np.array([hypothesis.get_covariance(log_colors.shape[1]) for hypothesis in hypotheses])
    mixture_weights = np.tile(mixture.weights, (len(changes), 1))
    similarity = mixture.component_similarity if tie_shades else None
    for _ in range(iteration_count):
        responsibilities, mixture_weights, log_likelihoods = _compute_responsibilities(
            mixture, log_colors, weights, changes, mixture_weights, similarity
        )
        gradients, hessians = _compute_gradient_and_hessian(
            mixture, log_colors, weights, responsibilities, changes
        )
        # Newton's step, written so that a parameter with no prior variance stays at its mean.
        systems = np.eye(changes.shape[1]) + priors @ hessians
        targets = priors @ (gradients[..., None] + hessians @ (changes - prior_mean)[..., None])
        changes = prior_mean + np.linalg.solve(systems, targets)[..., 0]
        changes[:, -1] = changes[:, -1].clip(*_STRETCH_LIMITS)
    offsets = changes - prior_mean
    distances = np.einsum("si,sij,sj->s", offsets, np.linalg.pinv(priors, hermitian=True), offsets)
    penalties = (distances + np.linalg.slogdet(systems)[1]) / 2
    penalties += [hypothesis.log_odds_against for hypothesis in hypotheses]
    evidence = log_likelihoods - penalties
    return list(map(LightFit, hypotheses, changes, evidence, log_likelihoods, strict=True))


def _list_initial_changes(
    mixture: ColorMixture, colors: WeightedColors
) -> list[tuple[Hypothesis, Change]]:
    center = np.average(colors.log_colors, axis=0, weights=colors.weights)
    offset = mixture.weights @ mixture.means - center
    zero = np.zeros_like(center)
    exposures = np.linspace(-0.8, 0.8, 9)
    stretches = (-0.3, 0, 0.4)
    starts = [(DRIFT, zero, 0.0)]
    starts += [(EXPOSURE, zero + exposure, 0.0) for exposure in exposures]
    starts += [(GAMMA, zero, stretch) for stretch in stretches]
    starts += [
        (GAINS_AND_GAMMA, offset - stretch * center + exposure, stretch)
        for stretch in stretches
        for exposure in exposures[3:6]
    ]
    starts += [(GAINS, offset + exposure, 0.0) for exposure in exposures[1:-1]]
    if len(center) > 1:
        tint = offset - offset.mean()
        starts += [(WARMTH, zero, 0.0), (TINT, zero, 0.0), (TINT, tint, 0.0), (GAINS, tint, 0.0)]
    return [(hypothesis, np.append(shift, stretch)) for hypothesis, shift, stretch in starts]


def _compute_responsibilities(
    mixture: ColorMixture,
    log_colors: LogColors,
    weights: np.ndarray,
    changes: Changes,
    mixture_weights: Float[np.ndarray, "changes components"],
    similarity: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Run the E step. Return the responsibilities, new mixture weights and log likelihoods."""
    factors = 1 + changes[:, -1]
    mapped_colors = factors[:, None, None] * log_colors + changes[:, None, :-1]
    densities = mixture.compute_densities(mapped_colors)
    # An outlier is equally likely under any change, so it takes no part in the Jacobian.
    jacobians = factors[:, None] ** log_colors.shape[1]
    outlier_densities = (mixture.outlier_density / jacobians).astype(np.float32)

    def sum_densities() -> np.ndarray:
        totals = densities @ mixture_weights[..., None].astype(np.float32)
        return totals[..., 0] + outlier_densities

    for _ in range(_WEIGHT_ITERATIONS):
        ratios = (weights / sum_densities()).astype(np.float32)
        counts = mixture_weights * (ratios[:, None] @ densities)[:, 0]
        counts += 1e-3 * weights.sum() * mixture.weights  # a weight of zero could never grow
        if similarity is not None:
            counts = mixture.weights * (counts @ similarity) / (mixture.weights @ similarity)
        mixture_weights = counts / counts.sum(axis=1, keepdims=True)
    totals = sum_densities()
    densities *= mixture_weights[:, None].astype(np.float32)
    densities /= totals[..., None]
    return densities, mixture_weights, np.log(totals * jacobians) @ weights


def _compute_gradient_and_hessian(
    mixture: ColorMixture,
    log_colors: LogColors,
    weights: np.ndarray,
    responsibilities: np.ndarray,
    changes: Changes,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the expected log likelihood's gradient in each change, and its negated Hessian."""
    size = changes.shape[1]
    terms = np.column_stack([log_colors, np.ones(len(log_colors))])
    products = (weights[:, None, None] * terms[:, :, None] * terms[:, None]).reshape(len(terms), -1)
    moments = (responsibilities.swapaxes(1, 2) @ products).reshape(len(changes), -1, size, size)
    counts = moments[..., -1, -1]
    sums = moments[..., -1, :-1]
    squares = moments[..., :-1, :-1]
    hessians = np.empty((len(changes), size, size))
    hessians[:, :-1, :-1] = np.einsum("sk,kij->sij", counts, mixture.precisions)
    hessians[:, :-1, -1] = hessians[:, -1, :-1] = np.einsum("skj,kij->si", sums, mixture.precisions)
    hessians[:, -1, -1] = np.einsum("skij,kij->s", squares, mixture.precisions)
    vectors = mixture.information_vectors
    linear_terms = np.column_stack([counts @ vectors, np.einsum("skj,kj->s", sums, vectors)])
    gradients = linear_terms - np.einsum("sij,sj->si", hessians, changes + np.eye(size)[-1])
    factors = 1 + changes[:, -1]
    jacobian_exponents = counts.sum(axis=1) * log_colors.shape[1]
    gradients[:, -1] += jacobian_exponents / factors
    hessians[:, -1, -1] += jacobian_exponents / factors**2
    return gradients, hessians


def _calibrate_temperature(
    mixture: ColorMixture, images: list[WeightedColors], quantile: float
) -> float:
    """Return a temperature that suppresses the evidence for a change in `quantile` of `images`."""

    def compute_log_odds(colors: WeightedColors) -> float:
        if is_single_known_phase(mixture, colors, temperature=1):
            return 0.0
        fits = fit_hypotheses_coarsely(mixture, colors)
        best_fit = max(fits, key=lambda fit: fit.evidence)
        return 0.0 if is_within_drift(best_fit.change) else best_fit.evidence - fits[0].evidence

    log_odds = [compute_log_odds(colors) for colors in images]
    return 1 + _TEMPERATURE_PER_NAT * float(np.quantile(log_odds or 0, quantile, method="nearest"))


def _subsample_items[Item](items: list[Item], max_count: int) -> list[Item]:
    return items[:: 1 + (len(items) - 1) // max_count] if items else []
