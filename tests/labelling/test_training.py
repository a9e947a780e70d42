"""From strokes to a model, labels and a report, without a display."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import coalscope
from coalscope import io, report, workflows
from coalscope.data import BoundingBox
from coalscope.io.label_provenance import Provenance
from coalscope.labelling import CLASS_LISTS, Project, Retouching, Session
from coalscope.labelling.suggestions import compute_candidates, select_candidate
from coalscope.labelling.training import InteractiveTrainer
from coalscope.segmentation.progress import TrainingSummary

FIELD = BoundingBox(0, 0, 96, 128)
RELEASED = Path(__file__).parents[1] / "released/format_1"


def run_until_idle(session):
    while session.run_step():
        pass


def test_strokes_lead_to_a_model_labels_and_a_report(small_estimator, true_numbers, strokes):
    with Session(
        project := Project("images", "work", classes="pore, wall, resin, ash"), small_estimator
    ) as session:
        session.show_image(0).result()
        project.paint_region(0, FIELD, strokes * (strokes == 1))
        run_until_idle(session)
        assert "two classes" in session.status
        with pytest.raises(ValueError, match="holds no segmenter"):
            coalscope.load("work")

        project.paint_region(0, FIELD, strokes)
        project.exclude_region(BoundingBox(0, 0, 4, 10), all_images=True)
        project.set_scale((2, 10), (2, 60), 25, all_images=True)
        run_until_idle(session)
        prediction = session.viewport.prediction
        step_count = session.trainer.step_count
        assert np.mean(prediction == true_numbers[0]) > 0.85
        assert not prediction[:4, :10].any()
        assert session.get_percentages()[1] == pytest.approx(
            100 * (prediction == 1).sum() / np.isin(prediction, [1, 2]).sum()
        )
        assert session.get_percentages().keys() == {1, 2}
        assert not session.run_step()
        assert session.trainer.step_count == step_count
        assert session.trainer.select_suggestion()[0] == 1  # the other is painted all over

    assert coalscope.load("work").legend_.names == {1: "pore", 2: "wall", 3: "resin"}
    assert len(coalscope.load("work").conditions_.fingerprints) == 1
    shutil.copy("images/a.png", "images/later.png")
    Image.fromarray(np.tile(io.read_image("images/a.png"), (1, 2))).save("images/mosaic.png")
    assert not workflows.segment("work", "images", "labels").failed
    a, later, mosaic = (
        io.read_mask(f"labels/{n}_labels.ome.tif") for n in ("a", "later", "mosaic")
    )
    assert np.mean(a == prediction) > 0.95
    assert (a == 255).sum() == (later == 255).sum() == 40
    assert (a.pixel_size, mosaic.pixel_size, (mosaic == 255).sum()) == (0.5, None, 0)
    assert [*map(tuple, Provenance.from_file(Path("labels/a_labels.ome.tif")).excluded_boxes)] == [
        (0, 0, 4, 10)
    ]
    report.write_report("labels/a_labels.ome.tif", "report")
    assert "0.5 µm, from a scale bar" in Path("report/report.html").read_text()

    saved_time = Path("work/segmenter.model").stat().st_mtime_ns
    with Session(Project("images", "work")) as session:
        session.show_image(0).result()
        session.run_step()
        session.run_step()
        assert np.array_equal(session.viewport.prediction, prediction)
    assert Path("work/segmenter.model").stat().st_mtime_ns == saved_time


def test_train_segmenter_reads_strokes_with_their_names(small_estimator, strokes):
    numbers = np.uint8(strokes + 3 * (strokes > 0) * (np.arange(128) % 3)).clip(0, 8)
    with Project("images", "work", classes="coke") as project:
        project.add_classes("f, g, h, unpainted")  # eight are painted, as is compiled already
        project.paint_region(0, FIELD, numbers)
    options = small_estimator.get_params() | {"max_steps": 1, "validation_fraction": 0}
    model = workflows.train_segmenter("images", "work/strokes", "new.model", **options).model
    assert [*model.legend_.names.values()] == [*CLASS_LISTS["coke"], "f", "g", "h"]
    assert model.trained_on_["labelled_pixels"] == np.count_nonzero(strokes)


def test_spare_outputs_change_no_probability(segmenter, image):
    coalscope.save(segmenter, "initial.model")
    with Project("images", "work", classes="new", initial_model="initial.model") as project:
        trainer = InteractiveTrainer(project)
        exported = trainer.export_model()
        assert trainer.trained_numbers == [1, 2, 3]
        assert exported.classes.tolist() == [0, 3, 7]
        for name, weights in segmenter.weights_.items():
            assert np.array_equal(exported.weights[name], weights)
        trainer.trained_numbers = [1, 3]
        binary = segmenter.with_model(trainer.export_model(), TrainingSummary(100, 1, 1))
    three = segmenter.predict_proba([image[:64, :64]])[0]
    two = binary.predict_proba([image[:64, :64]])[0]
    assert two[..., 1] == pytest.approx(three[..., 2] / (three[..., 0] + three[..., 2]), abs=1e-4)


def test_interrupted_training_is_recorded_and_can_be_finished(small_estimator, strokes):
    with Session(Project("images", "work", classes="a, b, c"), small_estimator) as session:
        session.workspace.paint_region(0, FIELD, strokes)
        while not session.has_prediction or session.trainer.step_count < 48:
            session.run_step()
    assert session.needs_training
    assert not coalscope.load("work").trained_on_["finished"]
    workflows.segment("work", "images/a.png", "labels")
    assert Provenance.from_file(Path("labels/a_labels.ome.tif")).training["finished"] is False

    with Session(Project("images", "work")).start() as session:
        assert list(session.finish_training())
    assert not session.needs_training
    model = coalscope.load("work")
    assert (model.trained_on_["finished"], model.n_steps_) == (True, 160)
    assert model.get_params() == small_estimator.get_params()


def test_evaluate_refuses_to_record_the_painted_images(small_estimator, true_numbers, strokes):
    with Session(Project("images", "work", classes="a, b, c"), small_estimator) as session:
        session.workspace.paint_region(0, FIELD, strokes)
        run_until_idle(session)
    Path("masks").mkdir()
    for name, mask in zip("ab", true_numbers, strict=True):
        io.write_mask(f"masks/{name}.png", mask, names={1: "a", 2: "b", 3: "c"})
    with pytest.raises(ValueError, match="trained on 1 of these images"):
        workflows.evaluate("work/segmenter.model", "images", "masks", record=True)


def test_mirror_corrects_the_images_and_is_stored_in_the_model(small_estimator, strokes):
    shading = np.tile(np.linspace(150, 210, 128), (96, 1))
    Image.fromarray(np.uint8(shading)).save("images/mirror.png")
    with Project("images", "work", classes="a, b, c", mirror="images/mirror.png") as project:
        assert project.images.names == ["a.png", "b.png"]
    Path("images/mirror.png").unlink()
    with Session(project := Project("images", "work"), small_estimator) as session:
        corrected = project.images.read_region(0, FIELD).pixels
        expected = io.read_image("images/a.png") * shading.max() / shading
        assert np.median(abs(corrected / expected - 1)) < 0.02
        project.paint_region(0, FIELD, strokes)
        run_until_idle(session)
    assert coalscope.load("work").conditions_.mirror is not None


def test_suggestion_message_is_true_and_clears(small_estimator, strokes):
    with Session(Project("images", "work", classes="a, b, c"), small_estimator) as session:
        session.request_suggestion()
        assert "at least two classes" in session.error_message
        session.workspace.paint_region(0, FIELD, strokes)
        assert session.error_message == "A suggestion needs the first prediction. Wait for it."
        while not session.has_prediction:
            session.run_step()
        assert (session.error_message, session.suggestion) == ("", None)


def test_initial_model_keeps_unpainted_classes(small_estimator, true_numbers, strokes):
    with Session(Project("images", "first", classes="a, b, c"), small_estimator) as session:
        session.workspace.paint_region(0, FIELD, strokes)
        run_until_idle(session)
    for _ in range(2):
        with Session(Project("images", "work", initial_model="first")) as session:
            session.show_image(1).result()
            session.workspace.paint_region(
                0, BoundingBox(5, 0, 6, 128), (strokes * (strokes == 1))[5:6]
            )
            run_until_idle(session)
            assert np.mean(session.viewport.prediction == true_numbers[1]) > 0.8
    with pytest.raises(FileExistsError, match="not started from"):
        Project("images", "work", initial_model=RELEASED / "segmenter.model")


def test_suggestion_prefers_common_uncertainty_to_edges_and_outliers():
    pixels = np.full((400, 400), 100)
    probabilities = np.tile([1.0, 0.0], (400, 400, 1))
    probabilities[:, 40:44] = 0.5
    pixels[40:90, 280:330] = 255
    probabilities[40:90, 280:330] = 0.5
    pixels[220:380, 220:380] = 60
    probabilities[220:380, 220:380] = [0.7, 0.3]

    def select_position(is_eligible):
        centers, uncertainty, features = compute_candidates(pixels, probabilities, is_eligible)
        return tuple(centers[select_candidate(uncertainty, features)])

    is_eligible = np.ones((400, 400), bool)
    assert pixels[select_position(is_eligible)] == 60
    is_eligible[180:, 180:] = False
    assert pixels[select_position(is_eligible)] != 60 and is_eligible[select_position(is_eligible)]


def test_retouched_labels_are_kept_and_measured():
    field = Image.open(io.list_images(shutil.copytree(RELEASED / "images", "lab"))[0])
    field.transform(field.size, Image.Transform.QUAD, (0, 0, 9, 60, 50, 50, 60, 9)).save(
        "lab/z.png"
    )
    model = coalscope.load(RELEASED / "segmenter.model")
    first, second = sorted(workflows.segment(model, "lab", "labels").done)[:2]
    retouched, untouched = (Path(f"labels/{p.stem}_labels.ome.tif") for p in (first, second))
    before = io.read_mask(retouched)
    bytes_before = untouched.read_bytes()
    with Retouching("lab", "labels") as workspace:
        workspace.get_labels(1)
        workspace.add_classes("crack")
        workspace.paint_region(0, BoundingBox(0, 0, 2, 10), np.uint8([[3] * 10, [0] * 10]))
    assert untouched.read_bytes() == bytes_before

    result = workflows.segment(model.set_params(overlap=0), "lab", "labels", overwrite=True)
    assert result.kept == [first]
    assert "retouched" in " ".join(result.notes)
    after = io.read_mask(retouched)
    assert [after.legend.names[after[row, 0]] for row in (0, 1)] == ["crack", "no data"]
    assert np.array_equal(after[2:], before[2:])
    assert after.pixel_size == before.pixel_size
    report.write_report(retouched, "report")
    assert "crack" in Path("report/report.json").read_text()

    shutil.copy(second, first)
    assert "was retouched" in workflows.segment(model, first, "labels").problems[0]
    assert np.array_equal(io.read_mask(retouched), after)
