"""Export of a fitted segmenter to ONNX."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun
from numpy.typing import DTypeLike

from coalscope._utils.atomic_write import FilePath, open_atomic
from coalscope._utils.errors import CoalscopeError
from coalscope._utils.extras import import_extra
from coalscope.inference.preprocessing import Preprocessing
from coalscope.segmentation.estimator import CokeNetSegmenter

_OPSET = 18  # read by ONNX Runtime since 1.14
_TOLERANCE = 1e-4  # in probability; well above float32 rounding
_LIMITATIONS = (
    "This file holds the network and its fixed scaling alone. It does not match light or bit "
    "depth, resample to the training pixel size, exclude marked regions, or refuse unfamiliar "
    "images. Give it images taken as the training images were."
)


def export_onnx(
    segmenter: CokeNetSegmenter,
    path: FilePath,
    *,
    shape: tuple[int, int] | None = None,
    dtype: DTypeLike | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a segmenter, preprocessing included, as one ONNX file.

    The input ``image`` is float32 (1, channels, H, W) and holds pixel values as stored, such as 0
    to 255. The output ``probabilities`` is (1, classes, H, W), in the order of ``classes_``. The
    file is written only if ONNX Runtime agrees with JAX within 1e-4 on a test tile.

    The file omits marks, light correction, resampling and the refusal of unfamiliar images.

    Parameters
    ----------
    segmenter : CokeNetSegmenter
        A fitted model.
    path : path
        Ends in ``.onnx``.
    shape : (int, int), optional
        H and W, which are fixed in the file. By default, the segmenter's `tile_size`.
    dtype : dtype, optional
        How the images to be fed are stored, which gives the white level. By default, as in `fit`.
    overwrite : bool, default=False
        Whether to replace an existing file.

    Returns
    -------
    Path
        The file that was written.

    Examples
    --------
    >>> import tempfile
    >>> from coalscope import datasets
    >>> image, mask = datasets.make_coke_section((64, 64), random_state=0)
    >>> model = CokeNetSegmenter(widths=(4, 8), max_steps=2).fit([image], [mask])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     export_onnx(model, f"{directory}/coke.onnx", shape=(64, 64)).name
    'coke.onnx'
    """
    path = Path(path)
    function = segmenter.tile_function(dtype)
    preprocessing = segmenter.preprocessing_
    white = preprocessing.intensity.get_white(preprocessing.resolve_dtype(dtype))
    tile = _create_test_tile(preprocessing, shape or (segmenter.tile_size,) * 2, white)
    with open_atomic(path, overwrite, (".onnx",)) as partial:
        model = _convert_function(function, tile)
        metadata = {
            "classes": segmenter.classes_.tolist(),
            "names": segmenter.legend_.only(segmenter.legend_.classes).names,
            "white": white,
            "pixel_size": segmenter.pixel_size_,
            "leaves_out": _LIMITATIONS,
        }
        for key, value in metadata.items():
            model.metadata_props.add(key=key, value=json.dumps(value))
        partial.write_bytes(model.SerializeToString())
        _check_agreement(partial, function, tile)
    return path


def _create_test_tile(
    preprocessing: Preprocessing, shape: tuple[int, ...], white: float
) -> np.ndarray:
    if len(shape) != 2 or min(shape) < 1:
        raise CoalscopeError(f"shape must be a positive (height, width), not {shape}.")
    size = 1, *shape, preprocessing.channels
    noise = np.random.default_rng(0).normal(preprocessing.mean, preprocessing.spread, size)
    return (white * noise).astype(np.float32)


def _convert_function(function: Callable[[Any], Any], tile: np.ndarray) -> Any:
    # jax2onnx patches Flax's functions while it traces, and the patched versions would stay in
    # JAX's caches. A finished jaxpr contains only JAX's primitives.
    traced = jaxpr_as_fun(jax.make_jaxpr(function)(tile))
    model = import_extra("jax2onnx", "onnx").to_onnx(
        lambda image: traced(image)[0],
        [tile.shape],
        model_name="coalscope",
        opset=_OPSET,
        inputs_as_nchw=[0],
        outputs_as_nchw=[0],
        input_names=["image"],
        output_names=["probabilities"],
    )
    nodes = [rewritten for node in model.graph.node for rewritten in _rewrite_max_pool(node)]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def _rewrite_max_pool(node: Any) -> list[Any]:
    """Replace a MaxPool over four axes, which no runtime implements, by one over three."""
    helper = import_extra("onnx.helper", "onnx")
    options = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    if node.op_type != "MaxPool" or len(options["kernel_shape"]) != 4:
        return [node]
    for name in {"kernel_shape", "strides", "dilations"} & set(options):
        options[name] = options[name][1:]
    if "pads" in options:  # four before, then four after
        options["pads"] = options["pads"][1:4] + options["pads"][5:]
    axis, squeezed, pooled = (f"{node.output[0]}_{step}" for step in ("axis", "in", "out"))
    return [
        helper.make_node("Constant", [], [axis], value_ints=[0]),
        helper.make_node("Squeeze", [node.input[0], axis], [squeezed]),
        helper.make_node("MaxPool", [squeezed], [pooled], **options),
        helper.make_node("Unsqueeze", [pooled, axis], node.output),
    ]


def _check_agreement(path: Path, function: Callable[[Any], Any], tile: np.ndarray) -> None:
    runtime = import_extra("onnxruntime", "onnx")
    session = runtime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    (actual,) = session.run(None, {"image": tile.transpose(0, 3, 1, 2)})
    with jax.default_matmul_precision("highest"):  # a GPU would otherwise round to TF32
        difference = np.abs(actual.transpose(0, 2, 3, 1) - np.asarray(function(tile))).max()
    if not difference <= _TOLERANCE:
        raise RuntimeError(
            f"The ONNX model differs from JAX by {difference:.2g}, so it was not written. The "
            "network uses an operation that jax2onnx does not convert correctly."
        )
