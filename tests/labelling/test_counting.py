"""The session behind coalscope count, and its file of checked points. Nothing here trains."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from coalscope import io, measure
from coalscope._utils.errors import CoalscopeError
from coalscope.io.checked_points import read_checked_points
from coalscope.labelling import CountSession, counting

POINTS_PATH = Path("labels/checked_points.csv")


def read_rows(path=POINTS_PATH):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(rows, delimiter=","):
    with POINTS_PATH.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


def estimate_composition(directory="labels"):
    paths = sorted(Path(directory).glob("*.tif"))
    points = read_checked_points(paths)
    return measure.composition(io.read_masks(paths), checked_points=points.table), points


def count_answers(directory="labels"):
    return measure.count_answers(estimate_composition(directory)[1].table)


def test_answers_correct_a_biased_model(specimen):
    with CountSession("labels", analyst="true masks", random_state=0) as session:
        specimen.record_answers(session, 150)
        precision = session.get_precision(target=1)
    table, points = estimate_composition()
    row = table.loc["vitrinite"]
    assert row["points_low"] < specimen.get_true_percent() < row["points_high"]
    assert row["points_high"] < row["model_percent"]
    assert (points.analysts, points.notes, precision.point_count) == (["true masks"], [], 150)
    assert points.first_time <= points.last_time
    assert precision.more_points > 0
    assert precision.points_half_width == pytest.approx(
        ((table["points_high"] - table["points_low"]) / 2).max(), rel=0.15
    )


def test_session_resumes_and_undoes_across_runs(specimen):
    with CountSession("labels") as session:
        specimen.record_answers(session, 2)
        third = session.current_point
        session.record_answer(None)
        assert [row["label"] for row in read_rows()[2:4]] == ["cannot tell", ""]
        fourth = session.current_point
        with pytest.raises(FileExistsError, match="another window"):
            CountSession("labels")
    with CountSession("labels") as session:
        assert (session.current_point, session.answer_count) == (fourth, 3)
        for _ in range(5):
            session.undo_answer()
            assert session.answer_count != 2 or session.current_point == third
    assert read_checked_points(sorted(Path("labels").glob("*.tif"))).table is None


def test_context_is_centered_on_the_point(specimen, monkeypatch):
    monkeypatch.setattr(counting, "CONTEXT_RADIUS", 10)
    with CountSession("labels") as session:
        for _ in range(30):
            point = session.current_point
            context = session.fetch_context().result()
            image = io.read_image(point.image_path)
            assert np.array_equal(context.pixels, image[context.box.to_slices()])
            assert context.box[:2] == (max(0, point.row - 10), max(0, point.column - 10))
            session.record_answer("Vitrinite")
        assert session.class_names == ["resin", "vitrinite", "inertinite"]


def test_exhausted_sample_is_extended(specimen, monkeypatch):
    monkeypatch.setattr(counting, "_DRAW_SIZE", 20)
    with CountSession("labels") as session:
        specimen.record_answers(session, 45)
    rows = read_rows()
    assert [int(row["point"]) for row in rows] == list(range(1, 61))
    assert len({row["sample_id"] for row in rows}) == 1


def test_answers_survive_new_labels_and_renamed_files(specimen):
    with CountSession("labels", random_state=0) as session:
        specimen.record_answers(session, 50)
    before, _ = estimate_composition()
    for name in "abc":
        Path(f"labels/{name}_labels.ome.tif").unlink()
        Path(f"images/{name}.png").rename(f"images/{name.replace('a', 'z')}.png")
    for seed, name in enumerate("zbc"):
        specimen.write_field(name, seed, error=-8)
    after, points = estimate_composition()
    assert after["percent"].tolist() == pytest.approx(before["percent"].tolist(), nan_ok=True)
    assert after.loc["vitrinite", "model_percent"] < before.loc["vitrinite", "model_percent"] - 10
    assert "reused with their original sampling probabilities" in points.notes[0]
    with CountSession("labels") as session:
        assert session.answer_count == 50


def test_unanswered_sample_follows_new_labels(specimen):
    CountSession("labels").close()
    first_id = read_rows()[0]["sample_id"]
    specimen.write_field("a", 0, error=0)
    CountSession("labels").close()
    assert first_id not in {row["sample_id"] for row in read_rows()}


def test_added_field_is_sampled_next(specimen):
    with CountSession("labels", random_state=0) as session:
        specimen.record_answers(session, 90)
    specimen.write_field("d", 3)
    assert estimate_composition()[0]["unidentified"].max() > 20
    with CountSession("labels", random_state=0) as session:
        assert {point.image_path.name for point in specimen.record_answers(session, 30)} == {
            "d.png"
        }
        assert len({point.image_path for point in specimen.record_answers(session, 30)}) == 4
    table, _ = estimate_composition()
    row = table.loc["vitrinite"]
    assert (count_answers(), row["unidentified"]) == (150, pytest.approx(0, abs=1e-6))
    assert row["points_low"] < specimen.get_true_percent() < row["points_high"]


def test_answers_on_a_changed_image_are_kept_but_not_used(specimen):
    with CountSession("labels", random_state=0) as session:
        points = specimen.record_answers(session, 60)
    unused_count = sum(point.image_path.name == "a.png" for point in points)
    shutil.copy("images/a.png", "original.png")
    specimen.write_field("a", 7)
    _, checked = estimate_composition()
    assert count_answers() == 60 - unused_count
    assert checked.notes[0].startswith(f"{unused_count} checked points are not used")
    assert "a_labels.ome.tif" in checked.notes[0]
    with CountSession("labels") as session:
        assert session.current_point.image_path.name == "a.png"
    assert sum(bool(row["label"]) for row in read_rows()) == 60


def test_removed_field_starts_a_new_sample(specimen):
    with CountSession("labels") as session:
        specimen.record_answers(session, 30)
    Path("labels/a_labels.ome.tif").unlink()
    CountSession("labels").close()
    answered, pending = read_rows()[:30], read_rows()[30:]
    assert all(row["label"] for row in answered)
    assert {row["file"] for row in pending} == {"b_labels.ome.tif", "c_labels.ome.tif"}
    assert pending[0]["sample_id"] != answered[0]["sample_id"]


def test_each_specimen_has_its_own_points(specimen):
    shutil.rmtree("labels")
    for seed, name in enumerate(["K10/a", "K10/b", "K2/a"]):
        specimen.write_field(name, seed)
    with CountSession("labels") as session:
        assert session.specimens == ["K2", "K10"]
        specimen.record_answers(session, 20)
        session.select_specimen("K10")
        points = specimen.record_answers(session, 30)
    assert {point.image_path.parent.name for point in points} == {"K10"}
    assert count_answers("labels/K2") == 20
    assert count_answers("labels/K10") == 30


@pytest.mark.parametrize("text", ["=1+1", "1-2", "007", "TRUE", "Mar 1", "'a", '煤, fine; "x"'])
def test_typed_text_stays_text(specimen, text):
    with CountSession("labels", analyst=text) as session:
        session.record_answer(text)
        assert session.class_names[-1] == text
    cell = read_rows()[0]["label"]
    assert cell == (text if text.startswith("煤") else "'" + text)
    points = read_checked_points(sorted(Path("labels").glob("*.tif")))
    assert (points.table["label"][0], points.analysts) == (text, [text])


def test_file_saved_by_a_spreadsheet_gives_the_same_result(specimen):
    with CountSession("labels", random_state=0) as session:
        specimen.record_answers(session, 60)
        expected, _ = estimate_composition()
        rows = sorted(read_rows(), key=lambda row: row["file"])
        for row in rows:
            for name in "probability", "stratum_fraction":
                row[name] = f"{float(row[name]):.5E}".replace(".", ",")
            row.update(time="08.01.2027 12:30", Remark="kept")
        write_rows(rows, delimiter=";")
        table, _ = estimate_composition()
        assert table["percent"].tolist() == pytest.approx(
            expected["percent"].tolist(), rel=1e-4, nan_ok=True
        )
        specimen.record_answers(session, 1)
    assert count_answers() == 61
    assert POINTS_PATH.read_text("utf-8-sig").count(";kept") == len(rows)


@pytest.mark.parametrize(("column", "value"), [("probability", "0.00"), ("row", "12.000")])
def test_damaged_cell_is_named(specimen, column, value):
    CountSession("labels").close()
    rows = read_rows()
    rows[3][column] = value
    write_rows(rows)
    with pytest.raises(CoalscopeError, match=f"line 5: {column} is '{value}'"):
        CountSession("labels")


def test_failed_save_keeps_the_current_point(specimen, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError(13, "Permission denied", str(POINTS_PATH))

    with CountSession("labels") as session:
        point = session.current_point
        with monkeypatch.context() as patch, pytest.raises(PermissionError):
            patch.setattr(Path, "replace", raise_permission_error)
            session.record_answer("resin")
        assert session.current_point == point
        session.record_answer("vitrinite")
    assert [row["label"] for row in read_rows()[:2]] == ["vitrinite", ""]


def test_masks_of_another_program_can_be_checked(specimen):
    Path("masks").mkdir()
    for name in "abc":
        mask = np.asarray(io.read_mask(f"labels/{name}_labels.ome.tif"))
        Image.fromarray(mask).save(f"masks/{name}.png")
    with pytest.raises(CoalscopeError, match="--images"):
        CountSession("masks")
    with CountSession("masks", "images") as session:
        assert session.class_names == ["0", "1", "2"]
        session.record_answer("1")
        assert session.get_precision().point_count == 1


def test_damaged_label_file_is_named_and_skipped(specimen):
    Path("labels/z_labels.ome.tif").write_text("not an image")
    with CountSession("labels") as session:
        assert "z_labels.ome.tif is not a" in " ".join(session.notes)
        assert session.current_point.label_path.name[0] in "abc"
