"""The loop behind the labelling window: train after each change, and predict what is shown."""

import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from math import dist
from threading import Event, Thread
from typing import TYPE_CHECKING, Self

import numpy as np
from skimage.segmentation import find_boundaries

from coalscope._utils.errors import USER_ERRORS, format_error
from coalscope._utils.parallel import trim_heap
from coalscope.data import BoundingBox
from coalscope.labelling.label_array import (
    TILE_MARGIN,
    ClassNumbers,
    Position,
    count_class_numbers,
    get_painted_numbers,
    get_viewport_box,
    is_mosaic,
    list_tiles,
)
from coalscope.labelling.project import STEPS_AFTER_CHANGE, Project
from coalscope.labelling.workspace import Workspace

if TYPE_CHECKING:
    from coalscope import CokeNetSegmenter
    from coalscope.labelling.training import InteractiveTrainer

_TILES_PER_ROUND = 3  # predicted after each training round, which balances the two costs
_SAVE_INTERVAL = 15  # seconds between saves of the model while it trains
_PROGRESS_INTERVAL = 0.5  # seconds between the values that `finish_training` yields
_TOO_FEW_CLASSES = "Paint strokes of at least two classes."


class Viewport:
    """The part of an image that is held at full resolution, and the prediction over it.

    Attributes
    ----------
    index : int
        The index of the image.
    image_size : (H, W)
    box : BoundingBox
        The whole of a field, or the tiles of a mosaic around `center`.
    pixels : ndarray
    overview : (ndarray, int) or None
        Every n-th row and column of a mosaic, and that n.
    prediction, outlines : ndarray
        The predicted class numbers, and the same at their boundaries only.
    revision : int
        Incremented with each predicted tile.
    """

    def __init__(
        self, workspace: Workspace, index: int, center: Position | None, previous: Viewport | None
    ) -> None:
        images = workspace.images
        self.index = index
        self.image_size = size = images.get_header(index).size
        self.box = get_viewport_box(center or BoundingBox.from_size(size).center, size)
        self.overview: tuple[np.ndarray, int] | None = None
        if is_mosaic(size):
            is_same_image = previous and previous.index == index
            self.overview = previous.overview if is_same_image else images.read_overview(index)  # type: ignore[union-attr]
        self.pixels = np.asarray(images.read_region(index, self.box).pixels)
        self.prediction, self.outlines = np.zeros((2, *self.box.size), np.uint8)
        self.revision = 0
        self.tile_counts: dict[BoundingBox, np.ndarray] = {}
        self.tile_versions: dict[BoundingBox, int] = {}  # of the model that predicted each tile
        workspace.get_labels(index)  # slow on a mosaic, so not left to the window's thread

    def set_prediction(self, tile: BoundingBox, numbers: ClassNumbers, model_version: int) -> None:
        """Store the prediction of `tile`. `numbers` also covers its margin."""
        interior = tile.to_slices(tile.expand(TILE_MARGIN, self.image_size))
        self.prediction[tile.to_slices(self.box)] = numbers[interior]
        self.outlines[tile.to_slices(self.box)] = (numbers * find_boundaries(numbers))[interior]
        self.tile_counts[tile] = count_class_numbers(numbers[interior])
        self.tile_versions[tile] = model_version
        self.revision += 1

    def get_tile_priority(self, tile: BoundingBox, view: BoundingBox) -> tuple[bool, int, float]:
        """Return a sort key: tiles in `view` first, then the oldest, then the most central."""
        version = self.tile_versions.get(tile, -1)
        return not tile.intersect(view), version, dist(tile.center, view.center)


