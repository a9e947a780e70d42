"""What commands print: results, and one line for each user error."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from coalscope._utils.batch import BatchResult
from coalscope._utils.errors import USER_ERRORS, format_error

if TYPE_CHECKING:
    from coalscope.workflows import Scored


def handle_user_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that a user error gives one line and status 1. A bug has a traceback."""

    @wraps(command)
    def run_command(**options: object) -> None:
        try:
            command(**options)
        except USER_ERRORS as error:
            exit_on_problems([format_error(error)])

    return run_command


def exit_on_problems(problems: list[str]) -> None:
    """Print each of `problems` to stderr and, if there is any, exit with status 1."""
    for problem in problems:
        typer.echo(f"error: {problem}", err=True)
    if problems:
        raise typer.Exit(1)


def print_batch_result(result: BatchResult, output: Path) -> None:
    """Print the notes and counts of `result`, and exit with status 1 if any file failed."""
    counts = f"{len(result.done)} done, {len(result.kept)} up to date, {len(result.failed)} failed"
    typer.echo("\n".join([*result.notes, f"{output}: {counts}"]))
    exit_on_problems(result.problems)


def print_scores(result: Scored, overall_name: str) -> None:
    """Print the notes of `result` and, if anything was scored, its table and overall score."""
    from pandas import option_context

    for note in result.notes:
        typer.echo(note)
    if len(result.scores):
        # Partial masks give no composition, so its columns are all NaN.
        scores = (
            result.scores.dropna(axis=1, how="all") if "iou" in result.scores else result.scores
        )
        with option_context("display.unicode.east_asian_width", True):  # aligns Chinese names
            typer.echo(scores.to_string(float_format="{:.3f}".format, na_rep="untested"))
        typer.echo(f"{overall_name}: {result.overall:.3f}".replace("nan", "untested"))
