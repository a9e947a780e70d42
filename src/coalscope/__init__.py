"""scikit-learn estimators on JAX for coal and coke microscopy."""

import lazy_loader

__version__ = "0.3.0"

# Names load on first use, so that MF-DFA never pays for Flax or matplotlib.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
