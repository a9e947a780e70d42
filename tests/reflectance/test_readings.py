import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

from coalscope import Micrograph, ReflectanceCalibration, io, measure
from coalscope.data import Legend, tag_array
from coalscope.datasets import Camera, make_coal_reflectance
from coalscope.reflectance import (
    Practice,
    blend_code,
    blend_components,
    read_spots,
    reflectogram,
    summarize,
    v_types,
)

SHAPE, CERTIFIED = (240, 320), [0, 0.59, 1.72]
CAMERA = Camera(noise=2, blur=1.2, shading=0.4)
VITRINITE = tag_array(np.ones(SHAPE, np.uint8), legend=Legend({1: "Vitrinite"}), pixel_size=0.5)


@pytest.fixture(scope="module")
def calibration():
    return ReflectanceCalibration().fit(CAMERA.standards(CERTIFIED, SHAPE, 0), CERTIFIED)


@pytest.fixture(scope="module")
def sections():
    return [make_coal_reflectance(SHAPE, 1, spread=0, random_state=n) for n in range(3)]


def simulate_grains(rng, means, spread=0.05):
    """Readings from a grain for each mean, which differ in size."""
    grain = np.repeat(np.arange(len(means)), rng.integers(3, 30, len(means)))
    values = rng.normal(means, spread)[grain] + rng.normal(0, 0.01, len(grain))
    return pd.DataFrame({"reflectance": values, "grain": grain})


@pytest.mark.parametrize("mean", [0.4, 2.5])
def test_summarize_recovers_mean_and_std_through_a_nonlinear_camera(calibration, sections, mean):
    rng, fields, true = np.random.default_rng(0), [], []
    for relief, mask in sections * 3:
        grain = ndimage.label(mask > 0)[0]
        true_values = rng.normal(mean, 0.06, grain.max() + 1)[grain]
        image = CAMERA.photograph(relief * np.where(grain, true_values, 1), rng)
        fields.append(read_spots(image, mask, calibration))
        true.extend(true_values[mask == 1])
    summary = summarize(fields)
    assert [summary["mean"], summary["std"]] == pytest.approx(
        [np.mean(true), np.std(true)], abs=0.02
    )
    assert summary["outside_range"] > 0.9 * summary["readings"]
    assert "outside the standards' range" in summary["caveats"]


def test_read_spots_avoids_edges_cracks_relief_and_gaps(calibration):
    true, mask, has_data = np.ones(SHAPE), VITRINITE.copy(), np.ones(SHAPE, bool)
    true[:, 100], true[150:] = 0.5, np.linspace(1, 0.1, 90)[:, None] ** 2
    mask[:, 250:], has_data[:40] = 2, False
    image = Micrograph(CAMERA.photograph(true, 0), has_data=has_data)
    spots = read_spots(image, mask, calibration)
    assert spots["column"].max() <= 250 - 8
    assert spots["row"].between(40 + 8, 152).all()
    assert (spots["column"] - 100).abs().min() > 5
    assert len(spots) > 280
    assert spots["reflectance"].between(0.97, 1.03).all()
    assert not spots["outside_range"].any()


def test_read_spots_reads_mottled_vitrinite(calibration):
    mottle = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=SHAPE), 4)
    image = CAMERA.photograph(1 + 0.08 * mottle / mottle.std(), 0)
    summary = summarize(read_spots(image, VITRINITE, calibration))
    assert summary["readings"] > 500
    assert summary["mean"] == pytest.approx(1, abs=0.02)


def test_read_spots_uses_micrometers_on_any_class(calibration):
    image = CAMERA.photograph(np.ones(SHAPE), 0)
    for size, step in (0.25, 20), (1, 5):
        spots = read_spots(image, VITRINITE, calibration, pixel_size=size, spot=5)
        assert (np.diff(spots["column"].unique()[:3]).min(), spots["spot_um"][0]) == (step, 5)
    other = summarize(
        read_spots(image, np.asarray(VITRINITE), calibration, of="fusinite", names={1: "fusinite"})
    )
    assert other[["class", "rank", "blend"]].tolist() == ["fusinite", "", ""]
    assert "pixel size is unknown" in other["caveats"]
    with pytest.raises(ValueError, match="No class is called vitrinite"):
        read_spots(image, np.asarray(VITRINITE), calibration)
    with pytest.raises(ValueError, match="its mask"):
        read_spots(image, VITRINITE[1:], calibration)


def test_summarize_gives_no_result_for_saturated_or_absent_vitrinite(calibration):
    image = CAMERA.photograph(np.full(SHAPE, 4.5), 0)
    for mask, reason in (
        (VITRINITE, "saturated"),
        (tag_array(0 * VITRINITE, legend=VITRINITE.legend), "No clean"),
    ):
        spots = read_spots(image, mask, calibration)
        summary = summarize([spots])
        assert np.isnan(summary["mean"])
        assert (summary["rank"], reason in summary["caveats"]) == ("", True)
    assert reflectogram(spots).empty
    assert v_types(spots).empty
    assert blend_components(spots).empty


