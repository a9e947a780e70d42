"""Every way of running a model corrects, refuses and records alike."""

import copy
import warnings

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from quick_models import create_small_segmenter, make_blobs
from skimage import data as skimage_data

from coalscope import io, load, save, workflows
from coalscope.conditions import Assessment, DoubtfulImageWarning
from coalscope.data import Micrograph
from coalscope.io import _tiff_page
from coalscope.io.label_provenance import Provenance
from coalscope.mosaic import segment_array, segment_file, segment_files

IMAGE, MASK = make_blobs((160, 160), classes=3)
TEST_IMAGE, TEST_MASK = make_blobs((200, 160), classes=3, seed=1)
BLANK = np.full((160, 160), 77, np.uint8)


def apply_gain(image, gain=0.6):
    return np.uint8(image * gain + 0.5)


def to_twelve_bits(image):
    return image * np.uint16(16) + np.random.default_rng(0).integers(0, 16, image.shape, np.uint16)


def read_assessment(labels):
    return Assessment.from_json(Provenance.from_file(labels).assessment)


@pytest.fixture(scope="module")
def model():
    return create_small_segmenter().fit([Micrograph(IMAGE, pixel_size=0.5)], [MASK])


@pytest.fixture
def write_images(tmp_path):
    (tmp_path / "images").mkdir()

    def write_files(**images):
        for name, image in images.items():
            tifffile.imwrite(tmp_path / "images" / f"{name}.tif", image, compression="zlib")
        return tmp_path / "images"

    return write_files


def test_light_is_matched_unless_disabled_or_without_conditions(model):
    assert model.score([apply_gain(TEST_IMAGE)], [TEST_MASK]) > 0.99
    assert model.assess([apply_gain(TEST_IMAGE)])[0].corrections == "exposure x0.60"
    unmatched, unconditioned = copy.copy(model).set_params(match_light=False), copy.copy(model)
    del unconditioned.conditions_
    assert (
        unmatched.score([apply_gain(TEST_IMAGE)], [TEST_MASK])
        == unconditioned.score([apply_gain(TEST_IMAGE)], [TEST_MASK])
        < 0.6
    )
    assert_array_equal(model.predict_proba([TEST_IMAGE]), unconditioned.predict_proba([TEST_IMAGE]))
    assert unconditioned.predict([BLANK]).shape == (1, 160, 160)


DEPTH_CONVERSIONS = {
    "12 bits": lambda image: image,
    "x4": lambda image: image * 4,
    "x16": lambda image: image * 16,
    "8 bits": lambda image: np.uint8(image >> 4),
    "8 bits in 16": lambda image: image >> 4,
    "0 to 1": lambda image: np.float32(image / 4095),
}


@pytest.mark.parametrize("training_depth", ["12 bits", "x4", "x16", "8 bits"])
def test_predict_is_invariant_to_bit_depth(training_depth):
    model = create_small_segmenter().fit(
        [DEPTH_CONVERSIONS[training_depth](to_twelve_bits(IMAGE))], [MASK]
    )
    field = to_twelve_bits(TEST_IMAGE)
    resin = to_twelve_bits(np.uint8(np.random.default_rng(0).uniform(35, 45, (64, 64))))
    for name, convert in DEPTH_CONVERSIONS.items():
        assert_array_equal(model.predict([convert(field)])[0], TEST_MASK, name)
        assert not model.predict([convert(field), convert(resin)], groups="AA")[1].any(), name


def test_fit_converts_mixed_bit_depths(model):
    mixed = create_small_segmenter().fit([IMAGE, to_twelve_bits(TEST_IMAGE)], [MASK, TEST_MASK])
    assert mixed.score([TEST_IMAGE, to_twelve_bits(IMAGE)], [TEST_MASK, MASK]) > 0.99
    mixed.partial_fit([to_twelve_bits(IMAGE) * 16], [MASK])
    assert mixed.score([TEST_IMAGE], [TEST_MASK]) > 0.99


