import base64
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from coalscope import io
from coalscope.conditions import Assessment, Light
from coalscope.io.label_provenance import Provenance
from coalscope.report import Settings, write_report
from coalscope.report.settings import HEADER_FIELDS

NAMES = {0: "resin", 1: "Inertinite", 2: "pyrite", 3: "Liptinite", 4: "Vitrinite"}
STRIPES = np.repeat(np.arange(5, dtype=np.uint8), [20, 16, 8, 8, 48])[None].repeat(100, axis=0)
TOML = """
laboratory = "The <lab>\\nIts road"
Analyst = "An analyst"
sample = 1042
exclude = "resin"
order = ["pyrite", "mosaic"]

[colors]
vitrinite = "teal"
mosaic = "#123456"
"""


@pytest.fixture
def masks(tmp_path):
    """Two fields of 1 mm², a fifth of them resin."""
    (directory := tmp_path / "masks").mkdir()
    reordered = np.hstack([STRIPES[:, 51::-1], STRIPES[:, 52:]])
    for name, mask in ("a", STRIPES), ("b", reordered):
        io.write_mask(directory / f"{name}.png", mask, names=NAMES, pixel_size=10)
    return directory


def get_class_names(record):
    return [row["class"] for row in record["composition"]]


def test_first_page_has_header_results_and_signatures(masks, output_directory, read_page):
    texts = ("laboratory", "remarks", *HEADER_FIELDS)
    values = {name: f"<{name}> \\ }}</style>" for name in texts}
    settings = Settings(exclude=["resin"], custom_fields={"<Order>": "<17>"}, **values)
    record = write_report(masks, output_directory, settings=settings)
    first, details, _ = read_page().sheets
    assert all(f"<{name}> \\ }}</style>" in first for name in texts)
    assert "<Order> <17>" in first and "No compliance with a standard is claimed" in first
    assert "Measured: 1.6 mm² in 2 fields. Left out of the composition: 20.0%" in first
    assert first.index("60.0") < first.index("Two fields are too few") < first.index("Signature")
    assert "The images cover 2 mm²" in details
    assert get_class_names(record) == ["Vitrinite", "Liptinite", "Inertinite", "pyrite"]
    free = [row["mineral_free"] for row in record["composition"]]
    assert free == pytest.approx([200 / 3, 100 / 9, 200 / 9, None])


def test_settings_file_sets_order_and_colors(masks, tmp_path, output_directory, read_page):
    (file := tmp_path / "lab.toml").write_text(TOML, "utf-8-sig", newline="\r\n")
    settings = Settings.read(file, analyst="Another", colours={"pyrite": "gold"}, appendix=False)
    assert get_class_names(write_report(masks, output_directory, settings=settings))[0] == "pyrite"
    first, _ = read_page().sheets
    assert all(text in first for text in ("The <lab>", "Its road", "Another", "1042"))
    html = (output_directory / "report.html").read_text("utf-8")
    assert '#008080"></i>Vitrinite' in html and '#ffd700"></i>pyrite' in html


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('analist = "A"', "Is it analyst"),
        ("analyst = A", "line 1"),
        ('pixel_size = "0,5"', "must be a number"),
        ('[weights]\nmosaic = "1,5"', "mosaic cannot be"),
        ("plane = 1.5", "whole number"),
        ("spot = true", "must be a number"),
        ('client = "A"\nClient = "B"', "set twice"),
        ('appendix = "no"', "true or false"),
        ('[colours]\nvitrinite = "red"\nclient = "C"', "Move it above"),
    ],
)
def test_settings_file_error_names_the_key(tmp_path, text, message):
    (file := tmp_path / "lab.toml").write_text(text)
    with pytest.raises(ValueError, match=rf"lab\.toml.*{message}"):
        Settings.read(file)


def test_leave_out_excludes_a_box(masks, output_directory):
    record = write_report(masks, output_directory, settings=Settings(leave_out=["-48,-50,48,50"]))
    assert record["composition"][0]["percent"] == pytest.approx(100 * 24 / 56)
    assert record["areas"][0]["unlabelled_percent"] == pytest.approx(24)
    with pytest.raises(ValueError, match="outside the field"):
        write_report(masks, output_directory, settings=Settings(leave_out=[(100, 0, 5, 5)]))


