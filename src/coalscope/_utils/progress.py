"""Progress bars."""

from collections.abc import Iterable
from typing import Any


def create_progress_bar(
    items: Iterable[Any] | None, description: str, verbose: bool | None = None, **tqdm_options: Any
) -> Any:
    """Return a tqdm bar. With ``verbose=None`` it shows on a terminal or in a notebook only."""
    from tqdm.auto import tqdm  # deferred, so that --help stays fast

    disable = None if verbose is None else not verbose
    return tqdm(items, description, disable=disable, **tqdm_options)
