import numpy as np
import pytest
from scipy import ndimage, stats

from coalscope.data.labels import mask_invalid_pixels
from coalscope.measure import (
    Tally,
    compare,
    composition,
    evaluate,
    point_count,
    porosity,
    texture_index,
)

NAMES = {0: "resin", 1: "pyrofusinite", 2: "oxyfusinite", 3: "macrinite", 4: "vitrinite"}
GROUPS = {"fusinite": ["pyrofusinite", 2], "inertinite": ["fusinite", "macrinite"]}
STRIPES = np.tile(np.repeat(np.arange(5), [100, 10, 20, 30, 40]), (60, 1))


def make_blobs(rng, sigma, side=48):
    return ndimage.gaussian_filter(rng.standard_normal((side, side)), sigma) > 0


def test_composition_excludes_classes_and_sums_groups():
    table = composition(STRIPES, names=NAMES, exclude="resin", groups=GROUPS)
    expected = dict(zip([*NAMES.values(), *GROUPS][1:], [10, 20, 30, 40, 30, 60], strict=True))
    assert table["percent"].to_dict() == pytest.approx(expected)
    assert set(table["denominator"]) == {"all classes except resin"}
    assert table.loc["inertinite", ["kind", "pixels"]].tolist() == ["group", 3600]


def test_composition_removes_excluded_members_from_groups():
    table = composition(STRIPES, names=NAMES, exclude=[0, "fusinite"], groups=GROUPS)
    assert list(table.index) == ["macrinite", "vitrinite", "inertinite"]
    assert table.loc["inertinite", "percent"] == pytest.approx(300 / 7)


@pytest.mark.parametrize("values", [[False, True], np.uint8([0, 255]), [-1, 70000]])
def test_composition_accepts_any_integer_labels(values):
    mask = np.asarray(values)[np.array([[0, 1, 1, 1]])]
    assert composition(mask)["percent"].tolist() == [25, 75]


def test_fields_are_pooled_by_area():
    fields = [Tally.of(np.full((12, 12), 0), 1.0), Tally.of(np.full((12, 12), 1), 2.0)]
    assert composition(fields)["percent"].tolist() == pytest.approx([20, 80])


def test_interval_is_students_on_logit_scale():
    fractions = np.array([0.2, 0.35, 0.3, 0.5, 0.25])
    fields = [np.tile(np.arange(20) < 20 * fraction, (12, 12)) for fraction in fractions]
    row, mean = composition(fields).loc["1"], fractions.mean()
    odds = (
        mean / (1 - mean) * np.exp(stats.t.ppf(0.975, 4) * stats.sem(fractions) / mean / (1 - mean))
    )
    assert row["high"] == pytest.approx(100 * odds / (1 + odds))
    assert row["resampled"] == "5 fields"


@pytest.mark.parametrize("copies", [2, 3, 6])
def test_interval_has_floor_from_within_field_variance(copies):
    mask = make_blobs(np.random.default_rng(0), 3)
    alone, pooled = (composition(m).loc["1"] for m in (mask, [mask] * copies))
    ratio = (pooled["high"] - pooled["low"]) / (alone["high"] - alone["low"])
    assert 0.65 < ratio * np.sqrt(copies) < 1


def test_composition_with_and_without_minerals():
    table = composition(STRIPES, names=NAMES | {3: "Pyrite"}, exclude="resin")
    assert table.loc["vitrinite", ["percent", "mineral_free"]].tolist() == pytest.approx(
        [40, 400 / 7]
    )
    assert np.isnan(table.loc["Pyrite", "mineral_free"])
    assert "mineral_free" not in composition(STRIPES, names=NAMES)
    assert composition(STRIPES, minerals=0).loc["4", "mineral_free"] == 40


def test_compare_interval_covers_true_difference():
    rng = np.random.default_rng(2)
    tables = [composition([make_blobs(rng, 2) for _ in range(4)]) for _ in range(80)]
    rows = [compare(a, b).loc["1"] for a, b in zip(tables[::2], tables[1::2], strict=True)]
    assert np.mean([row["differs"] for row in rows]) <= 0.1
    assert np.mean([row["high"] - row["low"] for row in rows]) < 8 * np.std(
        [row["difference"] for row in rows]
    )
    absent = compare(tables[0], composition(np.zeros((12, 12), int))).loc["1"]
    assert absent[["low", "high"]].tolist() == pytest.approx(
        -tables[0].loc["1", ["high", "low"]].to_numpy()
    )
    with pytest.raises(ValueError, match="no row in common"):
        compare(tables[0], porosity(STRIPES, 0))


