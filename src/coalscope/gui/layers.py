"""A session's viewport, drawn as napari layers."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Float
from napari import Viewer
from napari.layers import Image, Layer
from napari.utils import DirectLabelColormap
from qtpy.QtCore import QTimer

from coalscope.data import BoundingBox, Legend
from coalscope.labelling import Project, Session
from coalscope.labelling.label_array import Position
from coalscope.labelling.session import Viewport
from coalscope.labelling.suggestions import STROKE_RADIUS

type Vectors = Float[np.ndarray, "n 2 2"]  # each has a start and a displacement

PREDICTION_OPACITIES = {"Tint": 0.35, "Outlines": 1.0, "Hidden": 0.0}
_STROKE_OPACITY = 0.9
_RETOUCH_OPACITY = 0.4  # labels cover the whole image, which must show through
_BRUSH_SIZE = 8  # image pixels
_MARK_WIDTH = 2  # screen pixels
_MIN_SUGGESTION_ZOOM = 2  # screen pixels to an image pixel; enough to paint on
_FIT_FRACTION = 0.98  # of the canvas that a new image fills
_CLASS_KEY_COUNT = 9  # the digits from 1


class ViewportLayers:
    """The layers of the image, the prediction, the marks and the strokes. napari does the painting.

    `on_paint` receives the viewport and the strokes' array after each edit.
    """

    def __init__(
        self, viewer: Viewer, session: Session, on_paint: Callable[[Viewport, np.ndarray], None]
    ) -> None:
        self.viewer = viewer
        self.session = session
        self.viewport: Viewport | None = None
        self.prediction_style = "Tint"
        self._on_paint = on_paint
        self._has_edits = False
        self._image_layers: list[Layer] = []  # the overview, then the viewport
        self._drawn_states: dict[str, object] = {}
        blank = np.zeros((2, 2), np.uint8)
        self.prediction = viewer.add_labels(blank, name="prediction")
        self.marks = viewer.add_vectors(
            name="marks", ndim=2, edge_color="yellow", vector_style="line", opacity=1
        )
        if isinstance(session.workspace, Project):
            self.strokes = viewer.add_labels(blank.copy(), name="strokes", opacity=_STROKE_OPACITY)
        else:
            self.strokes = viewer.add_labels(blank.copy(), name="labels", opacity=_RETOUCH_OPACITY)
        self.strokes.brush_size = _BRUSH_SIZE
        self.strokes.events.paint.connect(self._on_edit)
        self.strokes.events.set_data.connect(self._on_edit)  # the only event of an undo
        for layer in self.prediction, self.marks, self.strokes:
            self._bind_class_keys(layer)

    @property
    def layers(self) -> list[Layer]:
        """Every layer that this object has added to the viewer."""
        return [*self._image_layers, self.prediction, self.marks, self.strokes]

    def update_layers(self) -> None:
        """Redraw whatever has changed in the session."""
        session, workspace = self.session, self.session.workspace
        self.flush_edits()
        deleted = [layer for layer in self.layers if layer not in self.viewer.layers]
        self.viewer.layers.extend(deleted)
        if session.viewport is not self.viewport:
            self._show_viewport(session.viewport)
        if self._has_changed("legend", workspace.legend):
            self.strokes.colormap = self.prediction.colormap = _create_colormap(workspace.legend)
        if (viewport := self.viewport) is None:
            return
        if self._has_changed("prediction", (viewport, viewport.revision, self.prediction_style)):
            self._draw_prediction(viewport)
        if self._has_changed("marks", (viewport, workspace.images.marks, session.suggestion)):
            self._draw_marks(viewport)
        if self._has_changed("zoom", zoom := self.viewer.scene.camera.zoom):
            self.marks.edge_width = _MARK_WIDTH / zoom

    def flush_edits(self) -> None:
        """Call `on_paint` if napari has edited the strokes."""
        if self._has_edits and self.viewport:
            self._on_paint(self.viewport, self.strokes.data)
        self._has_edits = False

    def refresh_strokes(self) -> None:
        """Redraw the strokes' array, without treating that as an edit."""
        self.strokes.refresh()
        self._has_edits = False

    def get_view(self) -> BoundingBox:
        """Return the region of the image that is on the screen."""
        camera = self.viewer.scene.camera
        center = np.array(camera.center[-2:])
        half_size = np.divide(self.viewer.canvas.size, 2 * camera.zoom)
        return BoundingBox(*np.r_[center - half_size, center + half_size + 1].astype(int).tolist())

    def move_view(self, position: Position) -> None:
        """Center the view on `position`, magnified enough to paint on."""
        camera = self.viewer.scene.camera
        camera.center = position
        camera.zoom = max(camera.zoom, _MIN_SUGGESTION_ZOOM)

    def select_tool(self, mode: str) -> None:
        """Activate one of napari's modes for the strokes, such as "paint" or "erase"."""
        self.viewer.layers.selection.active = self.strokes
        self.strokes.mode = mode

    def select_class(self, number: int, *_: object) -> None:
        """Activate the brush for the class `number`, if there is such a class."""
        if number <= len(self.session.workspace.legend.classes):
            self.strokes.selected_label = number
            is_painting = self.strokes.mode in ("paint", "polygon", "fill")
            self.select_tool(self.strokes.mode if is_painting else "paint")

    def capture_drag(
        self,
        create_preview: Callable[[Position, Position], Vectors],
        on_release: Callable[[Position, Position], None],
    ) -> None:
        """Preview the user's next drag, and call `on_release` with its start and its end."""

        def on_drag(_: Layer, event: Any) -> Iterator[None]:
            start = event.position[-2:]
            existing = self.marks.data
            yield
            while event.type == "mouse_move":
                preview = create_preview(start, event.position[-2:])
                self.marks.data = np.concatenate([existing, preview])
                yield
            self.marks.data = existing
            self.marks.mouse_drag_callbacks = []
            self.marks.mouse_pan = True
            self.viewer.layers.selection.active = self.strokes
            on_release(start, event.position[-2:])

        self.marks.mouse_drag_callbacks = [on_drag]
        self.marks.visible = True
        self.viewer.layers.selection.active = self.marks
        self.marks.mouse_pan = False

    def remove_layers(self) -> None:
        """Remove the layers from the viewer."""
        self.flush_edits()
        self.viewport = None
        for layer in self.layers:
            if layer in self.viewer.layers:
                self.viewer.layers.remove(layer)

    def _bind_class_keys(self, layer: Layer) -> None:
        """Override napari's digit keys, which select its tools."""
        for number in range(1, _CLASS_KEY_COUNT + 1):
            layer.bind_key(str(number), partial(self.select_class, number), overwrite=True)

    def _has_changed(self, name: str, state: object) -> bool:
        """Return whether `state` differs from that of the last call with `name`."""
        previous = self._drawn_states.get(name)
        self._drawn_states[name] = state
        return previous != state

    def _on_edit(self) -> None:
        """Defer the flush, because napari emits some events before it makes the edit."""
        self._has_edits = True
        QTimer.singleShot(0, self.flush_edits)

    def _show_viewport(self, viewport: Viewport | None) -> None:
        """Refill the layers. Replacing one would stall the window: napari collects garbage."""
        previous = self.viewport
        self.viewport = None
        if not (viewport and previous):
            for layer in self.layers:
                layer.visible = bool(viewport)
        if viewport is None:
            return
        if is_new_image := not (previous and previous.index == viewport.index):
            self._show_overview(viewport)
        self._image_layers[1].data = viewport.pixels
        labels = self.session.workspace.get_labels(viewport.index)
        self._replace_strokes(labels.read_region(viewport.box))
        for layer in self._image_layers[1], self.prediction, self.strokes:
            layer.translate = viewport.box[:2]
        self._draw_prediction(viewport)
        self.viewport = viewport
        if is_new_image:
            self._fit_view(viewport)
        if not previous:
            self.select_class(self.strokes.selected_label)

    def _show_overview(self, viewport: Viewport) -> None:
        pixels, step = viewport.overview or (viewport.pixels, 1)
        is_rgb = pixels.ndim == 3
        if not self._image_layers or self._image_layers[0].rgb != is_rgb:
            while self._image_layers:
                self.viewer.layers.remove(self._image_layers.pop())
            self._image_layers = [Image(pixels, rgb=is_rgb, name=n) for n in ("overview", "image")]
            index = self.viewer.layers.index(self.prediction)
            self.viewer.layers[index:index] = self._image_layers
            self.viewer.layers.selection.active = self.strokes
        overview = self._image_layers[0]
        overview.visible = step > 1
        overview.data = pixels
        overview.scale = step, step
        low, high = (0, 255) if pixels.dtype == np.uint8 else (pixels.min(), pixels.max())
        limits = float(low), float(high if high > low else low + 1.0)
        for layer in self._image_layers:
            layer.contrast_limits = layer.contrast_limits_range = limits

    def _replace_strokes(self, numbers: np.ndarray) -> None:
        mode = self.strokes.mode
        self.strokes.data = numbers
        self.strokes.editable = False  # clears the undo history of the previous viewport
        self.strokes.editable = True
        self.strokes.mode = mode

    def _fit_view(self, viewport: Viewport) -> None:
        camera = self.viewer.scene.camera
        camera.center = np.divide(viewport.image_size, 2)
        camera.zoom = _FIT_FRACTION * min(np.divide(self.viewer.canvas.size, viewport.image_size))

    def _draw_prediction(self, viewport: Viewport) -> None:
        style = self.prediction_style
        self.prediction.data = viewport.prediction if style == "Tint" else viewport.outlines
        self.prediction.editable = False
        if self._has_changed("style", style):
            self.prediction.opacity = PREDICTION_OPACITIES[style]

    def _draw_marks(self, viewport: Viewport) -> None:
        vectors = [np.empty((0, 2, 2))]
        for box in self.session.workspace.images.get_marks(viewport.index).boxes:
            vectors.append(create_crossed_box(*_get_corners(BoundingBox(*box))))
        if viewport.overview:
            vectors.append(_create_box(*_get_corners(viewport.box)))
        if (suggestion := self.session.suggestion) and suggestion[0] == viewport.index:
            center = np.array(suggestion[1])
            vectors.append(_create_box(center - STROKE_RADIUS / 2, center + STROKE_RADIUS / 2))
        self.marks.data = np.concatenate(vectors)


def create_line(start: Position, end: Position) -> Vectors:
    """Return one straight line."""
    return np.array([[start, np.subtract(end, start)]])


def create_crossed_box(start: Position, end: Position) -> Vectors:
    """Return the sides and the diagonals of the rectangle with two opposite corners."""
    other_diagonal = create_line((start[0], end[1]), (end[0], start[1]))
    return np.concatenate([_create_box(start, end), create_line(start, end), other_diagonal])


def _create_box(start: Position, end: Position) -> Vectors:
    corners = [start, (start[0], end[1]), end, (end[0], start[1]), start]
    return np.concatenate([create_line(*side) for side in pairwise(corners)])


def _get_corners(box: BoundingBox) -> tuple[Position, Position]:
    """Return the outer corners of `box`. napari puts a pixel's center at integer coordinates."""
    return (box.top - 0.5, box.left - 0.5), (box.bottom - 0.5, box.right - 0.5)


def _create_colormap(legend: Legend) -> DirectLabelColormap:
    colors = dict(enumerate(legend.palette.values(), 1))
    return DirectLabelColormap(color_dict={0: "transparent", None: "transparent"} | colors)