def test_unfamiliar_image_is_refused_unless_forced_or_scored(model):
    for method in model.predict, model.predict_proba, lambda X: model.predict_bands(X[1]):
        with pytest.raises(ValueError, match="unlike the training images"):
            method([TEST_IMAGE, BLANK])
    assert model.score([BLANK], [MASK]) < 0.2
    with pytest.warns(DoubtfulImageWarning, match="image 0 is unfamiliar: it is blank"):
        assert copy.copy(model).set_params(force=True).predict([BLANK]).shape == (1, 160, 160)


def test_partial_fit_extends_conditions(model):
    model = copy.deepcopy(model)
    initial_conditions = model.conditions_
    assert (
        model.partial_fit([Micrograph(IMAGE, pixel_size=0.5)], [MASK]).conditions_
        is initial_conditions
    )
    model.partial_fit([apply_gain(TEST_IMAGE, 0.85)], [TEST_MASK])
    assert [
        result.describe() for result in model.assess([apply_gain(TEST_IMAGE, 0.85), IMAGE])
    ] == [
        "",
        "",
    ]
    model.conditions_ = None
    assert model.partial_fit([IMAGE], [MASK]).conditions_ is None


def test_save_preserves_conditions(model, tmp_path):
    save(model, tmp_path / "model")
    X = [apply_gain(TEST_IMAGE), BLANK]
    assert load(tmp_path / "model", network=model.network).assess(X) == model.assess(X)


def test_mosaic_gets_same_correction_from_every_entry_point(model, tmp_path):
    da = pytest.importorskip("dask.array")
    mosaic, truth = np.tile(TEST_IMAGE, (2, 2)), np.tile(TEST_MASK, (2, 2))
    # Alone, this corner of the brightest phase would pass for the middle one.
    mosaic[:128, :128], truth[:128, :128] = (
        np.random.default_rng(0).uniform(195, 205, (128, 128)),
        2,
    )
    magnified, truth = (array.repeat(2, 0).repeat(2, 1) for array in (apply_gain(mosaic), truth))
    tifffile.imwrite(tmp_path / "a.tif", magnified, tile=(64, 64))
    with warnings.catch_warnings(action="ignore", category=DoubtfulImageWarning):
        (labels,) = model.predict([Micrograph(magnified, pixel_size=0.25)])
        target = segment_file(model, tmp_path / "a.tif", tmp_path / "b.tif", pixel_size=0.25)
        lazy_labels = segment_array(
            model, da.from_array(magnified, 150), block_size=256, pixel_size=0.25
        )
        assert_array_equal(lazy_labels.compute(scheduler="synchronous"), labels)
    assert_array_equal(io.read_mask(target), labels)
    assert (labels[:250, :250] == 2).all()
    assert read_assessment(target).scale == 0.5
    assert read_assessment(target).light.gains == pytest.approx([0.6], rel=0.03)
    blank = segment_array(model, da.from_array(BLANK))
    with pytest.raises(ValueError, match="blank"):
        blank.compute(scheduler="synchronous")


def test_segment_continues_after_unfamiliar_file_and_decodes_each_once(
    model, write_images, tmp_path, monkeypatch
):
    directory = write_images(a=apply_gain(IMAGE), b=BLANK[:128], c=apply_gain(TEST_IMAGE))
    reads = []
    read = _tiff_page.PageReader.read

    def record_read(reader, rows, columns):
        reads.append(min(rows.stop - rows.start, columns.stop - columns.start))
        return read(reader, rows, columns)

    monkeypatch.setattr(_tiff_page.PageReader, "read", record_read)
    result = workflows.segment(model, directory, tmp_path / "labels")
    assert reads.count(160) == 2  # a and c; other reads are of b, or of borders for a flat fill
    assert [path.name for path in result.done] == ["a.tif", "c.tif"]
    assert "b.tif is unlike the training images" in result.problems[0]
    assert result.notes == ["a.tif, c.tif: corrected: exposure x0.60."]
    with pytest.warns(DoubtfulImageWarning, match="b.tif is unfamiliar"):
        a, b, _ = segment_files(model, directory, tmp_path / "labels", force=True)
    assert_array_equal(io.read_mask(a), MASK)
    assert read_assessment(b).familiarity == "unfamiliar"


