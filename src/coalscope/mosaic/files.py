"""Labelling one image of any size, from file to file."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

from coalscope._utils import hashing
from coalscope._utils.atomic_write import FilePath, open_atomic
from coalscope._utils.errors import CoalscopeError
from coalscope._utils.parallel import prefetch_items, trim_heap
from coalscope._utils.progress import create_progress_bar
from coalscope.data import BoundingBox, Legend, Micrograph
from coalscope.data.disk_array import DiskArray
from coalscope.data.legend import Names
from coalscope.data.tagged import get_label_dtype
from coalscope.inference.plan import ImagePlan, InferenceOptions, plan_inference
from coalscope.inference.predictor import InferenceModel, PredictionBlock, Predictor
from coalscope.io.dataset import ImageDataset
from coalscope.io.label_files import TIFF_SUFFIXES, write_labels
from coalscope.io.label_provenance import CELL, Provenance
from coalscope.io.record import Record
from coalscope.mosaic.models import get_inference_model
from coalscope.mosaic.side_outputs import ProbabilityWriter, UncertaintyWriter
from coalscope.tiling import spans

MAX_STRIP_WIDTH = 14_336  # pixels; bounds the memory that one row of tiles takes
_TRIM_INTERVAL = 4096  # rows between calls of `trim_heap`


@dataclass(frozen=True, eq=False)
class LabelOptions(InferenceOptions):
    """The options of inference and of writing label files, as `segment_file` documents them."""

    names: Names | None = None
    overwrite: bool | Callable[[Path], bool] = False
    verbose: bool | None = None

    def to_provenance(self, model: InferenceModel) -> dict[str, Any]:
        """Return the options that change a label file, for `Provenance.options`."""
        mirror_id = None
        if isinstance(self.mirror, str | PathLike):
            mirror_id = hashing.hash_file(Path(self.mirror))
        elif self.shading is not None:
            mirror_id = hashing.hash_object(self.shading)
        return {
            "pixel_size": self.pixel_size,
            "window": getattr(model, "window", None),
            "stride": self.stride,
            "plane": self.plane,
            "names": self.names and Legend.of((), self.names).names,
            "mirror": mirror_id,
            "light_kept": not self.match_light,
            "specimen": None,
        }


class OutputPaths(NamedTuple):
    """The files to write for one image."""

    labels: FilePath
    probabilities: FilePath | None = None
    uncertainty: FilePath | None = None


def segment_file(
    model: BaseEstimator,
    source: FilePath,
    target: FilePath,
    *,
    names: Names | None = None,
    pixel_size: float | None = None,
    provenance: str | None = None,
    probabilities: FilePath | None = None,
    uncertainty: FilePath | None = None,
    window: int | None = None,
    stride: int | None = None,
    plane: int | None = None,
    mirror: FilePath | None = None,
    match_light: bool = True,
    force: bool = False,
    overwrite: bool | Callable[[Path], bool] = False,
    verbose: bool | None = None,
) -> Path:
    """Label an image of any size, into a tiled, compressed, pyramidal OME-TIFF.

    The whole image gets one light correction. Reading, computing and writing overlap. The target
    appears last, and only when all is done.

    Parameters
    ----------
    model : estimator
        A fitted `CokeNetSegmenter`, whose labels equal those of `predict`, or a fitted classifier
        of patches. The classifier's flat windows get a label of their own, "unclassified".
    source : path
        An image. TIFF and CZI files are streamed, and other formats are decoded whole.
    target : path
        Ends in ``.tif`` or ``.tiff``; ``.ome.tif`` is best for other programs.
    names : dict or Legend, optional
        From label to class name. By default, the model's own.
        Classes that are strings are numbered and named by themselves.
    pixel_size : float, optional
        In µm. By default, that of a scale bar marked in ``coalscope label``, or the source's own.
    provenance : str, optional
        A short text to store in the target, which `coalscope.io.provenance` reads back. By
        default, a record of the model and the image, which the report uses.
    probabilities : path, optional
        A TIFF to write as well, with a float32 channel for each class. Segmenters only.
    uncertainty : path, optional
        A TIFF to write as well, with the mean entropy, 0 to 1, of each square of 32 x 32 pixels.
        Segmenters only.
    window, stride : int, optional
        For a classifier, the side of its sliding window and the step between windows. By default,
        both are the side of its training patches.
    plane : int, optional
        The index of the image to label in a stack.
    mirror : path, optional
        An image of a mirror or a reflectance standard under the source's light, for flat-field
        correction. If the model was trained with one too, the change of light is measured from
        the pair, and not estimated.
    match_light : bool, default=True
        If False, or if the model's own setting is, the light is not corrected.
    force : bool, default=False
        Whether to label an out-of-distribution image, which is otherwise refused.
    overwrite : bool, default=False
        Whether to replace existing files.
    verbose : bool, optional
        Whether to show progress. By default it shows on a terminal or in a notebook.

    Returns
    -------
    Path
        The target.

    Examples
    --------
    >>> import tempfile, tifffile
    >>> from coalscope import CokeNetSegmenter, datasets
    >>> image, mask = datasets.make_coke_section((64, 64), random_state=0)
    >>> model = CokeNetSegmenter(widths=(4, 8), max_steps=2).fit([image], [mask])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     tifffile.imwrite(f"{directory}/a.tif", image)
    ...     segment_file(model, f"{directory}/a.tif", f"{directory}/labels.ome.tif").exists()
    True
    """
    outputs = OutputPaths(target, probabilities, uncertainty)
    paths = [Path(path) for path in (source, *outputs) if path]
    if len({path.resolve() for path in paths}) < len(paths):
        raise CoalscopeError(
            f"One of {[*map(str, paths[1:])]} is also a source or another output. "
            "source, target, probabilities and uncertainty must be different files."
        )
    options = LabelOptions(
        pixel_size=pixel_size,
        plane=plane,
        mirror=mirror,
        match_light=match_light,
        force=force,
        window=window,
        stride=stride,
        names=names,
        overwrite=overwrite,
        verbose=verbose,
    )
    inference_model = get_inference_model(model, options)
    images = ImageDataset.with_cache([Path(source)], plane)
    (plan,) = plan_inference(inference_model, images, options)
    plan.warn()
    if provenance is None:
        run = Provenance.from_model(model, "", options.to_provenance(inference_model))
        provenance = add_plan(run.with_image(Path(source), Path(target)), plan).to_json()
    with images.open(0) as image:
        write_outputs(inference_model.create_predictor(), image, plan, outputs, provenance, options)
    return Path(target)


def add_plan(provenance: Provenance, plan: ImagePlan) -> Provenance:
    """Return a copy of `provenance` with the marks and the assessment of `plan`."""
    return replace(
        provenance,
        excluded_boxes=tuple(BoundingBox(*box) for box in plan.marks.boxes),
        scale_bar=plan.marks.pixel_size,
        assessment=plan.assessment.as_json() if plan.assessment else None,
    )


def write_outputs(
    predictor: Predictor,
    image: Micrograph,
    plan: ImagePlan,
    outputs: OutputPaths,
    provenance: str,
    options: LabelOptions,
) -> None:
    """Predict an open `image`, and write all of `outputs` atomically, the labels last."""
    if (outputs.probabilities or outputs.uncertainty) and not predictor.has_probabilities:
        raise CoalscopeError("probabilities and uncertainty need a segmenter, not a classifier.")
    predicted_legend = predictor.get_legend(image, plan)
    legend = _rename_classes(predicted_legend, options.names)
    dtype = get_label_dtype(predicted_legend.names)
    with ExitStack() as stack:
        # Contexts exit in reverse order, so the labels are renamed last.
        partials = [
            stack.enter_context(open_atomic(path, options.overwrite, TIFF_SUFFIXES))
            for path in outputs
            if path
        ]
        writers: list[ProbabilityWriter | UncertaintyWriter] = []
        if outputs.probabilities:
            channels = [legend.names[label] for label in sorted(predicted_legend.classes)]
            writers.append(
                stack.enter_context(ProbabilityWriter(partials[1], image.size, channels))
            )
        if outputs.uncertainty:
            writers.append(UncertaintyWriter(partials[-1], image.size))
        progress_bar = stack.enter_context(_create_pixel_bar(plan.name, image, options.verbose))
        # One thread serves every strip: each new thread would retain its own heap of freed blocks.
        strips = _predict_strips(predictor, image, plan, bool(outputs.probabilities))
        blocks = stack.enter_context(closing(prefetch_items(stack.enter_context(closing(strips)))))
        labels = stack.enter_context(DiskArray(image.size, dtype, partials[0].parent))
        rows = _assemble_rows(blocks, labels, writers, progress_bar)
        record = Record(legend, plan.pixel_size, provenance)
        write_labels(partials[0], rows, image.size, dtype, record)
        for writer in writers:
            writer.write(plan.pixel_size)


def _create_pixel_bar(name: str, image: Micrograph, verbose: bool | None) -> Any:
    height, width = image.size
    return create_progress_bar(
        None,
        Path(name).name,
        verbose,
        total=height * width,
        unit="px",
        unit_scale=True,
        leave=verbose,
    )


def _rename_classes(legend: Legend, names: Names | None) -> Legend:
    if isinstance(names, Legend):
        return replace(names, names=legend.names | names.names, roles=legend.roles | names.roles)
    return legend.renamed(names or {})


def _predict_strips(
    predictor: Predictor, image: Micrograph, plan: ImagePlan, probabilities: bool
) -> Generator[PredictionBlock]:
    """Predict vertical strips from left to right, so that memory does not grow with the width."""
    height, width = image.size
    for columns in spans(width, MAX_STRIP_WIDTH, CELL):
        strip = BoundingBox(0, columns.start, height, columns.stop)
        with closing(predictor.predict_blocks(image, plan, strip, probabilities)) as blocks:
            for block in blocks:
                yield block
                if block.top % _TRIM_INTERVAL + len(block.labels) >= _TRIM_INTERVAL:
                    trim_heap()
        if columns.stop < width:
            trim_heap()


def _assemble_rows(
    blocks: Iterator[PredictionBlock],
    labels: DiskArray,
    writers: Sequence[ProbabilityWriter | UncertaintyWriter],
    progress_bar: Any,
) -> Iterator[np.ndarray]:
    """Pass `blocks` to `writers`, and yield full-width rows. `labels` buffers earlier strips."""
    for block in blocks:
        for writer in writers:
            writer.add(block)
        progress_bar.update(block.labels.size)
        box = block.box
        if box.right < labels.shape[1]:
            labels[box.to_slices()] = block.labels
        elif box.left:
            yield np.hstack([labels[box.top : box.bottom, : box.left], block.labels])
        else:
            yield block.labels
