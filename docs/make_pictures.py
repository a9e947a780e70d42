"""Draw the README's figure: strokes on real coal, its labels, and the demo's verified report.

    python docs/make_pictures.py DATA/coal WORK

WORK stores the model and the demo, which are reused if they exist. It needs the `pdf` extra, and
Poppler's pdftoppm.
"""

import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from coalscope import io, load, plots, workflows
from coalscope.report import Settings, write_report

PAGE_FRACTION = 0.44  # of the report's first page, from the top
# The real coal's colours, so that one legend serves the report too.
COLOURS = {
    "inertinite": "#ff7f0e",
    "liptinite": "#2ca02c",
    "vitrinite": "#9467bd",
    "pyrite": "#17becf",
}

coal_directory, work_directory = (Path(argument).resolve() for argument in sys.argv[1:])
model_path = work_directory / "coal.model"
demo_directory = work_directory / "demo"
report_directory = work_directory / "report"
sources = coal_directory / "unlabelled", coal_directory / "strokes"
if not model_path.exists():
    workflows.train_segmenter(*sources, model_path, max_steps=600, random_state=0)
if not demo_directory.exists():
    workflows.demo(demo_directory)
settings = Settings(sample="Synthetic coal", title="Maceral composition", colours=COLOURS)
write_report(
    demo_directory / "labels", report_directory, settings=settings, pdf=True, overwrite=True
)
render_command = ["pdftoppm", "-png", "-singlefile", "-r", "110", "report.pdf", "page"]
subprocess.run(render_command, cwd=report_directory, check=True)
page = plt.imread(report_directory / "page.png")

images, strokes = io.read_pairs(*sources)
figure, axes = plt.subplots(1, 3, figsize=(15, 4.2), layout="constrained", width_ratios=[1, 1, 1.3])
plots.overlay(images[0], strokes[0], alpha=1, legend=False, ax=axes[0])
plots.overlay(images[0], load(model_path).predict([images[0]])[0], alpha=0.5, ax=axes[1])
axes[2].imshow(page[: int(PAGE_FRACTION * len(page))])
axes[2].set_axis_off()
titles = "A few strokes", "Every pixel labelled", "A report, verified on checked points"
for ax, title in zip(axes, titles, strict=True):
    ax.set_title(title)
figure.savefig(Path(__file__).with_name("pictures") / "overview.jpg", dpi=110, bbox_inches="tight")
