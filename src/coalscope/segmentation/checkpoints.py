"""The state of a run in one file, which is replaced atomically, so that a killed run can resume."""

import json
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from numbers import Integral
from pathlib import Path
from typing import Any

import jax
import numpy as np

from coalscope._utils.atomic_write import open_atomic
from coalscope._utils.errors import CoalscopeError
from coalscope._utils.hashing import hash_parts
from coalscope.inference.architecture import Weights
from coalscope.inference.model import SegmentationModel
from coalscope.segmentation.config import TrainingConfig
from coalscope.segmentation.progress import TrainingProgress
from coalscope.segmentation.steps import TrainingState
from coalscope.segmentation.training_set import Example

# The stored key of each field of `TrainingProgress`. They are the same in every version.
_PROGRESS_KEYS = {
    "step": "step",
    "fraction": "progress",
    "seconds": "seconds",
    "best_iou": "best_iou",
    "is_batch_norm_frozen": "frozen",
    "class_iou": "class_iou",
    "recent_losses": "losses",
    "history": "history",
}
# The fields of `TrainingConfig` that a resumed run may change. The shapes stand for the network.
_UNHASHED_FIELDS = ("network", "checkpoint", "verbose", "n_jobs", "incremental")


class ForeignCheckpointError(CoalscopeError):
    """The checkpoint belongs to another run."""


def compute_run_id(
    config: TrainingConfig, model: SegmentationModel, examples: Iterable[Example]
) -> str:
    """Hash the settings, the examples and a warm start's weights. Stored ids fix the encoding."""

    def generate_parts() -> Iterator[str | np.ndarray]:
        names = sorted(field.name for field in fields(config))
        settings = {name: getattr(config, name) for name in names if name not in _UNHASHED_FIELDS}
        if not isinstance(config.random_state, Integral):
            settings["random_state"] = None  # a generator's repr is its address
        yield repr((settings, model.architecture.shapes))
        for image, labels in examples:
            for array in image[:][..., : model.preprocessing.channels], labels[:]:
                yield from (repr(array.shape), array)
        for name, shape in model.architecture.shapes if config.warm_start else ():
            yield from (repr(shape), model.weights[name])

    return hash_parts(generate_parts())


@dataclass(frozen=True)
class Checkpoint:
    """The checkpoint file of the run `run_id`. Only `_migrate_archive` uses `compute_legacy_id`."""

    path: Path
    run_id: str
    compute_legacy_id: Callable[[], str]

    def write(
        self, state: TrainingState, best_weights: Weights, progress: TrainingProgress
    ) -> None:
        """Replace the file."""
        values = {key: getattr(progress, name) for name, key in _PROGRESS_KEYS.items()}
        record = json.dumps({"run_id": self.run_id, "progress": values})
        arrays = _flatten_arrays(state, best_weights)
        with open_atomic(self.path, overwrite=True) as temporary, temporary.open("wb") as file:
            np.savez(file, record=record, **arrays)

    def read(self, template: TrainingState) -> tuple[TrainingState, Weights, TrainingProgress]:
        """Return the arguments of `write`, with the arrays in the structure of `template`."""
        keys = list(_flatten_arrays(template, template.weights))
        try:
            with self.path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
                archive = dict(file)
            if "record" in archive:
                record = json.loads(str(archive["record"]))
            else:
                record, archive = self._migrate_archive(archive, keys)
            if record["run_id"] == self.run_id:
                structure = jax.tree.structure((template, template.weights))
                state, best_weights = jax.tree.unflatten(structure, [archive[key] for key in keys])
                values = {name: record["progress"][key] for name, key in _PROGRESS_KEYS.items()}
                return state, best_weights, TrainingProgress(**values)
        except (zipfile.BadZipFile, KeyError, ValueError) as error:
            raise CoalscopeError(
                f"{self.path} is not a whole checkpoint. Delete it, or choose another path."
            ) from error
        raise ForeignCheckpointError(
            f"{self.path} is the checkpoint of a run with other images, masks or settings. "
            "Delete it to start a new run, or choose another path."
        )

    def _migrate_archive(
        self, archive: dict[str, np.ndarray], keys: list[str]
    ) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Convert a checkpoint of 0.1.0 or 0.2.0, which numbered the arrays in tree order.

        Version 0.1.0 also stored no `class_iou`, and hashed a mosaic whole instead of by tiles.
        """
        notes = json.loads(str(archive.pop("notes")))
        is_same_run = notes["run"] == self.run_id or notes["run"] == self.compute_legacy_id()
        record = {
            "run_id": self.run_id if is_same_run else notes["run"],
            "progress": {"class_iou": []} | notes["notes"],
        }
        arrays = [archive[f"arr_{index}"] for index in range(len(archive))]
        return record, dict(zip(keys, arrays, strict=False))


def _flatten_arrays(state: TrainingState, best_weights: Weights) -> dict[str, Any]:
    """Return the arrays in tree order, under keys such as ``weights/head/bias``."""
    trees = {"weights": state.weights, "optimizer": state.optimizer, "best": best_weights}
    return {
        f"{prefix}/{jax.tree_util.keystr(path, simple=True, separator='/')}": array
        for prefix, tree in trees.items()
        for path, array in jax.tree.leaves_with_path(tree)
    }
