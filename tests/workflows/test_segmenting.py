"""From a directory of images, through its labels, to the fields that a report measures."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from quick_models import make_blobs

from coalscope import io, load, workflows
from coalscope._utils import hashing
from coalscope.io.label_listing import list_label_fields
from coalscope.io.label_provenance import Provenance
from coalscope.io.run_record import RUN_RECORD_NAME
from coalscope.mosaic import segment_files, stitch_tiles, workers
from coalscope.report import write_report

TESTS = Path(__file__).parents[1]


def write_images(*names, first_seed=0):
    """Write a different field to each of `names`."""
    for seed, name in enumerate(names, first_seed):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(make_blobs(seed=seed)[0]).save(name)


def run_segment(images="in", output="out", model="segmenter.model", **options):
    return workflows.segment(model, images, output, **options)


def get_specimens(labels="out"):
    """Return the image names of each specimen that a report of `labels` would measure."""
    groups = list_label_fields(labels).group_by_specimen()
    return {name: [field.image.name for field in fields] for name, fields in groups.items()}


def get_missing(labels="out"):
    return {field.name: field.status for field in list_label_fields(labels).missing}


def test_unscanned_czi_corner_is_not_measured():
    pytest.importorskip("czifile")
    tile = np.asarray(io.read_image("images/a.png"))
    run_segment(shutil.copy(TESTS / "io/czi/three_fields.czi", "scan.czi"), "scan")
    write_report("scan", "out")
    expected = 100 * (load("segmenter.model").predict([tile]) == 0).mean()
    assert pd.read_csv("out/indices.csv")["value"][0] == pytest.approx(expected, abs=2)
    assert pd.read_csv("out/areas.csv")["unlabelled_percent"][0] == 25


def test_segment_skips_labels_from_segment_files():
    segment_files(load("segmenter.model"), "images", "out")
    result = run_segment("images")
    assert (len(result.kept), result.done, result.failed) == (1, [], [])


def test_subdirectories_are_specimens_in_natural_order():
    write_images("in/K10/a.png", "in/K2/10.png", "in/K2/9.png", "in/plant/K2/a.png", "in/a.png")
    write_images("in/masks/a.png")
    result = run_segment(output="in/out")
    assert result.notes == ["The directory masks is no specimen, and is skipped."]
    assert list(get_specimens("in/out").items()) == [
        ("in", ["a.png"]),
        ("K2", ["9.png", "10.png"]),
        ("K10", ["a.png"]),
        ("plant/K2", ["a.png"]),
    ]
    assert get_specimens("in/out/K2") == {"K2": ["9.png", "10.png"]}
    second_result = run_segment(output="in/out")  # neither labels nor uncertainty maps are inputs
    assert (len(second_result.kept), second_result.done, second_result.failed) == (5, [], [])


def test_image_added_after_segment_is_pending():
    write_images("in/K1/a.png", "in/K2/a.png")
    run_segment()
    run_segment("in/K1/a.png", "single")
    write_images("in/K1/b.png", first_seed=2)
    shutil.copy("in/K2/a.png", "in/K2/a - Copy.png")
    assert get_missing() == {"K1/b.png": "pending"}
    assert get_missing("single") == get_missing("out/K1/a_labels.ome.tif") == {}
    record = write_report("out", "report_directory")
    assert [(row["specimen"], row["file"]) for row in record["missing"]] == [("K1", "K1/b.png")]
    run_segment()
    assert get_missing() == {}


def test_patterns_override_subdirectories_and_reach_report():
    write_images("in/K1/a.png", "in/K2/a.png", "in/K3/a.png")
    run_segment(specimens={"blend": "K1/*,K2/*"})
    assert get_specimens() == {"blend": ["a.png", "a.png"], "K3": ["a.png"]}
    record = write_report("out", "report_directory")
    assert {row["specimen"] for row in record["composition"]} == {"blend", "K3"}


@pytest.mark.parametrize(
    "options",
    [
        {"specimens": {"A": "*"}},
        {"pixel_size": 2},
        {"names": {0: "void"}},
        {"match_light": False},
    ],
)
def test_changed_option_makes_labels_stale(options):
    run_segment("images")
    assert [len(run_segment("images", **options).done) for _ in range(2)] == [1, 0]
    assert len(run_segment("images").done) == 1


def test_changed_model_setting_makes_labels_stale():
    model = load("segmenter.model")
    run_segment("images", model=model)
    assert run_segment("images", model=model.set_params(n_jobs=1)).kept
    assert run_segment("images", model=model.set_params(overlap=64)).done
    model.legend_ = model.legend_.renamed({0: "void"})
    assert run_segment("images", model=model).done


def test_unusable_files_are_listed_as_missing_without_directories(working_directory):
    write_images("in/A/a.png")
    Path("in/B").mkdir()
    Path("in/B/damaged.png").write_text("no image")
    Path("in/A/scan.vsi").write_bytes(bytes(100))
    assert len(run_segment(working_directory / "in", working_directory / "out").failed) == 2
    assert get_missing() == {"A/scan.vsi": "failed", "B/damaged.png": "failed"}
    assert len(write_report("out", "shared")["problems"]) == 2
    for name in "out/B/segment.jsonl", "shared/report.html", "shared/report.json":
        text = Path(name).read_text("utf-8")
        assert "damaged.png" in text and str(working_directory) not in text
    shutil.rmtree("out/B")
    Path("in/A/scan.vsi").unlink()
    write_images("in/B/damaged.png", first_seed=1)
    assert not run_segment().failed and not get_missing()


def test_refused_image_is_listed_as_missing():
    fixtures = TESTS / "released/format_2"
    shutil.copytree(fixtures / "images", "in")
    Image.new("RGB", (96, 96), (90, 90, 90)).save("in/blank.png")
    run_segment(model=fixtures / "segmenter.model")
    assert get_missing() == {"blank.png": "refused"}


def test_killed_run_lists_fields_that_it_did_not_reach(monkeypatch):
    write_images("in/A/1.png", "in/A/2.png", "in/B/1.png")
    run_segment("in/B", "out/B", pixel_size=1)  # these labels must not pass for the new run's
    write_outputs = workers.write_outputs

    def write_and_take_snapshot(*arguments):
        write_outputs(*arguments)
        if not Path("killed").exists():  # what a kill after the first image leaves on disk
            shutil.copytree("out", "killed")

    monkeypatch.setattr(workers, "write_outputs", write_and_take_snapshot)
    run_segment()
    assert get_specimens("killed") == {"A": ["1.png"]}
    assert get_missing("killed") == {"A/2.png": "pending", "B/1.png": "pending"}
    assert len(run_segment(output="killed").done) == 2
    assert not get_missing("killed")


def test_deleted_labels_are_listed_as_missing():
    write_images("in/a.png", "in/b.png")
    run_segment()
    Path("out/b_labels.ome.tif").unlink()
    assert get_missing() == {"b.png": "failed"}


@pytest.mark.parametrize("copy_name", ["a - Copy.png", "b.bmp"])
def test_copy_of_field_is_counted_once(copy_name):
    Path("in").mkdir()
    image = Image.fromarray(make_blobs((256, 256))[0])
    image.save("in/a.png")
    image.save(f"in/{copy_name}")
    assert any("counted once" in note for note in run_segment().notes)
    assert get_specimens() == {"All fields": ["a.png"]}
    assert "counted once" in list_label_fields("out").notes[0]


def test_overlapping_fields_are_measured_once():
    Path("in").mkdir()
    image = make_blobs((256, 420))[0]
    Image.fromarray(image[:, :256]).save("in/left.png")
    Image.fromarray(image[:, 164:]).save("in/right.png")
    assert any("coalscope stitch" in note for note in run_segment().notes)
    run_segment()  # the record keeps the overlaps of unchanged specimens
    left, right = list_label_fields("out").fields
    assert left.repeated_boxes == ()
    assert right.repeated_boxes[0] == pytest.approx((0, 0, 256, 92), abs=4)


@pytest.mark.parametrize("has_record", [True, False])
def test_labels_of_two_image_directories_are_separate_specimens(has_record):
    write_images("monday/in/a.png", "tuesday/in/b.png")
    run_segment("monday/in")
    run_segment("tuesday/in")
    if not has_record:  # as version 0.2.0 left it
        Path("out", RUN_RECORD_NAME).unlink()
    assert get_specimens() == {"monday/in": ["a.png"], "tuesday/in": ["b.png"]}


def test_moved_image_directory_stays_one_specimen():
    write_images("in/a.png")
    run_segment()
    shutil.move("in", "archive")
    write_images("archive/b.png", first_seed=1)
    assert len(run_segment("archive").kept) == 1
    assert get_specimens() == {"All fields": ["a.png", "b.png"]}


def test_images_with_one_stem_do_not_share_labels():
    write_images("in/a.png", "in/a.tif", "other/a.png")
    for _ in range(2):
        (problem,) = run_segment().problems
        assert "another image, a.png" in problem
    assert run_segment("other").failed
    assert (get_specimens(), get_missing()) == ({"All fields": ["a.png"]}, {"a.tif": "failed"})


def test_released_labels_with_other_light_correction_are_replaced():
    fixtures = TESTS / "released/format_2"
    for name in "images", "labels":
        shutil.copytree(fixtures / name, f"released/{name}")
    labels = Path("released/labels/a_labels.ome.tif")
    record = json.loads(io.provenance(labels))
    record["conditions"]["gains"] = [0.6 * gain for gain in record["conditions"]["gains"]]
    io.write_mask(labels, io.read_mask(labels), provenance=json.dumps(record), overwrite=True)
    model = fixtures / "segmenter.model"
    result = run_segment("released/images", "released/labels", model, pixel_size=0.5)
    assert [[path.name for path in paths] for paths in (result.done, result.kept)] == [
        ["a.png"],
        ["b.png"],  # retouched
    ]
    assert "light correction" in result.notes[0]
    assert Provenance.from_file(labels).assessment["gains"] == pytest.approx([1] * 3, abs=0.05)


def test_each_image_is_hashed_once_and_current_images_are_not_decoded(monkeypatch):
    write_images("in/a.png", "in/b.png")
    hashed = []
    hash_file = hashing.hash_file
    monkeypatch.setattr(hashing, "hash_file", lambda path: hashed.append(path) or hash_file(path))
    run_segment()
    assert [path.name for path in hashed] == ["a.png", "b.png"]
    monkeypatch.setattr(io.Raster, "micrograph", lambda *_: pytest.fail("An image was decoded."))
    assert len(run_segment().kept) == 2


def test_damaged_run_record_is_reported():
    run_segment("images")
    Path("out", RUN_RECORD_NAME).write_text('{"status": "done"')
    with pytest.raises(ValueError, match=r"segment\.jsonl is damaged"):
        list_label_fields("out")


def test_no_specimen_is_skipped_for_its_name_or_its_report():
    write_images("in/K1/images/a.png", "in/K2/a.png")
    Path("in/K3").mkdir()
    assert run_segment().notes == ["The directory K3 is empty."]
    write_report("out/K2", "out/K2")
    assert list(get_specimens()) == ["K1/images", "K2"] and not get_missing()


def test_mosaic_replaces_its_tiles():
    Path("in/K1").mkdir(parents=True)
    image = make_blobs((256, 420))[0]
    Image.fromarray(image[:, :256]).save("in/K1/left.png")
    Image.fromarray(image[:, 164:]).save("in/K1/right.png")
    run_segment()  # leaves labels of the tiles behind
    stitch_tiles("in/K1", "in/K1/mosaic.ome.tif")
    result = run_segment()
    assert [path.name for path in (*result.done, *result.kept)] == ["mosaic.ome.tif"]
    assert get_specimens() == {"K1": ["mosaic.ome.tif"]} and not get_missing()


def test_masks_are_listed_by_specimen_with_copies_and_unmasked_images_named():
    write_images("in/K1/a.png", "in/K1/b.png", "in/K2/a.png")
    for specimen in "K1", "K2":
        shutil.copytree("masks", f"drawn/{specimen}")
    listing = list_label_fields("drawn", "in")
    assert [field.image.as_posix() for field in listing.fields] == ["in/K1/a.png", "in/K2/a.png"]
    assert listing.notes == ["K1/b.png has no mask, and is not measured."]
    shutil.copy("masks/a.png", "drawn/K1/a - Copy.png")
    for name in "b", "c":  # two fields of one class are no copies
        io.write_mask(f"drawn/K2/{name}.png", np.zeros((8, 8), int))
    names = [field.name for field in list_label_fields("drawn").fields]
    assert names == ["K1/a.png", "K2/a.png", "K2/b.png", "K2/c.png"]


def test_segment_files_groups_name_specimens():
    write_images("in/a.png", "in/b.png")
    model = load("segmenter.model")
    segment_files(model, "in", "out", groups=[7, 8])
    assert get_specimens() == {"7": ["a.png"], "8": ["b.png"]}
    with pytest.raises(ValueError, match="groups has 1 values, but there are 2 images"):
        segment_files(model, "in", "out", groups=[7])
