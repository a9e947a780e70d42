"""Estimating the position of each stage tile.

Offsets between pairs of tiles are found on thumbnails, refined by cross-correlation at full
resolution, and reconciled by robust least squares. A prior, from stated positions or else from the
order of a grid scan, guides the search and positions the tiles that have no texture.

References
----------
S. Preibisch, S. Saalfeld and P. Tomancak, "Globally optimal stitching of tiled 3D microscopic
image acquisitions", Bioinformatics 25, 2009.
"""

import re
from collections.abc import Iterator
from itertools import combinations, islice, pairwise, product
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import signal, sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import spsolve
from scipy.spatial import KDTree
from skimage.registration import phase_cross_correlation

from coalscope._utils.parallel import map_parallel
from coalscope.data import BoundingBox, Micrograph
from coalscope.io import overlaps
from coalscope.io.dataset import ImageDataset
from coalscope.io.overlaps import FieldFeatures

type Positions = Float[np.ndarray, "tiles 2"]  # (row, column) in pixels; NaN where unknown
type Offsets = dict[tuple[int, int], np.ndarray]  # the second tile's position less the first's
type Fields = dict[int, FieldFeatures]

SEARCH_RADIUS = 0.15  # of a tile's longer side, around the offset that the prior predicts
MAX_PRIOR_ERROR = 0.25  # of a tile's longer side; a prior that is further off is discarded
MAX_GRID_SHEAR = 0.35  # cosine of the angle between the rows and columns of a scan
MIN_TEXTURE = 0.3  # of the matched tiles' band-passed contrast; an area with less is featureless
EXHAUSTIVE_SEARCH_COUNT = 5  # for each tile, at most; keeps the cost linear
REFINEMENT_SIDE = 512  # pixels of an overlap, at most, that are correlated at full resolution
REFINEMENT_SIGMAS = (1.0, 4.0)  # pixels; the band that is correlated
PRIOR_WEIGHT = 1e-5  # against a measured offset, so that the prior decides only what those cannot
RESIDUAL_SCALE = 2.0  # pixels; an offset with a larger residual loses weight (Cauchy loss)
REWEIGHTING_COUNT = 15


class Registration(NamedTuple):
    """The result of `register_tiles`."""

    positions: Positions
    estimated: list[int]  # tiles that were positioned by the prior, and not by their own pixels
    is_prior_rejected: bool  # whether the overlaps contradict the stated positions


def register_tiles(tiles: ImageDataset, stated: Positions, scale: float | None) -> Registration:
    """Position `tiles`. `stated` times `scale`, if that is known, is in pixels, along any axes."""
    fields = overlaps.extract_features(tiles)
    if len(fields) < 2:
        return Registration(np.full_like(stated, np.nan), [], False)
    side = float(np.median([max(field.size) for field in fields.values()]))
    matches = overlaps.match_features(fields)
    offsets = {match[:2]: np.array(match.offset) for match in matches if not match.is_duplicate}
    is_stated = len(np.unique(stated[np.isfinite(stated[:, 0])], axis=0)) > 1
    prior = _calibrate_stage(stated, scale, offsets, side) if is_stated else None
    is_inferred = prior is None
    if prior is None:
        offsets |= _join_components(fields, offsets, len(tiles))
        prior = _infer_grid(tiles, fields, offsets, side)
    else:  # on a periodic texture, a wrong offset can correlate as well as the right one
        errors = {pair: np.abs(offsets[pair] - np.diff(prior[[*pair]], axis=0)) for pair in offsets}
        offsets = {p: offsets[p] for p in offsets if not errors[p].max() > MAX_PRIOR_ERROR * side}
    expected = _list_prior_offsets(prior, fields, side)
    positions = _solve_positions(offsets, expected, len(tiles))
    for i, j in _find_neighbors(positions, fields, side):
        guess = positions[j] - positions[i]
        if (i, j) not in offsets and (offset := _search_offset(fields[i], fields[j], guess)):
            offsets[i, j] = np.array(offset)
    refined = map_parallel(lambda pair: _refine_offset(tiles, fields, pair, offsets[pair]), offsets)
    offsets = dict(zip(offsets, refined, strict=True))
    positions = _solve_positions(offsets, expected, len(tiles))
    is_measured = _find_largest_component(offsets, len(tiles))
    if is_inferred:
        positions[_find_mismatched_tiles(positions, fields, is_measured, side)] = np.nan
    estimated = np.flatnonzero(np.isfinite(positions[:, 0]) & ~is_measured).tolist()
    return Registration(positions, estimated, is_stated and is_inferred)


