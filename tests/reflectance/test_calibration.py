import numpy as np
import pytest
import tifffile
from sklearn.base import clone

import coalscope
from coalscope import Micrograph, ReflectanceCalibration, io

CERTIFIED = [0, 0.59, 0.90, 1.72]
Y, X = np.mgrid[-1:1:96j, -1:1:128j]
SHADING = np.exp(-0.3 * (X - 0.1) ** 2 - 0.2 * Y**2 - 0.1 * X**4)
CURVES = {
    "black after gamma": lambda light: 12 + 243 * light ** (1 / 2.2),
    "black before gamma": lambda light: 255 * (light + 0.02) ** (1 / 1.8),
    "sRGB": lambda light: 255 * np.maximum(1.055 * light ** (1 / 2.4) - 0.055, 0),
    "linear": lambda light: 10 + 245 * light,
    "black cut off": lambda light: 255 * light - 4,
}


def make_standards(values, curve="black after gamma", lamp=1.0, shading=SHADING):
    rng = np.random.default_rng(round(100 * sum(values)))
    stored = [CURVES[curve](lamp * value * shading / 3.2) for value in values]
    return list(rng.normal(stored, 1.5).round().clip(0, 255).astype(np.uint8))


@pytest.fixture(scope="module")
def calibration():
    return ReflectanceCalibration().fit(make_standards(CERTIFIED), CERTIFIED)


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("certified", [[0, 0.59, 1.72], [1.72, 0.9, 0.59]])
def test_transform_inverts_gamma_black_level_and_shading(curve, certified):
    fitted = ReflectanceCalibration().fit(make_standards(certified, curve), certified)
    for value, percent in zip(
        [0.4, 2.5], fitted.transform(make_standards([0.4, 2.5], curve)), strict=True
    ):
        assert percent.mean() == pytest.approx(value, abs=0.02)
        assert percent[:16, :16].mean() == pytest.approx(percent[40:56, 56:72].mean(), abs=0.02)


def test_fit_reports_the_camera_parameters(calibration):
    fitted_values = calibration.gamma_, calibration.black_level_, calibration.shading_
    assert fitted_values == pytest.approx((2.2, 12, 1 - SHADING.min()), rel=0.03)
    assert calibration.standards_["measured"].tolist() == pytest.approx(CERTIFIED, abs=0.003)
    assert calibration.standards_["ok"].all()
    assert "0.59, 0.9, 1.72%, with a dark frame" in calibration.describe()


def test_fit_ignores_dust_and_scratches():
    damaged = make_standards(CERTIFIED)
    damaged[3][30:44, 40:56] //= 2
    damaged[1][70:72] = 200
    percent = ReflectanceCalibration().fit(damaged, CERTIFIED).transform(make_standards([1.5]))[0]
    assert [percent[30:44, 40:56].mean(), percent[66:76].mean()] == pytest.approx(
        [1.5] * 2, abs=0.01
    )


def test_fit_accepts_one_standard_with_a_stated_gamma():
    with pytest.raises(ValueError, match="state the gamma"):
        ReflectanceCalibration().fit(make_standards([0, 0.9, 0.92]), [0, 0.9, 0.92])
    for curve, gamma, value in ("linear", 1, 2.5), ("black after gamma", 2.2, 0.6):
        fitted = ReflectanceCalibration(gamma).fit(make_standards([0, 0.9], curve), [0, 0.9])
        assert fitted.transform(make_standards([value], curve)).mean() == pytest.approx(
            value, abs=0.02
        )


def test_drift_measures_a_dimmed_lamp(calibration):
    steady, dimmed = (
        calibration.drift(make_standards([0.9], lamp=lamp), [0.9]) for lamp in (1, 0.95)
    )
    assert [steady["drift"][0], dimmed["drift"][0]] == pytest.approx([0, -0.045], abs=0.003)
    assert [steady["ok"][0], dimmed["ok"][0]] == [True, False]


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (make_standards([0, 0.59, 3.6]), [0, 0.59, 3.6], "image 2 is saturated"),
        (
            [p * np.uint16(16) + 15 for p in make_standards([0, 1, 3.6])],
            [0, 1, 3.6],
            "saturated.*4095",
        ),
        ([p.clip(0, 185) for p in make_standards([0, 1, 1.72])], [0, 1, 1.72], "saturated.*185"),
        (make_standards([0.9]), [0.9], "Too few"),
        (make_standards([0, 0]), [0, 0], "Too few"),
        (make_standards([0, 1.72, 0.59]), [0, 0.59, 1.72], "no brighter"),
        (make_standards(CERTIFIED), [0, 0.59, 1.3, 1.72], "No one response"),
        (make_standards([0, 1, 2], shading=1 - 0.6 * (np.sin(20 * X) > 0)), [0, 1, 2], "uneven"),
        (make_standards(CERTIFIED), CERTIFIED[1:], "4 images, but y holds 3"),
        (make_standards([0, 1, 2]), [0, np.nan, 2], "percentage"),
        ([*make_standards([0, 1]), make_standards([2])[0][1:]], [0, 1, 2], "size"),
    ],
)
def test_fit_rejects_invalid_standards(X, y, message):
    with pytest.raises(ValueError, match=message):
        ReflectanceCalibration().fit(X, y)


def test_transform_rejects_another_size_or_dtype(calibration):
    (image,) = make_standards([1])
    with pytest.raises(ValueError, match="shading is unknown"):
        calibration.transform([image[20:70]])
    with pytest.raises(ValueError, match="stored as uint16"):
        calibration.transform([image * np.uint16(257)])


def test_transform_reads_green_and_returns_nan_without_data(calibration):
    (gray,) = make_standards([1])
    image = Micrograph(np.dstack([gray // 2, gray, gray // 3]), has_data=X < 0.5)
    expected = np.where(X < 0.5, calibration.transform([gray]), np.nan)
    np.testing.assert_array_equal(calibration.transform([image]), expected)


def test_calibration_from_files_survives_save_and_load(calibration, tmp_path):
    paths = [tmp_path / f"{value}.tif" for value in CERTIFIED]
    for path, image in zip(paths, make_standards(CERTIFIED), strict=True):
        tifffile.imwrite(path, image)
    coalscope.save(clone(calibration).fit(paths, CERTIFIED), tmp_path / "calibration")
    loaded = coalscope.load(tmp_path / "calibration")
    np.testing.assert_array_equal(loaded.transform(paths), calibration.transform(paths))
    assert loaded.standards_["standard"].tolist() == [path.name for path in paths]
    assert loaded.describe() == calibration.describe()


def test_transform_removes_real_shading(data):
    shading = (io.read_image(data / "flat_field" / "mirror.png")[::2, ::2, 1] / 135) ** 2.2
    fitted = ReflectanceCalibration().fit(make_standards(CERTIFIED, shading=shading), CERTIFIED)
    percent = fitted.transform(make_standards([2.5], shading=shading))[0]
    blocks = percent[:300, :400].reshape(15, 20, 20, 20).mean(axis=(1, 3))
    assert abs(blocks.mean() - 2.5) < 0.01
    assert blocks.std() < 0.015
