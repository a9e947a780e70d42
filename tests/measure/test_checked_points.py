import io
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage, stats

from coalscope import measure
from coalscope._utils.errors import CoalscopeError
from coalscope.data import Legend, tag_array
from coalscope.data.labels import mask_invalid_pixels
from coalscope.measure import CANNOT_TELL, Tally, composition, sample_points

NAMES = {0: "resin", 1: "vitrinite", 2: "inertinite", 3: "pyrite"}
MANY = 4000  # points; the standard error of any percentage is then under 1


def make_field(seed, thresholds=(0.3, 0.7, 0.95), shape=(60, 80)):
    relief = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 3)
    return np.digitize(relief, np.quantile(relief, thresholds)).astype(np.uint8)


TRUTHS = [make_field(seed) for seed in range(4)]  # 30%, 40%, 25% and 5%
PREDICTIONS = [make_field(seed, (0.2, 0.8, 0.99)) for seed in range(4)]
TRUE_PERCENTS = pytest.approx([400 / 7, 250 / 7, 50 / 7], abs=1.5)  # resin-free


def answer_points(points, truths=TRUTHS):
    positions = zip(points["field"], points["row"], points["column"], strict=True)
    return points.assign(label=[truths[field][row, column] for field, row, column in positions])


def check_masks(masks=PREDICTIONS, point_count=MANY, seed=0, truths=TRUTHS):
    return answer_points(sample_points(masks, point_count, random_state=seed), truths)


def estimate_percents(masks, points):
    return composition(masks, names=NAMES, checked_points=points)["percent"].tolist()


@pytest.fixture(scope="module")
def points():
    return check_masks()


def test_sample_points_is_reproducible_and_records_probabilities():
    points = sample_points(PREDICTIONS, random_state=1)
    pd.testing.assert_frame_equal(points, sample_points(iter(PREDICTIONS), random_state=1))
    assert tuple(points) == measure.POINT_COLUMNS
    assert points["order"].tolist() == list(range(150))
    assert (answer_points(points, PREDICTIONS)["label"].astype(str) == points["predicted"]).all()
    strata = points.drop_duplicates("stratum")
    assert (1 / strata["probability"]).sum() == pytest.approx(4 * 60 * 80)
    assert points["stratum"][: len(strata)].is_unique


def test_each_pixel_is_drawn_with_its_stated_probability():
    mask = np.repeat(np.uint8([[0] * 9 + [1] * 3]), 2, axis=0)
    rng = np.random.default_rng(0)
    draws = pd.concat(sample_points(mask, 50, random_state=rng)[:9] for _ in range(40))
    weights = 1 / (draws["probability"] * draws.groupby("stratum")["row"].transform("size"))
    assert weights.groupby(draws["column"]).sum().tolist() == pytest.approx([2] * 12, rel=0.5)
    assert weights.groupby(draws["row"]).sum().tolist() == pytest.approx([12, 12], rel=0.1)


def test_uncertain_pixels_are_oversampled_and_no_data_is_never_sampled():
    mask = mask_invalid_pixels(np.zeros((90, 90), np.uint8), np.s_[60:, :])
    points = sample_points(mask, 600, uncertainty=np.array([[0.0, 0.9]]), random_state=0)
    assert points["row"].max() < 60
    # Neyman weights: sqrt(e * (1 - e)) for error rates of 0.35 and 0.1.
    assert (points["column"] >= 45).mean() == pytest.approx(0.477 / (0.477 + 0.3), abs=0.03)


@pytest.mark.parametrize(
    "masks",
    [PREDICTIONS, [3 - mask for mask in TRUTHS], [np.zeros_like(mask) for mask in TRUTHS]],
    ids=["biased", "permuted", "all resin"],
)
def test_composition_is_correct_for_any_model(masks):
    assert estimate_percents(masks, check_masks(masks)) == TRUE_PERCENTS


@pytest.mark.parametrize("prefix_length", [25, 150])
def test_prefix_is_unbiased_and_its_interval_covers(prefix_length):
    tallies = [Tally.of(mask) for mask in PREDICTIONS]
    rows = pd.DataFrame(
        measure.porosity(
            tallies, 2, checked_points=check_masks(point_count=150, seed=seed)[:prefix_length]
        )
        for seed in range(40)
    )
    assert abs(rows["percent"].mean() - 25) < 3 * rows["percent"].sem()
    assert ((rows["points_low"] < 25) & (rows["points_high"] > 25)).mean() >= 0.9
    assert (rows["points_high"] - rows["points_low"]).mean() < 10 * rows["percent"].std()


def test_interval_of_one_stratum_is_near_the_binomial_one():
    mask = np.zeros((50, 50), np.uint8)
    points = sample_points(mask, 200, random_state=0).assign(label=np.arange(200) < 30)
    row = composition(mask, checked_points=points).loc["1"]
    exact = 100 * np.array(stats.binomtest(30, 200).proportion_ci())
    assert row[["percent", "points_low", "points_high"]].tolist() == pytest.approx(
        [15, *exact], abs=0.4
    )


