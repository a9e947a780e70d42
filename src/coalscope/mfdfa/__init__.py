"""Two-dimensional multifractal detrended fluctuation analysis, in pure JAX."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
