"""The inference plan: every decision that is made about an image before a model sees it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from coalscope._utils.hashing import hash_file
from coalscope._utils.validation import check_pixel_size
from coalscope.conditions import (
    Assessment,
    Conditions,
    Mirror,
    Sample,
    Shading,
    read_mirror,
    remove_shading,
)
from coalscope.conditions.sample import get_sampled_rows
from coalscope.data import Micrograph
from coalscope.data.intensity import IntensityRange
from coalscope.data.marks import ImageMarks, Mark
from coalscope.io.dataset import ImageDataset, Images


class TrainingContext(Protocol):
    """What planning needs to know of a model."""

    @property
    def conditions(self) -> Conditions | None:
        """The training images' light and material. Without them, no image is assessed."""

    @property
    def intensity(self) -> IntensityRange | None:
        """The range of values that a model without `conditions` accepts."""

    @property
    def pixel_size(self) -> float | None:
        """The pixel size in µm to which images are resampled."""

    @property
    def marks(self) -> Sequence[Mark]:
        """The excluded regions and scale bars that were marked during labelling."""

    @property
    def match_light(self) -> bool:
        """Whether the model's settings allow a light correction."""

    @property
    def force(self) -> bool:
        """Whether the model's settings allow unfamiliar images."""


@dataclass(frozen=True, eq=False)
class InferenceOptions:
    """The options of one run, as `coalscope.mosaic.segment_file` documents them."""

    pixel_size: float | None = None
    plane: int | None = None
    mirror: Mirror | None = None
    match_light: bool = True
    force: bool = False
    window: int | None = None
    stride: int | None = None

    def __post_init__(self) -> None:
        check_pixel_size(self.pixel_size)

    @cached_property
    def shading(self) -> Shading | None:
        """The flat field of `mirror`, which is read on first use."""
        return read_mirror(self.mirror)


DEFAULT_OPTIONS = InferenceOptions()


@dataclass(frozen=True, eq=False)
class ImagePlan:
    """How one image is prepared for a model. The default plan changes and refuses nothing."""

    name: str = Micrograph.name
    marks: ImageMarks = field(default_factory=ImageMarks)
    pixel_size: float | None = None
    shading: Shading | None = None
    assessment: Assessment | None = None
    force: bool = False

    def check(self) -> None:
        """Raise `UnfamiliarImageError` if the image is unfamiliar, unless `force` is set."""
        if self.assessment and not self.force:
            self.assessment.check(self.name)

    def warn(self) -> None:
        """Call `check`, then issue a `DoubtfulImageWarning` unless the image is familiar."""
        if self.assessment:
            self.assessment.heed(self.name, self.force)

    def prepare(self, image: Micrograph) -> Micrograph:
        """Return a lazy view of `image` with the marks, the pixel size and the flat field."""
        image = self.marks.apply(image)
        image = replace(image, pixel_size=self.pixel_size or image.pixel_size)
        return remove_shading(image, self.shading)

    def apply(self, image: Micrograph) -> Micrograph:
        """Return the view from `prepare`, with the light corrected too."""
        image = self.prepare(image)
        return self.assessment.corrected(image) if self.assessment else image


class ImageInspection(NamedTuple):
    """An image's plan before its assessment, and the sample to assess if there are conditions."""

    plan: ImagePlan
    sample: Sample | None


def plan_inference(
    model: TrainingContext,
    images: Images,
    options: InferenceOptions = DEFAULT_OPTIONS,
    groups: Sequence[Hashable] | None = None,
) -> list[ImagePlan]:
    """Plan each image. Only images with the same value in `groups` may share a light correction.

    An unfamiliar image gets a plan too. It is refused by `ImagePlan.check`.
    """
    dataset = images if isinstance(images, ImageDataset) else ImageDataset(images, options.plane)
    inspections = [inspect_image(model, dataset, index, options) for index in range(len(dataset))]
    return plan_inspected(model, inspections, options, groups)


def inspect_image(
    model: TrainingContext, images: ImageDataset, index: int, options: InferenceOptions
) -> ImageInspection:
    """Run the stage of `plan_inference` that reads ``images[index]``."""
    source = images.items[index]
    needs_id = isinstance(source, str | PathLike) and any(mark.image_id for mark in model.marks)
    image_id = hash_file(Path(source)) if needs_id else ""  # type: ignore[arg-type]
    with images.open(index) as image:
        plan = replace(plan_geometry(model, image, options, image_id), name=images.get_name(index))
        image = plan.prepare(image)
        if model.conditions:
            return ImageInspection(plan, Sample.from_image(image, model.pixel_size))
        if model.intensity:
            _check_intensity(image, model.intensity, model.pixel_size)
        return ImageInspection(plan, None)


def plan_geometry(
    model: TrainingContext, image: Micrograph, options: InferenceOptions, image_id: str = ""
) -> ImagePlan:
    """Return the part of the plan that needs no pixels. `image_id` is the hash of the file."""
    if not (model.conditions and model.conditions.mirror):
        # A mirror that cannot measure the light is useless unless it has the image's size.
        remove_shading(image, options.shading, required=True)
    marks = ImageMarks.from_marks(image, image_id, model.marks)
    return ImagePlan(
        name=image.name,
        marks=marks,
        pixel_size=options.pixel_size or marks.pixel_size or image.pixel_size,
        shading=options.shading,
        force=options.force or model.force,
    )


def plan_inspected(
    model: TrainingContext,
    inspections: Sequence[ImageInspection],
    options: InferenceOptions,
    groups: Sequence[Hashable] | None = None,
) -> list[ImagePlan]:
    """Run the stage of `plan_inference` that assesses the samples. It reads no image."""
    if model.conditions is None:
        return [plan for plan, _ in inspections]
    assessments = model.conditions.assess_samples(
        [sample for _, sample in inspections if sample],
        groups=groups,
        match_light=options.match_light and model.match_light,
        mirror=options.shading,
    )
    return [
        replace(plan, assessment=assessment)
        for (plan, _), assessment in zip(inspections, assessments, strict=True)
    ]


def _check_intensity(
    image: Micrograph, intensity: IntensityRange, pixel_size: float | None
) -> None:
    """Refuse values on another scale, which a model without conditions cannot convert."""
    blocks = (np.asarray(image[rows]) for rows in get_sampled_rows(image, pixel_size))
    intensity.check_image(np.array([(block.min(), block.max()) for block in blocks]), image.name)