def test_derived_quantities_follow_from_one_estimate(points):
    options = {"names": NAMES, "checked_points": points}
    table = composition(PREDICTIONS, groups={"macerals": [1, 2]}, **options)
    vitrinite, inertinite, pyrite, macerals = table["percent"]
    assert macerals == pytest.approx(vitrinite + inertinite)
    assert table.loc["vitrinite", "mineral_free"] == pytest.approx(100 * vitrinite / macerals)
    assert table.loc["vitrinite", "model_percent"] == pytest.approx(75)
    assert table["points"].tolist()[:3] == np.bincount(points["label"])[1:].tolist()
    porosity = measure.porosity(PREDICTIONS, "inertinite", **options)
    assert (
        porosity[["percent", "high"]].tolist()
        == table.loc["inertinite", ["percent", "high"]].tolist()
    )
    index = measure.texture_index(PREDICTIONS, {1: -1, 2: 2, 3: 5}, **options)
    assert 100 * index["value"] == pytest.approx(2 * inertinite + 5 * pyrite - vitrinite)
    assert index["low"] < (2 * 25 + 5 * 5 - 40) / 70 < index["high"]
    difference = measure.compare(table, composition(PREDICTIONS, names=NAMES)).loc["vitrinite"]
    assert difference["differs"]


def test_interval_includes_variation_between_fields_that_the_model_misses():
    truths = [make_field(seed, [0.2 + 0.2 * seed]) for seed in range(4)]
    student_half_width = 3.182 * np.std([20, 40, 60, 80], ddof=1) / 2
    for masks in truths, [np.zeros_like(mask) for mask in truths]:
        row = composition(masks, checked_points=check_masks(masks, truths=truths)).loc["1"]
        assert row["fields_error"] == pytest.approx(student_half_width, rel=0.1)
        assert row["low"] < 20 < 45 < row["points_low"]


def test_answers_may_name_classes_that_the_model_lacks(points):
    names = {0: "Epoxy", 1: " VITRINITE", 2: "inerts", 3: "dolomite"}
    table = composition(
        PREDICTIONS,
        names={1: "vitrinite", 2: "fusinite"},
        groups={"inerts": ["fusinite"]},
        checked_points=points.assign(label=points["label"].map(names)),
    )
    assert table.loc[["vitrinite", "inerts", "dolomite"], "percent"].tolist() == TRUE_PERCENTS
    assert table.loc["dolomite", "model_percent"] == 0
    assert table.loc["vitrinite", "mineral_free"] == pytest.approx(4000 / 65, abs=1.5)


def test_cannot_tell_widens_the_interval_to_cover_its_bias(points):
    is_hidden = (points["label"] == 2) & (points.index % 2 == 0)
    hidden = points.assign(label=points["label"].astype(object).mask(is_hidden, CANNOT_TELL))
    row = composition(PREDICTIONS, checked_points=hidden).loc["2"]
    assert row["unidentified"] == pytest.approx(12.5, abs=1.5)
    assert row["percent"] < 24 < 25 < row["points_high"]
    skipped = points.assign(label=points["label"].mask(is_hidden))
    assert composition(PREDICTIONS, checked_points=skipped).loc["2", "high"] == pytest.approx(
        row["high"], abs=0.1
    )
    precision = measure.estimate_precision(PREDICTIONS, hidden)
    assert (precision.cannot_tell_count, precision.more_points) == (is_hidden.sum(), None)


def test_unanswered_points_are_ignored_and_csv_round_trip_is_exact(points):
    partial = points.assign(label=points["label"].where(points["order"] < 200))
    restored = pd.read_csv(io.StringIO(partial.to_csv(index=False)))
    assert measure.count_answers(restored) == 200
    pd.testing.assert_frame_equal(
        composition(PREDICTIONS, checked_points=restored),
        composition(PREDICTIONS, checked_points=points[:200]),
    )


def test_empty_strata_count_as_unidentified_area(points):
    table = composition(PREDICTIONS, checked_points=points[:2])
    expected = 100 * (1 - points["stratum_fraction"][:2].sum())
    assert table["unidentified"].tolist() == pytest.approx([expected] * 4)


def test_points_stay_valid_and_extend_after_the_labels_change(points):
    assert estimate_percents(TRUTHS, points) == pytest.approx(
        estimate_percents(PREDICTIONS, points)
    )
    for masks, sample_count in (PREDICTIONS, 1), (TRUTHS, 2):
        extended = sample_points(masks, MANY, previous=points[:100], random_state=0)
        assert extended["sample"].nunique() == sample_count
        assert extended["order"].tolist() == list(range(MANY + 100))
        assert estimate_percents(masks, answer_points(extended)) == TRUE_PERCENTS


def test_added_field_is_unidentified_until_it_is_sampled(points):
    truths = [*TRUTHS, np.full((60, 80), 3, np.uint8)]
    masks = [*PREDICTIONS, PREDICTIONS[0]]
    row = composition(masks, checked_points=points).loc["3"]
    assert row["unidentified"] == pytest.approx(20)
    assert row["points_high"] > 24
    extended = answer_points(sample_points(masks, 30, previous=points), truths)
    assert set(extended["field"][MANY:]) == {4}
    row = composition(masks, checked_points=extended).loc["3"]
    assert row[["percent", "unidentified"]].tolist() == pytest.approx([24, 0], abs=0.5)


