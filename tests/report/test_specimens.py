"""Several specimens, the accounting of their fields, and the documents that the customer gets."""

import json
import shutil
from datetime import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from coalscope import io
from coalscope.io.spreadsheets import encode_xlsx
from coalscope.report import Settings, page, write_report

NAMES = {0: "vitrinite", 1: "inertinite"}
VITRINITE_PERCENTAGES = {"K1": 10, "K2": 20, "K10": 70}


def make_mask(vitrinite_percent):
    return np.tile(np.arange(100) >= vitrinite_percent, (60, 1)).astype(np.uint8)


@pytest.fixture
def masks(tmp_path):
    """Three specimens, each of two fields that have the same names and differ by 4%."""
    for specimen, percent in VITRINITE_PERCENTAGES.items():
        (directory := tmp_path / "masks" / specimen).mkdir(parents=True)
        for name, offset in ("a", -2), ("b", 2):
            mask = make_mask(percent + offset)
            io.write_mask(directory / f"{name}.png", mask, names=NAMES, pixel_size=10)
    return tmp_path / "masks"


@pytest.fixture
def weasyprint():
    try:
        return page.import_weasyprint()
    except ImportError as error:
        pytest.skip(str(error))


def get_vitrinite(record):
    rows = (row for row in record["composition"] if row["class"] == "vitrinite")
    return {row["specimen"]: row["percent"] for row in rows}


def read_summary(directory):
    heading, *rows = openpyxl.load_workbook(directory / "results.xlsx").worksheets[0].values
    return [dict(zip(heading, row, strict=True)) for row in rows]


def test_subdirectories_are_specimens_in_natural_order(masks, output_directory, read_page):
    record = write_report(masks, output_directory, settings=Settings(sample="Week 2"))
    assert list(get_vitrinite(record)) == ["K1", "K2", "K10"]
    assert get_vitrinite(record) == pytest.approx(VITRINITE_PERCENTAGES)
    text = read_page().text
    assert text.index("K1 2 10.0") < text.index("K2 2 20.0") < text.index("K10 2 70.0")
    assert text.count("Two fields are too few") == 1


def test_sample_names_a_lone_specimen(masks, output_directory):
    write_report(masks / "K2", output_directory, settings=Settings(sample="Seam 4"))
    assert set(pd.read_csv(output_directory / "results.csv")["specimen"]) == {"Seam 4"}


def test_separate_reports_name_no_other_specimen(masks, output_directory, read_page):
    (masks / "K10/c.png").touch()
    write_report(masks, output_directory, separate=True)
    record = json.loads((output_directory / "K2/report.json").read_bytes())
    assert get_vitrinite(record) == pytest.approx({"K2": 20})
    assert "K10" not in json.dumps(record) + read_page("K2").text
    assert [row["Specimen"] for row in read_summary(output_directory / "K2")] == ["K2"]
    assert "1 of 3, namely c.png" in read_page("K10").sheets[0]


def test_separate_reports_stay_inside_the_output_directory(masks, output_directory):
    settings = Settings(specimens={"../a": "K1/*", "..?A": "K2/*", "..": "K10/*"})
    write_report(masks, output_directory, settings=settings, separate=True)
    assert len(list(output_directory.glob("*/report.html"))) == 3


def test_stale_separate_reports_are_removed(masks, output_directory):
    write_report(masks, output_directory, separate=True)
    shutil.copytree(output_directory / "K1", output_directory / "K1 sent")
    (output_directory / "K2/notes.txt").write_text("the analyst's")
    write_report(masks / "K10", output_directory / "K10")
    write_report(masks, output_directory)
    assert not (output_directory / "K1").exists()
    assert [path.name for path in (output_directory / "K2").iterdir()] == ["notes.txt"]
    reports = output_directory.glob("*/report.html")
    assert {path.parent.name for path in reports} == {"K1 sent", "K10"}


def test_edited_separate_report_is_never_removed(masks, output_directory):
    write_report(masks, output_directory, separate=True)
    (output_directory / "K2/results.xlsx").write_text("edited")
    with pytest.raises(FileExistsError, match=r"results\.xlsx was edited"):
        write_report(masks, output_directory)
    assert len(list(output_directory.glob("*/report.html"))) == 3
    write_report(masks, output_directory, overwrite=True)
    assert [path.name for path in output_directory.glob("*/*")] == ["results.xlsx"]


