"""Conditions without a network: synthetic fields whose true light is known, and public images."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage, stats
from skimage import data as skimage_data

from coalscope import io
from coalscope.conditions import (
    Assessment,
    Conditions,
    Light,
    Sample,
    Shading,
    read_mirror,
    remove_shading,
)
from coalscope.conditions.color_mixture import WeightedColors
from coalscope.conditions.illumination import Hypothesis, run_em
from coalscope.data import Micrograph
from coalscope.datasets import make_coal_section, make_coke_section

PHASE_COLORS = np.array([[45, 48, 52], [120, 125, 128], [190, 175, 140]])
MIRROR = np.full((256, 256, 3), (200, 190, 180), np.uint8)
SLIGHT_TINT = (1.03, 1, 0.96)
WARM_TINT = (1.06, 1, 0.92)


def make_field(seed, fractions=(0.3, 0.5, 0.2), size=256, gray=False):
    rng = np.random.default_rng(seed)
    relief = ndimage.gaussian_filter(rng.normal(size=(size, size)), 6)
    mask = np.digitize(stats.rankdata(relief) / (relief.size + 1), np.cumsum(fractions)[:-1])
    image = PHASE_COLORS[mask.reshape(size, size)] + rng.normal(0, 4, (size, size, 3))
    return image.round().astype(np.uint8)[..., 1 if gray else slice(None)]


def apply_light(image, gains=1.0, gamma=1.0):
    values = 255 * np.multiply(gains, (np.asarray(image) / np.float32(255)) ** gamma)
    return values.round().clip(0, 255).astype(np.uint8)


def fit_conditions(images, **options):
    return Conditions.from_samples([Sample.from_image(image) for image in images], **options)


def assess_images(conditions, *images, **options):
    return conditions.assess_samples([Sample.from_image(image) for image in images], **options)


def assess_specimen(conditions, *images):
    return assess_images(conditions, *images, groups=["specimen"] * len(images))


def read_images(directory):
    return [np.asarray(io.read_image(path)) for path in io.list_images(directory)]


@pytest.fixture(scope="module")
def color_conditions():
    return fit_conditions((make_field(seed) for seed in range(4)), mirror=read_mirror(MIRROR))


@pytest.fixture(scope="module")
def gray_conditions():
    return fit_conditions([make_field(0, gray=True)])


@pytest.fixture(scope="module")
def coal_conditions(data):
    return fit_conditions(read_images(data / "coal/unlabelled"))


@pytest.fixture(scope="module")
def ore_conditions(data):
    return fit_conditions(read_images(data / "lumenstone/train/images"))


@pytest.fixture(scope="module")
def ore_fields(data):
    return read_images(data / "lumenstone/test/images")


@pytest.mark.parametrize(
    ("gains", "gamma"),
    [(0.8, 1), (0.6, 1), (1.2, 1), (0.3, 1), (WARM_TINT, 1), (1, 1.4), ((0.7, 0.75, 0.85), 0.8)],
)
def test_assess_recovers_light_despite_other_composition(color_conditions, gains, gamma):
    image = make_field(10, (0.1, 0.3, 0.6))
    (assessment,) = assess_images(color_conditions, changed := apply_light(image, gains, gamma))
    np.testing.assert_allclose(assessment.light.gains, gains, rtol=0.03)
    assert assessment.light.gamma == pytest.approx(gamma, rel=0.03)
    assert np.abs(assessment.light.undo(changed) - image.astype(int)).mean() < 2


def test_assess_leaves_familiar_images_unchanged(color_conditions):
    images = [make_field(seed) for seed in (10, 11)]
    for image, assessment in zip(images, assess_specimen(color_conditions, *images), strict=True):
        assert assessment.describe() == ""
        assert assessment.light.undo(image) is image


@pytest.mark.parametrize("fraction", [0.95, 1])
@pytest.mark.parametrize("phase", range(3))
def test_single_phase_is_not_corrected_or_refused(
    color_conditions, gray_conditions, phase, fraction
):
    fractions = np.roll([fraction, 1 - fraction, 0], phase)
    for conditions in color_conditions, gray_conditions:
        crops = [make_field(seed, fractions, 128, conditions is gray_conditions) for seed in (1, 2)]
        for assessment in *assess_specimen(conditions, *crops), *assess_images(conditions, *crops):
            assert assessment.light.is_same
            assert assessment.familiarity != "unfamiliar"


def test_single_phase_adopts_light_only_within_its_group(gray_conditions):
    gain = 125 / 175  # the brightest phase then has exactly the gray of the middle one
    fields = [make_field(1, fractions, gray=True) for fractions in ((0.3, 0.5, 0.2), (0, 0, 1))]
    fields = [apply_light(field, gain) for field in fields]
    assert assess_specimen(gray_conditions, *fields)[1].light.gains == pytest.approx([gain], 0.02)
    assert assess_images(gray_conditions, *fields, groups="AB")[1].light.is_same
    assert assess_images(gray_conditions, *fields)[1].light.is_same


def test_assess_rejects_groups_of_other_length(gray_conditions):
    with pytest.raises(ValueError, match="groups has 2 entries, but there are 1 images"):
        assess_images(gray_conditions, make_field(1, gray=True), groups="AB")


def test_specimen_with_several_lights_and_foreign_image_keeps_each_light(color_conditions):
    gains = [1, 0.7, 1, 0.7, 1.25]
    images = [apply_light(make_field(10 + seed), gain) for seed, gain in enumerate(gains)]
    *assessments, foreign = assess_specimen(color_conditions, *images, skimage_data.astronaut())
    actual_gains = [assessment.light.gains[0] for assessment in assessments]
    assert actual_gains == pytest.approx(gains, rel=0.02)
    assert assessments[0].light.is_same
    assert assessments[1].light == assessments[3].light
    assert foreign.familiarity == "unfamiliar"


def test_checkerboard_is_not_blank():
    rng = np.random.default_rng(0)
    squares = np.kron(rng.integers(0, 2, (2, 8, 8)), np.ones((16, 16)))
    first, second = np.uint8(60 + 120 * squares + rng.integers(0, 20, squares.shape))
    (assessment,) = assess_images(fit_conditions([first]), apply_light(second, 0.6))
    assert assessment.light.gains == pytest.approx([0.6], rel=0.03)


def test_noise_is_not_mistaken_for_gamma(color_conditions):
    noisy = make_field(10) + np.random.default_rng(0).normal(0, 12, (256, 256, 3))
    (assessment,) = assess_images(color_conditions, noisy.clip(0, 255).astype(np.uint8))
    assert assessment.light.is_same
    assert assessment.familiarity != "unfamiliar"


def test_match_light_false_only_doubts_other_light(color_conditions):
    image = apply_light(make_field(10), 0.7) * np.uint16(257)
    (assessment,) = assess_images(color_conditions, image, match_light=False)
    assert (assessment.light.gains, assessment.light.white) == ((1, 1, 1), 65535)
    assert assessment.familiarity == "doubtful"
    assert "exposure x0.70" in assessment.reason


def test_bit_depth_and_light_are_undone_together(color_conditions):
    image = make_field(10)
    changed = apply_light(image, 0.6) * np.uint16(16)
    (assessment,) = assess_images(color_conditions, changed)
    assert np.abs(assessment.light.undo(changed) - image.astype(int)).mean() < 1.5


@pytest.mark.parametrize("factor", [np.uint8(1), np.uint16(16), np.float32(1 / 255)])
def test_mirror_pair_gives_gains_of_single_phase(color_conditions, factor):
    gains = PHASE_COLORS[1] / PHASE_COLORS[2]  # the brightest phase then looks like the middle one
    image = make_field(10, (0, 0, 1))
    changed = apply_light(image, gains) * factor
    mirror = read_mirror(apply_light(MIRROR, gains) * factor)
    (assessment,) = assess_images(color_conditions, changed, mirror=mirror)
    assert (assessment.measured, assessment.shading) == (True, True)
    assert "(measured)" in assessment.corrections
    assert np.abs(assessment.light.undo(changed) - image.astype(int)).mean() < 1
    assert not assess_images(color_conditions, changed)[0].measured


def test_mirror_pair_doubts_gamma_that_it_cannot_measure(color_conditions):
    mirror = read_mirror(apply_light(MIRROR, gamma=1.4))
    image = apply_light(make_field(10), gamma=1.4)
    (assessment,) = assess_images(color_conditions, image, mirror=mirror)
    assert assessment.light.gamma == 1
    assert assessment.familiarity != "familiar"


def test_mirror_without_training_mirror_leaves_light_to_estimation(color_conditions):
    conditions = replace(color_conditions, mirror=None)
    image = apply_light(make_field(10), 0.7)
    (assessment,) = assess_images(conditions, image, mirror=read_mirror(MIRROR))
    assert assessment.corrections == "shading, exposure x0.70"
    assert fit_conditions([make_field(1)], initial=conditions, mirror=read_mirror(MIRROR)).mirror


@pytest.mark.parametrize("level", [0, 125, 255])
def test_blank_frame_is_refused(color_conditions, gray_conditions, level):
    blank = np.full((200, 200, 3), level, np.uint8)
    for conditions in color_conditions, gray_conditions:
        with pytest.raises(ValueError, match=r"a\.tif is unlike the training images: it is blank"):
            assess_images(conditions, blank)[0].check("a.tif")


@pytest.mark.parametrize("level", [50, 128, 200])
def test_noisy_blank_field_is_refused(ore_conditions, level):
    blank = np.random.default_rng(0).normal(level, 2, (400, 400, 3)).astype(np.uint8)
    assert assess_images(ore_conditions, blank)[0].familiarity == "unfamiliar"


def test_synthetic_coal_conditions_refuse_synthetic_coke():
    conditions = fit_conditions(make_coal_section(random_state=seed)[0] for seed in range(4))
    cokes = [make_coke_section(random_state=seed)[0] for seed in range(3)]
    assert {result.familiarity for result in assess_images(conditions, *cokes)} == {"unfamiliar"}


def test_photographs_are_refused(color_conditions, gray_conditions):
    for photograph in skimage_data.astronaut(), skimage_data.coffee(), skimage_data.rocket():
        assert assess_images(color_conditions, photograph)[0].familiarity == "unfamiliar"
        assert assess_images(gray_conditions, photograph[..., 1])[0].familiarity == "unfamiliar"


def test_foreign_region_is_located_in_file_pixels(color_conditions):
    mosaic = np.tile(make_field(10), (3, 3, 1))
    mosaic[:256, 512:] = skimage_data.astronaut()[256:, :256]
    magnified = Micrograph(mosaic.repeat(2, 0).repeat(2, 1), pixel_size=0.25)
    (assessment,) = color_conditions.assess_samples([Sample.from_image(magnified, pixel_size=0.5)])
    assert (assessment.familiarity, assessment.corrections) == ("doubtful", "resampled x0.5")
    assert 0.05 < assessment.doubtful_share < 0.17
    assert all(box.top < 512 and box.right > 1024 for box in assessment.doubtful_regions)
    assert Assessment.from_json(json.loads(json.dumps(assessment.as_json()))) == assessment


def test_from_json_reads_record_of_version_0_2():
    record = json.loads(
        """{"corrections": "shading, exposure x0.60", "familiarity": "doubtful", "reason": "blur",
        "strangeness": 1.2, "doubtful_share": 0.1, "doubtful_regions": [[0, 64, 64, 192]],
        "scale": 1.0, "shading": true, "gains": [0.6], "gamma": 1.0, "white": 255.0,
        "trained_white": 255.0, "trained_dtype": "uint8"}"""
    )
    assessment = Assessment.from_json(record)
    assert assessment.describe() == "corrected: shading, exposure x0.60; doubtful: blur"
    assert assessment.as_json() == record | {"measured": False}


def test_sample_skips_pixels_without_data(color_conditions):
    image = np.tile(make_field(10), (2, 2, 1))
    has_data = np.zeros((512, 512), bool)
    has_data[100:140, 30:400] = True
    image[~has_data] = 255, 0, 255
    sample = Sample.from_image(Micrograph(image, has_data=has_data))
    assert 0 < sample.statistics.peak < 220
    assert color_conditions.assess_samples([sample])[0].light.is_same
    empty = Micrograph(image, has_data=has_data & False)
    assert assess_images(color_conditions, empty)[0].describe() == ""


def test_sample_of_mosaic_reads_and_stores_little():
    class CountingPixels:
        shape = (200_000, 3000)
        row_count = 0

        def __getitem__(self, rows):
            self.row_count += rows.stop - rows.start
            return np.zeros((rows.stop - rows.start, 3000), np.uint8)

    sample = Sample.from_image(Micrograph(source := CountingPixels()))
    assert source.row_count < 0.07 * 200_000
    assert sum(array.nbytes for array in (*sample.textures, sample.colors, sample.boxes)) < 150_000


@pytest.mark.parametrize("shape", [(1, 1), (3, 500), (40, 40, 5)])
def test_unusual_shapes_and_signed_values_are_unchanged(shape):
    rng = np.random.default_rng(0)
    for image in rng.normal(size=shape), rng.uniform(size=shape), np.ones(shape, bool):
        assert assess_images(fit_conditions([image]), image)[0].light.is_same


def test_warm_start_adds_only_new_images(color_conditions):
    assert fit_conditions([make_field(1)], initial=color_conditions) is color_conditions
    dim_fields = [apply_light(make_field(seed), 0.6) for seed in (10, 11)]
    extended = fit_conditions(dim_fields[:1], initial=color_conditions)
    assessments = assess_specimen(extended, dim_fields[1], make_field(12))
    assert [assessment.describe() for assessment in assessments] == ["", ""]


def test_likelihood_matches_scipy(color_conditions):
    mixture = color_conditions.illumination.mixture
    components = zip(mixture.means, np.linalg.inv(mixture.precisions), strict=True)
    expected = [stats.multivariate_normal(*moments).pdf(mixture.means[0]) for moments in components]
    np.testing.assert_allclose(mixture.compute_densities(mixture.means[0]), expected, 1e-4, 1e-9)
    # With free weights, a single color is assigned wholly to its most likely component.
    colors = WeightedColors(mixture.means[:1], np.ones(1), diversity=1)
    (fit,) = run_em(mixture, colors, 1, [(Hypothesis(0, 0, 0, 0), np.zeros(4))])
    assert fit.log_likelihood == pytest.approx(np.log(max(expected)), abs=0.1)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32, np.float32])
def test_undo_follows_equation(dtype):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 3)).astype(dtype)
    expected = 4095 * (pixels / 255 / np.array([0.9, 1, 1.1])) ** (1 / 1.3)
    actual = Light((0.9, 1, 1.1), 1.3, 255, 4095, "uint16").undo(pixels)
    assert actual.dtype == np.uint16
    np.testing.assert_allclose(actual, expected, atol=0.501)


def test_mirror_removes_shading():
    image = make_field(10)
    y, x = np.mgrid[-1:1:256j, -1:1:256j]
    lamp = (1 - 0.125 * (x**2 + y**2))[..., None]
    mirror = np.uint8(lamp * [200, 180, 170] + 0.5)
    mirror[50:53, 80:83] = 20  # dust
    shading = Shading.of(Micrograph(mirror))
    corrected = shading.removed(Micrograph(np.uint8(image * lamp + 0.5)))
    assert np.abs(corrected[:] - image.astype(int)).mean() < 0.6
    np.testing.assert_array_equal(corrected[30:90, 7:100], corrected[:][30:90, 7:100])
    crop = Micrograph(image[:100])
    assert remove_shading(crop, shading) is crop
    with pytest.raises(ValueError, match="the mirror is 256 x 256"):
        shading.removed(crop)
    for invalid_mirror, cause in (image, "not a flat-field image"), (mirror | 255, "saturated"):
        with pytest.raises(ValueError, match=cause):
            read_mirror(invalid_mirror)


def test_coal_conditions_refuse_other_materials_and_correct_exposure(data, coal_conditions):
    coal = read_images(data / "coal/unlabelled")
    foreign = [*read_images(data / "coke"), io.read_image(data / "formats/Landscape_1.jpg")]
    foreign.append(np.full((500, 500, 3), 128, np.uint8))
    assert {result.familiarity for result in assess_images(coal_conditions, *foreign)} == {
        "unfamiliar"
    }
    assert {result.describe() for result in assess_specimen(coal_conditions, *coal)} == {""}
    for assessment in assess_specimen(coal_conditions, *(apply_light(x, 0.7) for x in coal)):
        assert assessment.light.gains == pytest.approx([0.7] * 3, rel=0.03)


def test_coals_of_different_rank_share_no_correction(data, coal_conditions):
    coals = read_images(data / "coal/reflectance")
    alone = assess_images(coal_conditions, *coals)
    assert assess_specimen(coal_conditions, *coals) == alone
    assert all(result.familiarity != "unfamiliar" for result in alone)
    assert all(result.light.is_same for result in alone[1:])
    # Half of the darkest coal suggests a dimmer lamp by itself, which the other ranks must ignore.
    halves = [half for coal in coals for half in np.array_split(coal, 2)]
    assert all(result.light.is_same for result in assess_specimen(coal_conditions, *halves)[2:])


def test_ore_field_with_other_gamma_is_not_familiar_by_itself(ore_conditions, ore_fields):
    fields = [apply_light(field, gamma=1.4) for field in ore_fields]
    assert all(result.reason for result in assess_images(ore_conditions, *fields))


def test_ore_specimen_shares_gamma(ore_conditions, ore_fields):
    for assessment in assess_specimen(
        ore_conditions, *(apply_light(x, 1, 1.4) for x in ore_fields)
    ):
        assert assessment.light.gamma == pytest.approx(1.4, rel=0.1)


def test_tinted_half_of_ore_specimen_is_corrected_or_doubted(ore_conditions, ore_fields):
    tinted = [apply_light(field, SLIGHT_TINT) for field in ore_fields[:3]]
    assessments = assess_specimen(ore_conditions, *tinted, *ore_fields[3:])
    for assessment in assessments[:3]:
        red, _, blue = assessment.light.gains
        assert red / blue > 1.035 or assessment.familiarity == "doubtful"
    assert all(assessment.light.is_same for assessment in assessments[3:])


def test_single_phase_ore_crops_under_warm_lamp_are_not_familiar(data, ore_conditions, ore_fields):
    masks = [io.read_mask(path) for path in io.list_images(data / "lumenstone/test/masks")]
    crops = [
        apply_light(field[top : top + 128, left : left + 128], WARM_TINT)
        for field, mask in zip(ore_fields, masks, strict=True)
        for top in range(0, 720, 128)
        for left in range(0, 1000, 128)
        if np.mean(mask[top : top + 128, left : left + 128] == 5) >= 0.97
    ][:8]
    assert len(crops) == 8
    for assessment in (
        *assess_images(ore_conditions, *crops),
        *assess_specimen(ore_conditions, *crops),
    ):
        assert assessment.familiarity != "familiar"


def test_ore_conditions_refuse_coal_and_photographs(data, ore_conditions, ore_fields):
    foreign = [*read_images(data / "coal/unlabelled"), *read_images(data / "coal/reflectance")]
    foreign += [skimage_data.chelsea(), skimage_data.coffee(), skimage_data.rocket()]
    assert {result.familiarity for result in assess_images(ore_conditions, *foreign)} == {
        "unfamiliar"
    }
    assert all(
        result.familiarity != "unfamiliar" for result in assess_images(ore_conditions, *ore_fields)
    )


@pytest.mark.parametrize("name", ["superalloy", "uhcs"])
def test_gray_conditions_refuse_landscape_and_accept_test_fields(data, name):
    conditions = fit_conditions(read_images(data / name / "train/images"))
    landscape = np.asarray(io.read_image(data / "formats/Landscape_1.jpg"))[..., 1]
    *genuine, foreign = assess_images(
        conditions, *read_images(data / name / "test/images"), landscape
    )
    assert foreign.familiarity == "unfamiliar"
    assert all(assessment.familiarity != "unfamiliar" for assessment in genuine)


def test_crops_of_gray_training_image_are_familiar_among_color_ones(data):
    conditions = fit_conditions(read_images(data / "coke"))
    image = np.asarray(io.read_image(data / "coke/s_0001.jpg"))
    crops = [image[top : top + 384, left : left + 384] for top in (128, 512) for left in (0, 640)]
    assert {result.familiarity for result in assess_images(conditions, *crops)} == {"familiar"}