def test_read_spots_streams_a_mosaic(calibration):
    class Tiled:
        def __init__(self, tile):
            self.row, self.shape = np.tile(tile, (1, 16)), (20 * 240, 16 * 320)

        def __getitem__(self, region):
            rows, columns = region if isinstance(region, tuple) else (region, slice(None))
            return self.row[np.arange(self.shape[0])[rows] % 240, columns]

    image, mask = Tiled(CAMERA.photograph(np.full(SHAPE, 1.2), 0)), Tiled(VITRINITE)
    tracemalloc.start()
    spots = read_spots(image, mask, calibration, of=1, pixel_size=0.5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * np.prod(image.shape)  # less than its reflectance would take
    summary = summarize(spots)
    assert summary["mean"] == pytest.approx(1.2, abs=0.01)
    assert summary["grains"] == 9  # squares of a millimetre
    assert "Mosaics are taken to be free of shading" in summary["caveats"]


@pytest.mark.parametrize(("fields", "between"), [(1, 0), (4, 0.05)])
def test_interval_covers_with_correlated_readings(fields, between):
    rng, hits = np.random.default_rng(0), []
    for _ in range(100):
        specimen = [simulate_grains(rng, [rng.normal(1, between)] * 15) for _ in range(fields)]
        summary = summarize([table.assign(**{"class": "x"}) for table in specimen])
        hits.append(summary["low"] <= 1 <= summary["high"])
    assert 0.9 <= np.mean(hits) <= 0.98


def test_blend_components_resolves_only_blends():
    rng = np.random.default_rng(0)
    blend = simulate_grains(rng, [0.85] * 140 + [1.15] * 60, 0.06)
    coals = blend_components(blend)
    assert coals["mean"].tolist() == pytest.approx([0.85, 1.15], abs=0.02)
    assert coals["percent"].tolist() == pytest.approx([70, 30], abs=5)
    assert "mean of a blend" in summarize(blend)["caveats"]
    assert len(blend_components(simulate_grains(rng, [0.7] * 60 + [1.1] * 30 + [1.6] * 10))) == 3
    for count in 4, 15, 200:
        assert len(blend_components(simulate_grains(rng, [1.0] * count, 0.07))) == 1
    assert measure.compare(summarize(simulate_grains(rng, [0.8] * 30)), summarize(blend))[
        "differs"
    ].item()


@pytest.mark.parametrize(
    ("ranges", "code"),
    [
        ([(0.8, 1.1)], 0),
        ([(0.8, 1.3)], 1),
        ([(0.6, 1.5)], 2),
        ([(0.6, 0.9), (1.1, 1.5)], 3),
        ([(0.6, 0.7), (1.0, 1.1), (1.4, 1.5)], 4),
        ([(0.5, 0.6), (0.8, 0.9), (1.1, 1.2), (1.4, 1.5), (1.7, 1.8)], 5),
    ],
)
def test_blend_codes(ranges, code):
    values = np.concatenate([np.linspace(*ends, 300, endpoint=False) for ends in ranges])
    assert blend_code(pd.DataFrame({"reflectance": [*values, 1.95]})) == code  # and table stray


def test_practice_overrides_ranks_and_limits():
    readings = pd.DataFrame({"reflectance": np.linspace(0.9, 1.0, 60, endpoint=False)})
    default_summary = summarize(readings)
    assert default_summary["rank"] == "bituminous C"
    assert "where 100 or more" in default_summary["caveats"]
    assert "might find bituminous B" in default_summary["caveats"]
    assert v_types(readings)["v_type"].tolist() == ["V9"]
    practice = Practice(50, reproducibility=0.02, v_type_start=0.05, ranks={"gas": 0.6, "fat": 0.9})
    assert summarize(readings, practice=practice)[["rank", "caveats"]].tolist() == ["fat", ""]
    assert v_types(readings, practice)["percent"].tolist() == [50, 50]
    with pytest.raises(ValueError, match="fewest_readings"):
        Practice(fewest_readings="many")


def test_real_fields_are_linear_in_reflectance(data):
    flat = [np.full((8, 8), value, np.uint8) for value in (0, 100)]
    gray_calibration, gray_levels = ReflectanceCalibration(gamma=1).fit(flat, [0, 100]), []
    for name in "0.7", "1.16", "1.79":
        image = io.read_image(data / "coal" / "reflectance" / f"{name}.png")
        mask = np.abs(image[..., 1] / np.median(image[..., 1]) - 1) < 0.15
        gray_levels.append(summarize(read_spots(image, mask, gray_calibration, of=1))["mean"])
    assert np.interp(gray_levels[1], gray_levels[::2], [0.7, 1.79]) == pytest.approx(1.16, abs=0.05)


def test_read_spots_accepts_a_mask_file(calibration, tmp_path):
    (image,) = CAMERA.standards([0.9], SHAPE, 0)
    io.write_mask(tmp_path / "a.png", VITRINITE)
    from_file = read_spots(image, tmp_path / "a.png", calibration)
    assert from_file.equals(read_spots(image, VITRINITE, calibration))


@pytest.mark.parametrize("ceiling", [254, 235, 200])
@pytest.mark.parametrize("is_uniform", [False, True])
def test_saturation_is_found_at_any_clipping_level(sections, ceiling, is_uniform):
    camera = Camera(gamma=1, full_scale=2.6)
    standards = [image.clip(0, ceiling) for image in camera.standards(CERTIFIED, SHAPE, 0)]
    calibration = ReflectanceCalibration().fit(standards, CERTIFIED)
    relief, mask = (np.ones(SHAPE), VITRINITE) if is_uniform else sections[0]
    for true_mean, expected in (3.2, np.nan), (1.2, 1.2):
        image = camera.photograph(true_mean * relief, 0).clip(0, ceiling)
        summary = summarize(read_spots(image, mask, calibration))
        assert summary["mean"] == pytest.approx(expected, abs=0.03, nan_ok=True)
        assert ("saturated" in summary["caveats"]) == np.isnan(expected)


def test_another_bit_depth_than_the_standards_gives_no_result():
    calibrations, fields = {}, {}
    for bits in 12, 16:
        camera = Camera(gamma=1, bits=bits)
        standards = camera.standards(CERTIFIED, SHAPE, 0)
        calibrations[bits] = ReflectanceCalibration().fit(standards, CERTIFIED)
        fields[bits] = camera.photograph(np.ones(SHAPE), 0)
    stated = Micrograph(fields[12], white=4095)
    summary = summarize(read_spots(stated, VITRINITE, calibrations[12]))
    assert summary["mean"] == pytest.approx(1, abs=0.01)
    for image, bits in (stated, 16), (fields[16], 12):
        with pytest.raises(ValueError, match="same bit depth"):
            read_spots(image, VITRINITE, calibrations[bits])
    summary = summarize(read_spots(fields[12], VITRINITE, calibrations[16]))
    assert np.isnan(summary["mean"]) and "bit depth" in summary["advice"]


def test_summarize_gives_no_interval_for_too_few_units():
    first = pd.DataFrame(
        {"reflectance": [0.85] * 131 + [0.87] * 100, "grain": [0] * 131 + [1] * 100}
    )
    second = pd.DataFrame({"reflectance": 1.16, "grain": np.arange(98) % 3})
    summary = summarize([first, second])
    assert summary["mean"] == pytest.approx(0.95, abs=0.01)
    assert summary[["low", "high"]].isna().all()
    assert "too few grains" in summary["caveats"]


@pytest.mark.parametrize("count", [1, 4])
def test_summarize_gives_no_result_for_a_few_readings(count):
    summary = summarize(pd.DataFrame({"reflectance": np.linspace(1, 1.1, count)}))
    assert np.isnan(summary["mean"])
    assert summary[["rank", "blend"]].tolist() == ["", ""]


def test_blend_code_components_and_caveats_agree():
    rng = np.random.default_rng(0)
    anthracite = summarize(pd.DataFrame({"reflectance": rng.normal(3.5, 0.3, 600)}))
    assert anthracite[["blend_code", "blend", "coals"]].tolist() == [2, "one seam of high rank", 1]
    assert "blend" not in anthracite["caveats"]
    readings = pd.DataFrame({"reflectance": rng.normal([0.9] * 970 + [1.35] * 30, 0.05)})
    contaminated = summarize(readings)
    assert contaminated[["blend_code", "blend", "coals"]].tolist() == [1, "simple blend", 2]
    assert blend_code(readings) == 1 and "mean of a blend" in contaminated["caveats"]
    unresolved = summarize(pd.DataFrame({"reflectance": rng.normal(1.0, 0.15, 600)}))
    assert unresolved["coals"] == 1 and "cannot be told apart" in unresolved["caveats"]


@pytest.mark.parametrize(
    ("name", "rank"), [("telocollinite", "bituminous C"), ("semivitrinite", "")]
)
def test_rank_follows_the_class_role(calibration, name, rank):
    (image,) = CAMERA.standards([0.8], SHAPE, 0)
    spots = read_spots(image, np.asarray(VITRINITE), calibration, of=name, names={1: name})
    assert summarize(spots)["rank"] == rank
