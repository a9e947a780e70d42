"""Small Qt widgets that both windows use."""

from collections.abc import Callable

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QLabel, QPushButton


def create_text_label(text: str = "") -> QLabel:
    """Return a wrapping label that never interprets a file or class name as markup."""
    label = QLabel(text)
    label.setWordWrap(True)
    label.setTextFormat(Qt.TextFormat.PlainText)
    return label


def create_error_label() -> QLabel:
    """Return a text label in a red that is legible on light and dark themes."""
    label = create_text_label()
    label.setStyleSheet("color: #e8503c")
    return label


def create_button(text: str, action: Callable[[], object]) -> QPushButton:
    """Return a button that never takes the keyboard focus, so that Space does not press it."""
    button = QPushButton(text.replace("&", "&&"))
    button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    button.clicked.connect(lambda: action())
    return button