class Session:
    """A workspace that is being painted. Only `run_step`, `finish_training` and `close` block.

    After `start`, a thread calls `run_step` whenever there is work. A window polls the attributes.

    Parameters
    ----------
    workspace : Project or Retouching
        It is closed with the session.
    estimator : CokeNetSegmenter, optional
        The parameters of the network, if the project has no model yet.

    Attributes
    ----------
    viewport : Viewport or None
        What to show.
    suggestion : (int, (row, column)) or None
        The image index and the position from the latest `request_suggestion`.
    status : str
        What the session is doing.

    Examples
    --------
    >>> with Session(Project("images", "work", initial_model="segmenter.model")) as session:
    ...     session.show_image(0).result()
    ...     while not session.get_percentages():
    ...         _ = session.run_step()
    ...     sorted(session.get_percentages())
    [1, 2]
    """

    def __init__(self, workspace: Workspace, estimator: CokeNetSegmenter | None = None) -> None:
        self.workspace = workspace
        self.viewport: Viewport | None = None
        self.suggestion: tuple[int, Position] | None = None
        self.trainer: InteractiveTrainer | None = None
        self.status = "Starting." if isinstance(workspace, Project) else "Paint over any errors."
        self._estimator = estimator
        self._errors: dict[str, str] = {}  # by the name of the task
        self._view = BoundingBox(0, 0, 1, 1)
        self._requested_viewport: tuple[int, BoundingBox] | None = None
        self._model_version = 0
        self._marks = workspace.images.marks
        self._save_time = time.monotonic()
        self._is_suggestion_pending = False
        self._is_suggestion_refused = False
        self._is_finishing = False
        self._is_closing = False
        self._has_work = Event()
        self._thread = Thread(target=self._run_loop, daemon=True)
        self._reader = ThreadPoolExecutor(1)
        self._writer = ThreadPoolExecutor(1)
        self._read_future: Future[object] = Future()
        workspace.listeners.append(self._has_work.set)

    @property
    def has_prediction(self) -> bool:
        """Whether the model has been trained on any class."""
        return bool(self.trainer and self.trainer.trained_numbers)

    @property
    def needs_training(self) -> bool:
        """Whether training steps are due, and there are enough classes to take them."""
        project = self.workspace
        if self.trainer:
            return self.trainer.can_train
        return (
            isinstance(project, Project) and project.remaining_steps > 0 and bool(project.painted)
        )

    @property
    def error_message(self) -> str:
        """The errors that still hold, or ""."""
        messages = [self.workspace.error_message, *self._errors.values()]
        if self._is_suggestion_refused and not self.has_prediction:
            has_classes = len(get_painted_numbers(self.workspace.painted.values())) > 1
            remedy = "Wait for it." if has_classes else _TOO_FEW_CLASSES
            messages.append(f"A suggestion needs the first prediction. {remedy}")
        return " ".join(dict.fromkeys(filter(None, messages)))

    def start(self) -> Self:
        """Read the current image, and begin to compile and to train in the background."""
        self.show_image(self.workspace.index)
        self._thread.start()
        return self

    def show_image(self, index: int, center: Position | None = None) -> Future[object]:
        """Begin to read the `viewport` of an image, around `center` if it is a mosaic."""
        index = self.workspace.index = index % len(self.workspace.images)
        self.workspace.submit_save()
        self._read_future.cancel()
        self._read_future = self._reader.submit(
            self._run_task, "Reading", self._read_viewport, index, center
        )
        return self._read_future

    def set_view(self, view: BoundingBox) -> Future[object]:
        """Set the region on the screen. It is predicted first, and a mosaic's viewport follows."""
        self._view = view
        viewport = self.viewport
        if viewport and viewport.index == self.workspace.index and self._read_future.done():
            box = get_viewport_box(view.center, viewport.image_size)
            visible = view.expand(0, viewport.image_size)
            is_covered = box == viewport.box or visible.intersect(viewport.box) == visible
            if not is_covered and (viewport.index, box) != self._requested_viewport:
                self._requested_viewport = viewport.index, box
                self.show_image(viewport.index, view.center)
        return self._read_future

    def request_suggestion(self) -> None:
        """Begin to search for the position where a stroke would help most, for `suggestion`."""
        self._is_suggestion_pending = self.has_prediction
        self._is_suggestion_refused = not self._is_suggestion_pending
        self._has_work.set()

    def get_percentages(self) -> dict[int, float]:
        """Return the percentage of each counted class in the viewport, by class number."""
        viewport = self.viewport
        if viewport is None:
            return {}
        legend = self.workspace.legend
        numbers = [legend.classes.index(label) + 1 for label in legend.counted]
        if not isinstance(self.workspace, Project):
            counts = self.workspace.get_labels(viewport.index).counts
        elif self.trainer and viewport.tile_counts:
            counts = np.sum([*viewport.tile_counts.values()], axis=0)
            numbers = [number for number in numbers if number in self.trainer.trained_numbers]
        else:
            return {}
        total = counts[numbers].sum()
        return {number: 100 * counts[number] / total for number in numbers} if total else {}

    def run_step(self) -> bool:
        """Do the most urgent unit of work, and return whether there may be more."""
        if not isinstance(project := self.workspace, Project):
            return False
        if (trainer := self.trainer) is None:
            from coalscope.labelling.training import InteractiveTrainer  # imports JAX

            self.trainer = InteractiveTrainer(project, self._estimator)
            return True
        if self._marks is not project.images.marks:
            self._marks = project.images.marks
            self._model_version += 1
        if self._is_suggestion_pending:
            self._find_suggestion(trainer)
        elif blank_tiles := [*filter(self._is_blank_in_view, self._list_stale_tiles())]:
            self._predict_tiles(trainer, blank_tiles[:1])
        elif not trainer.is_compiled:
            self.status = "Compiling the network. You can paint already."
            trainer.compile_network()
            trim_heap()
        elif trainer.can_train:
            self._train_round(trainer, project)
        elif stale_tiles := self._list_stale_tiles():
            self._predict_tiles(trainer, stale_tiles[:1])
        else:
            self._submit_model_save(trainer).result()
            self.status = "Up to date." if len(trainer.known_numbers) > 1 else _TOO_FEW_CLASSES
            return False
        return True

    def finish_training(self) -> Iterator[str]:
        """Let a started session train to the end without predicting, and yield its `status`."""
        self._is_finishing = True
        self._has_work.set()
        while self._thread.is_alive():
            yield self.status
            self._thread.join(_PROGRESS_INTERVAL)

    def close(self) -> None:
        """Stop training, and save. A model whose training is cut short is saved as unfinished."""
        self._is_closing = True
        self._has_work.set()
        self._reader.shutdown(cancel_futures=True)
        if self._thread.is_alive():
            self._thread.join()
        self._writer.shutdown()
        try:
            if self.trainer:
                self.trainer.prepare_save()()
        finally:
            self.workspace.close()

    def _run_loop(self) -> None:
        with suppress(CancelledError):  # decoding a mosaic and compiling each need much memory
            self._read_future.result()
        while not self._is_closing:
            self._has_work.clear()
            was_finishing = self._is_finishing
            if not self._run_task("Training", self.run_step):
                if was_finishing or self._is_closing:
                    return
                self._has_work.wait()

    def _run_task(self, name: str, task: Callable[..., object], *arguments: object) -> object:
        """Run `task` on a worker thread, and store any error for `error_message`."""
        try:
            result = task(*arguments)
        except Exception as error:
            is_bug = not isinstance(error, USER_ERRORS)
            self._errors[name] = f"{name} failed: {error!r}" if is_bug else format_error(error)
            if is_bug:
                traceback.print_exception(error)
            return None
        self._errors[name] = ""
        return result

    def _read_viewport(self, index: int, center: Position | None) -> None:
        try:
            viewport = Viewport(self.workspace, index, center, self.viewport)
        except BaseException:
            self.viewport = None
            raise
        trim_heap()
        self._view = self._view if center else viewport.box
        self.viewport = viewport
        self._has_work.set()

    def _find_suggestion(self, trainer: InteractiveTrainer) -> None:
        self._is_suggestion_pending = False
        self.status = "Searching for an uncertain region."
        if suggestion := trainer.select_suggestion():
            is_shown = self.viewport and self.viewport.index == suggestion[0]
            if not is_shown and not self._is_closing:
                self.show_image(*suggestion)
        self.suggestion = suggestion

    def _train_round(self, trainer: InteractiveTrainer, project: Project) -> None:
        self.status = f"Training: {100 * (1 - project.remaining_steps / STEPS_AFTER_CHANGE):.0f}%."
        recent_tiles = trainer.train_round()
        self._model_version += 1
        trim_heap()
        if (viewport := self.viewport) and (stale := self._list_stale_tiles()):
            newest = [tile for i, tile in recent_tiles[:1] if i == viewport.index and tile in stale]
            oldest = min(stale, key=lambda tile: viewport.tile_versions.get(tile, -1))
            tiles = dict.fromkeys([*newest, *stale[: _TILES_PER_ROUND - 1], oldest])
            self._predict_tiles(trainer, list(tiles))
        if time.monotonic() - self._save_time > _SAVE_INTERVAL:
            self._submit_model_save(trainer)

    def _list_stale_tiles(self) -> list[BoundingBox]:
        """Return the viewport's tiles that the current model has not predicted, by priority."""
        viewport = self.viewport
        if viewport is None or not self.has_prediction or self._is_finishing:
            return []
        tiles = list_tiles(viewport.image_size, viewport.box)
        stale = [tile for tile in tiles if viewport.tile_versions.get(tile) != self._model_version]
        return sorted(stale, key=lambda tile: viewport.get_tile_priority(tile, self._view))

    def _is_blank_in_view(self, tile: BoundingBox) -> bool:
        viewport = self.viewport
        return bool(viewport and tile not in viewport.tile_counts and tile.intersect(self._view))

    def _predict_tiles(self, trainer: InteractiveTrainer, tiles: list[BoundingBox]) -> None:
        images = self.workspace.images
        for tile in tiles:
            viewport = self.viewport
            if viewport is None or tile not in list_tiles(viewport.image_size, viewport.box):
                return
            image = images.read_region(viewport.index, images.add_margin(viewport.index, tile))
            viewport.set_prediction(tile, trainer.predict_image(image)[0], self._model_version)
            if self._has_work.is_set():  # a new stroke is more urgent than the other tiles
                return

    def _submit_model_save(self, trainer: InteractiveTrainer) -> Future[object]:
        self._save_time = time.monotonic()
        self.workspace.submit_save()
        return self._writer.submit(self._run_task, "Saving", trainer.prepare_save())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
