"""The window of ``coalscope count``: one point under a cross-hair, and one key for each class."""

import string
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from math import ceil, floor, log10

import numpy as np
from qtpy import QtGui, QtWidgets
from qtpy.QtCore import QLineF, QPointF, QRectF, Qt, Signal

from coalscope._utils.errors import USER_ERRORS, format_error
from coalscope.data.labels import NO_DATA
from coalscope.gui.widgets import create_button, create_error_label, create_text_label
from coalscope.labelling.counting import DEFAULT_TARGET, CountSession, Point, PointContext
from coalscope.measure import Precision

_CLASS_KEYS = "123456789" + string.ascii_uppercase.replace("X", "")
_WINDOW_SIZE = (1200, 800)  # screen pixels
_PANEL_WIDTH = 300  # screen pixels
_DEFAULT_ZOOM = 3.0  # screen pixels to an image pixel
_MIN_ZOOM = 0.5
_MAX_ZOOM = 48.0
_ZOOM_STEP = 1.25  # factor for one notch of the wheel or one key press
_WHEEL_NOTCH = 120  # Qt's angle units
_CROSS_HAIR_GAP = 7  # screen pixels between the point's pixel and each arm
_CROSS_HAIR_LENGTH = 60  # screen pixels
_MAX_BAR_LENGTH = 300  # screen pixels
_BAR_HEIGHT = 6  # screen pixels
_BAR_MARGIN = 20  # screen pixels
_BRIGHTNESS_STEPS = 10  # slider steps that double the displayed gain


