"""The napari plug-in: a form with the options of ``coalscope label``, and then its panel."""

from functools import partial
from pathlib import Path

from magicgui.widgets import CheckBox, Container, FileEdit, PushButton
from napari import Viewer
from qtpy.QtWidgets import QApplication, QVBoxLayout, QWidget

from coalscope._utils.errors import USER_ERRORS, CoalscopeError, format_error
from coalscope.gui.panel import Panel
from coalscope.gui.widgets import create_button, create_text_label
from coalscope.labelling import Project, Retouching, Session


class PluginWidget(QWidget):
    """Asks for the directories. The session ends with Finish, with the widget, or with napari."""

    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__()
        self.viewer = napari_viewer
        self._sessions: list[Session] = []
        self.form = Container(
            widgets=[
                FileEdit(name="images", label="Images", mode="d", nullable=True),
                FileEdit(name="directory", label="Output directory", mode="d", nullable=True),
                FileEdit(name="strokes", label="Start from strokes", mode="d", nullable=True),
                FileEdit(name="model", label="Start from a model", nullable=True),
                CheckBox(name="retouch", text="Retouch the labels in that directory"),
                PushButton(name="start", text="Start"),
            ]
        )
        self.form.start.clicked.connect(self._start_session)
        self.message_label = create_text_label()
        self.finish_button = create_button("Finish", self._close_session)
        self._layout = QVBoxLayout(self)
        for widget in self.form.native, self.message_label, self.finish_button:
            self._layout.addWidget(widget)
        self.finish_button.hide()
        for signal in self.destroyed, QApplication.instance().aboutToQuit:
            signal.connect(partial(_close_sessions, self._sessions))

    def _open_workspace(self) -> Project | Retouching:
        form = self.form
        images, directory = _get_path(form.images), _get_path(form.directory)
        if not (images and directory):
            raise CoalscopeError("Choose the images and an output directory.")
        if form.retouch.value:
            return Retouching(images, directory)
        return Project(
            images, directory, strokes=_get_path(form.strokes), initial_model=_get_path(form.model)
        )

    def _start_session(self) -> None:
        try:
            session = Session(self._open_workspace())
        except USER_ERRORS as error:
            self.message_label.setText(format_error(error))
            return
        self._sessions.append(session.start())
        self.panel = Panel(self.viewer, session)
        self._layout.insertWidget(0, self.panel)
        self.message_label.setText(" ".join(session.workspace.notes))
        self.form.native.hide()
        self.finish_button.show()

    def _close_session(self) -> None:
        self.panel.timer.stop()
        self.panel.layers.remove_layers()
        self.panel.deleteLater()
        self.form.native.show()
        self.finish_button.hide()
        _close_sessions(self._sessions)


def _get_path(field: FileEdit) -> Path | None:
    return field.value if field.line_edit.value.strip() else None


def _close_sessions(sessions: list[Session], *_: object) -> None:
    while sessions:
        sessions.pop().close()
