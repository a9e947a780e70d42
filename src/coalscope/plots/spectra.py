"""The stages of one image's MF-DFA. To compare images, draw on the same Axes with labels."""

from __future__ import annotations  # so that `inspect.signature` does not evaluate `Spectrum`

from typing import TYPE_CHECKING

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from coalscope.plots._axes import add_side_legend, escape_text, get_axes

if TYPE_CHECKING:  # which would import JAX
    from coalscope.mfdfa import Spectrum


def fluctuations(spectrum: Spectrum, *, n_curves: int = 7, ax: Axes | None = None) -> Axes:
    """Plot F_q(s) on logarithmic axes, with the lines whose slopes are h(q).

    Parameters
    ----------
    spectrum : Spectrum
        The result of `coalscope.mfdfa.spectrum`.
    n_curves : int, default=7
        How many of its values of q to draw, evenly spaced.
    ax : Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> from coalscope import mfdfa
    >>> ax = fluctuations(mfdfa.spectrum(np.random.default_rng(0).random((64, 64))))
    """
    axes = get_axes(ax)
    scales, q, h = map(np.asarray, (spectrum.scales, spectrum.q, spectrum.h))
    q_indices = np.unique(np.linspace(0, len(q) - 1, n_curves).round().astype(int))
    markers = []
    for i, color in zip(
        q_indices, colormaps["viridis"](np.linspace(0, 0.9, len(q_indices))), strict=True
    ):
        log_f = np.asarray(spectrum.log_fluctuations)[:, i]
        intercept = np.nanmean(log_f - h[i] * np.log(scales))
        markers += axes.loglog(scales, np.exp(log_f), ".", color=color)
        axes.loglog(scales, np.exp(intercept + h[i] * np.log(scales)), color=color, linewidth=1)
    ticks = np.unique(np.geomspace(scales.min(), scales.max(), 5).round().astype(int))
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xticks([], minor=True)
    axes.set(xlabel="scale $s$ (pixels)", ylabel="$F_q(s)$")
    add_side_legend(axes, markers, (f"q = {q[i]:.3g}, h = {h[i]:.2f}" for i in q_indices))
    return axes


def hurst(spectrum: Spectrum, *, label: object = None, ax: Axes | None = None) -> Axes:
    """Plot the generalised Hurst exponent h(q), which is constant for a monofractal.

    Parameters
    ----------
    spectrum : Spectrum
        The result of `coalscope.mfdfa.spectrum`.
    label : optional
        The curve's name in the legend.
    ax : Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> from coalscope import mfdfa
    >>> ax = hurst(mfdfa.spectrum(np.random.default_rng(0).random((64, 64))))
    """
    return _draw_curve(spectrum.q, spectrum.h, "$q$", "$h(q)$", label, ax)


def mass_exponents(spectrum: Spectrum, *, label: object = None, ax: Axes | None = None) -> Axes:
    """Plot tau(q), which is straight for a monofractal.

    Parameters
    ----------
    spectrum : Spectrum
        The result of `coalscope.mfdfa.spectrum`.
    label : optional
        The curve's name in the legend.
    ax : Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> from coalscope import mfdfa
    >>> ax = mass_exponents(mfdfa.spectrum(np.random.default_rng(0).random((64, 64))))
    """
    return _draw_curve(spectrum.q, spectrum.tau, "$q$", r"$\tau(q)$", label, ax)


def singularity_spectrum(
    spectrum: Spectrum, *, label: object = None, ax: Axes | None = None
) -> Axes:
    """Plot f(alpha), which shrinks to a point for a monofractal.

    Parameters
    ----------
    spectrum : Spectrum
        The result of `coalscope.mfdfa.spectrum`.
    label : optional
        The curve's name in the legend.
    ax : Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> from coalscope import mfdfa
    >>> ax = singularity_spectrum(mfdfa.spectrum(np.random.default_rng(0).random((64, 64))))
    """
    return _draw_curve(spectrum.alpha, spectrum.f, r"$\alpha$", r"$f(\alpha)$", label, ax)


def _draw_curve(
    x: ArrayLike, y: ArrayLike, xlabel: str, ylabel: str, label: object, ax: Axes | None
) -> Axes:
    axes = get_axes(ax)
    # The space keeps a name that starts with "_" from being taken as "leave out of the legend".
    axes.plot(
        np.asarray(x),
        np.asarray(y),
        ".-",
        label=None if label is None else f" {escape_text(label)}",
    )
    axes.set(xlabel=xlabel, ylabel=ylabel)
    if label is not None:
        axes.legend(frameon=False)
    return axes
