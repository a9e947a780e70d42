"""The transformer from stored pixel values to per cent reflectance."""

from datetime import datetime
from numbers import Real
from pathlib import PureWindowsPath
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from coalscope._utils.errors import CoalscopeError
from coalscope._utils.hashing import get_model_id, hash_object
from coalscope.data.intensity import infer_white_level
from coalscope.data.micrograph import Micrograph
from coalscope.io.dataset import ImageDataset, Images
from coalscope.reflectance import standards
from coalscope.reflectance.response import (
    BLACK_CLIP_LEVEL,
    MAX_GAMMA,
    MIN_GAMMA,
    Response,
    fit_response,
)
from coalscope.reflectance.surfaces import FRAME_GRID, evaluate_surface, get_normalized_coordinates

# Errors on a standard, in per cent reflectance. Above 2% they grow in proportion.
_OK_TOLERANCE = 0.02
_FIT_TOLERANCE = 0.06
_MIN_MOSAIC_AREA = 1.4  # frames; a smaller image of another size is a crop
_NEGLIGIBLE_SHADING = 0.03  # fraction of the highest gain
_PIXEL_SIZE_TOLERANCE = 0.02  # relative; within it, the objective is the same
_MAX_UNUSED_BITS = 2  # of the camera's range, above the bits that the standards fill
_DRIFT_COLUMNS = ["checked_at", "standard", "certified", "measured", "drift", "ok"]


