"""Finding fields that overlap or repeat, in time proportional to their number.

Each field is reduced to a band-passed thumbnail, which removes shading. Patches at its local
extrema are matched across all fields at once by locality-sensitive hashing. The matches vote for a
translation between two fields, and the correlation over the whole overlap verifies it.

References
----------
M. Charikar, "Similarity estimation techniques from rounding algorithms", STOC 2002.
M. Brown and D. Lowe, "Recognising panoramas", ICCV 2003.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product
from math import ceil, prod, sqrt
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32
from PIL import Image
from scipy import fft, ndimage

from coalscope._utils.errors import USER_ERRORS
from coalscope._utils.parallel import map_parallel
from coalscope.data import BoundingBox, Micrograph
from coalscope.data.micrograph import BLOCK_PIXELS
from coalscope.io.dataset import ImageDataset, Images

type Thumbnail = Float32[np.ndarray, "h w"]

THUMBNAIL_PIXELS = 2**18  # at most, for a field of the set's median size
MAX_THUMBNAIL_PIXELS = 2**24  # a mosaic that much larger than the fields is not compared
INNER_SIGMA = 1.2  # thumbnail pixels; suppresses noise, and aliasing from a fractional shift
OUTER_SIGMA = 3.0  # thumbnail pixels; suppresses shading
KEYPOINT_SPACING = 9  # thumbnail pixels; the window in which a keypoint is the extremum
PATCH_OFFSETS = np.linspace(-7, 7, 8)  # thumbnail pixels from a keypoint to its samples
HASH_TABLE_COUNT = 12
MIN_PATCH_SIMILARITY = 0.8  # cosine; unrelated patches rarely reach 0.7
MIN_VOTE_COUNT = 2  # matched keypoints that agree on a translation
BLOCK_SIDE = 16  # thumbnail pixels; the correlation is computed in blocks of this side
MIN_BLOCK_COUNT = 4  # textured blocks in an overlap
MIN_CORRELATION = 0.6  # of the median block; a shared scale bar matches in few blocks
MIN_PARTIAL_CORRELATION = 0.85  # of the textured blocks, in an overlap that is mostly featureless
MIN_DUPLICATE_CORRELATION = 0.9  # dust on the camera correlates featureless fields less than this
DUPLICATE_SIDE = 192  # pixels of the square to which fields are resized to compare them whole
DUPLICATE_SIGMAS = (0.6, 1.2)  # the finest band of that square, which shading does not reach
SIGNATURE_BAND = slice(8, 24)  # the DCT frequencies that describe a whole field
MIN_SIGNATURE_SIMILARITY = 0.9  # cosine


class Overlap(NamedTuple):
    """Two images, with indices ``first < second``, that show the same part of a specimen."""

    first: int
    second: int
    offset: tuple[float, float]  # (row, column) of second's top left corner in first
    box: BoundingBox  # the pixels of second that first also shows
    fraction: float  # of second's area
    is_duplicate: bool  # the same field, perhaps compressed, resized, rotated or flipped


class FieldFeatures(NamedTuple):
    """What is retained of a field in order to match it."""

    size: tuple[int, int]
    factor: int  # image pixels in the side of a thumbnail pixel; the same for all fields
    detail: Thumbnail  # band-passed, and divided by `amplitude` to fit float16
    amplitude: float
    square: Thumbnail  # the whole field, band-passed at `DUPLICATE_SIDE`
    keypoints: Float32[np.ndarray, "n 2"]
    descriptors: Float32[np.ndarray, "n 64"]


def find_overlaps(images: Images, plane: int | None = None) -> list[Overlap]:
    """Return the pairs of `images` that overlap or repeat. Unreadable images are skipped."""
    return match_features(extract_features(ImageDataset(images, plane)))


def extract_features(dataset: ImageDataset) -> dict[int, FieldFeatures]:
    """Return the features of each readable image, by index. A lone image is not read."""
    sizes = {}
    for index in range(len(dataset)):
        with suppress(*USER_ERRORS):
            sizes[index] = dataset.get_header(index).size
    if len(sizes) < 2:
        return {}
    factor = ceil(sqrt(sorted(map(prod, sizes.values()))[(len(sizes) - 1) // 2] / THUMBNAIL_PIXELS))

    def load_features(index: int) -> FieldFeatures | None:
        if min(sizes[index]) >= factor and prod(sizes[index]) <= MAX_THUMBNAIL_PIXELS * factor**2:
            with suppress(*USER_ERRORS), dataset.open(index) as image:
                return _describe_thumbnail(create_thumbnail(image, factor), image.size, factor)
        return None

    loaded = zip(sizes, map_parallel(load_features, sizes), strict=True)
    return {index: features for index, features in loaded if features}


def match_features(fields: dict[int, FieldFeatures]) -> list[Overlap]:
    """Return the overlaps among `fields`, sorted by their indices."""
    if len(fields) < 2:
        return []
    overlaps = {
        overlap[:2]: overlap for overlap in (*_find_translations(fields), *_find_duplicates(fields))
    }
    return sorted(overlaps.values())


def create_thumbnail(image: Micrograph, factor: int) -> Thumbnail:
    """Average the channels, and blocks of `factor` pixels a side. Pixels with no data give NaN."""
    height, width = (side // factor * factor for side in image.size)
    step = max(1, BLOCK_PIXELS // width // factor) * factor
    blocks = []
    for top in range(0, height, step):
        block = image[top : min(top + step, height)]
        pixels = np.atleast_3d(np.asarray(block))[:, :width, :3]
        rows = pixels.reshape(-1, factor, *pixels.shape[1:]).sum(axis=1, dtype=np.float32)
        reduced = np.einsum("yxk->yx", rows.reshape(len(rows), width // factor, -1))
        if (has_data := getattr(block, "has_data", None)) is not None:
            cells = has_data[:, :width].reshape(-1, factor, width // factor, factor)
            reduced[~cells.all(axis=(1, 3))] = np.nan
        blocks.append(reduced / (factor**2 * pixels.shape[2]))
    return np.concatenate(blocks)


def filter_band(
    pixels: Thumbnail, inner_sigma: float = INNER_SIGMA, outer_sigma: float = OUTER_SIGMA
) -> Thumbnail:
    """Return the difference of Gaussians, which is 0 where flat or near NaN."""
    detail = ndimage.gaussian_filter(pixels, inner_sigma, truncate=3)
    detail -= ndimage.gaussian_filter(pixels, outer_sigma, truncate=3)
    rounding_error = 1e-5 * np.abs(pixels)
    return np.where(np.abs(detail) > rounding_error, detail, 0)


def _describe_thumbnail(thumbnail: Thumbnail, size: tuple[int, int], factor: int) -> FieldFeatures:
    detail = filter_band(thumbnail)
    amplitude = float(np.abs(detail).max()) or 1
    detail /= amplitude
    magnitude = np.abs(detail)
    is_peak = (magnitude == ndimage.maximum_filter(magnitude, KEYPOINT_SPACING)) & (magnitude > 0)
    margin = ceil(PATCH_OFFSETS[-1]) + 1
    peaks = np.argwhere(is_peak[margin:-margin, margin:-margin]) + margin
    max_count = 2 * detail.size // KEYPOINT_SPACING**2  # a drawn straight edge has tied peaks
    peaks = peaks[:: len(peaks) // (max_count + 1) + 1]
    keypoints = peaks.astype(np.float32)
    for axis, step in enumerate(np.eye(2, dtype=int)):  # the vertex of a parabola through 3 values
        before, peak, after = (magnitude[*(peaks + n * step).T] for n in (-1, 0, 1))
        keypoints[:, axis] += (after - before) / np.maximum(2 * (2 * peak - before - after), 1e-9)
    grid = np.reshape(np.meshgrid(PATCH_OFFSETS, PATCH_OFFSETS), (2, 1, -1))
    patches = ndimage.map_coordinates(detail, keypoints.T[..., None] + grid, order=1)
    patches *= np.sign(detail[*peaks.T])[:, None]
    descriptors = _normalize_rows(patches).astype(np.float16)
    square = np.asarray(Image.fromarray(thumbnail).resize((DUPLICATE_SIDE, DUPLICATE_SIDE)))
    square = filter_band(square / amplitude, *DUPLICATE_SIGMAS)
    detail = detail.astype(np.float16)
    return FieldFeatures(size, factor, detail, amplitude, square, keypoints, descriptors)


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-20)


def _whiten_descriptors(descriptors: np.ndarray) -> np.ndarray:
    """Project on the leading principal components, with equal variance, so that hashes spread."""
    sample = descriptors[:: len(descriptors) // 20_000 + 1].astype(np.float32)
    variances, components = np.linalg.eigh(np.cov(sample.T))
    count = descriptors.shape[1] // 2
    projection = components[:, -count:] / np.sqrt(variances[-count:].clip(0) + variances.mean() / 4)
    projection = projection.astype(np.float32)
    return _normalize_rows(descriptors @ projection - sample.mean(axis=0) @ projection)


def _match_vectors(vectors: np.ndarray, min_similarity: float) -> np.ndarray:
    """Return pairs of indices, lower first, of similar unit vectors (random hyperplane LSH).

    A vector is compared only with its successors in each hash order, so the cost stays linear even
    if every field shows the same scale bar.
    """
    rng = np.random.default_rng(0)
    bit_count = max(1, len(vectors).bit_length() - 1)
    pairs = []
    for _ in range(HASH_TABLE_COUNT):
        normals = rng.standard_normal((vectors.shape[1], bit_count), np.float32)
        hashes = ((vectors @ normals > 0) @ 2 ** np.arange(bit_count, dtype=np.float32)).astype(int)
        order = np.argsort(hashes * len(vectors) + np.arange(len(vectors)))
        ordered = vectors[order]
        for step in (1, 2, 3):
            similarities = np.einsum("nk,nk->n", ordered[:-step], ordered[step:])
            matched = np.flatnonzero(similarities > min_similarity)
            pairs.append(np.sort([order[matched], order[matched + step]], axis=0).T)
    return np.unique(np.concatenate(pairs), axis=0)


def _find_translations(fields: dict[int, FieldFeatures]) -> Iterator[Overlap]:
    owners = np.repeat(list(fields), [len(field.keypoints) for field in fields.values()])
    if len(owners) < 2 * MIN_VOTE_COUNT:
        return
    keypoints = np.concatenate([field.keypoints for field in fields.values()])
    descriptors = _whiten_descriptors(np.concatenate([f.descriptors for f in fields.values()]))
    matches = _match_vectors(descriptors, MIN_PATCH_SIMILARITY)
    matches = matches[owners[matches[:, 0]] != owners[matches[:, 1]]]
    shifts = keypoints[matches[:, 0]] - keypoints[matches[:, 1]]
    for (first, second), candidates in _vote_for_shifts(owners[matches], shifts).items():
        factor = fields[first].factor
        for shift in candidates:
            if is_match(fields[first].detail, fields[second].detail, shift):
                top, left = (-factor * shift).round().astype(int).tolist()
                height, width = fields[first].size
                whole = BoundingBox.from_size(fields[second].size)
                if box := whole.intersect(BoundingBox(top, left, top + height, left + width)):
                    offset = float(factor * shift[0]), float(factor * shift[1])
                    is_duplicate = fields[first].size == whole.size and bool(abs(shift).max() < 1)
                    fraction = prod(box.size) / prod(whole.size)
                    yield Overlap(first, second, offset, box, fraction, is_duplicate)
                    break


def _vote_for_shifts(
    pairs: np.ndarray, shifts: np.ndarray
) -> dict[tuple[int, int], list[np.ndarray]]:
    """Return, for each pair of fields, up to three shifts with the most votes."""
    clusters = defaultdict[tuple[int, int], list[np.ndarray]](list)
    for phase in product((0, 1.5), repeat=2):  # staggered bins, so that no cluster is split in all
        keys = np.column_stack([pairs, ((shifts + phase) // 3).astype(int)])
        order = np.lexsort(keys.T)
        starts = np.flatnonzero(np.diff(keys[order], axis=0, prepend=-1).any(axis=1))
        counts = np.diff(starts, append=len(order))
        for start, count in np.column_stack([starts, counts])[counts >= MIN_VOTE_COUNT]:
            first, second = pairs[order[start]].tolist()
            clusters[first, second].append(shifts[order[start : start + count]])
    candidates = defaultdict[tuple[int, int], list[np.ndarray]](list)
    for pair, votes in clusters.items():
        for cluster in sorted(votes, key=len, reverse=True)[:12]:
            shift = np.median(cluster, axis=0)
            if all(np.abs(shift - other).max() > 3 for other in candidates[pair]):
                candidates[pair].append(shift)
    return {pair: shifts[:3] for pair, shifts in candidates.items()}


def is_match(first: Thumbnail, second: Thumbnail, shift: Iterable[float]) -> bool:
    """Return whether two thumbnails agree in most blocks, with `second` at `shift` in `first`."""
    top, left = (round(float(value)) for value in shift)
    placed = BoundingBox.from_size(second.shape).translate(top, left)
    box = placed.intersect(BoundingBox.from_size(first.shape))
    if not box or min(box.size) < BLOCK_SIDE // 2:
        return False
    a = first[box.to_slices()].astype(np.float32)
    b = second[box.to_slices(placed)].astype(np.float32)
    rows, columns = (np.arange(0, side - BLOCK_SIDE // 2 + 1, BLOCK_SIDE) for side in box.size)

    def sum_blocks(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(np.add.reduceat(values, columns, axis=1), rows).ravel()

    count, sum_a, sum_b = map(sum_blocks, (np.ones_like(a), a, b))
    covariances = sum_blocks(a * b) - sum_a * sum_b / count
    deviation_a = np.sqrt((sum_blocks(a * a) - sum_a**2 / count).clip(0))
    deviation_b = np.sqrt((sum_blocks(b * b) - sum_b**2 / count).clip(0))
    is_textured = deviation_a * deviation_b > 0
    if is_textured.sum() < MIN_BLOCK_COUNT:
        return False
    correlations = covariances / np.where(is_textured, deviation_a * deviation_b, 1)
    median = np.median(correlations[is_textured]) if is_textured.mean() > 0.25 else 0
    if max(abs(top), abs(left)) <= 1:  # where scale bars and dust coincide
        return bool(median > MIN_DUPLICATE_CORRELATION)
    if (np.divide(box.size, np.minimum(first.shape, second.shape)) < 0.5).all():
        # Two corners may hold little more than the same scale bar, so nearly all must agree.
        return bool(np.quantile(correlations, 0.1) > MIN_CORRELATION)
    if median > MIN_CORRELATION:
        return True
    # A side that is mostly pore is judged by its textured blocks. The weights are those of the
    # weaker gradient, so that the straight edge of a data bar has none.
    gradients = [[sum_blocks(np.abs(axis)) for axis in np.gradient(x)] for x in (a, b)]
    weights = np.min(gradients, axis=1).max(axis=0)
    agreeing = weights * (correlations > MIN_PARTIAL_CORRELATION)
    is_spread = agreeing.sum() > 1.5 * MIN_BLOCK_COUNT * agreeing.max()
    return bool(is_spread and agreeing.sum() > weights.sum() / 2)


def _find_duplicates(fields: dict[int, FieldFeatures]) -> Iterator[Overlap]:
    """Match whole fields by the magnitudes of their DCT, which flips and transposes preserve."""
    indices = list(fields)
    spectra = np.abs([fft.dctn(field.square) for field in fields.values()])
    spectra = spectra[:, SIGNATURE_BAND, SIGNATURE_BAND]
    signatures = (spectra + spectra.swapaxes(1, 2))[:, *np.triu_indices(spectra.shape[1])]
    signatures = _normalize_rows(signatures - signatures.mean(axis=1, keepdims=True))
    for i, j in _match_vectors(signatures, MIN_SIGNATURE_SIMILARITY).tolist():
        first = fields[indices[i]]
        second = fields[indices[j]]
        views = (np.rot90(view, n) for view in (second.square, second.square.T) for n in range(4))
        if any(is_match(first.square, view, (0, 0)) for view in views):
            box = BoundingBox.from_size(second.size)
            yield Overlap(indices[i], indices[j], (0.0, 0.0), box, 1.0, True)
