"""Plots. Each takes matplotlib Axes as `ax`, or makes its own, and returns them."""

from coalscope.plots.descriptors import descriptor_scatter, stability_bars
from coalscope.plots.masks import confusion_matrix, error_map, overlay
from coalscope.plots.spectra import fluctuations, hurst, mass_exponents, singularity_spectrum
from coalscope.plots.training import training_curves

__all__ = [
    "confusion_matrix",
    "descriptor_scatter",
    "error_map",
    "fluctuations",
    "hurst",
    "mass_exponents",
    "overlay",
    "singularity_spectrum",
    "stability_bars",
    "training_curves",
]