def test_specimen_without_usable_field_has_a_row(masks, output_directory, read_page):
    (masks / "K3").mkdir()
    (masks / "K3/a.png").write_text("damaged")
    record = write_report(masks, output_directory)
    assert [(row["specimen"], row["file"]) for row in record["missing"]] == [("K3", "K3/a.png")]
    assert "0 of 1" in read_page().sheets[0]
    summary = {row["Specimen"]: row for row in read_summary(output_directory)}
    assert list(summary) == ["K1", "K2", "K3", "K10"]
    assert summary["K3"]["Fields missing"] == 1 and summary["K3"]["vitrinite (vol %)"] is None


def test_missing_fields_with_one_reason_are_listed_together(masks, output_directory, read_page):
    for number in range(12):
        (masks / f"K1/empty{number}.png").touch()
    write_report(masks / "K1", output_directory)
    first, details, _ = read_page().sheets
    assert "Fields are missing from the results: 12 of 14" in first
    assert all(f"empty{number}.png" in details for number in range(12))
    assert details.count("is empty") == 1


def test_outputs_hold_no_directory_of_the_user(masks, tmp_path, output_directory):
    (masks / "K1/c.png").write_text("damaged")
    (images := tmp_path / "images/K1").mkdir(parents=True)
    Image.new("L", (9, 9)).save(images / "a.png")
    record = write_report(masks, output_directory, images=images.parent)
    assert any("a.png is 9 x 9" in problem for problem in record["problems"])
    sheets = openpyxl.load_workbook(output_directory / "results.xlsx")
    texts = [str(list(sheet.values)) for sheet in sheets]
    texts += [path.read_text("utf-8") for path in output_directory.glob("*.[chj]*")]
    assert not any(tmp_path.name in text for text in texts)


def test_copy_of_a_field_is_counted_once(masks, output_directory, read_page):
    shutil.copy(masks / "K1/a.png", masks / "K1/a - Copy.png")
    record = write_report(masks / "K1", output_directory)
    assert record["areas"][0]["fields"] == 2
    assert get_vitrinite(record) == pytest.approx({"All fields": 10})
    assert "a - Copy.png" in read_page().text


def test_overlap_of_two_fields_is_counted_once(tmp_path, output_directory, read_page):
    noise = gaussian_filter(np.random.default_rng(0).normal(size=(400, 700)), 2)
    section = (128 + 300 * noise).clip(0, 255).astype(np.uint8)
    mask = np.zeros(section.shape, np.uint8)
    mask[:, 250:450] = 1
    for name, columns in ("a", slice(0, 450)), ("b", slice(250, 700)):
        Image.fromarray(section[:, columns]).save(tmp_path / f"{name}.png")
        io.write_mask(tmp_path / f"{name}_mask.png", mask[:, columns], names=NAMES)
    record = write_report(tmp_path, output_directory)
    assert record["areas"][0]["measured"] == pytest.approx(section.size, rel=0.01)
    assert get_vitrinite(record)["All fields"] == pytest.approx(100 * 5 / 7, abs=1)
    assert "Fields overlap" in read_page().sheets[0] and read_page().text.count("overlap") == 1
    assert "coalscope stitch" in record["advice"][0]


@pytest.mark.parametrize(
    ("specimen", "changes", "message"),
    [
        ("K1", {"sample": "S5"}, "sample is 'S4', not 'S5'"),
        ("K1", {"client": "B"}, "client is 'A', not 'B'"),
        ("K1", {"revision": "2"}, "revision is '1'"),
        ("K2", {}, "other fields"),
    ],
)
def test_another_report_needs_overwrite(masks, output_directory, specimen, changes, message):
    values = {"sample": "S4", "client": "A", "revision": "1"}
    write_report(masks / "K1", output_directory, settings=Settings(**values))
    before = {path: path.read_bytes() for path in output_directory.iterdir()}
    settings = Settings(**values | changes)
    with pytest.raises(FileExistsError, match=message):
        write_report(masks / specimen, output_directory, settings=settings)
    assert {path: path.read_bytes() for path in output_directory.iterdir()} == before
    write_report(masks / specimen, output_directory, settings=settings, overwrite=True)
    assert (output_directory / "report.json").read_bytes() not in before.values()


def test_report_of_all_specimens_is_not_replaced_by_that_of_one(masks, output_directory):
    write_report(masks, output_directory)
    with pytest.raises(FileExistsError, match="specimen 'K2'"):
        write_report(masks / "K1", output_directory)


