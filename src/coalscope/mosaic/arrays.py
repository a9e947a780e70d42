"""Segmentation of a mosaic that is a Dask array."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from sklearn.base import BaseEstimator

from coalscope._utils.errors import CoalscopeError
from coalscope._utils.extras import import_extra
from coalscope.conditions import Mirror, read_mirror
from coalscope.conditions.sample import get_sampled_rows
from coalscope.data import BoundingBox, Micrograph
from coalscope.data.micrograph import OffsetView, Region, normalize_region
from coalscope.data.tagged import get_label_dtype
from coalscope.inference.plan import ImagePlan, InferenceOptions, plan_geometry, plan_inference
from coalscope.io.flat_fill import find_flat_fill
from coalscope.mosaic.models import get_inference_model
from coalscope.tiling import spans

if TYPE_CHECKING:
    from dask.array import Array


def segment_array(
    model: BaseEstimator,
    image: Array,
    *,
    block_size: int = 4096,
    pixel_size: float | None = None,
    mirror: Mirror | None = None,
    force: bool = False,
) -> Array:
    """Map a model over a Dask array, lazily. A segmenter's labels equal those of `predict`.

    All blocks share one light correction, which a first task estimates from a few bands of rows.
    The call itself reads the corners, to look for a stitcher's flat fill, and reads the whole image
    once if a corner is constant.

    Parameters
    ----------
    model : estimator
        As for `segment_file`.
    image : dask.array.Array of shape (H, W) or (H, W, C)
        Chunked in any way.
    block_size : int, default=4096
        The longest side of a task's block. Tiles on a border are computed by both neighbours.
    pixel_size : float, optional
        In µm. With it, the image is resampled for a model that was trained at another size.
    mirror : path or array, optional
        As for `segment_file`.
    force : bool, default=False
        Whether to label an image that is unlike the training images. Otherwise computing it fails.

    Returns
    -------
    dask.array.Array of shape (H, W)
        The labels.

    Examples
    --------
    >>> import dask.array
    >>> from coalscope import CokeNetSegmenter, datasets
    >>> image, mask = datasets.make_coke_section((64, 64), random_state=0)
    >>> model = CokeNetSegmenter(widths=(4, 8), max_steps=2).fit([image], [mask])
    >>> segment_array(model, dask.array.from_array(image)).compute().shape
    (64, 64)
    """
    if block_size < 1:
        raise CoalscopeError(f"block_size must be positive, not {block_size}.")
    dask, dask_array = import_extra("dask", "dask"), import_extra("dask.array", "dask")
    options = InferenceOptions(pixel_size=pixel_size, mirror=read_mirror(mirror), force=force)
    inference_model = get_inference_model(model, options)
    lazy_image = Micrograph.of(image, "the array")
    image = dask_array.asarray(lazy_image.pixels)
    if lazy_image.has_data is None:
        lazy_image = replace(lazy_image, has_data=find_flat_fill(Micrograph(image)))
    geometry = plan_geometry(inference_model, lazy_image, options)
    predictor = inference_model.create_predictor()
    legend = predictor.get_legend(lazy_image, geometry)
    label_dtype = get_label_dtype(legend.names)

    # The bands come from a copy of the graph, or every sampled chunk would stay in memory until
    # its own block ran.
    image_copy = import_extra("dask.graph_manipulation", "dask").clone(image)
    sampled_rows = get_sampled_rows(geometry.prepare(lazy_image), inference_model.pixel_size)
    bands = {rows.start: image_copy[rows] for rows in sampled_rows}
    shared_model = dask.delayed(model, traverse=False)
    header = replace(lazy_image, pixels=_SampledBands({}, image.shape))  # the metadata alone
    shared_header = dask.delayed(header, traverse=False)
    plan = dask.delayed(partial(_plan_bands, options=options))(shared_model, shared_header, bands)

    def create_block(rows: slice, columns: slice) -> Array:
        region = BoundingBox.from_slices(rows, columns)
        input_region = predictor.get_input_region(lazy_image, geometry, region)
        pixels = image[input_region.to_slices()].rechunk(-1)
        return pixels.map_blocks(
            partial(_predict_block, input_region=input_region, region=region),
            shared_model,
            shared_header,
            plan,
            chunks=[(side,) for side in region.size],
            drop_axis=range(2, image.ndim),
            meta=np.empty((0, 0), label_dtype),
        )

    row_spans, column_spans = (spans(side, block_size) for side in lazy_image.size)
    blocks = [[create_block(rows, columns) for columns in column_spans] for rows in row_spans]
    classes = np.asarray(model.classes_)
    dtype = classes.dtype if list(legend.names) == classes.tolist() else label_dtype
    return dask_array.block(blocks).astype(dtype)


@dataclass(frozen=True)
class _SampledBands:
    """An image of which only some bands are in memory, keyed by their first rows."""

    bands: dict[int, np.ndarray]
    shape: tuple[int, ...]

    def __getitem__(self, region: Region) -> np.ndarray:
        rows, columns = normalize_region(region, self.shape)
        return self.bands[rows.start][:, columns]


def _plan_bands(
    estimator: BaseEstimator,
    header: Micrograph,
    bands: dict[int, np.ndarray],
    options: InferenceOptions,
) -> ImagePlan:
    image = replace(header, pixels=_SampledBands(bands, header.shape))
    (plan,) = plan_inference(get_inference_model(estimator), [image], options)
    plan.warn()
    return plan


def _predict_block(
    pixels: np.ndarray,
    estimator: BaseEstimator,
    header: Micrograph,
    plan: ImagePlan,
    input_region: BoundingBox,
    region: BoundingBox,
) -> np.ndarray:
    """Label `region` of the image that `header` describes, from `pixels` of `input_region`."""
    corner = -input_region.top, -input_region.left
    image = replace(header, pixels=OffsetView(pixels, corner, header.size))
    predictor = get_inference_model(estimator).create_predictor()
    return predictor.predict_image(image, plan, region).labels