def test_interval_is_invariant_to_upsampling():
    mask = make_blobs(np.random.default_rng(0), 2)
    small, large = (composition(np.kron(mask, np.ones((k, k), int))) for k in (1, 5))
    np.testing.assert_allclose(small[["low", "high"]], large[["low", "high"]])


@pytest.mark.parametrize("fields", [1, 4])
def test_interval_covers_true_fraction(fields):
    rng = np.random.default_rng(1)
    rows = [composition([make_blobs(rng, 2) for _ in range(fields)]).loc["1"] for _ in range(300)]
    assert 0.90 <= np.mean([row["low"] <= 50 <= row["high"] for row in rows]) <= 0.98


def test_absent_class_has_row_without_interval():
    row = composition(STRIPES, names={9: "pyrite"}).loc["pyrite"]
    assert row["percent"] == 0
    assert np.isnan(row["high"])


def test_porosity_sums_pore_classes():
    assert porosity(STRIPES, ["oxyfusinite", 3], names=NAMES, exclude=0)["percent"] == 50
    assert porosity(STRIPES, 9)["percent"] == 0


def test_texture_index_is_the_weighted_mean():
    weights = {"fusinite": -1, "macrinite": 2, 4: 10}
    index = texture_index(STRIPES, weights, names=NAMES, exclude=0, groups=GROUPS)
    assert index["value"] == pytest.approx(-0.3 + 0.6 + 4)
    assert -1 < index["low"] < index["value"] < index["high"] < 10


def test_point_count_matches_stripe_widths():
    table = point_count([STRIPES, STRIPES], 10, names=NAMES, exclude=0, groups=GROUPS)
    assert table["points"].tolist() == [12, 24, 36, 48, 36, 72]
    assert table["percent"].tolist() == [10, 20, 30, 40, 30, 60]


def test_evaluate_reports_each_specimen():
    true = np.array([[1, 1, 2, 2, 0]])
    predicted = [np.array([[1, 1, 1, 2, 2]]), np.array([[1, 2, 2, 2, 2]])]
    table = evaluate([true, true], predicted, specimens="ab", names={1: "x"}, ignore_label=0)
    assert table.xs("x", level="class")["error"].to_dict() == {"a": 25, "b": -25, "(all)": 0}
    assert table.loc[("a", "x"), ["dice", "iou"]].tolist() == pytest.approx([4 / 5, 2 / 3])
    assert evaluate(true, predicted[0], exclude=0)["predicted_percent"].tolist() == [60, 40]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: composition(STRIPES, names=NAMES, exclude="rezin"), "'rezin'.*resin"),
        (lambda: composition(STRIPES, exclude=range(5)), "nothing is left"),
        (lambda: composition(STRIPES, groups={"a": ["b"], "b": ["a"]}), "contains itself"),
        (lambda: composition(STRIPES, names={1: "a", 2: "a"}), "more than one"),
        (lambda: composition(STRIPES, confidence=95), "between 0 and 1"),
        (lambda: composition(STRIPES / 2), "whole-number"),
        (lambda: composition(np.zeros((9, 9, 3), int)), "read_mask"),
        (lambda: composition(np.arange(900).reshape(30, 30)), "picture"),
        (lambda: composition([]), "no masks"),
        (lambda: texture_index(STRIPES, {1: 1}, names=NAMES), "No weight is given for oxyfusinite"),
        (lambda: porosity(STRIPES, 0, exclude=0), "do not exclude"),
        (lambda: point_count(STRIPES, 0), "at least one pixel"),
        (lambda: Tally.of(STRIPES, -1), "positive"),
    ],
)
def test_measurements_reject_invalid_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_evaluate_gives_no_composition_from_strokes():
    strokes = np.full_like(STRIPES, 99)
    strokes[:20] = STRIPES[:20]
    table = evaluate([strokes, STRIPES], [STRIPES] * 2, specimens="ab", ignore_label=99)
    assert (table["iou"] == 1).all()
    assert table.loc[["a", "(all)"], ["true_percent", "error"]].isna().all(axis=None)
    assert table.loc["b", "true_percent"].tolist() == [50, 5, 10, 15, 20]
    with_gaps = mask_invalid_pixels(STRIPES, np.s_[20:, :])
    assert (evaluate(with_gaps, STRIPES)["error"] == 0).all()
