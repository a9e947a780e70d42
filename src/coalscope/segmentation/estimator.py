"""The scikit-learn estimator, which translates to and from the config and the model."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass, fields
from itertools import zip_longest
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import DTypeLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

import coalscope
from coalscope._utils.atomic_write import FilePath
from coalscope._utils.hashing import hash_object
from coalscope.conditions import Assessment, Mirror, read_mirror
from coalscope.data import Legend, Micrograph
from coalscope.data.labels import encode_classes
from coalscope.data.micrograph import Pixels
from coalscope.inference import outputs
from coalscope.inference.architecture import Network
from coalscope.inference.model import SegmentationModel, create_tiling
from coalscope.inference.outputs import Groups, Maps
from coalscope.inference.plan import InferenceOptions, plan_inference
from coalscope.inference.preprocessing import Preprocessing
from coalscope.io.dataset import ImageDataset, Images
from coalscope.segmentation.config import TrainingConfig
from coalscope.segmentation.initialization import resolve_architecture
from coalscope.segmentation.labels import MaskEncoder, Masks
from coalscope.segmentation.progress import TrainingResult, TrainingSummary
from coalscope.tiling import Bands


@dataclass(eq=False, repr=False)
class CokeNetSegmenter(BaseEstimator):
    """Label every pixel of an image, with a network trained on images and their masks.

    The default is a lighter variant of Coke-Net, and `paper` gives the published one. The
    example trains a tiny network for two steps, which is too few to learn: for real work, use the
    defaults.

    Parameters
    ----------
    network : str, flax.nnx.Module or callable
        A name in `coalscope.networks.NETWORKS`; a module from images ``(n, H, W, C)`` to logits
        ``(n, H, W, classes)``; or a constructor of one, called as ``network(channels, outputs,
        rngs=rngs)``, where two classes are one output.
    max_time : float, optional
        The seconds that `fit` may take, compilation included.
    ignore_label : optional
        The mask value that means "not labelled".
    random_state : int, optional
        The seed. Without `max_time`, it repeats a run on the CPU.
    max_steps, epochs : int, optional
        Further limits; the first to be reached ends training. With none, it takes 1,500 steps.
        An epoch samples as many pixels as the training images hold.
    widths : sequence of int, optional
        The channels of each level of the network, from the finest to the bridge.
    crop_size, batch_size : int
        The side of a training crop, a multiple of 32, and the number of crops in a step. With
        strokes, there are twice as many crops, two thirds as wide.
    optimizer : {"muon", "adam"}
        Muon for the hidden kernels with Adam for the rest, or Adam alone.
    learning_rate : float, optional
        By default 0.01 for Muon and 0.002 for Adam, and 0.3 times that on a warm start.
    schedule : {"anneal", "constant"}
        "anneal" decays the learning rate to 0 as the limit is reached.
    loss : {"focal+dice", "focal", "cross-entropy"}
        The loss function.
    focal_gamma : float
        The focal loss's exponent, which lowers the weight of easy pixels.
    focal_alpha : float or sequence of float, optional
        A weight for each class or, for two classes, that of the second (from 0 to 1).
    class_balance : float
        The fraction of crops whose class is drawn uniformly instead of by area.
    augment : bool
        Whether crops are flipped, rotated, zoomed and changed in intensity and sharpness.
    validation : {"strips", "images"}
        What is held out of training: the bottom of each image (or whole strokes, where the masks
        are strokes), or whole images.
    validation_fraction : float
        The fraction to hold out, from 0 to 0.5.
    n_validations : int
        The number of rows in `history_`, spread evenly over the run.
    keep_best : bool
        Whether to keep the weights that validated best instead of the last.
    warm_start : bool
        Whether `fit` continues from the fitted weights and preprocessing. Classes may be added.
    checkpoint : path, optional
        A file written every 20 seconds. The same `fit`, run again, resumes from it.
    mixed_precision : bool, optional
        Whether training computes in bfloat16. By default it does on a GPU that has it. False also
        keeps prediction on a GPU in float32.
    tile_size, overlap : int
        The longest side of a tile at prediction, a multiple of 32, and the pixels that adjacent
        tiles share.
    flip_average : bool
        Whether prediction averages the four flips of each tile (test-time augmentation).
    match_light : bool
        Whether prediction corrects a change of exposure, white balance or gamma. Bit depth and a
        stated pixel size are matched either way.
    force : bool
        Whether out-of-distribution images are labelled with a warning instead of refused.
    verbose : bool, optional
        Whether to show a progress bar. By default it shows on a terminal or in a notebook.
    n_jobs : int, optional
        The number of threads that sample crops or predict tiles. By default, one for each core.

    Attributes
    ----------
    classes_ : ndarray
        The mask values, sorted.
    legend_ : Legend
        The classes' names, colors and roles, which `predict` attaches to its masks.
    validation_scores_ : dict
        Each label's IoU on the held-out pixels, or NaN if it has none.
    trained_on_ : dict
        The numbers of ``images``, ``labelled_pixels`` and ``steps`` (a warm start's earlier ones
        included), and ``finished``: whether training ran to its end, after at least 50 steps.
    history_ : dict of lists
        ``step``, ``seconds``, ``loss`` and ``validation_iou`` (NaN if none) of the last `fit`.
    n_channels_, n_steps_ : int
        The number of image channels, and of steps since the last `fit` began.
    weights_ : dict of ndarrays
        The network's arrays, by name.
    moments_ : list of ndarrays or None
        The optimizer's state, which one `partial_fit` passes to the next.
    preprocessing_ : Preprocessing
        The intensity standardization and the pixel size.
    conditions_ : Conditions or None
        The light and material of the training images. A model with None, such as one from version
        0.1.0, corrects and refuses nothing.
    marks_ : sequence of Mark
        The regions, such as scale bars, that were excluded in ``coalscope label``.
    model_id_ : str
        A hash of the learned state, which label files record.

    References
    ----------
    Wang, Kan, Zhang and Sun, Int. J. Netw. Dyn. Intell. 3, 100022 (2024).

    Examples
    --------
    >>> from coalscope import datasets
    >>> image, mask = datasets.make_coke_section((64, 64), random_state=0)
    >>> model = CokeNetSegmenter(widths=(4, 8), max_steps=2).fit([image], [mask])
    >>> model.predict([image]).legend.names[0]
    'pore'
    """

    conditions_ = moments_ = None
    marks_ = ()
    two_tile_sides_ = True  # `Tiling.two_sides`; models of format 1 store False

    network: Network = "cokenet"
    max_time: float | None = None
    ignore_label: object = None
    random_state: int | np.random.RandomState | None = None
    _: KW_ONLY
    max_steps: int | None = None
    epochs: int | None = None
    widths: Sequence[int] | None = None
    crop_size: int = 96
    batch_size: int = 8
    optimizer: str = "muon"
    learning_rate: float | None = None
    schedule: str = "anneal"
    loss: str = "focal+dice"
    focal_gamma: float = 2.0
    focal_alpha: float | Sequence[float] | None = None
    class_balance: float = 0.5
    augment: bool = True
    validation: str = "strips"
    validation_fraction: float = 0.1
    n_validations: int = 10
    keep_best: bool = False
    warm_start: bool = False
    checkpoint: FilePath | None = None
    mixed_precision: bool | None = None
    tile_size: int = 480  # at 512 a tile needs over 32 MiB, which malloc maps anew each time
    overlap: int = 32
    flip_average: bool = False
    match_light: bool = True
    force: bool = False
    verbose: bool | None = None
    n_jobs: int | None = None

    @classmethod
    def paper(cls) -> Self:
        """Set up the published network with the published recipe, which is meant for a GPU.

        Returns
        -------
        CokeNetSegmenter
            An unfitted estimator.
        """
        return cls(
            network="cokenet-paper",
            epochs=200,
            crop_size=768,
            batch_size=2,
            optimizer="adam",
            learning_rate=1e-4,
            schedule="constant",
            loss="focal",
            class_balance=0.0,
            augment=False,
            validation="images",
            validation_fraction=0.3,
            n_validations=200,
            keep_best=True,
            tile_size=768,
        )

    def fit(self, X: Images, y: Masks, *, mirror: Mirror | None = None) -> Self:
        """Train on images and their masks.

        Parameters
        ----------
        X : collection of arrays, paths or micrographs
            The images, of any sizes.
        y : collection of arrays or paths
            A mask for each image: whole, or only strokes.
        mirror : array, path or micrograph, optional
            An image of a mirror or a reflectance standard, under the same light as `X`. It gives a
            flat-field correction and, with another at prediction, a measured light correction.

        Returns
        -------
        self
        """
        return self._fit_model(self.get_training_config(), X, y, mirror)

    def partial_fit(self, X: Images, y: Masks, *, mirror: Mirror | None = None) -> Self:
        """Continue training, on labels that may have changed and may hold new classes.

        A call takes 30 steps, unless `max_steps`, `max_time` or `epochs` is set. It holds
        nothing out for validation.

        Parameters
        ----------
        X, y, mirror
            As for `fit`.

        Returns
        -------
        self
        """
        return self._fit_model(self.get_training_config().to_incremental(), X, y, mirror)

    def get_training_config(self) -> TrainingConfig:
        """Return the validated training parameters."""
        names = [field.name for field in fields(TrainingConfig) if field.name != "incremental"]
        return TrainingConfig(**{name: getattr(self, name) for name in names})

    def get_summary(self) -> TrainingSummary:
        """Return the record of the fitted model's training."""
        check_is_fitted(self)
        record = self.trained_on_
        return TrainingSummary(
            self.n_steps_,
            record.get("images", 0),
            record.get("labelled_pixels", 0),
            is_finished=record.get("finished", True),
            image_ids=tuple(getattr(self, "training_files_", ())),
            pretrained_step_count=record.get("steps", self.n_steps_) - self.n_steps_,
            class_iou=tuple(self.validation_scores_.values()),
            history=self.history_,
        )

    def with_model(self, model: SegmentationModel, summary: TrainingSummary) -> Self:
        """Return a copy with these parameters, whose fitted state is `model` and `summary`."""
        return copy(self)._set_result(TrainingResult(model, summary))

    @property
    def class_names_(self) -> dict[int, str] | None:
        """The name or color of each label, if the masks gave any."""
        return self.legend_.given_names or None

    @property
    def pixel_size_(self) -> float | None:
        """The training images' pixel size in µm, if they stated one."""
        return self.preprocessing_.pixel_size

    def get_model(self) -> SegmentationModel:
        """Return the fitted state and the prediction settings, as `coalscope.inference` uses them.

        Returns
        -------
        SegmentationModel
            It shares its arrays with the estimator.
        """
        check_is_fitted(self)
        config = TrainingConfig(network=self.network, widths=self.widths)
        return SegmentationModel(
            architecture=resolve_architecture(config, self.n_channels_, len(self.classes_)),
            weights=self.weights_,
            preprocessing=self.preprocessing_,
            classes=self.classes_,
            legend=self.legend_,
            conditions=self.conditions_,
            marks=tuple(self.marks_),
            tiling=create_tiling(self.tile_size, self.overlap, self.two_tile_sides_),
            flip_average=self.flip_average,
            match_light=self.match_light,
            force=self.force,
            mixed_precision=self.mixed_precision,
            n_jobs=self.n_jobs,
        )

    def predict(self, X: Images, groups: Groups = None, *, mirror: Mirror | None = None) -> Maps:
        """Label every pixel, after correcting each image to the training images' conditions.

        Parameters
        ----------
        X : collection of arrays, paths or micrographs
            The images. Regions that were excluded in ``coalscope label`` are labelled "no data".
        groups : sequence, optional
            Each image's specimen. The images of a specimen may share one light correction. By
            default, each image is corrected by itself.
        mirror : path or array, optional
            An image of a mirror or a reflectance standard under the same light, for flat-field
            correction. If `fit` had one too, the light correction is measured from the pair.

        Returns
        -------
        ndarray of shape (n, H, W), or a list if the shapes or pixel sizes differ
            In the values of `classes_`, tagged with the legend and each image's pixel size.
            Pixels that hold no data get a spare value, 255 if that is free.

        Raises
        ------
        UnfamiliarImageError
            If an image is unlike the training images, unless `force` is set. One that is only
            doubtful gives a warning.
        """
        masks = outputs.predict_masks(self.get_model(), X, InferenceOptions(mirror=mirror), groups)
        return outputs.stack_maps([outputs.decode_classes(self.classes_, mask) for mask in masks])

    def predict_proba(
        self, X: Images, groups: Groups = None, *, mirror: Mirror | None = None
    ) -> Maps:
        """Return every pixel's probability of each class.

        Parameters
        ----------
        X, groups, mirror
            As for `predict`.

        Returns
        -------
        float32 array of shape (n, H, W, classes), or a list if the shapes differ
            In the order of `classes_`. All are 0 where an image holds no data.
        """
        model, options = self.get_model(), InferenceOptions(mirror=mirror)
        return outputs.stack_maps(outputs.predict_probabilities(model, X, options, groups))

    def predict_uncertainty(
        self, X: Images, groups: Groups = None, *, mirror: Mirror | None = None
    ) -> Maps:
        """Return every pixel's normalized entropy: ``-sum(p * log(p)) / log(classes)``.

        Parameters
        ----------
        X, groups, mirror
            As for `predict`.

        Returns
        -------
        float32 array of shape (n, H, W), or a list if the shapes differ
            From 0 (certain) to 1 (every class equally likely).
        """
        model, options = self.get_model(), InferenceOptions(mirror=mirror)
        return outputs.stack_maps(outputs.predict_entropy(model, X, options, groups))

    def assess(
        self, X: Images, groups: Groups = None, *, mirror: Mirror | None = None
    ) -> list[Assessment]:
        """Report what `predict` corrects in each image, and which are doubtful or unfamiliar.

        Parameters
        ----------
        X, groups, mirror
            As for `predict`.

        Returns
        -------
        list of Assessment
            One for each image. A model without `conditions_` corrects and doubts nothing.
        """
        plans = plan_inference(self.get_model(), X, InferenceOptions(mirror=mirror), groups)
        return [plan.assessment or Assessment() for plan in plans]

    def score(
        self, X: Images, y: Masks, groups: Groups = None, *, mirror: Mirror | None = None
    ) -> float:
        """Return the mean over classes of the IoU, pooled over all labelled pixels.

        The masks' classes are matched to the model's by name, where both have names. No image is
        refused.

        Parameters
        ----------
        X, y
            As for `fit`.
        groups, mirror
            As for `predict`.

        Returns
        -------
        float
            From 0 to 1.
        """
        return coalscope.metrics.mean_iou(*self.predict_aligned(X, y, groups, mirror=mirror))

    def predict_aligned(
        self, X: Images, y: Masks, groups: Groups = None, *, mirror: Mirror | None = None
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the masks `y` and the predictions for `X` under one legend, as scorers need them.

        Parameters
        ----------
        X, y, groups, mirror
            As for `score`.

        Returns
        -------
        true_masks, predicted_masks : list of ndarray
            Class indices, tagged with the legend. Pixels with no label or no data are -1.
        """
        images = ImageDataset.with_cache(X)
        options = InferenceOptions(mirror=mirror, force=True)
        predicted = outputs.predict_masks(self.get_model(), images, options, groups, warn=False)
        masks = MaskEncoder(y, images, self.ignore_label, self.classes_, self.legend_)
        return masks.align_predictions(predicted, self.classes_)

    def predict_bands(self, source: Pixels, name: str = "the image") -> Bands:
        """Predict one image from top to bottom. It need not fit in memory.

        Parameters
        ----------
        source : array-like
            Needs only ``.shape`` and ``source[a:b]``.
        name : str
            The image's name in messages.

        Yields
        ------
        first_row : int
            The index of the band's first row.
        probabilities : array of shape (rows, W, classes)
            As from `predict_proba`.
        """
        return outputs.predict_bands(self.get_model(), Micrograph.of(source, name))

    def tile_function(self, dtype: DTypeLike | None = None) -> Callable[[jax.Array], jax.Array]:
        """Return the model as a pure JAX function. It neither matches light nor refuses a tile.

        Parameters
        ----------
        dtype : dtype, optional
            How the images are stored, whose raw values the tiles hold. By default, as in `fit`.

        Returns
        -------
        callable
            Maps float32 tiles (n, H, W, C) to probabilities (n, H, W, classes).
        """
        return self.get_model().create_tile_function(dtype)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        tags.target_tags.required = True
        tags.non_deterministic = self.max_time is not None
        return tags

    def _fit_model(
        self, config: TrainingConfig, X: Images, y: Masks, mirror: Mirror | None
    ) -> Self:
        from coalscope.segmentation.trainer import train_model  # prediction needs no Optax

        create_tiling(self.tile_size, self.overlap)  # validates them before training
        initial = None
        if (config.warm_start or config.incremental) and hasattr(self, "weights_"):
            initial = TrainingResult(self.get_model(), self.get_summary(), self.moments_)
        return self._set_result(train_model(config, X, y, initial, read_mirror(mirror)))

    def _set_result(self, result: TrainingResult) -> Self:
        model, summary, self.moments_ = result
        self.classes_: np.ndarray = model.classes
        self.legend_: Legend = model.legend
        self.preprocessing_: Preprocessing = model.preprocessing
        self.weights_: dict[str, np.ndarray] = model.weights
        self.conditions_ = model.conditions
        self.marks_ = model.marks  # type: ignore[assignment]
        self.model_id_ = hash_object([model.classes, model.weights, model.preprocessing.mean])
        self.two_tile_sides_ = model.tiling.two_sides
        self.n_channels_ = model.preprocessing.channels
        self.n_steps_ = summary.step_count
        self.history_ = summary.history
        self.training_files_ = list(summary.image_ids)
        self.trained_on_: dict[str, Any] = {
            "images": summary.image_count,
            "labelled_pixels": summary.labeled_pixel_count,
            "steps": summary.total_step_count,
            "finished": summary.is_trained,
        }
        labels, _ = encode_classes(model.classes)
        self.validation_scores_ = dict(zip_longest(labels, summary.class_iou, fillvalue=math.nan))
        return self
