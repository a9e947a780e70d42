"""The windows of `coalscope label` and `coalscope count`: latency, memory and suggestions.

    xvfb-run python benchmarks/labelling.py count DATA [--mosaic .tif]
    xvfb-run python benchmarks/labelling.py latency DATA --sets lumenstone superalloy
    xvfb-run python benchmarks/labelling.py memory DATA --mosaic .tif
    python benchmarks/labelling.py suggestions DATA --sets lumenstone superalloy uhcs

DATA/SET holds train/ and test/, each with images/ and masks/, and strokes/. A simulated user paints
from the true masks. Each run has its own process, and prints a line of JSON. Unset
JAX_COMPILATION_CACHE_DIR to time a first start.
"""

import argparse
import json
import shutil
import time
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from measuring import read_peak_mib, run_in_subprocess
from scipy import ndimage
from skimage.segmentation import find_boundaries

from coalscope import io
from coalscope.data import BoundingBox
from coalscope.datasets import make_strokes
from coalscope.io.label_provenance import Provenance, get_labels_path
from coalscope.labelling import CountSession, Project, Session
from coalscope.labelling.suggestions import STROKE_RADIUS

USEFUL_ACCURACY = 0.8  # over the image at first, and over the stroke after a correction
MOSAIC_SIZE = (12_000, 12_500)  # pixels
STROKE_HALF_LENGTH = 20  # pixels
STROKE_HALF_WIDTH = 3  # pixels
ANSWER_INTERVAL = 0.5  # seconds for which the simulated analyst looks at a point
ANSWER_COUNT = 40


def create_project(data, directory):
    """Return a project on the four images that have strokes, their true numbers, and the values."""
    (images := directory / "images").mkdir()
    for strokes in io.list_images(data / "strokes"):
        shutil.copy(next((data / "train/images").glob(f"{strokes.stem}.*")), images)
    pairs = io.find_pairs(images, data / "train/masks").pairs
    masks = io.MaskSet([mask for _, mask in pairs])
    values = sorted(masks.legend.classes)
    project = Project(images, directory / "work", classes=",".join(f"value {v}" for v in values))
    return project, [np.uint8(np.searchsorted(values, mask) + 1) for mask in masks], values


def make_initial_strokes(truth, strokes_per_class, seed):
    strokes = np.asarray(make_strokes(truth, strokes_per_class, seed))
    return np.where(strokes == 255, 0, strokes).astype(np.uint8)


def make_correction(truth, is_wrong, rng):
    """Return a stroke of the true classes through the thickest error, which avoids boundaries."""
    depth = ndimage.distance_transform_cdt(np.pad(is_wrong, 1))[1:-1, 1:-1]
    center = np.unravel_index(depth.argmax(), depth.shape)
    rows, columns = np.indices(truth.shape) - np.reshape(center, (2, 1, 1))
    angle = rng.uniform(0, np.pi)
    parallel = abs(rows * np.sin(angle) + columns * np.cos(angle))
    normal = abs(rows * np.cos(angle) - columns * np.sin(angle))
    is_stroke = (parallel <= STROKE_HALF_LENGTH) & (normal <= STROKE_HALF_WIDTH)
    return truth * (is_stroke & ~find_boundaries(truth))


class EventLoop:
    """Runs Qt's event loop, and records its longest pause in seconds."""

    longest_pause = 0

    def wait_until(self, condition, timeout=120, interval=0.02):
        """Return the seconds until `condition` holds, or None after `timeout`."""
        from qtpy.QtWidgets import QApplication

        start = time.monotonic()
        while not condition():
            if (iteration_start := time.monotonic()) > start + timeout:
                return None
            QApplication.processEvents()
            time.sleep(interval)
            self.longest_pause = max(self.longest_pause, time.monotonic() - iteration_start)
        return round(time.monotonic() - start, 2)


