"""coalscope demo"""

from pathlib import Path
from typing import Annotated

from typer import echo

from coalscope import workflows
from coalscope.cli._options import declare_output_option
from coalscope.cli._printing import print_scores

_FEATURE_TITLES = {
    "texture": "the default texture features",
    "paper": "the paper's three descriptors",
}


def demo(
    output: Annotated[
        Path | None,
        declare_output_option("DIRECTORY", "A new directory for a whole job on synthetic coal."),
    ] = None,
) -> None:
    """Run an example that needs no files and downloads nothing.

    It classifies patches of three real textures. With -o, it then goes from strokes on a synthetic
    coal section to a verified report with reflectance, and leaves the files there. The true masks
    answer the checked points, in place of a person.

    \b
    Examples:
      coalscope demo
      coalscope demo -o demo
    """
    if output is None:
        _classify_textures()
        echo("\nFor a whole job, from strokes to a verified report: coalscope demo -o demo")
        return
    table = workflows.demo(output, tell=echo)
    echo()
    _classify_textures()
    echo("\nThe synthetic coal, in per cent, with 95% intervals:")
    echo(table.to_string(float_format="{:.2f}".format))
    echo(f"\nOpen {output / 'report' / 'report.html'}. README.txt lists the other files.")


def _classify_textures() -> None:
    from sklearn.pipeline import Pipeline
    from sklearn.svm import SVC

    from coalscope import MFDFA2D
    from coalscope.datasets import load_texture_patches

    X_train, X_test, y_train, y_test = load_texture_patches()
    echo(
        f"Brick, grass and gravel, as scikit-image ships them: {len(X_train)} training and "
        f"{len(X_test)} test patches that share no pixel."
    )
    for features, title in _FEATURE_TITLES.items():
        model = Pipeline([("mf", MFDFA2D(features)), ("svm", SVC())]).fit(X_train, y_train)
        echo(f"\nMFDFA2D and SVC, with {title}:")
        print_scores(workflows.Scored().add_scores(y_test, model.predict(X_test)), "Accuracy")
