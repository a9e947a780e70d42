"""The controls of the labelling window. Each makes one call to the session or to a layer."""

from collections.abc import Callable
from functools import partial

import numpy as np
from napari import Viewer
from qtpy import QtWidgets
from qtpy.QtCore import Qt, QTimer
from qtpy.QtGui import QColor

from coalscope._utils.errors import USER_ERRORS, format_error
from coalscope.data import BoundingBox, Legend
from coalscope.gui.layers import (
    PREDICTION_OPACITIES,
    ViewportLayers,
    create_crossed_box,
    create_line,
)
from coalscope.gui.widgets import create_button, create_error_label, create_text_label
from coalscope.labelling import CLASS_LISTS, Project, Session
from coalscope.labelling.label_array import Position
from coalscope.labelling.project import parse_length
from coalscope.labelling.session import Viewport

PANEL_WIDTH = 300  # screen pixels
_POLL_INTERVAL_MS = 100
_MAX_BRUSH_SIZE = 60  # image pixels
_TOOL_MODES = {"Brush": "paint", "Erase": "erase", "Fill": "fill", "Move": "pan_zoom"}
_NAME_COLUMN, _COUNTED_COLUMN, _PERCENT_COLUMN = range(3)


class ClassTable(QtWidgets.QTableWidget):
    """Row k is class number k + 1. A click selects the class, and a double click renames it."""

    def __init__(self) -> None:
        super().__init__(0, 3)
        self.setHorizontalHeaderLabels(["Class", "Counted", "%"])
        self.setSelectionBehavior(self.SelectionBehavior.SelectRows)
        self.setSelectionMode(self.SelectionMode.SingleSelection)
        self.setEditTriggers(self.EditTrigger.DoubleClicked)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)  # key presses go to the canvas
        header = self.horizontalHeader()
        header.setSectionResizeMode(header.ResizeMode.ResizeToContents)
        header.setSectionResizeMode(_NAME_COLUMN, header.ResizeMode.Stretch)
        self._legend: Legend | None = None

    def show_classes(self, legend: Legend, percentages: dict[int, float], selected: int) -> None:
        """Update the cells and select the class number `selected`, without emitting signals."""
        self.blockSignals(True)
        if legend != self._legend:
            self._create_rows(legend)
        for row in range(self.rowCount()):
            percent = percentages.get(row + 1)
            self.item(row, _PERCENT_COLUMN).setText("" if percent is None else f"{percent:.1f}")
        if self.currentRow() != selected - 1:
            self.setCurrentCell(selected - 1, _NAME_COLUMN)
        self.blockSignals(False)

    def pop_edit(self, row: int) -> tuple[str, bool]:
        """Return the name and the check state in `row`. `show_classes` then rebuilds the rows."""
        self._legend = None
        is_counted = self.item(row, _COUNTED_COLUMN).checkState() == Qt.CheckState.Checked
        return self.item(row, _NAME_COLUMN).text(), is_counted

    def _create_rows(self, legend: Legend) -> None:
        self._legend = legend
        self.setRowCount(len(legend.classes))
        counted_labels = legend.counted
        for row, (label, color) in enumerate(legend.palette.items()):
            items = [QtWidgets.QTableWidgetItem(text) for text in (legend.names[label], "", "")]
            items[_NAME_COLUMN].setData(Qt.ItemDataRole.DecorationRole, QColor(color))
            state = Qt.CheckState.Checked if label in counted_labels else Qt.CheckState.Unchecked
            items[_COUNTED_COLUMN].setCheckState(state)
            for column, item in enumerate(items):
                if column != _NAME_COLUMN:
                    item.setFlags(item.flags() & ~Qt.ItemFlag.ItemIsEditable)
                self.setItem(row, column, item)


