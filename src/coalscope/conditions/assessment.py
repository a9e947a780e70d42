"""The correction that an image gets, and how far it is out of the training distribution."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from coalscope._utils.errors import CoalscopeError
from coalscope.conditions.light import CorrectedView, Light
from coalscope.data import BoundingBox, Micrograph

type Familiarity = Literal["familiar", "doubtful", "unfamiliar"]


class DoubtfulImageWarning(UserWarning):
    """An image was labelled, but it differs from the training images or its light is uncertain."""


class UnfamiliarImageError(CoalscopeError):
    """An image is out of the training distribution, and was not labelled."""


@dataclass(frozen=True)
class Assessment:
    """How one image compares with a model's training images.

    Attributes
    ----------
    light : Light
        The exposure, white balance, gamma and bit depth that are undone.
    familiarity : {"familiar", "doubtful", "unfamiliar"}
        A doubtful image is labelled with a warning, and an unfamiliar one is refused.
    reason : str
        Why the image is not familiar, or "".
    strangeness : float
        Its novelty score: its distance from the training images. Over 1 it is doubtful.
    doubtful_share : float
        The fraction of its area that is unlike any part of the training images.
    doubtful_regions : tuple of BoundingBox
        That area, as (top, left, bottom, right) in the image's own pixels.
    scale : float
        The factor by which it is resampled to the training images' pixel size.
    shading : bool
        Whether it is flat-field corrected.
    measured : bool
        Whether the gains are measured from a pair of mirror images, and not estimated.

    Examples
    --------
    >>> assessment = Assessment(Light(gains=(0.8,)), "doubtful", "its texture is unusual")
    >>> assessment.describe()
    'corrected: exposure x0.80; doubtful: its texture is unusual'
    >>> Assessment.from_json(assessment.as_json()) == assessment
    True
    """

    light: Light = field(default_factory=Light)
    familiarity: Familiarity = "familiar"
    reason: str = ""
    strangeness: float = 0.0
    doubtful_share: float = 0.0
    doubtful_regions: tuple[BoundingBox, ...] = ()
    scale: float = 1.0
    shading: bool = False
    measured: bool = False

    @property
    def corrections(self) -> str:
        """What is corrected, in words, or "" if the image is unchanged."""
        parts = ["shading"] if self.shading else []
        if light := self.light.describe():
            parts.append(f"{light} (measured)" if self.measured else light)
        if self.scale != 1:
            parts.append(f"resampled x{self.scale:.3g}")
        return ", ".join(parts)

    def describe(self) -> str:
        """Return the corrections and any doubt in one line, or "" if there are none."""
        parts = {"corrected": self.corrections, self.familiarity: self.reason}
        return "; ".join(f"{heading}: {text}" for heading, text in parts.items() if text)

    def check(self, name: str) -> None:
        """Raise `UnfamiliarImageError` if the image, which messages call `name`, is unfamiliar."""
        if self.familiarity == "unfamiliar":
            raise UnfamiliarImageError(
                f"{name} is unlike the training images: {self.reason}. Check that this is the "
                "right model, or train it on such images. To label it anyway, set force=True "
                "(--force)."
            )

    def heed(self, name: str, force: bool = False) -> None:
        """Call `check` unless `force` is set, and warn if the image is not familiar."""
        if not force:
            self.check(name)
        if self.reason:
            message = f"{name} is {self.familiarity}: {self.reason}. Check its labels."
            warnings.warn(message, DoubtfulImageWarning, stacklevel=4)

    def corrected(self, image: Micrograph) -> Micrograph:
        """Return a view of `image` whose light is undone as its pixels are read."""
        white = image.white if self.light.is_same else None
        return replace(image, pixels=CorrectedView(image, self.light), white=white)

    def as_json(self) -> dict[str, Any]:
        """Return the record that label files store. Its keys are part of their format."""
        return {
            "corrections": self.corrections,
            "familiarity": self.familiarity,
            "reason": self.reason,
            "strangeness": self.strangeness,
            "doubtful_share": self.doubtful_share,
            "doubtful_regions": [list(box) for box in self.doubtful_regions],
            "scale": self.scale,
            "shading": self.shading,
            "measured": self.measured,
            "gains": list(self.light.gains),
            "gamma": self.light.gamma,
            "white": self.light.white,
            "trained_white": self.light.trained_white,
            "trained_dtype": self.light.trained_dtype,
        }

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        """Rebuild an assessment from `record`, which `as_json` returned."""
        light = Light(
            gains=tuple(record["gains"]),
            gamma=record["gamma"],
            white=record["white"],
            trained_white=record["trained_white"],
            trained_dtype=record["trained_dtype"],
        )
        return cls(
            light,
            familiarity=record["familiarity"],
            reason=record["reason"],
            strangeness=record["strangeness"],
            doubtful_share=record["doubtful_share"],
            doubtful_regions=tuple(BoundingBox(*box) for box in record["doubtful_regions"]),
            scale=record["scale"],
            shading=record["shading"],
            measured=record.get("measured", False),
        )
