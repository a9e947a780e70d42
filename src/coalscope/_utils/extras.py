"""Importing what only an extra installs."""

from importlib import import_module
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module, or say which extra provides it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs coalscope's '{extra}' extra ({error}). "
            f'In a clone of coalscope, run: pip install ".[{extra}]"'
        ) from error