def test_model_record_uses_the_new_class_names(masks, output_directory, read_page):
    scores = {"Vitrinite": 0.95, "Liptinite": 0.31, "pyrite": None}
    training = {"images": 4, "labelled_pixels": 12000, "held_out_iou": scores}
    provenance = Provenance("coal.model", "1", training=training, retouched=True, scale_bar=2.5)
    io.write_mask(masks / "c.png", STRIPES, names=NAMES, provenance=provenance.to_json())
    write_report(masks, output_directory, settings=Settings(names={"Liptinite": "exinite"}))
    first, details, _ = read_page().sheets
    for caveat in "untested on pyrite", "low: exinite 31%":
        assert caveat in first
    for fact in "trained on 4 images", "Vitrinite 95%", "No test on other":
        assert fact in details
    assert "Liptinite" not in read_page().text
    assert "2.5 µm, from a scale bar" in details and "retouched" in details
    assert "2 fields came already labelled" in details


def test_corrections_and_novelty_are_stated(masks, output_directory, read_page):
    assessment = Assessment(Light(gains=(0.8,)), "doubtful", "its texture is unusual")
    provenance = Provenance("coal.model", "1", assessment=assessment.as_json())
    io.write_mask(masks / "c.png", STRIPES, names=NAMES, provenance=provenance.to_json())
    write_report(masks, output_directory)
    first, details, _ = read_page().sheets
    assert "partly unlike the model's training images: field c.png" in first
    assert "exposure x0.80" in details and "its texture is unusual" in details


def test_specimens_are_compared_with_each_other_and_a_lab_count(
    masks, tmp_path, output_directory, read_page
):
    io.write_mask(masks / "b.png", np.where(STRIPES == 1, 4, STRIPES), names=NAMES, overwrite=True)
    (count := tmp_path / "count.csv").write_text(
        "sample,maceral,points\nB,vitrinite,350\nB,liptinite,100\nB,inertinite,0\nB,pyrite,50"
    )
    settings = Settings(exclude=["resin"], specimens={"A": "a", "B": "b"})
    record = write_report(masks, output_directory, settings=settings, lab_count=count)
    differences = {row["quantity"]: row["difference"] for row in record["comparison"]}
    assert differences == pytest.approx(
        {"Vitrinite": 20, "Liptinite": 0, "Inertinite": -20, "pyrite": 0}
    )
    assert [row["specimen"] for row in record["lab_count"]] == ["B"] * 4
    assert [row["difference"] for row in record["lab_count"]] == pytest.approx([10, -10, 0, 0])
    assert "+20.0" in read_page().text
    assert "disagrees" not in read_page().sheets[0]
    with pytest.raises(ValueError, match="point count is of B"):
        write_report(
            masks,
            output_directory,
            settings=Settings(specimens={"X": "a", "Y": "b"}),
            lab_count=count,
        )


def test_disagreeing_lab_count_is_on_the_first_page(tmp_path, output_directory, read_page):
    mask = np.random.default_rng(0).permutation(STRIPES.ravel()).reshape(STRIPES.shape)
    io.write_mask(path := tmp_path / "a.png", mask, names=NAMES)
    rows = "S4,vitrinite,200\nS4,liptinite,50\nS4,inertinite,200\nS4,pyrite,50"
    (count := tmp_path / "count.csv").write_text(f"sample,maceral,points\n{rows}")
    write_report(path, output_directory, settings=Settings(sample="S4"), lab_count=count)
    assert "disagrees: Vitrinite 40.0% against 60.0% here" in read_page().sheets[0]
    with pytest.raises(ValueError, match="count is of S4, but the report is of S5"):
        write_report(path, tmp_path / "other", settings=Settings(sample="S5"), lab_count=count)


def test_resin_is_excluded_unless_given_another_role(masks, output_directory):
    record = write_report(masks, output_directory)
    assert record["composition"][0]["percent"] == pytest.approx(60)
    assert record["roles"]["resin"] == "excluded"
    roles = {"Resin": "other", "absent": "mineral"}
    record = write_report(masks, output_directory, settings=Settings(roles=roles))
    assert record["composition"][0]["percent"] == pytest.approx(48)


