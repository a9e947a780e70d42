"""A simulated camera on a reflected-light microscope."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy import ndimage
from skimage.transform import resize

from coalscope._utils.errors import CoalscopeError
from coalscope.datasets._patterns import Seed


@dataclass(frozen=True, eq=False)
class Camera:
    """Turns reflectance into stored pixels, with the faults that a calibration must undo.

    ``value = black_level + (white - black_level) * light ** (1 / gamma)``, where `light` is the
    blurred reflectance times the shading, over `full_scale`.

    Parameters
    ----------
    gamma : float
        1 for a linear camera.
    black_level, noise : float
        The value of black, and the noise's standard deviation, as they would be in 8 bits.
    blur : float
        The lens's sigma, in pixels.
    shading : float or array of shape (h, w)
        By what fraction the corners are darker, or the light at each pixel, at any size.
    full_scale : float
        The reflectance, in per cent, that saturates the brightest pixel.
    bits : int
        From 8 to 16.

    Examples
    --------
    >>> Camera(gamma=1, black_level=0, noise=0, shading=0).photograph([[0.8, 0.8]]).tolist()
    [[51, 51]]
    """

    gamma: float = 2.2
    black_level: float = 8.0
    noise: float = 1.5
    blur: float = 0.8
    shading: float | Float[np.ndarray, "h w"] = 0.15
    full_scale: float = 4.0
    bits: int = 8

    def photograph(self, percent: np.ndarray, random_state: Seed = None) -> np.ndarray:
        """Take an image.

        Parameters
        ----------
        percent : array of shape (H, W) or (H, W, C)
            The reflectance at each pixel.
        random_state : int, Generator or None
            The seed of the noise.

        Returns
        -------
        array of uint8 or uint16, of the same shape
            The stored values.
        """
        if not 8 <= self.bits <= 16:
            raise CoalscopeError(f"bits must be from 8 to 16, not {self.bits}.")
        percent = np.asarray(percent, np.float32)
        rng = np.random.default_rng(random_state)
        light = ndimage.gaussian_filter(percent, self.blur, axes=(0, 1)) / self.full_scale
        light = (light.T * self._compute_shading(percent.shape[:2]).T).T
        values = self.black_level + (255 - self.black_level) * light.clip(0) ** (1 / self.gamma)
        values += self.noise * rng.standard_normal(values.shape, np.float32)
        stored = (values.clip(0, 255) * (2**self.bits - 1) / 255).round()
        return stored.astype(np.uint8 if self.bits == 8 else np.uint16)

    def standards(
        self,
        certified: Iterable[float],
        shape: tuple[int, int] = (480, 640),
        random_state: Seed = None,
    ) -> list[np.ndarray]:
        """Take colour images of standards, with a little dust on each.

        Parameters
        ----------
        certified : list of float
            Their reflectance in per cent. 0 gives a dark frame.
        shape : (int, int)
            The height and width in pixels.
        random_state : int, Generator or None
            The seed of the noise.

        Returns
        -------
        list of arrays of shape (H, W, 3)
            An image of each standard.
        """
        rng = np.random.default_rng(random_state)
        images = []
        for percent in certified:
            dust = ndimage.binary_dilation(rng.random(shape) < 5e-5, iterations=2)
            surface = np.where(dust, 0.3 * percent, percent)
            images.append(self.photograph(np.dstack([surface] * 3), rng))
        return images

    def _compute_shading(self, shape: tuple[int, ...]) -> np.ndarray:
        if np.ndim(self.shading):
            return resize(self.shading / np.max(self.shading), shape, mode="edge")
        rows, columns = (np.linspace(-1, 1, side) for side in shape)
        return 1 - self.shading * (rows[:, None] ** 2 + columns**2) / 2
