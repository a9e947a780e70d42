"""Training a model on files."""

import secrets
import warnings
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from glob import escape
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

import coalscope
from coalscope import io, save
from coalscope._utils.atomic_write import FilePath, open_atomic
from coalscope._utils.errors import CoalscopeError
from coalscope._utils.hashing import hash_file
from coalscope.data.legend import Class
from coalscope.data.selection import infer_strokes_option
from coalscope.io.dataset import ImageDataset
from coalscope.io.listing import (
    IMAGE_SUFFIXES,
    find_unreadable_images,
    list_files,
    list_visible_entries,
)
from coalscope.io.specimens import Patterns, assign_specimens
from coalscope.mosaic.models import is_segmenter
from coalscope.workflows.models import Model, Scored, describe_class_matching, load_fitted_model

_TEST_FOLD_COUNT = 4  # one fold is held out to score a classifier
_TUNING_FOLD_COUNT = 5  # for the classifier's own cross-validation


def train_classifier(
    folder: FilePath,
    output: FilePath,
    *,
    specimens: Patterns | None = None,
    plane: int | None = None,
    overwrite: bool = False,
    **parameters: object,
) -> Scored:
    """Score a `MaceralClassifier` on a held-out quarter, and save one trained on all the images.

    Parameters
    ----------
    folder : path
        A directory with a subdirectory of images for each class.
    output : path
        The model file.
    specimens : dict of str to list of str, optional
        Patterns for the file names of each specimen, such as ``{"A": ["a_*"]}``. Whole specimens
        are then held out, in as many folds as possible.
    plane : int, optional
        The index of the image to read from each stack.
    overwrite : bool, default=False
        Whether to replace `output` if it exists.
    **parameters
        Those of `MaceralClassifier`.

    Returns
    -------
    Scored
        The model, its held-out scores, and each file that was not used.

    Examples
    --------
    >>> train_classifier("patches", "new.model").notes
    ['Held-out scores on 3 of 10 images:']
    """
    Path(output).parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(output, overwrite) as temporary_path:
        paths, y = io.read_class_folders(folder, paths=True)
        groups = np.array(assign_specimens([[path] for path in paths], specimens or {}))
        X = ImageDataset.with_cache(paths, plane)
        result = Scored(done=paths, failed=_find_unreadable_below(Path(folder)))
        unclassified = list_files(Path(folder), IMAGE_SUFFIXES)
        _note_unused(result, "in no class directory", unclassified, Path(folder))

        def fit_classifier(rows: np.ndarray) -> BaseEstimator:
            group_fold_count = _count_folds(y[rows], groups[rows], _TUNING_FOLD_COUNT)
            fold_count = group_fold_count or _count_folds(y[rows], rows, _TUNING_FOLD_COUNT) or 2
            model = coalscope.MaceralClassifier(cv=fold_count).set_params(**parameters)
            return model.fit(X.select(rows), y[rows], groups[rows] if group_fold_count else None)

        result.model = model = fit_classifier(np.arange(len(y)))
        model.trained_on_ = {"images": len(y)}
        model.training_files_ = [hash_file(path) for path in paths]
        try:
            train, test = _split_samples(y, groups if specimens else None, model.random_state)
            result.add_scores(y[test], fit_classifier(train).predict(X.select(test)))
            model.trained_on_["held_out_accuracy"] = float(result.overall)
            result.notes.append(f"Held-out scores on {len(test)} of {len(y)} images:")
        except CoalscopeError as error:
            result.notes.append(f"The model is untested, as nothing can be held out. {error}")
        save(model, temporary_path)
    return result


def _find_unreadable_below(directory: Path) -> list[tuple[Path, Exception]]:
    failures: list[tuple[Path, Exception]] = [*find_unreadable_images(directory)]
    for entry in list_visible_entries(directory):
        if entry.is_dir():
            failures += _find_unreadable_below(entry)
    return failures


def _note_unused(result: Scored, reason: str, paths: list[Path], root: Path) -> None:
    if paths:
        names = [path.relative_to(root if root.is_dir() else root.parent) for path in paths]
        result.notes.append(f"Not used ({reason}): {', '.join(map(Path.as_posix, names))}.")