class ReflectanceCalibration(TransformerMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Learn a camera's gamma, black level and shading from standards, and read reflectance.

    With `v` a pixel's green value, `d` the dark frame's and `g` the gain at that pixel::

        reflectance = ((v - offset) ** gamma - (d - offset) ** gamma) / g

    Parameters
    ----------
    gamma : float, optional
        The camera's gamma, which is 1 if it is linear. If it is stated, a dark frame and one
        standard are enough. By default it is fitted, which needs a second standard.

    Attributes
    ----------
    standards_ : DataFrame
        The error on each standard: the table of `drift`, without that column.
    gamma_ : float
        The stated or fitted gamma.
    black_level_ : float
        The mean stored value at zero reflectance.
    shading_ : float
        The fraction by which the frame's dimmest part has less light than its brightest.
    range_ : (float, float)
        The lowest and the highest standard. With only one, the range starts at 0.
    calibrated_at_ : str or None
        The time of `fit`, in ISO 8601.
    drift_checks_ : DataFrame
        A row for each standard that `record_drift` has read.

    Examples
    --------
    >>> from coalscope.datasets import Camera
    >>> images = Camera(gamma=2.2).standards([0, 0.59, 1.72, 1.2], (96, 128), random_state=0)
    >>> calibration = ReflectanceCalibration().fit(images[:3], [0, 0.59, 1.72])
    >>> round(float(calibration.transform(images[3:]).mean()), 2)
    1.2
    """

    calibrated_at_: str | None = None
    white_: float | None = None  # as the standards' files state it
    has_noise_: bool = False
    _drift_records: tuple[dict[str, Any], ...] = ()

    def __init__(self, gamma: float | None = None) -> None:
        self.gamma = gamma

    def fit(self, X: Images, y: ArrayLike) -> Self:
        """Fit the camera's response.

        Parameters
        ----------
        X : list of images or paths
            Images of standards, taken with the lamp, exposure and objective of the specimens.
        y : list of float
            Their certified reflectance in per cent. A dark frame has 0.

        Returns
        -------
        self
            The fitted calibration.
        """
        is_gamma_stated = self.gamma is not None
        if is_gamma_stated and not (
            isinstance(self.gamma, Real) and MIN_GAMMA <= float(self.gamma) <= MAX_GAMMA
        ):
            raise CoalscopeError(
                f"gamma must be from {MIN_GAMMA} to {MAX_GAMMA}, not {self.gamma!r}."
            )
        images = ImageDataset.with_cache(X)
        certified = standards.validate_certified_values(y, len(images))
        standards.check_standard_count(certified, is_gamma_stated)
        first = images[0]
        dtype = _get_dtype_name(first[:1])
        summaries = _read_standards(images, first.size, dtype)
        standards.check_standard_images(summaries, certified)
        response = fit_response([summary.surface for summary in summaries], certified, self.gamma)
        table = _tabulate_errors(summaries, certified, response)
        is_at_limit = np.isclose(response.gamma, [MIN_GAMMA, MAX_GAMMA], 0.01).any()
        fits_standards = _is_within_tolerance(table, "error", _FIT_TOLERANCE).all()
        if (is_at_limit and not is_gamma_stated) or not fits_standards:
            raise CoalscopeError(
                "No one response fits these standards. Check their certified values, any stated "
                f"gamma, and that the light was steady.\n{table.round(3).to_string(index=False)}"
            )
        nonzero = certified[certified > 0].tolist()
        self.range_ = (min(nonzero) if min(nonzero) < max(nonzero) else 0.0, max(nonzero))
        self.response_ = response
        self.gamma_ = response.gamma
        self.shading_ = response.shading
        self.black_level_ = response.black_level
        self.frame_ = first.size
        self.dtype_ = dtype
        self.white_ = first.white
        self.has_noise_ = any(summary.has_noise for summary in summaries)
        self.pixel_size_ = first.pixel_size
        self.calibrated_at_ = _get_timestamp()
        self.model_id_ = hash_object(response)
        self._standards = table.to_dict("list")
        self._drift_records = ()
        return self

    @property
    def standards_(self) -> pd.DataFrame:
        """The error on each standard."""
        check_is_fitted(self)
        table = pd.DataFrame(self._standards)
        return table.assign(standard=table["standard"].map(_get_file_name))

    @property
    def drift_checks_(self) -> pd.DataFrame:
        """The checks that `record_drift` has stored."""
        check_is_fitted(self)
        return pd.DataFrame([*self._drift_records], columns=_DRIFT_COLUMNS)

    @property
    def has_drifted_(self) -> bool:
        """Whether any stored check failed."""
        return not self.drift_checks_["ok"].all()

    def transform(self, X: Images) -> np.ndarray | list[np.ndarray]:
        """Return each pixel's reflectance.

        Parameters
        ----------
        X : list of images or paths
            As the camera stored them. A mosaic gets the frame's mean shading.

        Returns
        -------
        float32 array of shape (n, H, W), or a list if sizes differ
            Per cent, or NaN where there is no data. A saturated pixel reads too low.
        """
        maps = []
        for image in ImageDataset(X):
            _, percent = self.read_rows(image, slice(None))
            if image.has_data is not None:
                percent[~image.has_data[:]] = np.nan
            maps.append(percent)
        return np.stack(maps) if len({percent.shape for percent in maps}) == 1 else maps

    def read_rows(self, image: Micrograph, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """Read some rows of an image that need not fit in memory.

        Parameters
        ----------
        image : Micrograph
            A field or a mosaic, as the camera stored it.
        rows : slice
            The rows to read.

        Returns
        -------
        stored, percent : arrays of shape (rows, W)
            The stored green values, and their reflectance.
        """
        check_is_fitted(self)
        is_frame = image.size == self.frame_
        is_mosaic = np.prod(image.size) >= _MIN_MOSAIC_AREA * np.prod(self.frame_)
        if not (is_frame or is_mosaic) and self.shading_ > _NEGLIGIBLE_SHADING:
            raise CoalscopeError(
                f"{image.name} has the size {image.size}, but the standards {self.frame_}, so its "
                "shading is unknown. Give it uncropped, or crop the standards in the same way."
            )
        stored = standards.extract_green_channel(image[rows], image.name)
        _check_dtype(stored, image.name, self.dtype_)
        self._check_bit_depth(image, stored)
        values = stored.astype(np.float32)
        if not is_frame:
            return stored, self.response_.convert_mosaic(values)
        y, x = (get_normalized_coordinates(length).astype(np.float32) for length in self.frame_)
        return stored, self.response_.convert_frame(values, y[rows], x)

    def assumptions(self, image: Micrograph) -> list[str]:
        """List what must be true for an image's readings to be right.

        Parameters
        ----------
        image : Micrograph
            A field or a mosaic.

        Returns
        -------
        list of str
            A sentence for each assumption. A field like the standards' needs none.
        """
        sentences = []
        if image.size != self.frame_ and self.shading_ > _NEGLIGIBLE_SHADING:
            sentences.append(
                "Mosaics are taken to be free of shading, at the average brightness of a frame: "
                f"if their tiles were not corrected for it (it reaches {self.shading_:.0%}), the "
                "mean holds, but the standard deviation is too high and may suggest a blend."
            )
        ratio = image.pixel_size / self.pixel_size_ if image.pixel_size and self.pixel_size_ else 1
        if abs(ratio - 1) > _PIXEL_SIZE_TOLERANCE:
            sentences.append(
                f"The standards have pixels of {self.pixel_size_:g} µm and the specimen of "
                f"{image.pixel_size:g}, but are taken to share an objective and an exposure."
            )
        return sentences

    def drift(self, X: Images, y: ArrayLike) -> pd.DataFrame:
        """Read later images of standards.

        Parameters
        ----------
        X : list of images or paths
            Images of standards. One is enough.
        y : list of float
            Their certified reflectance in per cent.

        Returns
        -------
        DataFrame
            For each `standard`: its `certified` and `measured` reflectance, the `error` between
            them, its `unevenness` over the frame (a standard deviation), its `drift` since the
            fit, and whether it is `ok`: right and even within 0.02, or 1% of its value.
        """
        fit_errors = self.standards_.groupby("certified")["error"].mean()
        images = ImageDataset(X)
        certified = standards.validate_certified_values(y, len(images))
        summaries = _read_standards(images, self.frame_, self.dtype_)
        table = _tabulate_errors(summaries, certified, self.response_)
        table.insert(5, "drift", table["error"] - table["certified"].map(fit_errors).fillna(0))
        return table

    def record_drift(self, X: Images, y: ArrayLike) -> pd.DataFrame:
        """Measure the `drift`, and add it to `drift_checks_`, which a report prints.

        Parameters
        ----------
        X : list of images or paths
            Images of standards. One is enough.
        y : list of float
            Their certified reflectance in per cent.

        Returns
        -------
        DataFrame
            The table of `drift`.
        """
        table = self.drift(X, y)
        records = table.assign(checked_at=_get_timestamp())[_DRIFT_COLUMNS].to_dict("records")
        self.model_id_ = get_model_id(self)  # a check leaves the fingerprint unchanged
        self._drift_records = (*self._drift_records, *records)
        return table

    def describe(self) -> str:
        """Describe the calibration and its drift checks.

        Returns
        -------
        str
            Two or three sentences.
        """
        table = self.standards_
        certified = sorted(set(table["certified"]))
        nonzero = ", ".join(f"{value:g}" for value in certified if value)
        text = (
            f"Calibrated on standards of {nonzero}%, with {'no' if certified[0] else 'a'} dark "
            f"frame; the largest error on them was {table['error'].abs().max():.3f}. The gamma is "
            f"{self.gamma_:.2f} ({'fitted' if self.gamma is None else 'stated'}), the black level "
            f"{self.black_level_:.4g}, and the shading up to {self.shading_:.0%}."
        )
        if self._drift_records:
            drift = max(self.drift_checks_["drift"], key=abs)
            status = "failed" if self.has_drifted_ else "passed"
            text += f" A later check {status}, with a drift of up to {drift:+.3f}."
        return text

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "response_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        tags.target_tags.required = True
        return tags

    def _check_bit_depth(self, image: Micrograph, stored: np.ndarray) -> None:
        """Raise an error if `image` has the standards' dtype, but its values another scale."""
        brightest = np.array([self.response_.scale]).astype(stored.dtype)
        standards_white = self.white_ or infer_white_level([brightest])
        max_white = 2**_MAX_UNUSED_BITS * (standards_white + 1)
        if image.white and self.white_:
            is_same_depth = image.white == self.white_
        elif image.white:
            is_same_depth = standards_white <= image.white < max_white
        else:
            is_same_depth = stored.max() <= (self.white_ or max_white)
        if not is_same_depth:
            raise CoalscopeError(
                f"{image.name} holds values up to {image.white or stored.max():g}, but the "
                f"standards up to {standards_white:g}. Save standards and specimens at the same "
                "bit depth."
            )


def _get_timestamp() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def _get_file_name(path: str) -> str:
    return PureWindowsPath(path).name  # splits at either kind of separator


def _get_dtype_name(pixels: np.ndarray) -> str:
    return "float" if pixels.dtype.kind == "f" else pixels.dtype.name


def _check_dtype(pixels: np.ndarray, name: str, expected: str) -> None:
    if _get_dtype_name(pixels) != expected:
        raise CoalscopeError(
            f"{name} is stored as {_get_dtype_name(pixels)}, but the standards as {expected}. "
            "Save standards and specimens with the same camera settings."
        )


def _read_standards(
    images: ImageDataset, frame: tuple[int, int], dtype: str
) -> list[standards.Standard]:
    summaries = []
    for image in images:
        _check_dtype(image[:1], image.name, dtype)
        if image.size != frame:
            raise CoalscopeError(
                f"{image.name} has the size {image.size}, but the standards {frame}. "
                "Give every standard uncropped."
            )
        summaries.append(standards.read_standard(image))
    return summaries


def _tabulate_errors(
    summaries: list[standards.Standard], certified: np.ndarray, response: Response
) -> pd.DataFrame:
    levels = np.array([evaluate_surface(summary.surface) for summary in summaries])
    percent = response.convert_frame(levels, FRAME_GRID, FRAME_GRID)
    # An image that is clipped at 0 does not show how far below black it is.
    percent[[summary.level < BLACK_CLIP_LEVEL * response.scale for summary in summaries]] = 0
    names = [_get_file_name(summary.name) for summary in summaries]
    table = pd.DataFrame({"standard": names, "certified": certified})
    table["measured"] = percent.mean(axis=(1, 2))
    table["error"] = table["measured"] - certified
    table["unevenness"] = percent.std(axis=(1, 2))
    is_accurate = _is_within_tolerance(table, "error", _OK_TOLERANCE)
    return table.assign(ok=is_accurate & _is_within_tolerance(table, "unevenness", _OK_TOLERANCE))


def _is_within_tolerance(table: pd.DataFrame, column: str, tolerance: float) -> pd.Series:
    return table[column].abs() <= tolerance * np.maximum(table["certified"] / 2, 1)