class Panel(QtWidgets.QWidget):
    """Shows a started `session` in `viewer`, and polls it for changes."""

    def __init__(self, viewer: Viewer, session: Session) -> None:
        super().__init__()
        self.session = session
        self.workspace = session.workspace
        self.layers = ViewportLayers(viewer, session, self._on_paint)
        self.buttons: dict[str, QtWidgets.QPushButton] = {}
        self._action_error = ""
        self._shown_suggestion = session.suggestion
        self._layout = QtWidgets.QVBoxLayout(self)
        self.setMinimumWidth(PANEL_WIDTH)
        self._add_image_controls()
        self._add_class_controls()
        self._add_tool_controls()
        if isinstance(self.workspace, Project):
            self._add_prediction_controls()
            self._add_mark_controls(self.workspace)
        self.status_label = create_text_label()
        self.error_label = create_error_label()
        self._add_row(self.status_label)
        self._add_row(self.error_label)
        self.timer = QTimer(self)
        self.timer.timeout.connect(self._on_timer)
        self.timer.start(_POLL_INTERVAL_MS)

    def _add_image_controls(self) -> None:
        self.image_list = _create_combo_box(self.workspace.images.names)
        self.image_list.activated.connect(self.session.show_image)
        self._add_row(self.image_list)
        self._add_row(
            self._create_button("Previous", partial(self._move_to_image, -1)),
            self._create_button("Next", partial(self._move_to_image, 1)),
        )

    def _add_class_controls(self) -> None:
        self.table = ClassTable()
        self.table.cellClicked.connect(lambda row, _: self.layers.select_class(row + 1))
        self.table.cellChanged.connect(self._on_class_edited)
        self.new_class = QtWidgets.QLineEdit(placeholderText="Type a new class, and press Enter")
        self.new_class.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.new_class.returnPressed.connect(
            lambda: self._run_action(partial(self._add_classes, self.new_class.text()))
        )
        self._add_row(self.table)
        self._add_row(self.new_class)
        if isinstance(self.workspace, Project):
            actions = {
                f"Classes of {name}": partial(self._add_classes, name) for name in CLASS_LISTS
            }
            self._add_row(*map(self._create_button, actions, actions.values(), strict=True))

    def _add_tool_controls(self) -> None:
        for text, mode in _TOOL_MODES.items():
            self._create_button(text, partial(self.layers.select_tool, mode)).setCheckable(True)
        self._add_row(*(self.buttons[text] for text in _TOOL_MODES))
        self.brush_size = QtWidgets.QSlider(Qt.Orientation.Horizontal)
        self.brush_size.setRange(1, _MAX_BRUSH_SIZE)
        self.brush_size.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.brush_size.setValue(self.layers.strokes.brush_size)
        self.brush_size.valueChanged.connect(partial(setattr, self.layers.strokes, "brush_size"))
        undo_button = self._create_button("Undo", self.layers.strokes.undo)
        self._add_row(create_text_label("Size"), self.brush_size, undo_button)

    def _add_prediction_controls(self) -> None:
        self.styles = _create_combo_box(list(PREDICTION_OPACITIES))
        self.styles.currentTextChanged.connect(partial(setattr, self.layers, "prediction_style"))
        self._add_row(create_text_label("Prediction"), self.styles)
        self._add_row(
            self._create_button("Suggest where to paint", self.session.request_suggestion)
        )

    def _add_mark_controls(self, project: Project) -> None:
        self.all_images = QtWidgets.QCheckBox("Mark all images")
        self.all_images.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.scale_label = create_text_label()
        capture = self.layers.capture_drag
        exclude_region = partial(capture, create_crossed_box, partial(self._exclude_box, project))
        measure_bar = partial(capture, create_line, partial(self._open_length_dialog, project))
        self._mark_buttons = [
            self._create_button("Exclude a region", exclude_region),
            self._create_button("Measure scale bar", measure_bar),
            self._create_button("Clear marks", project.clear_marks),
        ]
        self._add_row(*self._mark_buttons[:2])
        self._add_row(self.all_images, self._mark_buttons[2])
        self._add_row(self.scale_label)

    def _add_row(self, *widgets: QtWidgets.QWidget) -> None:
        self._layout.addLayout(row := QtWidgets.QHBoxLayout())
        for widget in widgets:
            row.addWidget(widget)

    def _create_button(self, text: str, action: Callable[[], object]) -> QtWidgets.QPushButton:
        self.buttons[text] = create_button(text, partial(self._run_action, action))
        return self.buttons[text]

    def _run_action(self, action: Callable[[], object]) -> None:
        """Run `action`. A user error is displayed until the next action."""
        self._action_error = ""
        try:
            action()
        except USER_ERRORS as error:
            self._action_error = format_error(error)

    def _move_to_image(self, offset: int) -> None:
        self.session.show_image(self.workspace.index + offset)

    def _add_classes(self, text: str) -> None:
        first_number = len(self.workspace.legend.classes) + 1
        self.workspace.add_classes(text)
        self.new_class.clear()
        self.new_class.clearFocus()
        self.layers.select_class(first_number)

    def _on_class_edited(self, row: int) -> None:
        self._run_action(partial(self.workspace.update_class, row + 1, *self.table.pop_edit(row)))

    def _on_paint(self, viewport: Viewport, numbers: np.ndarray) -> None:
        self._run_action(
            partial(self.workspace.paint_region, viewport.index, viewport.box, numbers)
        )
        if self._action_error:
            numbers[:] = self.workspace.get_labels(viewport.index).read_region(viewport.box)
            self.layers.refresh_strokes()

    def _exclude_box(self, project: Project, start: Position, end: Position) -> None:
        (top, left), (bottom, right) = np.sort(np.rint([start, end]).astype(int), axis=0).tolist()
        if top < bottom and left < right:
            box = BoundingBox(top, left, bottom + 1, right + 1)
            project.exclude_region(box, self.all_images.isChecked())

    def _open_length_dialog(self, project: Project, start: Position, end: Position) -> None:
        def set_scale() -> None:
            length = parse_length(self.dialog.textValue())
            project.set_scale(start, end, length, self.all_images.isChecked())

        self.dialog = QtWidgets.QInputDialog(self)
        self.dialog.setWindowTitle("Scale bar")
        self.dialog.setLabelText("How long is the bar? Type 100 µm, for example.")
        self.dialog.accepted.connect(partial(self._run_action, set_scale))
        self.dialog.open()

    def _on_timer(self) -> None:
        session, layers = self.session, self.layers
        if QtWidgets.QApplication.mouseButtons() == Qt.MouseButton.NoButton:  # not during a stroke
            layers.update_layers()
            self._show_new_suggestion()
            self._show_tool_state()
            if layers.viewport and layers.viewport is session.viewport:
                session.set_view(layers.get_view())
        index = self.workspace.index
        if self.image_list.currentIndex() != index:
            self.image_list.setCurrentIndex(index)
        is_shown = bool(layers.viewport and layers.viewport.index == index)
        is_reading = not (is_shown or session.error_message)
        self.status_label.setText("Reading the image." if is_reading else session.status)
        self.error_label.setText(self._action_error or session.error_message)
        if isinstance(self.workspace, Project):
            size = is_shown and self.workspace.images.get_pixel_size(index)
            self.scale_label.setText(
                f"Pixel size: {size:.4g} µm" if size else "Pixel size: unknown"
            )
            for button in self._mark_buttons:
                button.setEnabled(is_shown)

    def _show_tool_state(self) -> None:
        """Follow the strokes layer, which napari's own keys also change."""
        strokes = self.layers.strokes
        percentages = self.session.get_percentages()
        self.table.show_classes(self.workspace.legend, percentages, strokes.selected_label)
        for text, mode in _TOOL_MODES.items():
            self.buttons[text].setChecked(strokes.mode == mode)
        self.brush_size.blockSignals(True)
        self.brush_size.setValue(strokes.brush_size)
        self.brush_size.blockSignals(False)

    def _show_new_suggestion(self) -> None:
        suggestion, viewport = self.session.suggestion, self.layers.viewport
        is_new = suggestion is not self._shown_suggestion
        if suggestion and is_new and viewport and viewport.index == suggestion[0]:
            self._shown_suggestion = suggestion
            self.layers.move_view(suggestion[1])


def _create_combo_box(items: list[str]) -> QtWidgets.QComboBox:
    """Return a list that neither widens the panel nor takes the canvas's key presses."""
    combo_box = QtWidgets.QComboBox()
    combo_box.addItems(items)
    combo_box.setSizeAdjustPolicy(combo_box.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    combo_box.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    return combo_box
