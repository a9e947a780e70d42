"""What a report states of a model's labels, with and without checked points."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from coalscope import io
from coalscope._utils.hashing import hash_file
from coalscope.io.label_provenance import Provenance
from coalscope.labelling import CountSession
from coalscope.report import Settings, write_report

NAMES = {0: "pore", 1: "wall"}
SIZE = (60, 100)
TRUE_PORE_WIDTH = 50  # of the 100 columns. The model labels only 30 of them, on average


@pytest.fixture
def labels(tmp_path):
    """Two specimens of three fields, with porosities of 30% in the labels and 50% in truth."""
    rng = np.random.default_rng(0)
    for specimen in "K1", "K2":
        for name in "images", "labels":
            (tmp_path / name / specimen).mkdir(parents=True)
        for pore_width in 28, 30, 32:
            image = f"../../images/{specimen}/{pore_width}.png"
            directory = tmp_path / "labels" / specimen
            Image.fromarray(rng.integers(256, size=SIZE, dtype=np.uint8)).save(directory / image)
            provenance = Provenance("m", "1", image=image, image_id=hash_file(directory / image))
            mask = np.broadcast_to(np.arange(SIZE[1]) >= pore_width, SIZE)
            path = directory / f"{pore_width}_labels.ome.tif"
            io.write_mask(path, mask, names=NAMES, provenance=provenance.to_json())
    return tmp_path / "labels"


def check_points(labels, point_count, wall_name="wall"):
    with CountSession(labels, analyst="The analyst", random_state=0) as session:
        session.select_specimen(session.specimens[0])
        for _ in range(point_count):
            is_pore = session.current_point.column < TRUE_PORE_WIDTH
            session.record_answer("pore" if is_pore else wall_name)


def test_unverified_shares_have_no_interval_on_the_first_page(labels, output_directory, read_page):
    record = write_report(labels / "K1", output_directory)
    first, details, _ = read_page().sheets
    assert "Unverified" in first and "95%" not in first and "Verified on" not in first
    assert all(row["low"] is row["high"] is None for row in record["results"])
    pore = record["composition"][0]
    assert pore["low"] is None and pore["sampling_low"] < 30 < pore["sampling_high"]
    assert f"{pore['sampling_low']:.1f} to {pore['sampling_high']:.1f}" in details
    assert not any("95%" in name for name in pd.read_excel(output_directory / "results.xlsx"))
    assert "coalscope count" in record["advice"][0] and "coalscope count" not in read_page().text


def test_checked_points_correct_the_shares(labels, output_directory, read_page):
    check_points(labels / "K1", 60)
    settings = Settings(names={"wall": "carbon"}, exclude=["pore"])
    record = write_report(labels / "K1", output_directory, settings=settings)
    assert [row["class"] for row in record["composition"]] == ["carbon"]
    (porosity,) = record["indices"]
    assert porosity["model_value"] == pytest.approx(30)
    answers = pd.read_csv(labels / "K1/checked_points.csv").dropna(subset="label")
    strata = answers.assign(is_pore=answers["label"] == "pore").groupby("stratum")
    expected = 100 * strata["is_pore"].mean() @ strata["stratum_fraction"].first()
    assert porosity["value"] == pytest.approx(expected) and expected > 30
    assert porosity["low"] < expected < porosity["high"]
    confusion = {(row["checked"], row["predicted"]): row["percent"] for row in record["confusion"]}
    assert confusion["pore", "pore"] == pytest.approx(30)
    assert confusion["pore", "carbon"] == pytest.approx(porosity["value"] - 30)
    first, details, _ = read_page().sheets
    assert "Verified on 60 points" in first and "The analyst" in first
    assert record["verification"][0]["more_points"] > 0 and "0 more points" in first
    assert "Confusion table" in details and "30.0" in details


def test_field_added_after_the_points_is_named(labels, output_directory, read_page):
    added = (labels / "K1/32_labels.ome.tif").rename(labels / "32_labels.ome.tif")
    check_points(labels / "K1", 20)
    added.rename(labels / "K1" / added.name)
    record = write_report(labels / "K1", output_directory)
    assert "count only in the intervals: field 32" in read_page().sheets[0]
    assert "run coalscope count again" in record["advice"][0]


def test_each_specimen_has_its_own_status(labels, output_directory, read_page):
    check_points(labels, 40, wall_name="ash")
    record = write_report(labels, output_directory, separate=True)
    statuses = {row["specimen"]: row["status"] for row in record["verification"]}
    assert statuses == {"K1": "verified", "K2": "unverified"}
    first = read_page().sheets[0]
    assert "Verified on 40 points (K1)" in first and "Unverified (K2)" in first
    assert "ash" in first and "ash" not in read_page("K2").sheets[0]
    assert all(row["sampling_only"] for row in record["comparison"] if row["low"] is not None)
