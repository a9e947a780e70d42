"""Noise and blur. Each keeps an image's shape and dtype; strengths are on a scale of 0 to 1."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from io import BytesIO
from itertools import batched
from types import MappingProxyType

import numpy as np
from PIL import Image
from scipy import ndimage

from coalscope._utils import hashing
from coalscope._utils.validation import check_choice
from coalscope.data import Micrograph, tag_array
from coalscope.data.intensity import infer_white_level

type Degradation = Callable[[np.ndarray, np.random.Generator], np.ndarray]

_BATCH_SIZE = 64  # images held in memory at once


def add_gaussian_noise(
    image: np.ndarray, rng: np.random.Generator, variance: float = 0.05
) -> np.ndarray:
    """Add normal noise of zero mean."""
    return _convert_to_image_type(
        image, image + rng.normal(0, infer_white_level([image]) * variance**0.5, image.shape)
    )


def add_speckle(image: np.ndarray, rng: np.random.Generator, variance: float = 0.05) -> np.ndarray:
    """Multiply by 1 plus uniform noise of zero mean."""
    half_width = (3 * variance) ** 0.5
    return _convert_to_image_type(
        image, image * rng.uniform(1 - half_width, 1 + half_width, image.shape)
    )


def add_salt_and_pepper(
    image: np.ndarray, rng: np.random.Generator, density: float = 0.02
) -> np.ndarray:
    """Set the fraction `density` of the pixels to black or white, with equal probability."""
    draw = rng.random(image.shape[:2])
    noisy = image.astype(float)
    noisy[draw < density] = infer_white_level([image])
    noisy[draw < density / 2] = 0
    return _convert_to_image_type(image, noisy)


def apply_motion_blur(image: np.ndarray, rng: np.random.Generator, length: float = 9) -> np.ndarray:
    """Average along a line of `length` pixels in a random direction."""
    points = _get_kernel_offsets(length / 2) * np.exp(1j * rng.uniform(0, np.pi))
    weight_along, weight_across = (length + 1) / 2 - np.abs(points.real), 1 - np.abs(points.imag)
    return _convolve_image(image, weight_along.clip(0, 1) * weight_across.clip(0, 1))


def apply_defocus(image: np.ndarray, rng: np.random.Generator, radius: float = 5) -> np.ndarray:
    """Average over a disc of `radius` pixels."""
    return _convolve_image(image, (radius + 0.5 - np.abs(_get_kernel_offsets(radius))).clip(0, 1))


def apply_gaussian_blur(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Blur by a Gaussian whose standard deviation is drawn from 0.4 to 2 pixels."""
    blurred = ndimage.gaussian_filter(image.astype("f4"), rng.uniform(0.4, 2), axes=(0, 1))
    return _convert_to_image_type(image, blurred)


def add_sensor_noise(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add normal noise whose standard deviation is drawn from 0.005 to 0.08."""
    return add_gaussian_noise(image, rng, variance=rng.uniform(0.005, 0.08) ** 2)


def add_jpeg_artifacts(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add the errors of saving as JPEG, at a quality drawn from 15 to 75."""
    step = infer_white_level([image]) / 255
    values = image.astype("f4")
    color_values = values[..., :3] if image.ndim == 3 else values
    eight_bits = np.rint(color_values / step).clip(0, 255).astype(np.uint8)
    Image.fromarray(eight_bits).save(file := BytesIO(), "JPEG", quality=int(rng.integers(15, 76)))
    color_values += step * (np.asarray(Image.open(file), "f4") - eight_bits)
    return _convert_to_image_type(image, values)


# The degradations of routine imaging, and the much stronger ones of the stability study.
EVERYDAY: Mapping[str, Degradation] = MappingProxyType(
    {
        "soft_focus": apply_gaussian_blur,
        "sensor_noise": add_sensor_noise,
        "jpeg": add_jpeg_artifacts,
    }
)
DEGRADATIONS: Mapping[str, Degradation] = MappingProxyType(
    {
        "gaussian_noise": add_gaussian_noise,
        "speckle": add_speckle,
        "salt_and_pepper": add_salt_and_pepper,
        "motion_blur": apply_motion_blur,
        "defocus": apply_defocus,
    }
)


def resolve_degradation_names(choice: bool | Sequence[str]) -> list[str]:
    """Return the degradations that a name, a list of names, True or False asks for."""
    valid_names = [*EVERYDAY, *DEGRADATIONS]
    names = (
        valid_names
        if choice is True
        else [choice]
        if isinstance(choice, str)
        else list(choice or ())
    )
    for name in names:
        check_choice("Each of degradations", name, valid_names)
    return names


def degrade_image(image: Micrograph, name: str, seed: int) -> Micrograph:
    """Degrade an image by name. The seed includes its pixels, so every fold hits the cache."""
    rng = np.random.default_rng(int(hashing.hash_parts([name, str(seed), image[:]]), 16))
    return replace(image, pixels={**EVERYDAY, **DEGRADATIONS}[name](image[:], rng))


def generate_degraded_batches(
    images: Iterable[Micrograph], degrade: Degradation, rng: np.random.Generator
) -> Iterator[list[np.ndarray]]:
    """Yield degraded copies a batch at a time, each scaled to the white that its image states."""
    copies = (tag_array(degrade(image[:].copy(), rng), white=image.white) for image in images)
    return map(list, batched(copies, _BATCH_SIZE, strict=False))


def _get_kernel_offsets(half_width: float) -> np.ndarray:
    """Return the positions of a square kernel about its centre, as complex numbers."""
    steps = np.arange(-np.ceil(half_width), np.ceil(half_width) + 1)
    return steps[None, :] + 1j * steps[:, None]


def _convolve_image(image: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    kernel = (kernel / kernel.sum()).reshape(kernel.shape + (1,) * (image.ndim - 2))
    return _convert_to_image_type(
        image, ndimage.convolve(image.astype(float), kernel, mode="reflect")
    )


def _convert_to_image_type(image: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Saturate and round as a camera would, never cutting into the image's own range."""
    values = values.clip(
        min(0, float(image.min())), max(infer_white_level([image]), float(image.max()))
    )
    if image.dtype.kind in "iu":
        values = values.round().clip(max=np.iinfo(image.dtype).max)
    return (values > 0.5 if image.dtype == bool else values).astype(image.dtype)
