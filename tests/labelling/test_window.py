"""The real windows, driven by Qt events. These tests need the gui extra and a display."""

import os
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from coalscope import io
from coalscope.cli import app
from coalscope.gui.launch import check_display, open_label_window
from coalscope.io.checked_points import read_checked_points
from coalscope.labelling import CountSession, Project, Session


@pytest.fixture(scope="module")
def display(request):
    try:
        check_display()
    except (ImportError, OSError) as error:
        (pytest.fail if request.config.getoption("--require-window") else pytest.skip)(str(error))


@pytest.fixture
def viewer(display):
    import napari

    yield (viewer := napari.Viewer())
    viewer.close()


def wait_until(condition):
    from qtpy.QtWidgets import QApplication

    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        QApplication.processEvents()
        time.sleep(0.02)


def simulate_drag(viewer, *points):
    """Press, move and release the mouse over points of the image."""
    from qtpy.QtCore import QPoint, Qt
    from qtpy.QtTest import QTest

    canvas, camera = viewer.window._qt_viewer.canvas.native, viewer.scene.camera
    center = np.array([canvas.height(), canvas.width()]) / 2
    positions = (np.array(points) - camera.center[-2:]) * camera.zoom + center
    positions = [QPoint(round(x), round(y)) for y, x in positions]
    QTest.mousePress(canvas, Qt.MouseButton.LeftButton, pos=positions[0])
    for position in positions[1:]:
        QTest.qWait(40)
        QTest.mouseMove(canvas, position)
    QTest.qWait(40)
    QTest.mouseRelease(canvas, Qt.MouseButton.LeftButton, pos=positions[-1])


def test_label_window_paints_predicts_undoes_and_marks(
    viewer, small_estimator, true_numbers, strokes
):
    from coalscope.gui.panel import Panel

    with Session(project := Project("images", "work"), small_estimator) as session:
        viewer.window.add_dock_widget(panel := Panel(viewer, session.start()))
        layers = panel.layers
        wait_until(lambda: layers.viewport)
        panel.buttons["Classes of coal"].click()
        simulate_drag(viewer, (20, 10), (20, 40), (20, 60))
        wait_until(Path("work/strokes/a.ome.tif").exists)
        wait_until(lambda: (io.read_mask("work/strokes/a.ome.tif")[20, 12:58] == 1).all())
        layers.strokes.undo()
        wait_until(lambda: not project.get_labels(0).tiles)

        layers.strokes.data_setitem(np.nonzero(strokes), strokes[strokes > 0])
        wait_until(
            lambda: panel.status_label.text() == "Up to date." and panel.table.item(0, 2).text()
        )
        assert np.mean(layers.prediction.data == true_numbers[0]) > 0.85
        panel.styles.setCurrentText("Outlines")
        wait_until(lambda: not layers.prediction.data.all())

        panel.all_images.setChecked(True)
        panel.buttons["Exclude a region"].click()
        simulate_drag(viewer, (70, 90), (80, 100), (90, 120))
        assert project.images.get_marks(0).boxes[0] == pytest.approx((70, 90, 91, 121), abs=1)
        panel.buttons["Measure scale bar"].click()
        simulate_drag(viewer, (50, 10), (50, 60), (50, 110))
        panel.dialog.setTextValue("50 µm")
        panel.dialog.accept()
        assert project.images.get_pixel_size(1) == pytest.approx(0.5, rel=0.01)
        assert np.array_equal(layers.strokes.data, strokes)

        panel.buttons["Suggest where to paint"].click()
        wait_until(lambda: session.suggestion and layers.viewport.index == 1)
        wait_until(lambda: np.allclose(viewer.scene.camera.center[-2:], session.suggestion[1]))
        layers.strokes.undo()  # the history of the other image must not reach this one
        layers.strokes.redo()
        assert not layers.strokes.data.any()
        panel.buttons["Previous"].click()
        wait_until(lambda: layers.viewport.index == 0)
        assert np.array_equal(layers.strokes.data, strokes)
        assert panel.error_label.text() == ""
        panel.timer.stop()