def test_segment_relabels_image_when_new_images_change_its_light(model, write_images, tmp_path):
    bright = np.uint8(np.random.default_rng(0).uniform(195, 205, (128, 128)))
    labels = tmp_path / "labels"
    specimens = {"A": "a_*", "B": "b_*"}
    workflows.segment(model, write_images(a_1=apply_gain(bright)), labels, specimens)
    assert (io.read_mask(labels / "a_1_labels.ome.tif") == 1).all()  # it cannot tell alone
    assert (
        len(workflows.segment(model, write_images(b_1=apply_gain(IMAGE)), labels, specimens).done)
        == 1
    )
    result = workflows.segment(model, write_images(a_2=apply_gain(TEST_IMAGE)), labels, specimens)
    assert "a_1.tif is labelled again" in result.notes[0]
    assert (io.read_mask(labels / "a_1_labels.ome.tif") == 2).all()
    assert (
        len(workflows.segment(model, write_images(a_3=apply_gain(IMAGE)), labels, specimens).done)
        == 1
    )


def test_segment_applies_and_records_mirror(model, write_images, tmp_path):
    lamp = np.linspace(0.45, 1, 160) * np.ones((160, 1))
    tifffile.imwrite(mirror := tmp_path / "mirror.tif", apply_gain(lamp, 220))
    directory = write_images(a=apply_gain(IMAGE, lamp))
    (labels,) = segment_files(model, directory, tmp_path / "labels", mirror=mirror)
    assert_array_equal(io.read_mask(labels), MASK)
    assert read_assessment(labels).describe() == "corrected: shading"
    assert workflows.segment(model, directory, tmp_path / "labels", force=True).done


def test_mirror_pair_labels_single_phase_and_survives_saving(tmp_path):
    mirror = np.full(IMAGE.shape, 220, np.uint8)
    fitted = create_small_segmenter().fit([IMAGE], [MASK], mirror=mirror)
    save(fitted, tmp_path / "model")
    model = load(tmp_path / "model", network=fitted.network)
    # At this gain, the brightest phase has exactly the gray of the middle one.
    X = [apply_gain(np.random.default_rng(0).uniform(195, 205, IMAGE.shape))]
    with warnings.catch_warnings(action="ignore", category=DoubtfulImageWarning):
        assert (model.predict(X) == 1).all()
        assert (model.predict(X, mirror=apply_gain(mirror)) == 2).all()
    assert model.assess(X, mirror=apply_gain(mirror))[0].light.gains == (0.6,)


def test_classifier_mosaic_is_corrected_and_resampled(tmp_path):
    from coalscope import MaceralClassifier

    noise = np.random.default_rng(0).normal(0, 6, (12, 32, 32))
    relief = skimage_data.gravel()[:32, :32] / 8
    patches = np.uint8(noise + relief + np.repeat([50, 170], 6)[:, None, None])
    model = MaceralClassifier(degradations=False, cv=2)
    model.fit([Micrograph(patch, pixel_size=1) for patch in patches], np.repeat([0, 1], 6))
    mosaic = apply_gain(np.block([[patches[0], patches[6]], [patches[7], patches[1]]]), 0.55)
    tifffile.imwrite(tmp_path / "a.tif", mosaic.repeat(2, 0).repeat(2, 1))
    target = segment_file(model, tmp_path / "a.tif", tmp_path / "b.tif", pixel_size=0.5)
    assert_array_equal(io.read_mask(target), np.kron([[0, 1], [1, 0]], np.ones((64, 64))))
    assert read_assessment(target).light.gains == pytest.approx([0.55], rel=0.03)
