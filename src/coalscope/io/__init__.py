"""Images, masks and annotations, as microscopes and labelling tools write them."""

import lazy_loader

# Names load on first use, so that passing arrays never imports a decoder.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
