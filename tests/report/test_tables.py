import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image

from coalscope import io
from coalscope.report import Settings, write_report
from coalscope.report.uncertain_regions import find_uncertain_regions

NAMES = {0: "pore", 1: "镜质体", 2: "=1+1<b>"}


def make_mask(pore_side=20):
    """A quarter is class 2, and a square pore lies in class 1."""
    mask = np.ones((80, 100), np.uint8)
    mask[:, 75:] = 2
    mask[10 : 10 + pore_side, 10 : 10 + pore_side] = 0
    return mask


@pytest.fixture
def masks(tmp_path):
    directory = tmp_path / "masks"
    directory.mkdir()
    io.write_mask(directory / "a_1.png", make_mask(20), names=NAMES, pixel_size=0.5)
    io.write_mask(directory / "b_1.tif", make_mask(40), names=NAMES, pixel_size=0.5)
    return directory


def get_percentages(record, **conditions):
    rows = [row for row in record["composition"] if conditions.items() <= row.items()]
    return {row["class"]: row["percent"] for row in rows}


def test_outputs_agree_and_preserve_text(masks, output_directory, read_page):
    shutil.move(masks / "a_1.png", masks / "@a&amp;.png")
    record = write_report(masks, output_directory, settings=Settings(title="<i>Seam</i>"))
    assert get_percentages(record) == pytest.approx({"pore": 12.5, "镜质体": 62.5, "=1+1<b>": 25})
    saved = json.loads((output_directory / "report.json").read_bytes(), parse_constant=pytest.fail)
    assert saved["composition"] == record["composition"]
    assert (output_directory / "composition.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    table = pd.read_csv(output_directory / "fields.csv")
    assert set(table["class"]) == {"pore", "镜质体", "'=1+1<b>"}
    assert set(table["file"]) == {"'@a&amp;.png", "b_1.tif"}
    page = read_page()
    assert all(text in page.text for text in ("<i>Seam</i>", "=1+1<b>", "@a&amp;.png", "62.5"))
    assert [link[:11] for link in page.links] == ["data:image/"] * 2


def test_tables_give_groups_porosity_and_index_by_specimen(masks, output_directory):
    settings = Settings(
        names={"2": "mosaic"},
        exclude=["pore"],
        groups={"carbon": ["mosaic", 1]},
        weights={"镜质体": 0, "mosaic": 4},
        specimens={"A": ["A_*"], "B": ["b_1"]},
    )
    record = write_report(masks, output_directory, settings=settings)
    expected = {"镜质体": 68.75, "mosaic": 31.25, "carbon": 100}
    assert get_percentages(record, specimen="B") == pytest.approx(expected)
    assert [row["value"] for row in record["indices"]] == pytest.approx([5, 80 / 76, 20, 1.25])
    assert pd.read_csv(output_directory / "pores.csv")["area_um2"].tolist() == pytest.approx(
        [100, 400], 1e-3
    )


def test_lengths_are_in_pixels_without_pixel_size(tmp_path, output_directory, read_page):
    Image.fromarray(make_mask()).save(mask := tmp_path / "plain.png", dpi=(96, 96))
    write_report(mask, output_directory, settings=Settings(pore=["0"]))
    assert pd.read_csv(output_directory / "pores.csv")["feret_min_px"].tolist() == [20]
    assert "µm" not in read_page().text
    write_report(mask, output_directory, settings=Settings(pore=["0"], pixel_size=2))
    assert pd.read_csv(output_directory / "pores.csv")["feret_min_um"].tolist() == [40]
    write_report(mask, output_directory)
    assert not (output_directory / "pores.csv").exists()


def test_color_masks_share_one_legend(tmp_path, output_directory):
    palette = np.uint8([[0, 0, 255], [0, 255, 0], [255, 0, 0]])
    Image.fromarray(palette[make_mask()]).save(tmp_path / "a.png")
    Image.fromarray(palette[make_mask(0)]).save(tmp_path / "b.png")
    (tmp_path / "c.png").write_bytes((tmp_path / "a.png").read_bytes()[:-60])
    record = write_report(tmp_path, output_directory, settings=Settings(names={"#ff0000": "red"}))
    assert get_percentages(record) == pytest.approx({"#0000ff": 2.5, "#00ff00": 72.5, "red": 25})
    assert ["c.png" in problem for problem in record["problems"]] == [True]


def test_unusable_files_are_named_and_skipped(masks, tmp_path, output_directory, read_page):
    (masks / "empty.png").touch()
    Image.new("L", (100, 80)).save(tmp_path / "a_1.jpg")
    Image.new("L", (9, 9)).save(tmp_path / "b_1.jpg")
    record = write_report(masks, output_directory, images=tmp_path)
    assert get_percentages(record)["pore"] == 12.5
    page = read_page()
    assert "empty.png is empty" in page.text
    assert "b_1.jpg is 9 x 9 pixels" in page.text
    assert len(page.links) == 3


def test_masks_are_found_beside_their_images(tmp_path, output_directory):
    Image.fromarray(make_mask()).save(tmp_path / "a_mask.png")
    Image.new("L", (100, 80)).save(tmp_path / "a.png")
    for images in (None, tmp_path):
        assert get_percentages(write_report(tmp_path, output_directory, images=images))["2"] == 25


@pytest.mark.parametrize("name", ["report.json", "composition.csv"])
def test_edited_file_is_not_replaced(masks, output_directory, name):
    write_report(masks, output_directory)
    (output_directory / name).write_text("{}")
    before = {path: path.read_bytes() for path in output_directory.iterdir()}
    with pytest.raises(FileExistsError, match="not from coalscope"):
        write_report(masks, output_directory, settings=Settings(title="Another"))
    assert {path: path.read_bytes() for path in output_directory.iterdir()} == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (Settings(exclude=["resin"]), "No class or group is called 'resin'"),
        (Settings(exclude=[0, 1, 2]), "every pixel"),
        (Settings(specimens={"A": ["a_*"]}), "b_1.tif matches the patterns of no specimen"),
        (Settings(specimens={"A": ["*"], "B": ["b*"]}), "A and B"),
        (Settings(pixel_size=0), "positive"),
    ],
)
def test_invalid_settings_write_nothing(masks, output_directory, settings, message):
    with pytest.raises(ValueError, match=message):
        write_report(masks, output_directory, settings=settings)
    assert not output_directory.exists()


