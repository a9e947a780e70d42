"""The per-image steps of `segment_files`, and running them locally or on a Dask cluster."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from sklearn.base import BaseEstimator

from coalscope._utils.batch import BatchResult, run_batch
from coalscope._utils.extras import import_extra
from coalscope.inference.devices import get_image_concurrency
from coalscope.inference.plan import ImageInspection, ImagePlan, inspect_image
from coalscope.inference.predictor import Predictor
from coalscope.io.dataset import ImageDataset
from coalscope.io.label_provenance import (
    OutputStatus,
    Provenance,
    get_output_status,
    get_uncertainty_path,
)
from coalscope.mosaic.files import LabelOptions, OutputPaths, add_plan, write_outputs
from coalscope.mosaic.models import get_inference_model
from coalscope.mosaic.side_outputs import is_uncertainty_file

if TYPE_CHECKING:
    from distributed import Client


class LabelConflictError(FileExistsError):
    """The label file of an image is already that of another image."""


@dataclass
class LabelTask:
    """One image and its label file, with what the steps have found so far."""

    image: Path
    labels: Path
    expected: Provenance
    recorded: Provenance | None = None
    status: OutputStatus = "missing"
    plan: ImagePlan | None = None

    @property
    def outputs(self) -> OutputPaths:
        """The files to write. A classifier, which has a window, gives no uncertainty."""
        if self.expected.options["window"]:
            return OutputPaths(self.labels)
        return OutputPaths(self.labels, uncertainty=get_uncertainty_path(self.labels))

    @property
    def is_kept(self) -> bool:
        """Whether the existing labels stay: they are current, or the user retouched them."""
        return self.status in ("current", "edited")


class ImageWorker:
    """Runs the steps in one process, with one predictor and one cache of decoded images."""

    def __init__(self, estimator: BaseEstimator, options: LabelOptions) -> None:
        self.options = options
        self.model = get_inference_model(estimator, options)
        self._cached_images: ImageDataset | None = None

    @cached_property
    def _predictor(self) -> Predictor:
        return self.model.create_predictor()

    def select_images(self, paths: Sequence[Path]) -> ImageDataset:
        """Return a dataset of `paths` that shares this worker's decoded images."""
        self._cached_images = self._cached_images or ImageDataset.with_cache(
            paths, self.options.plane
        )
        dataset = ImageDataset(self._cached_images)
        dataset.items = paths
        return dataset

    def check_status(self, task: LabelTask) -> LabelTask:
        """Hash the image and compare it with the labels. Fail early if they cannot be replaced."""
        expected = task.expected.with_image(task.image, task.labels)
        recorded = Provenance.from_file(task.labels) if task.labels.exists() else None
        status = get_output_status(task.labels, recorded, expected)
        if recorded and (status == "stale" or recorded.image_id != expected.image_id):
            _check_replaceable(task.labels, recorded, expected)
        is_complete = all(Path(path).exists() for path in task.outputs if path)
        if status == "current" and (self.options.overwrite or not is_complete):
            status = "stale"
        return replace(task, expected=expected, recorded=recorded, status=status)

    def inspect_image(self, task: LabelTask) -> ImageInspection:
        """Run the stage of the inference plan that reads the image."""
        return inspect_image(self.model, self.select_images([task.image]), 0, self.options)

    def label_image(self, task: LabelTask) -> None:
        """Predict the image by its plan, and write its labels."""
        assert task.plan is not None
        if uncertainty := task.outputs.uncertainty:
            Path(uncertainty).parent.mkdir(exist_ok=True)
        provenance = add_plan(task.expected, task.plan).to_json()
        options = replace(self.options, overwrite=partial(self._can_replace, task))
        with self.select_images([task.image]).open(0) as image:
            write_outputs(self._predictor, image, task.plan, task.outputs, provenance, options)

    def _can_replace(self, task: LabelTask, path: Path) -> bool:
        """Test a file again just before it is written, since another run may have changed it."""
        if path != task.labels:
            return is_uncertainty_file(path) or bool(self.options.overwrite)
        if recorded := Provenance.from_file(path):
            _check_replaceable(path, recorded, task.expected)
        return recorded is not None or bool(self.options.overwrite)


def _check_replaceable(labels: Path, recorded: Provenance, expected: Provenance) -> None:
    """Refuse to replace the labels of another image or retouched ones, even with `overwrite`."""
    if recorded.image != expected.image and recorded.image_id != expected.image_id:
        raise create_conflict_error(labels, PurePosixPath(recorded.image).name)
    if recorded.retouched:
        raise FileExistsError(f"{labels} was retouched. To label its image anew, move it away.")


def create_conflict_error(labels: Path, other_image_name: str) -> LabelConflictError:
    """Return the error for an image whose label file is that of `other_image_name`."""
    return LabelConflictError(
        f"{labels} holds the labels of another image, {other_image_name}. "
        "Rename one image, or choose another output directory."
    )


type Step[Value] = Callable[[ImageWorker, LabelTask], Value]


class TaskRunner:
    """Maps a method of `ImageWorker` over tasks. A user error fails only its own task."""

    def __init__(
        self,
        estimator: BaseEstimator,
        options: LabelOptions,
        client: Client | None,
        result: BatchResult,
    ) -> None:
        self.worker = ImageWorker(estimator, options)
        self._client = client
        self._result = result
        if client:
            # Sent as a task and not scattered, so that it outlives any worker that holds it.
            delayed = import_extra("dask", "dask").delayed
            self._remote_estimator = client.compute(delayed(estimator, traverse=False))

    def map_tasks[Value](
        self, step: Step[Value], tasks: Sequence[LabelTask], description: str = ""
    ) -> dict[Path, Value]:
        """Return the value of each task that succeeds. With a `description`, show the progress."""
        verbose = self.worker.options.verbose if description else False

        def collect_results(get_value: Callable[[Path], Value]) -> dict[Path, Value]:
            paths = [task.image for task in tasks]
            return run_batch(get_value, paths, self._result, description, verbose)

        if self._client:
            options = replace(
                self.worker.options, mirror=self.worker.options.shading, verbose=False
            )
            futures = {
                task.image: self._client.submit(
                    partial(
                        _run_remotely, step, replace(task, image=task.image.absolute()), options
                    ),
                    self._remote_estimator,
                    pure=False,
                )
                for task in tasks
            }
            try:
                return collect_results(lambda path: futures[path].result())
            finally:
                self._client.cancel(list(futures.values()))
        if len(tasks) < 2 or not description or (thread_count := get_image_concurrency()) == 1:
            tasks_by_image = {task.image: task for task in tasks}
            return collect_results(lambda path: step(self.worker, tasks_by_image[path]))
        executor = ThreadPoolExecutor(thread_count)
        try:
            pending = {task.image: executor.submit(step, self.worker, task) for task in tasks}
            return collect_results(lambda path: pending[path].result())
        finally:
            executor.shutdown(cancel_futures=True)


def _run_remotely[Value](
    step: Step[Value], task: LabelTask, options: LabelOptions, estimator: BaseEstimator
) -> Value:
    return step(ImageWorker(estimator, options), task)