class PointView(QtWidgets.QWidget):
    """Draws a point's context, centered on its pixel, with no interpolation when magnified."""

    def __init__(self) -> None:
        super().__init__()
        self.point: Point | None = None
        self.zoom = _DEFAULT_ZOOM
        self._gain = 1.0
        self._context: PointContext | None = None
        self._image = QtGui.QImage()
        self.setFocusPolicy(Qt.FocusPolicy.ClickFocus)

    def set_point(self, point: Point | None, context: PointContext | None) -> None:
        """Show `context` around `point`, or nothing."""
        self.point = point
        self._context = context
        self._render_image()

    def set_brightness(self, step_count: int) -> None:
        """Set the display gain from the position of the slider."""
        self._gain = 2 ** (step_count / _BRIGHTNESS_STEPS)
        self._render_image()

    def adjust_zoom(self, step_count: float) -> None:
        """Zoom in by `step_count` steps, or out if it is negative."""
        self.zoom = float(np.clip(self.zoom * _ZOOM_STEP**step_count, _MIN_ZOOM, _MAX_ZOOM))
        self.update()

    def wheelEvent(self, event: QtGui.QWheelEvent) -> None:
        self.adjust_zoom(event.angleDelta().y() / _WHEEL_NOTCH)

    def paintEvent(self, _: QtGui.QPaintEvent) -> None:
        with QtGui.QPainter(self) as painter:
            # Hatched, so that the outside of the image is not mistaken for resin.
            painter.fillRect(self.rect(), QtGui.QColor("#303438"))
            hatch = QtGui.QBrush(QtGui.QColor("#50585f"), Qt.BrushStyle.BDiagPattern)
            painter.fillRect(self.rect(), hatch)
            if self.point is None or self._context is None:
                return
            painter.translate(self.width() // 2 + 0.5, self.height() // 2 + 0.5)
            box = self._context.box
            corner = QPointF(box.left - self.point.column - 0.5, box.top - self.point.row - 0.5)
            target = QRectF(corner * self.zoom, self._image.size().toSizeF() * self.zoom)
            painter.setRenderHint(painter.RenderHint.SmoothPixmapTransform, self.zoom < 1)
            painter.drawImage(target, self._image)
            self._draw_cross_hair(painter)
            if self._context.pixel_size:
                self._draw_scale_bar(painter, self._context.pixel_size / self.zoom)

    def _draw_cross_hair(self, painter: QtGui.QPainter) -> None:
        """Draw four arms that stop short of the pixel, outlined so that they show on any phase."""
        start = self.zoom / 2 + _CROSS_HAIR_GAP
        directions = [QPointF(x, y) for x, y in ((1, 0), (-1, 0), (0, 1), (0, -1))]
        arms = [QLineF(unit * start, unit * (start + _CROSS_HAIR_LENGTH)) for unit in directions]
        for color, width in ("black", 4), ("yellow", 2):
            painter.setPen(QtGui.QPen(QtGui.QColor(color), width))
            painter.drawLines(arms)

    def _draw_scale_bar(self, painter: QtGui.QPainter, screen_pixel_size: float) -> None:
        """Draw a bar of a power of ten in µm, since some macerals are defined by their size."""
        length = 10 ** floor(log10(_MAX_BAR_LENGTH * screen_pixel_size))
        painter.resetTransform()
        painter.translate(_BAR_MARGIN, self.height() - _BAR_MARGIN)
        text_box = painter.fontMetrics().boundingRect(text := f"{length:g} µm")
        painter.fillRect(text_box.translated(0, -_BAR_HEIGHT), QtGui.QColor("black"))
        painter.drawText(0, -_BAR_HEIGHT, text)
        painter.setPen(QtGui.QColor("black"))
        painter.setBrush(QtGui.QColor("yellow"))
        painter.drawRect(QRectF(0, 0, length / screen_pixel_size, _BAR_HEIGHT))

    def _render_image(self) -> None:
        if self._context is not None:
            pixels = self._context.pixels
            scale = np.float32(255 * self._gain / self._context.white)
            if pixels.dtype != np.uint8 or scale != 1:
                pixels = (pixels * scale).clip(0, 255).astype(np.uint8)
            formats = QtGui.QImage.Format
            image_format = formats.Format_RGB888 if pixels.ndim == 3 else formats.Format_Grayscale8
            height, width = pixels.shape[:2]
            image = QtGui.QImage(pixels.tobytes(), width, height, pixels[0].size, image_format)
            self._image = image.copy()  # a QImage does not own the buffer that it is given
        self.update()


class CountWindow(QtWidgets.QWidget):
    """Shows a `CountSession`. It never shows a predicted class or a fraction."""

    _context_ready = Signal(object, object)
    _precision_ready = Signal(object)

    def __init__(self, session: CountSession, title: str) -> None:
        super().__init__()
        self.session = session
        self.view = PointView()
        self.buttons: dict[str, QtWidgets.QPushButton] = {}
        self._estimator = ThreadPoolExecutor(1)
        self._precision: Future[Precision] = Future()
        self._listed_names: list[str] = []
        self.setWindowTitle(title)
        self.resize(*_WINDOW_SIZE)
        layout = QtWidgets.QHBoxLayout(self)
        layout.addWidget(self.view, stretch=1)
        layout.addWidget(self._create_panel())
        for keys, step_count in ("+=", 1), ("-", -1):
            for key in keys:
                self._bind_key(key, partial(self.view.adjust_zoom, step_count))
        self._bind_key("Ctrl+Z", self.buttons["Undo"].click)
        self._context_ready.connect(self._on_context_ready)
        self._precision_ready.connect(self._on_precision_ready)
        self.view.setFocus()
        self._show_point()

    def closeEvent(self, _: QtGui.QCloseEvent) -> None:
        self._estimator.shutdown(cancel_futures=True)

    def _create_panel(self) -> QtWidgets.QWidget:
        panel = QtWidgets.QWidget()
        layout = QtWidgets.QFormLayout(panel)
        self.specimens = QtWidgets.QComboBox()
        self.specimens.addItems(self.session.specimens)
        self.specimens.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.specimens.activated.connect(self._on_specimen_selected)
        if len(self.session.specimens) > 1:
            layout.addRow("Specimen", self.specimens)
        self.position_label = create_text_label()
        layout.addRow(self.position_label)
        layout.addRow(create_text_label("What is at the centre of the cross-hair?"))
        self._add_answer_rows(layout)
        self._add_setting_rows(layout)
        self.precision_label = create_text_label()
        self.error_label = create_error_label()
        layout.addRow(self.precision_label)
        layout.addRow(self.error_label)
        scroll_area = QtWidgets.QScrollArea(widgetResizable=True)  # for a long list of classes
        scroll_area.setWidget(panel)
        scroll_area.setFixedWidth(_PANEL_WIDTH)
        scroll_area.setFrameShape(scroll_area.Shape.NoFrame)
        scroll_area.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        return scroll_area

    def _add_answer_rows(self, layout: QtWidgets.QFormLayout) -> None:
        self._class_layout = QtWidgets.QVBoxLayout()
        layout.addRow(self._class_layout)
        self.other_class = QtWidgets.QLineEdit(placeholderText="Space: type another class")
        self.other_class.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.other_class.returnPressed.connect(self._on_other_class_entered)
        self._bind_key("Space", self.other_class.setFocus)
        self._bind_key("Escape", self.view.setFocus)
        layout.addRow(self.other_class)
        for text, key, action in (
            ("Cannot tell", "0", partial(self._record_answer, None)),
            ("Scale bar or caption", "X", partial(self._record_answer, NO_DATA)),
            ("Undo", "Backspace", partial(self._run_action, self.session.undo_answer)),
        ):
            layout.addRow(self._create_key_button(text, key, action))

    def _add_setting_rows(self, layout: QtWidgets.QFormLayout) -> None:
        layout.addRow("Zoom", create_text_label("Mouse wheel, or + and -"))
        self.brightness = QtWidgets.QSlider(Qt.Orientation.Horizontal)
        self.brightness.setRange(-_BRIGHTNESS_STEPS, 4 * _BRIGHTNESS_STEPS)
        self.brightness.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.brightness.valueChanged.connect(self.view.set_brightness)
        layout.addRow("Brightness", self.brightness)
        self.target = QtWidgets.QComboBox()
        for half_width in sorted({1.0, 2.0, DEFAULT_TARGET, 4.0, 5.0}):
            self.target.addItem(f"± {half_width:g} percentage points", half_width)
        self.target.setCurrentIndex(self.target.findData(DEFAULT_TARGET))
        self.target.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.target.currentIndexChanged.connect(self._refresh_precision)
        layout.addRow("Target", self.target)

    def _create_key_button(
        self, text: str, key: str, action: Callable[[], object]
    ) -> QtWidgets.QPushButton:
        button = self.buttons[text] = create_button(f"{key}    {text}", action)
        button.setStyleSheet("text-align: left; padding: 6px")
        if key:
            # A key that is held down must not answer the following points.
            self._bind_key(key, button.click, button).setAutoRepeat(False)
        return button

    def _bind_key(
        self, key: str, action: Callable[[], object], owner: QtWidgets.QWidget | None = None
    ) -> QtWidgets.QShortcut:
        return QtWidgets.QShortcut(QtGui.QKeySequence(key), owner or self, action)

    def _list_classes(self) -> None:
        names = self.session.class_names
        if names == self._listed_names:
            return
        self._listed_names = names
        while item := self._class_layout.takeAt(0):
            item.widget().hide()  # which disables its key at once
            item.widget().deleteLater()
        for index, name in enumerate(names):
            key = _CLASS_KEYS[index : index + 1]
            action = partial(self._record_answer, name)
            self._class_layout.addWidget(button := self._create_key_button(name, key, action))
            button.show()

    def _record_answer(self, class_name: str | None) -> None:
        if self.view.point == self.session.current_point:  # never a point that was not displayed
            self._run_action(partial(self.session.record_answer, class_name))

    def _on_other_class_entered(self) -> None:
        if name := self.other_class.text().strip():
            self._record_answer(name)
        self.other_class.clear()
        self.view.setFocus()

    def _on_specimen_selected(self, index: int) -> None:
        self.precision_label.clear()
        self._run_action(partial(self.session.select_specimen, self.session.specimens[index]))
        self.specimens.setCurrentIndex(self.session.specimens.index(self.session.specimen))

    def _run_action(self, action: Callable[[], object]) -> None:
        """Run `action` and show the next point. After a user error, stay on the same point."""
        try:
            action()
        except USER_ERRORS as error:
            self.error_label.setText(f"Nothing was saved. {format_error(error)}")
        else:
            self.error_label.clear()
            self._show_point()

    def _show_point(self) -> None:
        point = self.session.current_point
        self._list_classes()
        self.position_label.setText(
            f"Point {self.session.answer_count + 1}, in {point.image_path.name}"
        )
        self.view.set_point(None, None)
        self.session.fetch_context().add_done_callback(partial(self._context_ready.emit, point))

    def _on_context_ready(self, point: Point, context: Future[PointContext]) -> None:
        if context.cancelled() or point != self.session.current_point:
            return
        try:
            self.view.set_point(point, context.result())
        except USER_ERRORS as error:
            self.error_label.setText(format_error(error))
        self.view.repaint()
        self._refresh_precision()

    def _refresh_precision(self) -> None:
        self._precision.cancel()
        self._precision = self._estimator.submit(
            self.session.get_precision, self.target.currentData()
        )
        self._precision.add_done_callback(self._precision_ready.emit)

    def _on_precision_ready(self, precision: Future[Precision]) -> None:
        if precision is not self._precision or precision.cancelled():
            return
        try:
            self.precision_label.setText(format_precision(precision.result()))
        except USER_ERRORS as error:
            self.precision_label.setText(format_error(error))


def format_precision(precision: Precision) -> str:
    """Describe the precision reached, and the points that the target still needs."""
    lines = [f"Points identified: {precision.point_count}"]
    if precision.cannot_tell_count:
        lines.append(f"Cannot tell: {precision.cannot_tell_count}")
    if precision.point_count:
        lines.append(f"Widest 95% interval: ± {precision.points_half_width:.1f}")
    if precision.more_points is None:
        lines.append('Too many answers are "cannot tell" to reach the target.')
    elif precision.more_points:
        lines.append(f"About {10 * ceil(precision.more_points / 10)} more points to the target.")
    else:
        lines.append("The target is reached. You can close the window.")
    return "\n".join(lines)
