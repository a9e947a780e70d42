"""The command line. Commands import the library only when they run, so that --help is quick."""

import atexit
import gc
import logging
import os
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import typer
from platformdirs import user_cache_path

from coalscope import __version__
from coalscope.cli._printing import handle_user_errors
from coalscope.cli.calibrate import calibrate
from coalscope.cli.count import count
from coalscope.cli.demo import demo
from coalscope.cli.evaluate import evaluate
from coalscope.cli.label import label
from coalscope.cli.report import report
from coalscope.cli.segment import segment
from coalscope.cli.stitch import stitch
from coalscope.cli.tables import classify, features
from coalscope.cli.training import train_classifier, train_segmenter

MAX_KERNEL_CACHE_BYTES = 256 * 2**20  # beyond it, JAX evicts the least recently used kernels
# Allocations between collections. The default spends a second on the libraries' modules.
_GC_THRESHOLD = 200_000
_COMMAND_SUMMARIES: dict[Callable[..., None], str] = {  # in the order of use, which --help keeps
    demo: "Run an example that needs no files.",
    stitch: "Join overlapping stage tiles into one mosaic.",
    label: "Paint a few strokes in a window, to train a model.",
    train_segmenter: "Train a model from mask or annotation files.",
    segment: "Label every pixel of each specimen's fields.",
    count: "Check about 150 points, to verify the composition.",
    calibrate: "Calibrate reflectance on images of standards.",
    report: "Write the report, its workbook and a PDF.",
    evaluate: "Score a model on labelled test images.",
    train_classifier: "Train a classifier of whole patches.",
    classify: "Classify patches, with class probabilities.",
    features: "Compute the multifractal features of patches.",
}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command, _summary in _COMMAND_SUMMARIES.items():
    app.command(short_help=_summary)(handle_user_errors(_command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"coalscope {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Show the version."
    ),
) -> None:
    """Coal and coke microscopy, from micrographs to a verified laboratory report.

    \b
    Paint a few strokes, label every specimen, check some points, and report:
      coalscope label images -o work --classes coal
      coalscope segment work specimens -o labels
      coalscope count labels
      coalscope report labels -o report --pdf
    """


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    """Print a warning on one line, or delete a damaged kernel, which JAX would never replace."""
    pattern = r"Error \w+ persistent compilation cache entry for '(.+?)'"
    if not (match := re.match(pattern, str(message))):
        typer.echo(f"warning: {message}", err=True)
        return
    for entry in Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob(f"{match[1]}-*-cache"):
        with suppress(OSError):
            entry.unlink()


def _enable_kernel_cache() -> None:
    """Set JAX's environment variables, unless the user has. The user's own cache gets no limit."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with suppress(OSError):  # without a cache, kernels are only compiled again
        directory = user_cache_path("coalscope", appauthor=False, ensure_exists=True)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory / "kernels")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MAX_KERNEL_CACHE_BYTES))


def main() -> None:
    """Run the command line, with compiled kernels cached between runs."""
    _enable_kernel_cache()
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)  # skips the collection at exit
    warnings.showwarning = _show_warning
    logging.getLogger("tifffile").disabled = True  # a damaged file gets one error, from its reader
    app()
