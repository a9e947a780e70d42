from html.parser import HTMLParser

import pytest


class PageParser(HTMLParser):
    """Collects the text of a report, whole and by sheet, and the URLs that it refers to."""

    def __init__(self, directory):
        super().__init__()
        self.sheets = [""]
        self.links = []
        self.feed((directory / "report.html").read_text("utf-8"))
        self.sheets = [" ".join(sheet.split()) for sheet in self.sheets[1:]]
        self.text = " ".join(self.sheets)

    def handle_starttag(self, tag, attrs):
        self.links += [value for name, value in attrs if name in ("src", "href")]
        if ("class", "sheet") in attrs:
            self.sheets.append("")
        elif tag in ("td", "th"):
            self.sheets[-1] += " "

    def handle_data(self, data):
        self.sheets[-1] += data


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def read_page(output_directory):
    return lambda subdirectory="": PageParser(output_directory / subdirectory)
