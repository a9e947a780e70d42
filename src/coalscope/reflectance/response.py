"""The camera's response to reflectance, and its estimation from standards."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.optimize import least_squares

from coalscope.reflectance.surfaces import Surface, evaluate_surface, project_surface

MIN_GAMMA = 0.3  # no camera's gamma lies outside these limits
MAX_GAMMA = 4.0
BLACK_CLIP_LEVEL = 1e-3  # of the brightest standard: a dimmer image is clipped at 0
_PRIOR_WEIGHT = 1e-3  # of the initial guess: it decides only what the images leave undetermined


@dataclass(frozen=True, eq=False)
class Response:
    """A camera's response: ``value = offset + (dark + gain * reflectance) ** (1 / gamma)``.

    Values are in units of `scale`, the level of the brightest standard. Cameras add their black
    level before the gamma, after it, or both: `offset` is the part after. `black` (the value at
    zero reflectance, from which `dark` follows) and `gain` vary over the frame.
    """

    gamma: float
    offset: float
    scale: float
    black: Surface
    gain: Surface

    def convert_frame(
        self, values: np.ndarray, rows: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        """Convert stored `values` at normalized coordinates `rows` by `columns` to per cent."""
        black = evaluate_surface(self.black, rows, columns)
        gain = evaluate_surface(self.gain, rows, columns)
        return self._linearize_values(values, black) / gain

    def convert_mosaic(self, values: np.ndarray) -> np.ndarray:
        """Convert stored `values` to per cent, with the frame's mean black level and gain."""
        black = np.asarray(evaluate_surface(self.black).mean(), values.dtype)
        return self._linearize_values(values, black) / float(evaluate_surface(self.gain).mean())

    @property
    def black_level(self) -> float:
        """The mean stored value at zero reflectance."""
        return self.scale * float(evaluate_surface(self.black).mean())

    @property
    def shading(self) -> float:
        """The fraction by which the frame's lowest gain is below its highest."""
        gain = evaluate_surface(self.gain)
        return float(1 - gain.min() / gain.max())

    def _linearize_values(self, values: np.ndarray, black: np.ndarray) -> np.ndarray:
        signal = _apply_signed_power(values / self.scale - self.offset, self.gamma)
        return signal - _apply_signed_power(black - self.offset, self.gamma)


def fit_response(
    surfaces: list[Surface], certified: Float[np.ndarray, " standards"], gamma: float | None = None
) -> Response:
    """Fit a response to the `surfaces` of standards, by nonlinear least squares in stored values.

    The standards' levels determine the gamma. Shading shows each standard at many levels, which
    determines how much of the black level is added after the gamma.
    """
    levels = np.array([evaluate_surface(surface) for surface in surfaces])
    scale = float(levels.mean(axis=(1, 2)).max())
    lit_levels = levels[certified > 0] / scale
    reflectance = certified[certified > 0, None, None]
    dark_frames = np.array(surfaces)[certified == 0] / scale
    has_dark_frame = len(dark_frames) > 0
    black = dark_frames.mean(axis=0) if has_dark_frame else np.zeros_like(surfaces[0])
    dark = evaluate_surface(black)
    # A dark frame that is clipped at 0 gives only an upper bound on the black level.
    is_black_unknown = abs(dark.mean()) < BLACK_CLIP_LEVEL
    dark_level = max(dark.mean(), 0)

    def solve_gain(parameters: np.ndarray) -> tuple[float, float, float, np.ndarray, np.ndarray]:
        exponent = gamma or parameters[0]
        shift = parameters[2] * is_black_unknown
        offset = dark.mean() + shift - parameters[1]
        pedestal = _apply_signed_power(dark + shift - offset, exponent)
        signal = _apply_signed_power(lit_levels - offset, exponent) - pedestal
        gain = signal.sum(axis=0) / reflectance.sum()
        expected = offset + _apply_signed_power(pedestal + gain * reflectance, 1 / exponent)
        residuals = (expected - lit_levels).ravel() / np.sqrt(expected.size)
        return exponent, offset, shift, gain, residuals

    # The parameters: the gamma, the black level before it, and a shift of the whole black level.
    initial = np.array([1.5, dark_level / 2, 0])
    lower_bounds = [MIN_GAMMA, 0, -0.5]
    upper_bounds = [MAX_GAMMA, dark_level + 0.1, 1e-3 if has_dark_frame else lit_levels.min()]
    prior_weights = _PRIOR_WEIGHT * np.array([1e-3, 1, 10 if has_dark_frame else 1])
    solution = least_squares(
        lambda x: np.append(solve_gain(x)[-1], prior_weights * (x - initial)),
        initial,
        bounds=(lower_bounds, upper_bounds),
        gtol=1e-14,
    )
    exponent, offset, shift, gain, _ = solve_gain(solution.x)
    black[0, 0] += shift
    return Response(float(exponent), float(offset), scale, black, project_surface(gain))


def _apply_signed_power(values: np.ndarray, exponent: float) -> np.ndarray:
    """Raise magnitudes to `exponent`. Noise goes below black, and its sign keeps the mean."""
    return np.copysign(np.abs(values) ** exponent, values)