def _split_offsets(offsets: Offsets) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the first indices, the second indices and the offsets."""
    first, second = np.array(list(offsets), int).reshape(-1, 2).T
    return first, second, np.reshape(list(offsets.values()), (-1, 2))


def _label_components(offsets: Offsets, tile_count: int) -> np.ndarray:
    first, second, _ = _split_offsets(offsets)
    graph = sparse.coo_array((np.ones(len(first)), (first, second)), (tile_count, tile_count))
    return connected_components(graph, directed=False)[1]


def _find_largest_component(offsets: Offsets, tile_count: int) -> np.ndarray:
    """Return which tiles are in the largest connected set, which must have two or more."""
    labels = _label_components(offsets, tile_count)
    return (labels == np.bincount(labels).argmax()) & bool(offsets)


def _solve_positions(measured: Offsets, expected: Offsets, tile_count: int) -> Positions:
    """Fit the largest connected set of tiles by iteratively reweighted least squares."""
    first, second, targets = map(
        np.concatenate, zip(_split_offsets(measured), _split_offsets(expected), strict=True)
    )
    identity = sparse.eye_array(tile_count, format="csr")
    incidence = identity[second] - identity[first]
    weights = np.repeat([1, PRIOR_WEIGHT], [len(measured), len(expected)])
    for _ in range(REWEIGHTING_COUNT):
        weighted = incidence.T @ sparse.diags_array(weights)
        # The ridge term fixes the origin, which offsets leave free.
        positions = spsolve((weighted @ incidence + 1e-12 * identity).tocsc(), weighted @ targets)
        residuals = np.linalg.norm(incidence @ positions - targets, axis=1)[: len(measured)]
        weights[: len(measured)] = 1 / (1 + (residuals / RESIDUAL_SCALE) ** 2)
    positions[~_find_largest_component(measured | expected, tile_count)] = np.nan
    return positions


def _calibrate_stage(
    stated: Positions, scale: float | None, offsets: Offsets, side: float
) -> Positions | None:
    """Convert stated positions to pixels, with the axes and scale that the offsets imply."""
    first, second, measured = _split_offsets(offsets)
    moves = stated[second] - stated[first]
    is_usable = np.linalg.norm(moves, axis=1) > 0
    moves = moves[is_usable]
    measured = measured[is_usable]
    if not len(moves):
        return stated * scale if scale else None
    fitted_scale = np.median(np.linalg.norm(measured, axis=1) / np.linalg.norm(moves, axis=1))
    matrices = [
        np.eye(2)[::order] * signs * factor
        for factor in filter(None, [scale, fitted_scale])
        for order in (1, -1)
        for signs in product((1, -1), repeat=2)
    ]
    errors = np.array([np.abs(moves @ matrix - measured).max(axis=1) for matrix in matrices])
    costs = np.minimum(errors / side, MAX_PRIOR_ERROR).mean(axis=1)
    best = np.argmax(costs < costs.min() + 0.02)  # of equally good ones, the first is as stated
    is_inlier = errors[best] < MAX_PRIOR_ERROR * side
    if is_inlier.mean() < 0.5:
        return None
    # A camera is never quite square to its stage. Directions that no offset spans stay as stated.
    residuals = (measured - moves @ matrices[best])[is_inlier]
    return stated @ (matrices[best] + np.linalg.lstsq(moves[is_inlier], residuals, rcond=0.1)[0])


def _iter_grids(names: list[str]) -> Iterator[np.ndarray]:
    """Yield possible (row, column) cells: from two numbers in the names, or from a scan order."""
    numbers = [re.findall(r"\d+", PurePath(name).name) for name in names]
    if len(set(map(len, numbers))) == 1:
        table = np.array(numbers, float)
        if (cells := table[:, np.ptp(table, axis=0) > 0]).shape[1] == 2:
            yield cells
    for length in range(len(names), 1, -1):
        if len(names) % length == 0:
            rows, columns = np.divmod(np.arange(len(names)), length)
            yield np.column_stack([rows, columns])
            yield np.column_stack([rows, np.where(rows % 2, length - 1 - columns, columns)])


def _infer_grid(tiles: ImageDataset, fields: Fields, offsets: Offsets, side: float) -> Positions:
    """Return the regular grid that best explains `offsets`, or NaN if none does."""
    prior = np.full((len(tiles), 2), np.nan)
    if not offsets:
        return prior
    first, second, measured = _split_offsets(offsets)
    matched = {*first, *second}
    threshold = _get_texture_threshold(fields, matched)
    strays = {i for i in fields if i not in matched and _compute_contrast(fields[i]) > threshold}
    best_error = MAX_PRIOR_ERROR * side
    for indices in [*range(len(tiles))], [i for i in range(len(tiles)) if i not in strays]:
        for grid in _iter_grids([tiles.get_name(index) for index in indices]):
            cells = np.full((len(tiles), 2), np.nan)
            cells[indices] = grid
            moves = cells[second] - cells[first]
            steps, _, rank, _ = np.linalg.lstsq(moves, measured)
            error = np.sqrt(np.mean((moves @ steps - measured) ** 2))
            is_square = (
                abs(steps[0] @ steps[1]) <= MAX_GRID_SHEAR * np.linalg.norm(steps, axis=1).prod()
            )
            if rank == np.count_nonzero(np.ptp(grid, axis=0)) and is_square and error < best_error:
                best_error = error
                prior = cells @ steps
    return prior


def _find_neighbors(positions: Positions, fields: Fields, side: float) -> list[tuple[int, int]]:
    """Return the pairs of tiles that overlap at `positions`."""
    indices = [index for index in fields if np.isfinite(positions[index, 0])]
    near = KDTree(positions[indices]).query_pairs(side, p=np.inf) if indices else ()
    pairs = sorted((indices[i], indices[j]) for i, j in near)
    return [
        (i, j)
        for i, j in pairs
        if _intersect_tiles(fields[i].size, fields[j].size, positions[j] - positions[i])
    ]


def _list_prior_offsets(prior: Positions, fields: Fields, side: float) -> Offsets:
    """Return the prior's offsets between neighbors, and enough others to connect every tile."""
    pairs = _find_neighbors(prior, fields, side)
    expected = {(i, j): prior[j] - prior[i] for i, j in pairs}
    labels = _label_components(expected, len(prior))
    indices = [index for index in fields if np.isfinite(prior[index, 0])]
    gaps = [(i, j) for i, j in pairwise(indices) if labels[i] != labels[j]]
    return expected | {(i, j): prior[j] - prior[i] for i, j in gaps}


