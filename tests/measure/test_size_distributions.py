import numpy as np
import pytest
from scipy import ndimage

from coalscope import measure
from coalscope.measure import Structure, compare, size_histograms, size_statistics

Y, X = np.mgrid[:300, :300] - 149.5


def make_discs(rng, typical=7, pitch=30, count=8):
    """A disc of random radius in each square of a grid. Their median diameter is 2 * typical."""
    radii = np.kron(typical * rng.uniform(0.5, 1.5, (count, count)), np.ones((pitch, pitch)))
    y, x = np.indices(radii.shape) % pitch - pitch / 2 + 0.3
    return (np.hypot(y, x) > radii).astype(np.uint8)


def compute_medians(mask, **options):
    return size_statistics([Structure.of(mask, 0, **options)])["median"].to_numpy()


@pytest.mark.parametrize("side", [1, 2])
def test_size_statistics_ignores_small_regions(side):
    rng = np.random.default_rng(0)
    clean = make_discs(rng, count=12)
    specks = ndimage.maximum_filter(rng.random(clean.shape) < 0.002 / side**2, side)
    for noisy in (np.where(specks, 1 - clean, clean), np.where(specks, 2, clean)):
        np.testing.assert_allclose(
            compute_medians(noisy, exclude=2), compute_medians(clean), rtol=0.03
        )
    assert compute_medians(clean ^ specks, smallest=0)[1] < 0.9 * compute_medians(clean)[1]
    for smallest, stated in (None, 1.69), (5, 5):
        field = Structure.of(clean, 0, pixel_size=0.5, smallest=smallest)
        assert size_statistics([field])["smallest_measured"][0] == pytest.approx(stated, abs=0.01)
        assert field.pores["diameter_um"].min() >= stated


def test_pores_flags_partly_excluded_pore():
    mask = np.where(X > 0, 2, np.hypot(Y, X) > 50)
    mask[20:30, 20:30] = 0
    assert measure.pores(mask, 0, exclude=2)["touches_edge"].tolist() == [False, True]
    assert size_statistics([Structure.of(mask, 0, exclude=2)])["largest"][0] < 12


def test_split_separates_only_at_throats():
    pair = (np.hypot(Y, X + 38) < 40) | (np.hypot(Y, X - 25) < 28)
    assert len(measure.pores(pair, 1)) == 1
    parts = measure.pores(pair, 1, split=True)
    assert parts["diameter_px"].tolist() == pytest.approx([80, 56], abs=1)
    assert parts["area_px2"].sum() == pair.sum()
    tilted = np.hypot((X + Y / 2) / 130, (Y - X / 2) / 9) < 1
    waisted = np.hypot(Y, np.abs(X) - 15) < 40
    for whole in (tilted, waisted, np.abs(np.hypot(Y, X) - 100) < 8):
        assert measure.split_at_throats(whole).max() == 1


def test_size_statistics_pools_fields():
    rng = np.random.default_rng(0)
    fields = [Structure.of(make_discs(rng), 0, pixel_size=2) for _ in range(2)]
    sizes = np.concatenate([field.pores["diameter_um"] for field in fields])
    by_area, by_number = size_statistics(fields).iloc[:2].to_dict("records")
    assert by_area["mean"] == pytest.approx((sizes**3).sum() / (sizes**2).sum())
    assert by_number["p90"] == np.quantile(sizes, 0.9, method="inverted_cdf")
    bins = size_histograms(fields).query("weighted_by == 'number'")
    expected = np.histogram(sizes, [*bins["from"], bins["below"].max()])[0]
    assert bins["percent"].tolist() == pytest.approx(100 * expected / len(sizes))
    with pytest.raises(ValueError, match="pixel size for all"):
        size_statistics([fields[0], Structure.of(make_discs(rng), 0)])


def test_percentile_at_largest_pore_has_open_interval():
    row = size_statistics([Structure.of(make_discs(np.random.default_rng(0), count=3), 0)]).loc[0]
    assert row["p90_low"] <= row["p90"]
    assert np.isnan(row["p90_high"])


def test_mean_dominated_by_one_field_has_open_interval():
    masks = np.pad(np.ones((40, 40), int), 2), np.tile(np.pad(np.ones((3, 3), int), 2), (9, 9))
    row = size_statistics([Structure.of(mask, 1) for mask in masks]).loc[0]
    assert row["mean_low"] < row["mean"] and np.isnan(row["mean_high"])


def test_size_intervals_cover_truth_and_detect_differences():
    rng = np.random.default_rng(0)
    tables = [size_statistics([Structure.of(make_discs(rng), 0)]) for _ in range(40)]
    for name in "mean", "median":
        ends = np.array([table.loc[1, [f"{name}_low", f"{name}_high"]] for table in tables])
        assert np.mean((ends[:, 0] <= 14) & (ends[:, 1] >= 14)) >= 0.85
        assert np.median(ends[:, 1] - ends[:, 0]) < 5
    larger = size_statistics([Structure.of(make_discs(rng, 9.5), 0)])
    row = compare(tables[0], larger).loc["Pore diameter", "number", "px", "mean"]
    assert 0 < row["low"] < 5 < row["high"]
