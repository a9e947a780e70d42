"""Opening the windows from the command line. Importing this needs neither Qt nor a display."""

import signal
import subprocess
import sys
from typing import TYPE_CHECKING

from coalscope._utils.extras import import_extra

if TYPE_CHECKING:
    from coalscope.gui.panel import Panel
    from coalscope.labelling import CountSession, Session

# Without a display Qt aborts the whole process, so a subprocess tries first.
_QT_PROBE = "from qtpy import QtGui; app = QtGui.QGuiApplication([])"
_OPENGL_PROBE = _QT_PROBE + "; raise SystemExit(not QtGui.QOpenGLContext().create())"
_SWITCH_INTERVAL = 0.001  # seconds; bounds how long the event loop waits for a worker's GIL


def check_display(needs_napari: bool = True) -> None:
    """Raise a one-line error unless a window can be opened. napari also needs OpenGL."""
    if needs_napari:
        import_extra("napari", "gui")
    source = _OPENGL_PROBE if needs_napari else _QT_PROBE
    probe = subprocess.run([sys.executable, "-c", source], capture_output=True)
    if b"QtBindingsNotFoundError" in probe.stderr:
        import_extra("PyQt6", "gui")
    if probe.returncode:
        import_extra("qtpy", "gui")
        raise OSError(
            "There is no display to open the window on. Run this on a desktop, or over ssh -X. "
            "On a Linux desktop, install the packages libxcb-cursor0, libegl1 and libgl1."
        )


def open_label_window(session: Session) -> Panel:
    """Start `session`, and show it in a new napari viewer."""
    # Two threads must not import the same libraries at once. Compilation then overlaps the rest.
    import coalscope.labelling.training  # noqa: F401

    session.start()
    from napari import Viewer
    from qtpy.QtCore import Qt
    from qtpy.QtWidgets import QDockWidget

    from coalscope.gui.panel import PANEL_WIDTH, Panel

    sys.setswitchinterval(_SWITCH_INTERVAL)
    viewer = Viewer(title=f"coalscope label: {session.workspace.directory}")
    panel = Panel(viewer, session)
    panel_dock = viewer.window.add_dock_widget(panel, name="coalscope", add_vertical_stretch=False)
    window = panel_dock.window()
    # The panel has the tools. napari's own docks stay available in its Window menu.
    for dock in window.findChildren(QDockWidget):
        dock.setVisible(dock is panel_dock)
    window.setGeometry(window.screen().availableGeometry())
    window.showMaximized()
    window.resizeDocks([panel_dock], [PANEL_WIDTH], Qt.Orientation.Horizontal)
    return panel


def run_label_window(session: Session) -> None:
    """Show `session` until the user closes the window."""
    open_label_window(session)
    import_extra("napari", "gui").run()


def run_count_window(session: CountSession, title: str) -> None:
    """Show `session` until the user closes the window."""
    from qtpy.QtWidgets import QApplication

    from coalscope.gui.count_window import CountWindow

    sys.setswitchinterval(_SWITCH_INTERVAL)
    # Qt's event loop would hold back Ctrl-C. Ending at once is safe, as every answer is saved.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    application = QApplication.instance() or QApplication([])
    window = CountWindow(session, title)
    window.show()
    application.exec()
    signal.signal(signal.SIGINT, handler)