def _intersect_tiles(
    first_size: tuple[int, ...], second_size: tuple[int, ...], offset: np.ndarray, margin: int = 0
) -> tuple[BoundingBox, BoundingBox] | None:
    """Return the overlap, expanded by `margin`, in the pixels of each tile."""
    top, left = np.rint(offset).astype(int).tolist()
    first = BoundingBox.from_size(first_size)
    second = BoundingBox.from_size(second_size)
    if not (box := first.intersect(second.translate(top, left))):
        return None
    in_second = box.translate(-top, -left).expand(margin, second.size)
    return box.expand(margin, first.size), in_second


def _search_offset(
    first: FieldFeatures, second: FieldFeatures, guess: np.ndarray | None
) -> tuple[float, float] | None:
    """Cross-correlate thumbnails near `guess`, or else at every offset that joins two sides."""
    a = first.detail
    b = second.detail
    radius = round(SEARCH_RADIUS * max(a.shape))
    boxes = BoundingBox.from_size(a.shape), BoundingBox.from_size(b.shape)
    if guess is not None:
        boxes = _intersect_tiles(a.shape, b.shape, guess / first.factor, radius) or boxes
    crops = [
        np.sign(x[box.to_slices()], dtype=np.float32) for x, box in zip((a, b), boxes, strict=True)
    ]
    shifts = []
    lengths = []
    for axis in (0, 1):
        sides = [crop.shape[axis] for crop in crops]
        shifts.append(signal.correlation_lags(*sides) + boxes[0][axis] - boxes[1][axis])
        lengths.append(np.convolve(np.ones(sides[0]), np.ones(sides[1])))
    rows, columns = np.ix_(*shifts)
    heights, widths = np.ix_(*lengths)
    is_allowed = np.minimum(heights, widths) >= overlaps.BLOCK_SIDE // 2
    is_allowed &= np.maximum(abs(rows), abs(columns)) > 1  # dust on the camera matches at zero
    if guess is None:
        is_allowed &= (heights > len(a) / 2) | (widths > a.shape[1] / 2)
    else:
        row, column = guess / first.factor
        is_allowed &= np.maximum(abs(rows - row), abs(columns - column)) <= radius
    z_scores = signal.correlate(*crops, method="fft") / np.sqrt(heights * widths) * is_allowed
    i, j = np.unravel_index(z_scores.argmax(), z_scores.shape)
    shift = shifts[0][i], shifts[1][j]
    if is_allowed[i, j] and overlaps.is_match(a, b, shift):
        return float(first.factor * shift[0]), float(first.factor * shift[1])
    return None