class LabelWindow(EventLoop):
    """The real labelling window, with a copy of the prediction that it displays."""

    def __init__(self, session):
        from coalscope.gui.launch import open_label_window

        self.panel = open_label_window(session)
        self.layers = self.panel.layers
        self.wait_until(lambda: self.layers.viewport)
        self.longest_pause = 0
        self.layers.prediction.events.data.connect(self.copy_prediction)
        self.copy_prediction()

    def copy_prediction(self):
        self.prediction = self.layers.prediction.data.copy()

    def paint_strokes(self, numbers):
        indices = np.nonzero(numbers)
        self.layers.strokes.data_setitem(indices, numbers[indices])

    def wait_for_prediction(self, expected, timeout):
        """Return the seconds until the display matches the nonzero pixels of `expected`."""
        indices = np.flatnonzero(expected)[:: 1 + np.count_nonzero(expected) // 5000]
        values = expected.flat[indices]
        return self.wait_until(
            lambda: np.mean(self.prediction.flat[indices] == values) >= USEFUL_ACCURACY, timeout
        )


def measure_latency(data, directory, options):
    """Paint three strokes for each class, and then correct the thickest error five times."""
    project, (truth, *_), _ = create_project(data, directory)
    strokes = make_initial_strokes(truth, 3, seed=0)
    rng = np.random.default_rng(0)
    corrections = []
    with Session(project) as session:
        window = LabelWindow(session)
        window.wait_until(lambda: False, options.delay)
        window.paint_strokes(strokes)
        first = window.wait_for_prediction(truth, timeout=60)
        for _ in range(5):
            window.wait_until(lambda: False, 8 + rng.uniform())
            is_wrong = window.prediction != truth
            window.paint_strokes(stroke := make_correction(truth, is_wrong, rng))
            corrections.append(window.wait_for_prediction(stroke * is_wrong, timeout=20))
    return {"first": first, "corrections": corrections, "longest_pause": window.longest_pause}


def extend_to_mosaic(field):
    margins = [(0, side - length) for side, length in zip(MOSAIC_SIZE, field.shape, strict=False)]
    return np.pad(np.atleast_3d(field), [*margins, (0, 0)], "symmetric").squeeze()


def write_mosaic(data, path):
    from PIL import Image
    from tifffile import imwrite

    mosaic = extend_to_mosaic(io.read_image(io.list_images(data / "train/images")[0]))
    imwrite(path, mosaic) if path.suffix == ".tif" else Image.fromarray(mosaic).save(path)


def measure_memory(data, directory, options):
    """Open 150 megapixels, then paint, wait for the prediction and save at three positions."""
    run_in_subprocess(write_mosaic, data, path := directory / f"mosaic{options.mosaic or '.tif'}")
    with Session(Project(path, directory / "work", classes="dark, bright")) as session:
        window = LabelWindow(session)
        layers = window.layers
        for position in (6000, 6000), (1500, 1500), (10_500, 9000):
            layers.move_view(position)
            window.wait_until(lambda: layers.get_view().intersect(layers.viewport.box))
            gray = np.atleast_3d(layers.viewport.pixels)[..., 0]
            strokes = np.zeros(gray.shape, np.uint8)
            region = np.s_[1400:1410, 1100:1900]
            strokes[region] = 1 + (gray[region] > np.median(gray[region]))
            window.paint_strokes(strokes)
            if window.wait_for_prediction(strokes, timeout=240) is None:
                raise TimeoutError(session.error_message)
    return {"mosaic": path.suffix, "peak_gib": round(read_peak_mib() / 1024, 2)}


def write_label_directory(data, directory, mosaic_suffix):
    """Write the true masks of the training images, or of a mosaic of one, as label files."""
    pairs = io.find_pairs(data / "train/images", data / "train/masks").pairs
    for image, mask_path in pairs[:1] if mosaic_suffix else pairs:
        mask = np.asarray(io.read_mask(mask_path))
        names = {int(value): f"value {value}" for value in np.unique(mask)}
        if mosaic_suffix:
            write_mosaic(data, image := directory / f"mosaic{mosaic_suffix}")
            mask = extend_to_mosaic(mask)
        path = get_labels_path(image, directory / "labels")
        path.parent.mkdir(exist_ok=True)
        provenance = Provenance().with_image(image, path).to_json()
        io.write_mask(path, mask, names=names, provenance=provenance)


def measure_count(data, directory, options):
    """Time the opening of the count window, and from each key press to the next point's display."""
    from qtpy.QtWidgets import QApplication

    from coalscope.gui.count_window import CountWindow

    run_in_subprocess(write_label_directory, data, directory, options.mosaic)
    application = QApplication([])
    loop = EventLoop()
    result = {"mosaic": options.mosaic}
    for name in "first_open", "resumed_open":
        start = time.monotonic()
        with CountSession(directory / "labels", random_state=0) as session:
            window = CountWindow(session, application.applicationName())
            window.show()

            def is_displayed(window=window):
                return window.view.point == window.session.current_point

            loop.wait_until(is_displayed)
            result[name] = round(time.monotonic() - start, 2)
            latencies = []
            for _ in range(ANSWER_COUNT if name == "resumed_open" else 0):
                loop.wait_until(lambda: False, ANSWER_INTERVAL)
                start = time.monotonic()
                window.buttons[session.class_names[0]].click()
                loop.wait_until(is_displayed, interval=0.001)
                latencies.append(time.monotonic() - start)
            window.close()
    median, maximum = np.percentile(latencies, [50, 100]).round(3).tolist()
    return result | {"median": median, "maximum": maximum, "peak_mib": round(read_peak_mib())}


def measure_suggestions(data, directory, options):
    """Start from a stroke a class on two images, correct twelve positions, and score six images."""
    from coalscope import CokeNetSegmenter, load
    from coalscope.labelling.training import InteractiveTrainer

    project, truths, values = create_project(data, directory)
    rng = np.random.default_rng(options.seed)
    error_rates = []

    def paint_and_train(index, strokes, round_count):
        box = BoundingBox.from_size(strokes.shape)
        existing = project.get_labels(index).read_region(box)
        project.paint_region(index, box, np.maximum(existing, strokes))
        for _ in range(round_count):
            trainer.train_round()

    with project:
        trainer = InteractiveTrainer(project, CokeNetSegmenter(random_state=options.seed))
        trainer.compile_network()
        for index, truth in enumerate(truths):
            strokes = make_initial_strokes(truth, 1, options.seed)
            is_used = (index < 2) | ~np.isin(strokes, [*trainer.known_numbers])
            paint_and_train(index, strokes * is_used, 30 * (index == 3))
        for _ in range(12):
            index = int(rng.integers(len(truths)))
            index, position = trainer.select_suggestion() if options.guided else (index, None)
            truth = truths[index]
            position = position or rng.integers(truth.shape)
            square = BoundingBox(*position, *position).expand(STROKE_RADIUS // 2, truth.shape)
            context = square.expand(128, truth.shape)
            predicted, _ = trainer.predict_image(project.images.read_region(index, context))
            errors = predicted[square.to_slices(context)] != truth[square.to_slices()]
            error_rates.append(errors.mean())
            is_wrong = np.zeros(truth.shape, bool)
            is_wrong[square.to_slices()] = errors
            is_wrong[tuple(position)] = True  # without any error, the stroke confirms the class
            paint_and_train(index, make_correction(truth, is_wrong, rng), 5)
        project.remaining_steps = 240  # the end of the schedule, where the learning rate decays
        while trainer.can_train:
            trainer.train_round()
        trainer.prepare_save()()
    images, masks = io.read_pairs(*(data / options.split / part for part in ("images", "masks")))
    true_numbers = [np.searchsorted(values, np.asarray(mask)) + 1 for mask in masks[:6]]
    model = load(project.model_path).set_params(match_light=False)
    return {
        "guided": options.guided,
        "seed": options.seed,
        "error_rate": round(np.mean(error_rates), 3),
        "mean_iou": round(model.score(images[:6], true_numbers), 3),
    }


def main():
    jobs = {
        "count": measure_count,
        "latency": measure_latency,
        "memory": measure_memory,
        "suggestions": measure_suggestions,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", default=["lumenstone"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--delay", type=float, default=5, help="seconds to the first strokes")
    parser.add_argument("--mosaic", help="the suffix of a mosaic of 150 megapixels, such as .tif")
    parser.add_argument("--split", default="test", help="to score on; train for choosing settings")
    options = parser.parse_args()
    arms = [*product(options.seeds, (True, False))] if options.job == "suggestions" else [(0, True)]
    for name, arm in product(options.sets, arms):
        options.seed, options.guided = arm
        with TemporaryDirectory() as directory:
            job = jobs[options.job]
            result = run_in_subprocess(job, options.data / name, Path(directory), options)
        print(json.dumps({"set": name} | result), flush=True)


if __name__ == "__main__":
    main()
