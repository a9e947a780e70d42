"""The directory of ``coalscope label``: strokes, classes, marks, and the model trained on them."""

import json
import re
import shutil
from contextlib import ExitStack, suppress
from dataclasses import replace
from math import dist, inf
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from unicodedata import normalize

from coalscope import io
from coalscope._utils.atomic_write import PROJECT_MODEL_NAME, FilePath, open_atomic
from coalscope._utils.errors import USER_ERRORS, CoalscopeError
from coalscope._utils.hashing import hash_file
from coalscope.conditions import read_mirror
from coalscope.data import BoundingBox, Legend
from coalscope.data.legend import Class
from coalscope.data.marks import Mark
from coalscope.data.tagged import get_legend
from coalscope.io.annotations import UNLABELLED
from coalscope.io.blank_detection import check_blank
from coalscope.io.dataset import ImageDataset
from coalscope.io.label_files import TIFF_SUFFIXES
from coalscope.io.label_provenance import get_relative_path
from coalscope.io.listing import IMAGE_SUFFIXES, list_files
from coalscope.io.specimens import join_name, walk_specimen_directories
from coalscope.labelling.classes import freeze_colors, merge_legend
from coalscope.labelling.images import ImageStore, get_field_key, list_paintable_images
from coalscope.labelling.label_array import Position, Size, SparseLabelArray
from coalscope.labelling.workspace import Workspace

if TYPE_CHECKING:
    from coalscope import CokeNetSegmenter

STEPS_AFTER_CHANGE = 400  # training steps after the latest stroke or mark
_STATE_FORMAT = 2  # of labelling.state; version 0.2 stored no number
_MIRROR_NAME = "labelling.mirror"  # an image file, whose format is recognized by its content
_MIN_BAR_LENGTH = 10  # pixels; a shorter drag is a slip of the mouse
_MAX_SIZE_RATIO = 2  # of the sides of images that share an excluded region; spares a mosaic
_MICROMETERS_PER_UNIT = {"nm": 1e-3, "": 1.0, "um": 1.0, "\u03bcm": 1.0, "micron": 1.0, "mm": 1e3}


class _StrokeFile(NamedTuple):
    path: Path
    legend: Legend  # the classes that it holds