def _join_components(fields: Fields, offsets: Offsets, tile_count: int) -> Offsets:
    """Search exhaustively between unconnected tiles, the nearest in the file order first."""
    labels = _label_components(offsets, tile_count)
    pairs = sorted(combinations(fields, 2), key=lambda pair: pair[1] - pair[0])
    unconnected = ((i, j) for i, j in pairs if labels[i] != labels[j])
    joins = {}
    for i, j in islice(unconnected, EXHAUSTIVE_SEARCH_COUNT * tile_count):
        if offset := _search_offset(fields[i], fields[j], None):
            joins[i, j] = np.array(offset)
            labels[labels == labels[j]] = labels[i]
    return joins


def _refine_offset(
    tiles: ImageDataset, fields: Fields, pair: tuple[int, int], offset: np.ndarray
) -> np.ndarray:
    """Correlate the most textured window of an overlap at full resolution, to 0.1 pixel."""
    first, second = (fields[index] for index in pair)
    if not (boxes := _intersect_tiles(first.size, second.size, offset)):
        return offset
    energy = np.abs(_crop_detail(first, boxes[0]))
    window = []
    for axis in (0, 1):
        kernel = np.ones(min(energy.shape[axis], REFINEMENT_SIDE // first.factor + 1))
        start = first.factor * np.convolve(energy.sum(axis=1 - axis), kernel, "valid").argmax()
        window.append(slice(start, start + REFINEMENT_SIDE))
    crops = []
    for index, box in zip(pair, boxes, strict=True):
        with tiles.open(index) as tile:
            gray = overlaps.create_thumbnail(Micrograph.of(tile[box.to_slices()][*window]), 1)
        crops.append(overlaps.filter_band(gray, *REFINEMENT_SIGMAS))
    if not all(crop.any() for crop in crops):
        return offset
    correction = phase_cross_correlation(*crops, upsample_factor=10, normalization=None)[0]
    return np.rint(offset) + correction if np.abs(correction).max() <= first.factor + 1 else offset


def _crop_detail(field: FieldFeatures, box: BoundingBox) -> np.ndarray:
    """Return the band-passed thumbnail under a box of image pixels. It is never empty."""
    top, left, bottom, right = (edge // field.factor for edge in box)
    rows = slice(min(top, len(field.detail) - 1), bottom + 1)
    columns = slice(min(left, field.detail.shape[1] - 1), right + 1)
    return field.amplitude * field.detail[rows, columns].astype(np.float32)


def _compute_contrast(field: FieldFeatures, box: BoundingBox | None = None) -> float:
    return float(np.abs(_crop_detail(field, box or BoundingBox.from_size(field.size))).mean())


def _get_texture_threshold(fields: Fields, matched: set[int]) -> float:
    return MIN_TEXTURE * float(np.median([_compute_contrast(fields[index]) for index in matched]))


def _find_mismatched_tiles(
    positions: Positions, fields: Fields, is_measured: np.ndarray, side: float
) -> list[int]:
    """Return unmatched tiles that have texture where a matched neighbor has: they should match."""
    if not is_measured.any():
        return []
    threshold = _get_texture_threshold(fields, set(np.flatnonzero(is_measured)))
    mismatched = []
    for i, j in _find_neighbors(positions, fields, side):
        boxes = _intersect_tiles(fields[i].size, fields[j].size, positions[j] - positions[i])
        if boxes and is_measured[i] != is_measured[j]:
            contrasts = map(_compute_contrast, (fields[i], fields[j]), boxes, strict=True)
            if min(contrasts) > threshold and max(boxes[0].size) > min(fields[i].size) / 2:
                mismatched.append(j if is_measured[i] else i)
    return mismatched