def test_uncertain_regions_are_sorted_and_disjoint():
    coarse = np.zeros((100, 80))
    coarse[84:, 64:] = 0.5
    coarse[10:26, 20:36] = 0.9
    first, second = find_uncertain_regions(coarse, 16, (1600, 1280))
    assert first == (pytest.approx(0.9), (160, 320, 416, 576))
    assert second == (pytest.approx(0.5), (1344, 1024, 1600, 1280))


@pytest.mark.parametrize("rename_count", [0, 1, 4])
def test_report_interrupted_between_renames_is_replaced(
    masks, output_directory, monkeypatch, rename_count
):
    write_report(masks, output_directory)
    rename = Path.replace
    done = []

    def rename_until_interrupt(path, target):
        if len(done) == rename_count:
            raise KeyboardInterrupt
        done.append(rename(path, target))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", rename_until_interrupt)
        write_report(masks, output_directory, settings=Settings(pixel_size=2, names={1: "wall"}))
    record = write_report(masks, output_directory, settings=Settings(names={0: "void"}))
    assert {path.name for path in output_directory.iterdir()} == {*record["files"], "report.json"}


def test_names_with_commas_and_brackets_match(masks, output_directory):
    shutil.move(masks / "a_1.png", masks / "coke [1], top.png")
    shutil.move(masks / "b_1.tif", masks / "coke 1.tif")
    settings = Settings(
        names={2: "mosaic, fine"},
        exclude=["mosaic, fine, pore"],
        specimens={"A": "coke [1]*", "B": "none, coke [0-9]"},
    )
    record = write_report(masks, output_directory, settings=settings)
    assert [(row["specimen"], row["file"], row["class"]) for row in record["fields"]] == [
        ("A", "coke [1], top.png", "镜质体"),
        ("B", "coke 1.tif", "镜质体"),
    ]


def test_image_pixel_size_overrides_mask_pixel_size(tmp_path, output_directory, read_page):
    io.write_mask(mask := tmp_path / "a_mask.png", make_mask(), names=NAMES, pixel_size=1)
    tifffile.imwrite(tmp_path / "a.tif", make_mask(), resolution=(4e4, 4e4), resolutionunit=3)
    (note,) = write_report(mask, output_directory, images=tmp_path)["notes"]
    assert "a_mask.png: the pixel size used is 0.25 µm" in note and "not 1 µm" in note
    assert note in read_page().text
    assert pd.read_csv(output_directory / "pores.csv")["area_um2"].tolist() == pytest.approx([25])


def test_coarse_pixel_size_is_kept(tmp_path, output_directory):
    io.write_mask(tmp_path / "a.png", make_mask(), names=NAMES, pixel_size=25)
    assert write_report(tmp_path / "a.png", output_directory)["fields"][0]["pixel_size_um"] == 25


def test_unscanned_corner_is_in_no_denominator(tmp_path, output_directory):
    pytest.importorskip("czifile")
    shutil.copy(Path(__file__).parents[1] / "io/czi/unscanned_corner.czi", tmp_path / "a.czi")
    mask = np.asarray(io.read_image(tmp_path / "a.czi")) > 100
    io.write_mask(tmp_path / "a_mask.png", mask, names={0: "pore", 1: "wall"})
    record = write_report(tmp_path, output_directory, images=tmp_path)
    assert record["indices"][0]["value"] == pytest.approx(46)
    assert get_percentages(record) == pytest.approx({"pore": 46, "wall": 54})


def test_instance_labels_are_named_and_left_out(masks, output_directory):
    Image.fromarray(np.arange(8000, dtype=np.uint16).reshape(80, 100) // 8).save(masks / "c.png")
    record = write_report(masks, output_directory)
    assert ["c.png" in problem for problem in record["problems"]] == [True]
    assert get_percentages(record)["pore"] == 12.5
