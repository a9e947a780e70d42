"""Arguments that several commands share, and the NAME=VALUE lists that some take."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option
from typer.models import OptionInfo

from coalscope._utils.errors import CoalscopeError

RepeatedValues = list[str] | None


def declare_output_option(metavar: str, help_text: str) -> OptionInfo:
    """Declare the -o option."""
    return Option("--output", "-o", metavar=metavar, help=help_text)


def declare_repeated_option(flag: str, metavar: str, help_text: str) -> OptionInfo:
    """Declare an option that may be given several times."""
    return Option(flag, metavar=metavar, help=f"{help_text} Can be repeated.")


Images = Annotated[Path, Argument(metavar="IMAGES", help="An image, or a directory of images.")]
SpecimenImages = Annotated[
    Path,
    Argument(metavar="IMAGES", help="An image or a directory. Each subdirectory is a specimen."),
]
Model = Annotated[
    Path, Argument(metavar="MODEL", help="A model file, or the directory of coalscope label.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
Plane = Annotated[int | None, Option(min=0, help="The image to read in each stack, from 0.")]
PixelSize = Annotated[
    float | None, Option(metavar="UM", help="A pixel's side in µm. By default, the file's own.")
]
Names = Annotated[
    RepeatedValues, declare_repeated_option("--name", "CLASS=NAME", "Name a mask value or colour.")
]
Exclude = Annotated[
    RepeatedValues,
    declare_repeated_option("--exclude", "CLASS,...", "Leave out of the percentages."),
]
Specimens = Annotated[
    RepeatedValues,
    declare_repeated_option(
        "--specimen", "NAME=PATTERN,...", "The file names of one specimen, as A=a_*."
    ),
]
Mirror = Annotated[
    Path | None,
    Option(
        metavar="IMAGE",
        help="An image of a mirror or a reflectance standard, under the same light as the images. "
        "It gives the flat-field correction. If training and prediction both have one, the change "
        "of light is measured from the pair, and not estimated.",
    ),
]


def parse_options(context: Context) -> dict[str, Any]:
    """Return the options that have a value, with each list of NAME=VALUE as a dict."""
    options = {name: value for name, value in context.params.items() if value not in (None, ())}
    for option in context.command.params:
        if option.metavar and "=" in option.metavar and option.name in options:
            is_numeric = option.metavar.endswith("NUMBER")
            options[option.name] = _parse_pairs(options[option.name], option.opts[0], is_numeric)
    return options


def _parse_pairs(texts: list[str], flag: str, is_numeric: bool) -> dict[str, str | float]:
    """Parse NAME=VALUE texts. The full-width equals sign and comma count as the ASCII ones."""
    pairs: dict[str, str | float] = {}
    for text in texts:
        name, _, literal = map(str.strip, text.replace("\uff1d", "=").partition("="))
        try:
            value = float(literal) if is_numeric else literal
        except ValueError:
            raise CoalscopeError(f"{flag} takes NAME=NUMBER, as in a=1.5, not {text!r}.") from None
        if not name or not literal or re.search("[,\uff0c][^,]*=", literal):
            raise CoalscopeError(f"Each {flag} takes one NAME=VALUE, not {text!r}.")
        if name in pairs and pairs[name] != value:
            raise CoalscopeError(f"{flag} gives {name} twice: as {pairs[name]} and as {value}.")
        pairs[name] = value
    return pairs