def test_removed_field_and_masked_region_drop_out():
    truths = [np.tri(60, 80, dtype=np.uint8), np.ones((60, 80), np.uint8)]
    points = check_masks(PREDICTIONS[:2], truths=truths)
    points = points.assign(field=points["field"].replace(1, -1), frame="0")
    for mask, expected in [
        (PREDICTIONS[0], truths[0].mean()),
        (mask_invalid_pixels(PREDICTIONS[0], np.s_[:30, :]), truths[0][30:].mean()),
    ]:
        updated = measure.update_predictions(points, [mask])
        for table in (
            composition([mask], checked_points=points),
            composition([Tally.of(mask)], checked_points=updated),
        ):
            assert table.loc["1", "percent"] == pytest.approx(100 * expected, abs=2)
            assert table.loc["1", "unidentified"] == 0


def test_fields_are_weighted_by_area_and_matched_by_name():
    masks = [
        tag_array(np.zeros((20, 20), int), legend=Legend({0: "a", 1: "b"}), pixel_size=1.0),
        tag_array(np.zeros((20, 20), int), legend=Legend({0: "b", 1: "a"}), pixel_size=2.0),
    ]
    table = composition(masks, checked_points=check_masks(masks, 50, truths=masks))
    assert table["percent"].to_dict() == pytest.approx({"a": 20, "b": 80})


def test_confusion_matrix_and_accuracy_match_the_pixel_counts(points):
    expected = 100 * pd.crosstab(np.ravel(TRUTHS), np.ravel(PREDICTIONS), normalize=True)
    matrix = measure.confusion_matrix(points, names=NAMES)
    assert list(matrix.index) == list(matrix.columns) == list(NAMES.values())
    np.testing.assert_allclose(matrix, expected, atol=1)
    accuracy = measure.class_accuracy(points, names=NAMES)
    assert accuracy.loc["vitrinite", ["precision", "recall"]].tolist() == pytest.approx(
        [200 / 3, 100], abs=2
    )
    assert accuracy.loc["(all)"].tolist() == pytest.approx([MANY, 76, 76], abs=1.5)


def test_precision_forecast_reaches_its_target(points):
    assert measure.estimate_precision(PREDICTIONS, points.assign(label=None)).more_points > 100
    initial = measure.estimate_precision(PREDICTIONS, points[:150], target=2.5)
    assert initial.point_count == 150
    assert initial.half_width > initial.points_half_width > 2.5
    final = measure.estimate_precision(PREDICTIONS, points[: 150 + initial.more_points])
    assert final.points_half_width == pytest.approx(2.5, rel=0.15)


def test_field_forecast_follows_students_interval():
    masks = [make_field(seed, [0.4 + 0.05 * seed]) for seed in range(5)]
    precision = measure.estimate_precision(masks, check_masks(masks, 300, truths=masks), 5)
    # The deviation is 7.9, and t(12) * 7.9 / sqrt(13) = 4.8.
    assert precision.more_fields == pytest.approx(13 - 5, abs=1)


class StripedMosaic:
    """A mask of 36 megapixels that exists only as the slices that are read."""

    shape = (9000, 4000)

    def __getitem__(self, region):
        return np.broadcast_to(np.uint8(np.arange(4000) >= 1000), self.shape)[region].copy()


def test_mosaic_is_read_in_bounded_memory():
    tracemalloc.start()
    points = sample_points(StripedMosaic(), uncertainty=np.zeros((282, 125)), random_state=0)
    table = composition(StripedMosaic(), checked_points=points.assign(label=points["predicted"]))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert table["percent"].tolist() == pytest.approx([25, 75])
    assert peak_bytes < 18e6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: sample_points(TRUTHS, 0), "point_count must be"),
        (lambda p: sample_points([]), "0 masks"),
        (lambda p: sample_points(TRUTHS, uncertainty=TRUTHS[:2]), "4 masks and 2 uncertainty"),
        (lambda p: sample_points(TRUTHS[0] / 2), "whole-number"),
        (lambda p: composition(TRUTHS, checked_points=p[["field", "label"]]), "lacks the col"),
        (lambda p: composition(TRUTHS, checked_points=p.assign(label=None)), "no answer"),
        (lambda p: composition(TRUTHS, checked_points=p.assign(row=0.5)), "row=0.5"),
        (lambda p: composition(TRUTHS, checked_points=p.assign(row=60)), "outside mask 0"),
        (lambda p: composition(TRUTHS[:3], checked_points=p), "from 4 masks, but there are 3"),
        (lambda p: composition(TRUTHS, names=NAMES, checked_points=p.assign(label=0)), "excluded"),
        (lambda p: measure.estimate_precision(TRUTHS, p, target=0), "target must be"),
    ],
)
def test_checked_points_reject_invalid_arguments(points, call, message):
    with pytest.raises(CoalscopeError, match=message):
        call(points[:50])
