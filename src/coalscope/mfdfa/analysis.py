"""The multifractal spectrum of one image."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from coalscope._utils.errors import CoalscopeError
from coalscope._utils.validation import check_choice
from coalscope.mfdfa import parameters
from coalscope.mfdfa.exponents import compute_exponents
from coalscope.mfdfa.fluctuations import compute_fluctuations
from coalscope.mfdfa.layout import Scale, build_layout
from coalscope.mfdfa.residuals import TRENDS

_CONCAVE_TOLERANCE = 1e-4  # on alpha and f: the accuracy of the exponents


class Spectrum(NamedTuple):
    """The result of `spectrum`.

    Attributes
    ----------
    log_fluctuations : (scale, q)
        The natural logarithm of F_q(s). NaN at a scale with no usable window, which the fits
        then skip.
    h, tau, alpha, f : (q,)
        The generalised Hurst exponent, the mass exponent, the singularity strength and the
        singularity spectrum. NaN if fewer than two scales have a usable window.
    scales : (scale,)
        The window sizes in pixels.
    q : (q,)
        The orders.
    r_squared : (q,)
        How well a straight line fits log F_q(s) against log s.
    flat_windows : scalar
        How many windows, over all scales, were left out for having no fluctuation.
    concave : scalar
        Whether alpha never rises with q and f never exceeds 2, as for a true multifractal.

    Examples
    --------
    >>> result = spectrum(np.ones((32, 32), np.uint8), scales=[5, 7], q=[2])
    >>> result.h.shape, int(result.flat_windows)
    ((1,), 0)
    """

    log_fluctuations: Array
    h: Array
    tau: Array
    alpha: Array
    f: Array
    scales: Array
    q: Array
    r_squared: Array
    flat_windows: Array
    concave: Array

    def __repr__(self) -> str:
        if not isinstance(self.alpha, np.ndarray | Array) or isinstance(
            self.alpha, jax.core.Tracer
        ):
            return f"Spectrum(alpha={self.alpha!r})"
        scales, q, alpha = (np.asarray(array) for array in (self.scales, self.q, self.alpha))
        return (
            f"Spectrum({scales.shape[-1]} scales from {scales.min()} to {scales.max()}, "
            f"{q.shape[-1]} q from {q.min():g} to {q.max():g}, "
            f"alpha from {alpha.min():.3f} to {alpha.max():.3f})"
        )


def spectrum(
    image: ArrayLike,
    scales: Any = None,
    q: Any = None,
    detrend: str = "plane",
    corners: int = 4,
    mask: ArrayLike | None = None,
) -> Spectrum:
    """Return an image's multifractal spectrum, by two-dimensional MF-DFA.

    The image is cut into windows of side s. In each, a trend is fitted to the cumulative sum of the
    pixels, and F is the root mean square of what is left. Over all windows::

        F_q(s) = mean(F ** q) ** (1 / q),  which grows as s ** h(q)
        tau = q h - 2,    alpha = d tau / d q,    f = q alpha - tau

    It works under `jax.jit`, `jax.vmap` and `jax.grad`. The image, the mask and q may be traced.

    Parameters
    ----------
    image : (H, W) array of integers or floats
        One gray image.
    scales : sequence of int, optional
        Window sizes in pixels. By default, every size from 6 to min(H, W) / 4.
    q : sequence of float, optional
        Orders, which may include 0. By default, -5.75 to 5.75 in steps of 0.5.
    detrend : {"plane", "bilinear", "quadratic", "unsummed", "unsummed_bilinear"}
        What is fitted to each window's cumulative sum. A plane leaves the window's mean
        brightness in; the other trends remove it. The "unsummed" ones fit a plane or a bilinear
        surface to the pixels themselves.
    corners : {4, 1}
        Partition the image from each of its corners, or from the top left alone.
    mask : (H, W) array, optional
        Only windows that lie wholly where it is true are used.

    Returns
    -------
    Spectrum
        The fluctuation functions and the exponents.

    References
    ----------
    Liu, Wang, Chen and Zhang, Applied Sciences 9, 5509 (2019), equations 1 to 10.
    Gu and Zhou, Physical Review E 74, 061104 (2006).

    Examples
    --------
    A constant image leaves F = (s² - 1) / 12 once a plane is removed:

    >>> import numpy as np
    >>> result = spectrum(np.ones((32, 32), np.uint8), scales=[5, 7], q=[2])
    >>> np.exp(np.asarray(result.log_fluctuations)).round(3).ravel().tolist()
    [2.0, 4.0]
    """
    image, mask = _check_arrays(image, mask)
    check_choice("detrend", detrend, TRENDS)
    parameters.check_corners(corners)
    scales = (
        parameters.get_paper_scales(image.shape)
        if scales is None
        else parameters.check_scales(scales)
    )
    parameters.check_size(image.shape, scales)
    dtype = jnp.result_type(float)
    if not isinstance(q, jax.core.Tracer):
        q = (parameters.PAPER_Q if q is None else parameters.check_q(q)).astype(dtype)
    layout = build_layout(image.shape, tuple(Scale(s, corners) for s in scales.tolist()))
    with jax.enable_x64(True):
        return _compute_differentiable_spectrum(
            detrend, dtype, image, q, (mask, layout, scales.astype(np.int32))
        )


def _check_arrays(image: Any, mask: Any) -> tuple[Any, Any]:
    # NumPy input is left as it is here, since JAX would truncate float64 to float32.
    image = image if isinstance(image, Array) else np.asarray(image)
    if image.ndim != 2:
        raise CoalscopeError(
            f"spectrum takes one gray image of shape (H, W), not {image.shape}. Convert color to "
            "gray first, and use jax.vmap or MFDFA2D for several images."
        )
    if mask is not None:
        mask = jnp.asarray(mask, bool)
        if mask.shape != image.shape:
            raise CoalscopeError(
                f"mask has shape {mask.shape}, but must match the image: {image.shape}."
            )
    return image, mask


@partial(jax.jit, static_argnums=(0, 1))
def _compute_spectrum(
    detrend: str, dtype: np.dtype, image: Array, q: Array, windows: tuple
) -> Spectrum:
    mask, layout, scales = windows
    q = q.astype(jnp.float64)
    logs, weighted, _, flat = (
        a[0, 0, 0] for a in compute_fluctuations(image, mask, layout, q, (detrend,))
    )
    fit = compute_exponents(logs, weighted, scales.astype(jnp.float64), q)
    alpha_rises = (q[:, None] < q[None]) & (
        fit.alpha[:, None] + _CONCAVE_TOLERANCE < fit.alpha[None]
    )
    concave = ~alpha_rises.any() & (fit.f <= 2 + _CONCAVE_TOLERANCE).all()
    logs, h, tau, alpha, f, r_squared, q = (array.astype(dtype) for array in (logs, *fit, q))
    return Spectrum(logs, h, tau, alpha, f, scales, q, r_squared, flat.sum(dtype="int32"), concave)


def _run_forward_pass(detrend: str, dtype: np.dtype, *arguments: Any) -> tuple[Spectrum, tuple]:
    with jax.enable_x64(True):
        return _compute_spectrum(detrend, dtype, *arguments), arguments


def _run_backward_pass(
    detrend: str, dtype: np.dtype, arguments: tuple, cotangent: Spectrum
) -> tuple:
    image, q, windows = arguments
    with jax.enable_x64(True):
        _, vjp_function = jax.vjp(
            partial(_compute_spectrum, detrend, dtype, windows=windows), image, q
        )
        return *vjp_function(cotangent), None


# JAX runs a backward pass after `spectrum` has returned, so it enables 64 bits again.
_compute_differentiable_spectrum = jax.custom_vjp(_compute_spectrum, nondiff_argnums=(0, 1))
_compute_differentiable_spectrum.defvjp(_run_forward_pass, _run_backward_pass)