class Project(Workspace):
    """Strokes on a set of images. Opening the same directory again resumes the work.

    Parameters
    ----------
    images : path
        An image, or a directory of images, which may have a subdirectory for each specimen.
    directory : path
        Receives ``strokes/`` and ``segmenter.model``. It is created if necessary.
    classes : str, optional
        "coal", "coke", or class names that are separated by commas.
    strokes : path, optional
        Annotation or mask files to start from. They are copied once.
    ignore_label : int or str, optional
        The value in those files that means "not labelled".
    initial_model : path, optional
        A segmenter's file to start from. It is copied once.
    mirror : path, optional
        An image of a mirror or a standard under the same light. It is copied into the project.
    plane : int, optional
        The plane of each stack to read.

    Attributes
    ----------
    remaining_steps : int
        The training steps that are still due since the latest change.

    Examples
    --------
    >>> with Project("images", "work", classes="pore, wall") as project:
    ...     project.legend.names
    {1: 'pore', 2: 'wall'}
    """

    def __init__(
        self,
        images: FilePath,
        directory: FilePath,
        *,
        classes: str = "",
        strokes: FilePath | None = None,
        ignore_label: Class | None = None,
        initial_model: FilePath | None = None,
        mirror: FilePath | None = None,
        plane: int | None = None,
    ) -> None:
        notes: list[str] = []
        paths = list_paintable_images(images, mirror, notes)
        directory = Path(directory)
        self.model_path = directory / PROJECT_MODEL_NAME
        self.initial_model_path = directory / "earlier.model"
        self.remaining_steps = 0
        self._state_path = directory / "labelling.state"
        self._stroke_directory = directory / "strokes"
        self._stroke_files: dict[int, _StrokeFile] = {}
        self._imported_names: list[str] = []
        self._saved_state = ""
        for path in self.model_path, self.initial_model_path, self._stroke_directory:
            if path.exists() and not self._state_path.exists():
                raise FileExistsError(
                    f"{path} is not from coalscope label. Choose another directory."
                )
        directory.mkdir(parents=True, exist_ok=True)
        super().__init__(directory)
        self.notes += notes
        with ExitStack() as on_failure:
            on_failure.callback(self._directory_lock.release)
            self.images = ImageStore(paths, plane, directory)
            if self._state_path.exists():
                self._load_state(paths, plane)
            self._load_mirror(mirror)
            if initial_model:
                self._copy_initial_model(Path(initial_model))
            if strokes:
                self._import_strokes(Path(images), Path(strokes), ignore_label)
            self.add_classes(classes)
            self.save_changes()
            on_failure.pop_all()

    def exclude_region(self, region: BoundingBox, all_images: bool = False) -> None:
        """Exclude `region` of the current image from training, labels and measurements.

        With `all_images`, it applies to every field of a similar size.
        """
        size = self.images.get_header(self.index).size
        if box := region.intersect(BoundingBox.from_size(size)):
            sizes = [s for s in self._list_sizes(all_images) if _is_similar_size(s, size)]
            self._add_mark(Mark(tuple(sizes), box=(*box,)), all_images)

    def set_scale(
        self, start: Position, end: Position, length: float, all_images: bool = False
    ) -> None:
        """Set the pixel size from the two ends of a scale bar, and its `length` in µm."""
        if dist(start, end) < _MIN_BAR_LENGTH or not 0 < length < inf:
            raise CoalscopeError("Drag from one end of the bar to the other, and give its length.")
        mark = Mark(
            tuple(self._list_sizes(all_images)),
            pixel_size=length / dist(start, end),
            stated=self.images.get_header(self.index).pixel_size,
        )
        self._add_mark(mark, all_images)

    def clear_marks(self) -> None:
        """Remove the marks that apply to the current image, from all images that share them."""
        header = self.images.get_header(self.index)
        image_id = self.images.get_image_id(self.index)
        self.images.marks = [m for m in self.images.marks if not m.applies_to(header, image_id)]
        self._on_change(needs_training=True)

    def save_changes(self) -> None:
        """Write everything that has changed: first the classes, which the strokes refer to."""
        with self._save_lock:
            self._save_state()
            for index, file in self._stroke_files.items():
                saved = self._saved_labels.get(index)
                if saved and file.legend != saved.select_painted_classes(self.legend):
                    del self._saved_labels[index]
            super().save_changes()

    def _on_change(self, needs_training: bool) -> None:
        if needs_training:
            self.remaining_steps = STEPS_AFTER_CHANGE
        super()._on_change(needs_training)

    def _add_mark(self, mark: Mark, all_images: bool) -> None:
        image_id = "" if all_images else self.images.get_image_id(self.index)
        self.images.marks = [*self.images.marks, replace(mark, image_id=image_id)]
        self._on_change(needs_training=True)

    def _list_sizes(self, all_images: bool) -> list[Size]:
        """Return the size of the current image, then with `all_images` the other sizes."""
        sizes = [self.images.get_header(self.index).size]
        for index in range(len(self.images) if all_images else 0):
            with suppress(*USER_ERRORS):  # an unreadable file is reported when it is shown
                sizes.append(self.images.get_header(index).size)
        return list(dict.fromkeys(sizes))

    def _read_labels(self, index: int) -> SparseLabelArray:
        return SparseLabelArray(self.images.get_header(index).size)

    def _write_labels(self, index: int, labels: SparseLabelArray) -> None:
        """Write a stroke file, which records its image and the names of its classes."""
        self._save_state()
        existing = self._stroke_files.get(index)
        name = Path(self.images.names[index])
        new_path = (
            self._stroke_directory / name.parent / f"{name.stem.removesuffix('.ome')}.ome.tif"
        )
        path = existing.path if existing else new_path
        if not labels.tiles:
            if self._stroke_files.pop(index, None):
                path.unlink(missing_ok=True)
            return
        legend = self.legend
        painted_legend = labels.select_painted_classes(legend)
        file_legend, unlabelled = legend.with_spare(UNLABELLED)
        source = {
            "strokes_on": get_relative_path(self.images.paths[index], path.parent),
            "image_id": self.images.get_image_id(index),
        }
        record = io.Record(
            file_legend.only([*painted_legend.names, unlabelled]),
            self.images.get_pixel_size(index),
            json.dumps(source),
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_atomic(path, overwrite=bool(existing)) as partial:
            labels.write_file(partial, [unlabelled, *legend.classes], record)
        self._stroke_files[index] = _StrokeFile(path, painted_legend)

    def _save_state(self) -> None:
        state = {
            "format": _STATE_FORMAT,
            "classes": json.loads(io.Record(self.legend).text()),
            "marks": [mark.to_json() for mark in self.images.marks],
            "image": self.images.names[self.index],
            "plane": self.images.plane,
            "imported": self._imported_names,
            "steps_left": self.remaining_steps,
        }
        if (text := json.dumps(state, indent=1)) != self._saved_state:
            with open_atomic(self._state_path, overwrite=True) as partial:
                partial.write_text(text)
            self._saved_state = text

    def _load_state(self, paths: dict[str, Path], plane: int | None) -> None:
        try:
            state = json.loads(self._state_path.read_bytes())
            self.legend = io.Record.parse(json.dumps(state["classes"])).legend  # type: ignore[union-attr]
            marks = [Mark.from_json(fields) for fields in state["marks"]]
            self._imported_names = state["imported"]
            self.remaining_steps = int(state["steps_left"])
            current_name = state["image"]
            saved_plane = state["plane"]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CoalscopeError(
                f"{self._state_path} is damaged. Start in another directory, with "
                f"--strokes {self._stroke_directory}."
            ) from error
        if "format" not in state:  # without a stored role a class was counted, whatever its name
            counted_by_user = {*self.legend.classes} - {*self.legend.counted, *self.legend.roles}
            self.legend = self.legend.marked(counted_by_user, "other")
        stroke_files = self._match_stroke_files(paths)
        if stroke_files and None not in (plane, saved_plane) and plane != saved_plane:
            raise CoalscopeError(
                f"The strokes in {self.directory} are on plane {saved_plane}, not {plane}."
            )
        self.images = ImageStore(paths, saved_plane if plane is None else plane, self.directory)
        self.images.marks = marks
        for name, path in stroke_files.items():
            self._load_strokes(self.images.names.index(name), path)
        self.index = self.images.names.index(current_name) if current_name in paths else 0
        if not self.model_path.exists():
            self.remaining_steps = STEPS_AFTER_CHANGE

    def _match_stroke_files(self, paths: dict[str, Path]) -> dict[str, Path]:
        """Return the stroke file of each image name.

        A painted image that `paths` lacks is added to it, so that the model does not forget it.
        """
        names_by_path = {path.resolve(): name for name, path in paths.items()}
        names_by_key = {get_field_key(name): name for name in paths}
        stroke_files = {}
        for name, path in _list_stroke_files(self._stroke_directory).items():
            image, _ = _read_stroke_source(path)
            image_name = names_by_path.get(image) or names_by_key.get(get_field_key(name))
            if image_name is None and not image.is_file():
                self.notes.append(f"{path} is kept but not used: its image {image.name} is gone.")
                continue
            image_name = image_name or Path(name).with_name(image.name).as_posix()
            paths.setdefault(image_name, image)
            stroke_files[image_name] = path
        return stroke_files

    def _load_strokes(self, index: int, path: Path) -> None:
        if self.images.get_image_id(index) != _read_stroke_source(path)[1]:
            raise CoalscopeError(
                f"{path} was painted on another image than {self.images.paths[index]} is now. "
                "Choose another directory, or move those strokes away."
            )
        mask = io.read_mask(path)
        file_legend = get_legend(mask).only(get_legend(mask).classes)
        class_numbers = {label: number for number, label in enumerate(self.legend.classes, 1)}
        if not file_legend.names.keys() <= class_numbers.keys():
            raise _create_foreign_file_error(path)
        labels = SparseLabelArray.from_mask(mask, {k: class_numbers[k] for k in file_legend.names})
        self._labels[index] = self._saved_labels[index] = labels
        self._stroke_files[index] = _StrokeFile(
            path, replace(file_legend, groups=self.legend.groups)
        )

    def _load_mirror(self, source: FilePath | None) -> None:
        """Read the project's mirror, after replacing it with `source` if that differs."""
        path = self.directory / _MIRROR_NAME
        if source and not (path.exists() and hash_file(path) == hash_file(Path(source))):
            read_mirror(source)  # refuses an image that is no flat field
            self.remaining_steps = STEPS_AFTER_CHANGE
            self._save_state()
            with open_atomic(path, overwrite=True) as partial:
                shutil.copyfile(source, partial)
        self.images.mirror = read_mirror(path) if path.exists() else None

    def _copy_initial_model(self, path: Path) -> None:
        path = path / PROJECT_MODEL_NAME if path.is_dir() else path
        targets = self.initial_model_path, self.model_path
        existing = [target for target in targets if target.exists()]
        if hash_file(path) in map(hash_file, existing):
            return
        model = load_segmenter(path).get_model()
        legend = freeze_colors(model.legend.only(model.legend.classes))
        if existing or self._stroke_files or self.legend.names not in ({}, legend.names):
            raise FileExistsError(
                f"{self.directory} was not started from {path}. To resume, omit --from. To start "
                "from that model, choose another directory, and add "
                f"--strokes {self._stroke_directory}."
            )
        self.legend = legend
        self.images.marks = model.marks
        self._save_state()
        for target in targets:
            with open_atomic(target) as partial:
                shutil.copyfile(path, partial)

    def _import_strokes(self, images: Path, strokes: Path, ignore_label: Class | None) -> None:
        """Copy the annotations in `strokes` for the images that never had any strokes."""
        indices = {path: index for index, path in enumerate(self.images.paths)}
        pairs = {
            image: mask
            for image, mask in _match_annotations(images, strokes, self.notes).items()
            if indices[image] not in self._stroke_files
            and self.images.names[indices[image]] not in self._imported_names
        }
        if not pairs:
            return
        masks = io.MaskSet(pairs.values(), images=[*pairs], strokes=True, plane=self.images.plane)
        source_legend = masks.legend
        if ignore_label is None:
            check_blank(ImageDataset(pairs, self.images.plane), masks)
        else:
            source_legend = source_legend.marked(ignore_label, "unlabelled")
        self.legend, class_numbers = merge_legend(self.legend, source_legend)
        for image, mask in zip(pairs, masks, strict=True):
            self._labels[indices[image]] = SparseLabelArray.from_mask(mask, class_numbers)
        self.remaining_steps = STEPS_AFTER_CHANGE
        self.save_changes()
        self._imported_names += [self.images.names[indices[image]] for image in pairs]


def load_segmenter(path: Path) -> CokeNetSegmenter:
    """Load a model file, which must hold a fitted segmenter."""
    from coalscope import CokeNetSegmenter, load  # deferred: they import JAX

    estimator = load(path)
    if not (isinstance(estimator, CokeNetSegmenter) and hasattr(estimator, "classes_")):
        raise CoalscopeError(
            f"{path} holds a {type(estimator).__name__}, but strokes need a fitted segmenter."
        )
    return estimator


def parse_length(text: str) -> float:
    """Parse a length, in µm. A bare number is in µm, and a comma may be the decimal separator.

    Examples
    --------
    >>> parse_length("100"), parse_length("0,5 mm"), parse_length("200nm")
    (100.0, 500.0, 0.2)
    """
    normalized = normalize("NFKC", text).strip().lower()
    if re.match(r"[1-9]\d{0,2}[.,]\d{3}\b", re.sub(r"[^\d.,]", " ", normalized)):
        raise CoalscopeError(
            f"In {text!r} the separator may mark decimals or thousands. Type it another way."
        )
    match = re.fullmatch(r"(\d*[.,]?\d+)\s*(\w*?)s?", normalized)
    if not match or match[2] not in _MICROMETERS_PER_UNIT:
        raise CoalscopeError(f"{text!r} is not a length. Drag again, and type one such as 100 µm.")
    return float(match[1].replace(",", ".")) * _MICROMETERS_PER_UNIT[match[2]]


def _is_similar_size(first: Size, second: Size) -> bool:
    return all(max(a / b, b / a) <= _MAX_SIZE_RATIO for a, b in zip(first, second, strict=True))


def _list_stroke_files(root: Path) -> dict[str, Path]:
    directories = walk_specimen_directories(root, []) if root.is_dir() else ()
    return {
        join_name(subdirectory, path): path
        for directory, subdirectory in directories
        for path in list_files(directory, TIFF_SUFFIXES)
    }


def _read_stroke_source(path: Path) -> tuple[Path, str]:
    """Return the path and the hash of the image that a stroke file was painted on."""
    provenance = io.provenance(path)
    try:
        source = json.loads(provenance or "")
        return (path.parent.resolve() / source["strokes_on"]).resolve(), source["image_id"]
    except KeyError, TypeError, ValueError:
        raise _create_foreign_file_error(path) from None


def _create_foreign_file_error(path: Path) -> CoalscopeError:
    return CoalscopeError(
        f"{path} was not painted in this directory. Move it out, and import it with --strokes."
    )


def _match_annotations(images: Path, strokes: Path, notes: list[str]) -> dict[Path, Path]:
    """Return the annotation file of each image, from the same subdirectory of `strokes`."""
    pairs: dict[Path, Path] = {}
    directories = walk_specimen_directories(images, []) if images.is_dir() else [(images, "")]
    for directory, subdirectory in directories:
        has_images = directory.is_file() or list_files(directory, IMAGE_SUFFIXES)
        if has_images and (not subdirectory or (strokes / subdirectory).is_dir()):
            pairing = io.find_pairs(directory, strokes / subdirectory)
            if pairing.clashes:
                raise CoalscopeError(next(iter(pairing.clashes.values())))
            pairs.update(pairing.pairs)
            if images.is_dir():
                notes += [
                    f"{mask} is not used: no image has its name." for mask in pairing.lone_masks
                ]
    if not pairs:
        raise CoalscopeError(f"Nothing in {strokes} is named after an image in {images}.")
    return pairs