def test_plugin_retouches_labels(viewer, segmenter, image):
    from npe2 import PluginManifest
    from npe2.manifest.utils import import_python_name
    from PIL import Image

    from coalscope import workflows

    root = Path(__file__).parents[2]
    entry_points = tomllib.loads((root / "pyproject.toml").read_text())["project"]["entry-points"]
    package, name = entry_points["napari.manifest"]["coalscope"].split(":")
    manifest = PluginManifest.from_file(root.joinpath("src", *package.split("."), name))
    widget = import_python_name(manifest.contributions.commands[0].python_name)(viewer)
    viewer.window.add_dock_widget(widget)
    widget.form.start.native.click()
    assert "Choose the images" in widget.message_label.text()

    Image.fromarray(image).save("c.png")
    workflows.segment(segmenter, "c.png", "labels")
    form = widget.form
    form.images.value = "c.png"
    form.directory.value = "labels"
    form.retouch.value = True
    form.start.native.click()
    wait_until(lambda: widget.panel.layers.viewport)
    widget.panel.layers.select_class(3)
    simulate_drag(viewer, (100, 50), (100, 150), (100, 250))
    widget.finish_button.click()
    assert (io.read_mask("labels/c_labels.ome.tif")[100, 55:245] == 7).all()
    assert not viewer.layers


def test_label_window_is_mostly_image_and_digits_select_classes(display, small_estimator):
    from qtpy.QtCore import Qt
    from qtpy.QtTest import QTest

    with Session(Project("images", "work", classes="coal"), small_estimator) as session:
        panel = open_label_window(session)
        viewer, strokes_layer = panel.layers.viewer, panel.layers.strokes
        wait_until(lambda: panel.layers.viewport)
        panel.window().activateWindow()
        wait_until(panel.isActiveWindow)
        canvas = viewer.window._qt_viewer.canvas.native
        assert canvas.width() > 0.6 * panel.window().width()
        panel.buttons["Erase"].click()
        assert strokes_layer.mode == "erase"
        for key, number in ("3", 3), ("1", 1), ("7", 1):
            QTest.keyClick(panel.window().windowHandle(), key)  # routed by the keyboard focus
            assert (strokes_layer.selected_label, strokes_layer.mode) == (number, "paint")
        panel.new_class.setFocus()
        for key in "x", "2", Qt.Key.Key_Return, "2":
            QTest.keyClick(panel.window().windowHandle(), key)
        assert (session.workspace.legend.names[6], strokes_layer.selected_label) == ("x2", 2)
        panel.timer.stop()
        viewer.close()


def test_count_window_records_keys_and_hides_the_prediction(display, specimen):
    from qtpy.QtCore import Qt
    from qtpy.QtTest import QTest
    from qtpy.QtWidgets import QApplication, QLabel

    from coalscope.gui.count_window import CountWindow

    def simulate_key(key):
        wait_until(lambda: window.view.point == session.current_point)
        QTest.keyClick(application.focusWidget(), key)

    application = QApplication.instance() or QApplication([])
    with CountSession("labels") as session:
        window = CountWindow(session, "count")
        window.show()
        window.activateWindow()
        wait_until(lambda: window.view.point and window.isActiveWindow())
        point = window.view.point
        screen_image = window.view.grab().toImage()
        center = screen_image.pixelColor(screen_image.width() // 2, screen_image.height() // 2)
        assert center.red() == center.blue() == io.read_image(point.image_path)[point[2:]]

        for key in "2", "3", Qt.Key.Key_Backspace, "0", "x", Qt.Key.Key_Space, *"ash 1":
            simulate_key(key)
        for key in Qt.Key.Key_Return, "4", "9":
            simulate_key(key)
        wait_until(lambda: "Points identified: 3" in window.precision_label.text())
        texts = " ".join(label.text() for label in window.findChildren(QLabel))
        assert not any(name in texts for name in specimen.NAMES)
        window.close()
    answers = read_checked_points(sorted(Path("labels").glob("*.tif"))).table["label"]
    assert answers[:6].tolist() == ["vitrinite", "cannot tell", "no data", "ash 1", "ash 1", ""]


def test_missing_extra_gives_a_one_line_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "napari", None)
    result = CliRunner().invoke(app, ["label", "images", "-o", "work"])
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, 'pip install ".[gui]"' in line) == (1, True)
    assert not Path("work").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a screen")
@pytest.mark.parametrize("arguments", [["label", "images", "-o", "work"], ["count", "labels"]])
def test_missing_display_gives_a_one_line_error(arguments):
    pytest.importorskip("napari")
    hidden = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM", "XDG_SESSION_TYPE")
    env = {name: value for name, value in os.environ.items() if name not in hidden}
    command = [sys.executable, "-m", "coalscope.cli", *arguments]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "no display" in line) == (1, True)
    assert not Path("work").exists()