def _count_folds(y: np.ndarray, groups: np.ndarray, limit: int) -> int:
    """Return the most folds of whole `groups` that all leave every class in training, or 0."""
    max_count = min(limit, len(set(groups)), *np.unique(y, return_counts=True)[1])
    for fold_count in range(max_count, 1, -1):
        splits = StratifiedGroupKFold(fold_count).split(y, y, groups)
        if all(set(y[train]) == set(y) for train, _ in splits):
            return fold_count
    return 0


def _split_samples(
    y: np.ndarray, groups: np.ndarray | None, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return training and test indices. With `groups`, the test fold has the most classes."""
    if groups is None:
        if np.unique(y, return_counts=True)[1].max() < _TEST_FOLD_COUNT:
            raise CoalscopeError(f"Every class has fewer than {_TEST_FOLD_COUNT} images.")
        return next(StratifiedKFold(_TEST_FOLD_COUNT, shuffle=True, random_state=seed).split(y, y))
    if not (fold_count := _count_folds(y, groups, _TEST_FOLD_COUNT)):
        raise CoalscopeError("Each class must lie in at least two specimens.")
    splits = StratifiedGroupKFold(fold_count).split(y, y, groups)
    return max(splits, key=lambda split: len(set(y[split[1]])))


def train_segmenter(
    images: FilePath,
    masks: FilePath,
    output: FilePath,
    *,
    names: Mapping[Class, str] | None = None,
    ignore: Class | None = None,
    earlier: Model | None = None,
    mirror: FilePath | None = None,
    plane: int | None = None,
    overwrite: bool = False,
    **parameters: object,
) -> Scored:
    """Train a `CokeNetSegmenter` on the images that have masks or strokes, and save it.

    Until it ends, a checkpoint lies beside `output`, from which the same call resumes.

    Parameters
    ----------
    images, masks : path
        Each a file or a directory. They are paired by name, within subdirectories too.
    output : path
        The model file.
    names : dict, optional
        A name for each class, by its value, color or name in the masks.
    ignore : int or str, optional
        The class that means "not labelled".
    earlier : fitted segmenter, or the path of one, optional
        A model to continue from. Its classes are matched by name, and new ones are added.
    mirror : path, optional
        An image of a mirror or a reflectance standard, under the same light as `images`.
    plane : int, optional
        The index of the image to read from each stack.
    overwrite : bool, default=False
        Whether to replace `output` if it exists.
    **parameters
        Those of `CokeNetSegmenter`, such as ``max_time``.

    Returns
    -------
    Scored
        The model, each class's held-out IoU (NaN if untested), and each file that was not used.

    Raises
    ------
    CoalscopeError
        If `max_time` leaves too few steps to train. No model is then saved.

    Examples
    --------
    >>> done = train_segmenter("images", "masks", "b.model", earlier="segmenter.model", max_steps=2)
    >>> done.scores.index.tolist()
    ['pore', 'wall']
    """
    output = Path(output)
    names = names or {}
    result = Scored()
    output.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(output, overwrite) as temporary_path:
        model = _create_segmenter(earlier).set_params(**parameters)
        mask_paths = _pair_inputs(Path(images), Path(masks), mirror, plane, result)
        known_legend = getattr(model, "legend_", None)
        strokes = infer_strokes_option([ignore, *names])
        y = io.MaskSet(
            mask_paths, like=known_legend, images=result.done, strokes=strokes, plane=plane
        )
        y.legend = y.legend.renamed(names)
        if ignore is not None:
            y.legend = y.legend.marked(ignore, "unlabelled")
            model.set_params(ignore_label=y.legend.labels(ignore)[0])
        if known_legend:
            result.notes.append(describe_class_matching(y.legend, known_legend))
        if _fit_or_resume(model, ImageDataset(result.done, plane), y, mirror, output):
            result.notes.append("Resumed a run that was stopped.")
        if not model.trained_on_["finished"]:
            result.notes.append(
                f"The model is untrained after {model.trained_on_['steps']} step(s). Its scores "
                "and labels mean little, and reports will say so."
            )
        model.training_files_ = sorted({*model.training_files_, *map(hash_file, result.done)})
        if model.ignore_label in model.classes_.tolist():  # a class of the earlier model
            model.set_params(ignore_label=None)
        save(model.set_params(checkpoint=None, warm_start=False), temporary_path)
    for checkpoint in _list_checkpoints(output):
        checkpoint.unlink()
    scores = pd.Series(model.validation_scores_, dtype=float).rename(model.legend_.names)
    result.model = model
    result.scores = scores.to_frame("held-out IoU")
    result.overall = scores.mean()
    return result


def _create_segmenter(initial_model: Model | None) -> BaseEstimator:
    if initial_model is None:
        return coalscope.CokeNetSegmenter()
    if not is_segmenter(model := load_fitted_model(initial_model)):
        raise CoalscopeError(
            f"{initial_model} is a classifier, and cannot be trained further as a segmenter."
        )
    return copy(model).set_params(warm_start=True, max_time=None, max_steps=None, epochs=None)


def _pair_inputs(
    images: Path, masks: Path, mirror: FilePath | None, plane: int | None, result: Scored
) -> list[Path]:
    """Return the paths of the masks, and record their images and every unused file in `result`."""
    mask_paths = []
    unmasked = []
    for image_source, mask_source in _pair_directories(images, masks, result):
        pairs = io.find_pairs(image_source, mask_source)
        unmasked += [path for path in pairs.lone_images if not (mirror and path.samefile(mirror))]
        if pairs.pairs or pairs.clashes:
            with warnings.catch_warnings(record=True, action="always") as caught:
                warnings.filterwarnings("ignore", "Using the")  # `unmasked` names every image
                X, y = io.read_pairs(image_source, mask_source, paths=True, plane=plane)
            result.notes += [str(warning.message) for warning in caught]
            result.done += X
            mask_paths += y
        _note_unused(result, "no image", pairs.lone_masks if images.is_dir() else [], masks)
        for source in dict.fromkeys([image_source, mask_source]):
            result.failed += find_unreadable_images(source)
    if not mask_paths:
        io.read_pairs(images, masks, paths=True, plane=plane)  # raises the error that says why
    image_count = len(result.done) + len(unmasked)
    _note_unused(result, f"no mask; {len(unmasked)} of {image_count} images", unmasked, images)
    return mask_paths


def _pair_directories(images: Path, masks: Path, result: Scored) -> list[tuple[Path, Path]]:
    """Return `images` with `masks`, and their subdirectories of equal names. Note the others."""
    if not (images.is_dir() and masks.is_dir()):
        return [(images, masks)]
    image_names, mask_names = (
        [
            entry.name
            for entry in list_visible_entries(directory)
            if entry.is_dir() and not (entry.samefile(images) or entry.samefile(masks))
        ]
        for directory in (images, masks)
    )
    pairs = [(images, masks)]
    for name in image_names:
        if name in mask_names:
            pairs += _pair_directories(images / name, masks / name, result)
    unpaired = [images / name for name in image_names if name not in mask_names]
    _note_unused(result, "no subdirectory of masks", unpaired, images)
    unpaired = [masks / name for name in mask_names if name not in image_names]
    _note_unused(result, "no subdirectory of images", unpaired, masks)
    return pairs


def _list_checkpoints(output: Path) -> list[Path]:
    return sorted(output.parent.glob(f"{escape(output.name)}.{'[0-9a-f]' * 8}.checkpoint"))


def _fit_or_resume(
    model: BaseEstimator, X: ImageDataset, y: io.MaskSet, mirror: FilePath | None, output: Path
) -> bool:
    """Fit `model`, and return whether it resumed one of the checkpoints beside `output`.

    A checkpoint of other data or settings is left for its own job, and never blocks this one.
    """
    from coalscope.segmentation.checkpoints import ForeignCheckpointError  # imports JAX

    def fit_model(checkpoint: Path) -> None:
        try:
            with warnings.catch_warnings(action="error", category=ConvergenceWarning):
                model.set_params(checkpoint=checkpoint).fit(X, y, mirror=mirror)
        except ConvergenceWarning as warning:
            checkpoint.unlink()  # that run is over, so resuming it would fail in the same way
            raise CoalscopeError(f"{warning} No model was saved.") from None

    for checkpoint in _list_checkpoints(output):
        with suppress(ForeignCheckpointError):
            fit_model(checkpoint)
            return True
    fit_model(Path(f"{output}.{secrets.token_hex(4)}.checkpoint"))
    return False