def test_class_renamed_to_resin_is_excluded(tmp_path, output_directory):
    io.write_mask(tmp_path / "a.png", STRIPES)
    settings = Settings(names={"0": "resin", "4": "vitrinite"})
    record = write_report(tmp_path / "a.png", output_directory, settings=settings)
    assert record["composition"][0]["class"] == "vitrinite"
    assert record["composition"][0]["percent"] == pytest.approx(60)


def test_exclusions_of_file_and_options_add_up(masks, tmp_path, output_directory):
    (file := tmp_path / "lab.toml").write_text('exclude = "pyrite"\nleave_out = [0, 0, 1, 1]')
    settings = Settings.read(file, exclude=("Liptinite",), leave_out=("1,1,1,1",))
    record = write_report(masks, output_directory, settings=settings)
    assert get_class_names(record) == ["Vitrinite", "Inertinite"]
    assert record["areas"][0]["unlabelled_percent"] == pytest.approx(0.02)


def test_settings_file_pixel_size_applies_only_where_files_state_none(
    masks, tmp_path, output_directory, read_page
):
    io.write_mask(masks / "c.png", STRIPES, names=NAMES)
    (file := tmp_path / "lab.toml").write_text("pixel_size = 0.5")
    record = write_report(masks, output_directory, settings=Settings.read(file))
    sizes = {row["file"]: row["pixel_size_um"] for row in record["fields"]}
    assert sizes == {"a.png": 10, "b.png": 10, "c.png": 0.5}
    assert "a.png, b.png: the pixel size used is 10 µm" in read_page().text
    record = write_report(masks, output_directory, settings=Settings.read(file, pixel_size=2))
    assert {row["pixel_size_um"] for row in record["fields"]} == {2}


def test_settings_file_keeps_numbers_and_dates_as_typed(tmp_path):
    text = "sample = 24.10\nreceipt_date = 2027-01-04\npoints = 300\n[custom_fields]\nOven = 1.50"
    (file := tmp_path / "lab.toml").write_text(text)
    expected = [("Sample", "24.10"), ("Received", "2027-01-04"), ("Oven", "1.50")]
    assert Settings.read(file).header_fields == expected


def test_numbered_class_has_its_new_name_throughout(tmp_path, output_directory, read_page):
    provenance = Provenance("ore.model", "1", training={"held_out_iou": {"0": 0.95, "1": 0.4}})
    io.write_mask(tmp_path / "a.png", STRIPES, provenance=provenance.to_json())
    settings = Settings(names={"0": "gangue", "1": "pyrite"})
    write_report(tmp_path / "a.png", output_directory, settings=settings)
    first, details = read_page().sheets
    assert "is low: pyrite 40%" in first and "gangue 95%, pyrite 40%" in details


def test_unfinished_training_is_on_the_first_page(tmp_path, output_directory, read_page):
    provenance = Provenance("coal.model", "1", training={"images": 2, "finished": False})
    io.write_mask(tmp_path / "a.png", STRIPES, names=NAMES, provenance=provenance.to_json())
    write_report(tmp_path / "a.png", output_directory)
    assert "training was stopped before it had finished" in read_page().sheets[0]


def test_excluded_pores_are_colored_in_the_overlay(tmp_path, output_directory, read_page):
    mask = np.pad(np.zeros((40, 40), int), 30, constant_values=1)
    io.write_mask(tmp_path / "a.png", mask, names={0: "pore", 1: "wall"})
    settings = Settings(exclude=["pore"], colours={"pore": "red"})
    write_report(tmp_path / "a.png", output_directory, settings=settings)
    page = read_page()
    overlay = Image.open(BytesIO(base64.b64decode(page.links[0].partition(",")[2])))
    assert overlay.getpixel((50, 50)) == pytest.approx((255, 0, 0), abs=3)
    assert "pore (excluded)" in page.text
    assert "too few pores for an interval" in page.sheets[0] and " or more" not in page.text
    assert "Median pore diameter by area" in page.sheets[0]