def test_released_report_of_other_fields_is_not_replaced(masks, output_directory):
    shutil.copytree(Path(__file__).parents[1] / "released/format_1/report", output_directory)
    with pytest.raises(FileExistsError, match="other fields"):
        write_report(masks / "K1", output_directory)


def test_report_among_the_masks_hides_no_specimen(masks, output_directory):
    write_report(masks / "K1", masks / "K1")
    write_report(masks, masks / "report", separate=True)
    assert list(get_vitrinite(write_report(masks, output_directory))) == ["K1", "K2", "K10"]


def test_same_sample_is_updated_and_other_files_stay(masks, output_directory):
    write_report(masks / "K1", output_directory)
    (output_directory / "report.pdf").write_text("printed from a browser")
    io.write_mask(masks / "K1/c.png", make_mask(40), names=NAMES, pixel_size=10)
    record = write_report(masks / "K1", output_directory, settings=Settings(sample="S4"))
    assert get_vitrinite(record) == pytest.approx({"S4": 20})
    assert (output_directory / "report.pdf").read_text() == "printed from a browser"


def test_workbook_has_one_row_for_each_specimen(masks, output_directory):
    settings = Settings(sample="0042", client="=1+1", receipt_date="2027-01-04")
    write_report(masks, output_directory, settings=settings)
    rows = read_summary(output_directory)
    percentages = {row["Specimen"]: row["vitrinite (vol %)"] for row in rows}
    assert percentages == pytest.approx(VITRINITE_PERCENTAGES)
    assert rows[0]["vitrinite, 95% low (vol %)"] < 10 < rows[0]["vitrinite, 95% high (vol %)"]
    assert rows[0]["Area measured (mm²)"] == pytest.approx(1.2)
    assert (rows[0]["Sample"], rows[0]["Client"]) == ("0042", "=1+1")
    assert rows[0]["Received"] == datetime(2027, 1, 4) and isinstance(rows[0]["Date"], datetime)
    assert "Two fields are too few" in rows[0]["Caveats"]
    composition = pd.read_excel(output_directory / "results.xlsx", "composition")
    assert composition["percent"].tolist() == pytest.approx([10, 90, 20, 80, 70, 30])


def test_workbook_text_stays_text(tmp_path):
    texts = ["=1+1", "{=A1}", "mailto:a", "007", "1e5", "<r>a & b</r>", " 镜质体"]
    table = pd.DataFrame({"=heading": texts, "value": [1.5, np.nan, np.inf, 2, 3, 4, 5]})
    (path := tmp_path / "a.xlsx").write_bytes(encode_xlsx({"table": table}))
    text_cells, number_cells = openpyxl.load_workbook(path)["table"].columns
    assert [cell.value for cell in text_cells] == ["=heading", *texts]
    assert {(cell.data_type, cell.hyperlink) for cell in text_cells} == {("s", None)}
    assert [cell.value for cell in number_cells[1:4]] == [1.5, None, None]


def test_pdf_of_ten_specimens_is_short(masks, output_directory, weasyprint):
    for number in range(3, 10):
        (masks / f"K{number}").mkdir()
        io.write_mask(masks / f"K{number}/a.png", make_mask(5 * number), names=NAMES)
    write_report(masks, output_directory, pdf=True)
    assert (output_directory / "report.pdf").read_bytes().startswith(b"%PDF")
    html = (output_directory / "report.html").read_text("utf-8")
    assert len(weasyprint.HTML(string=html).render().pages) <= 3
    write_report(masks, output_directory)
    assert not (output_directory / "report.pdf").exists()  # it would no longer match the page


def test_pdf_reads_no_file(tmp_path, weasyprint):
    Image.new("RGB", (9, 9)).save(image := tmp_path / "a.png")
    html = f'<img src="{image.as_uri()}">'
    assert b"/Image" in weasyprint.HTML(string=html).write_pdf()
    assert b"/Image" not in page.render_pdf(html)


def test_pdf_without_pango_fails_before_the_work(masks, output_directory, monkeypatch):
    def import_without_pango(*_):
        raise OSError("cannot load library")

    monkeypatch.setattr(page, "import_extra", import_without_pango)
    with pytest.raises(ImportError, match="Pango"):
        write_report(masks, output_directory, pdf=True)
    assert not output_directory.exists()
