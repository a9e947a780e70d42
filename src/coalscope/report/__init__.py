"""A laboratory report from mask files: an HTML page and a workbook, with CSV, JSON and PDF."""

import lazy_loader

# Names load on first use, so that importing the package does not import pandas or Jinja.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
