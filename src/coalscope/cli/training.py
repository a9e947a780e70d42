"""The commands that train a model."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, echo

from coalscope import workflows
from coalscope._utils.errors import CoalscopeError
from coalscope.cli._options import (
    Images,
    Mirror,
    Names,
    Overwrite,
    Plane,
    Specimens,
    declare_output_option,
    parse_options,
)
from coalscope.cli._printing import exit_on_problems, print_scores

NewModel = Annotated[Path, declare_output_option("MODEL", "The model file to write.")]
Seed = Annotated[int, Option("--seed", min=0, help="The random seed.")]
_PARAMETER_PATTERN = re.compile(r"\b(max_time|max_steps)\b(=?)")


def _format_option(match: re.Match[str]) -> str:
    """Return the command's option for a Python parameter in an error message."""
    return f"--{match[1].replace('_', '-')}{' ' if match[2] else ''}"


def train_classifier(
    context: Context,
    folder: Annotated[
        Path, Argument(metavar="CLASSES", help="A directory with a subdirectory for each class.")
    ],
    output: NewModel,
    specimens: Specimens = None,
    random_state: Seed = 0,
    plane: Plane = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a classifier of whole images.

    It is first scored on a quarter of the images, held out, and then trained on all of them.
    With --specimen, whole specimens are held out, which is the fairer test.

    \b
    Example:
      coalscope train-classifier patches -o macerals.model
    """
    result = workflows.train_classifier(**parse_options(context))
    print_scores(result, "Accuracy")
    echo(f"Wrote {output}, trained on {len(result.done)} images")
    exit_on_problems(result.problems)


def train_segmenter(
    context: Context,
    images: Images,
    masks: Annotated[
        Path, Argument(metavar="MASKS", help="The masks or annotations, named after the images.")
    ],
    output: NewModel,
    max_time: Annotated[
        float | None, Option(metavar="SECONDS", help="Train this long instead of 1,500 steps.")
    ] = None,
    max_steps: Annotated[
        int | None, Option(min=1, help="Train for at most this many steps.")
    ] = None,
    names: Names = None,
    ignore: Annotated[
        str | None,
        Option("--ignore-label", metavar="CLASS", help="The value of unlabelled pixels."),
    ] = None,
    earlier: Annotated[
        Path | None, Option("--from", metavar="MODEL", help="Continue from this earlier model.")
    ] = None,
    network: Annotated[str | None, Option(help="A network other than cokenet, as unet.")] = None,
    mirror: Mirror = None,
    random_state: Seed = 0,
    plane: Plane = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a segmenter from images and their masks, or strokes on some of them.

    Each class is scored on labels that are held out of training. Held-out strokes are then
    trained on too. If training is stopped, the same command resumes it. If --max-time leaves
    too few steps to train, no model is saved.

    \b
    Examples:
      coalscope train-segmenter images masks -o coke.model --max-time 180
      coalscope train-segmenter images masks -o coal.model --name 0=resin --name 1=vitrinite
      coalscope train-segmenter more_images more_masks --from coal.model -o better.model
    """
    try:
        result = workflows.train_segmenter(**parse_options(context))
    except KeyboardInterrupt:
        echo("Stopped. The same command resumes the training.", err=True)
        raise
    except CoalscopeError as error:
        message = _PARAMETER_PATTERN.sub(_format_option, str(error))
        raise CoalscopeError(message) from error
    print_scores(result, "Held-out mean IoU")
    classes = ", ".join(result.scores.index)
    echo(f"Wrote {output}: {result.model.n_steps_} steps, classes {classes}")
    exit_on_problems(result.problems)
