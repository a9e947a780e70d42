import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist
from skimage.measure import label, regionprops

from coalscope.measure import pores, wall_thickness

Y, X = np.mgrid[:300, :300] - 149.5


def compute_mean_thickness(walls):
    return np.average(walls["thickness_px"], weights=walls["length_px"])


def test_pores_measures_rectangle_in_micrometers():
    mask = np.zeros((600, 50), np.uint8)
    mask[240:280, 10:40] = 7  # across two bands of rows
    (pore,) = pores(mask, 7, pixel_size=0.5).to_dict("records")
    assert pore == pytest.approx(
        {
            "row": 259.5,
            "column": 24.5,
            "area_um2": 300,
            "diameter_um": np.sqrt(1200 / np.pi),
            "feret_max_um": 25,
            "feret_min_um": 15,
            "touches_edge": False,
        }
    )


def test_pores_measures_rotated_ellipse():
    major, minor = X * np.cos(0.5) + Y * np.sin(0.5), Y * np.cos(0.5) - X * np.sin(0.5)
    pore = pores(np.hypot(major / 100, minor / 25) < 1, 1).loc[1]
    lengths = pore[["diameter_px", "feret_max_px", "feret_min_px"]].tolist()
    assert lengths == pytest.approx([100, 200, 50], abs=1.42)


@pytest.mark.parametrize("sigma", [0, 1, 4])
def test_every_pore_agrees_with_scikit_image_and_qhull(sigma):
    noise = ndimage.gaussian_filter(np.random.default_rng(sigma).standard_normal((270, 60)), sigma)
    mask = noise > 0.4 * noise.std()
    expected = []
    for region in regionprops(label(mask)):
        corners = (region.coords[:, None] + [[0, 0], [0, 1], [1, 0], [1, 1]]).reshape(-1, 2)
        hull = ConvexHull(corners)
        points = corners[hull.vertices]
        least = np.ptp(points @ hull.equations[:, :2].T, axis=0).min()
        edge = 0 in region.bbox[:2] or region.bbox[2] == 270 or region.bbox[3] == 60
        expected.append([*region.centroid, region.area, pdist(points).max(), least, edge])
    actual = pores(mask, 1, smallest=0).drop(columns="diameter_px")
    np.testing.assert_allclose(actual.to_numpy(float), expected)


@pytest.mark.parametrize("value", [0, 1])
def test_measurements_accept_uniform_masks(value):
    mask = np.full((1, 9), value)
    assert len(pores(mask, 1)) == value
    assert wall_thickness(mask, 1).empty


@pytest.mark.parametrize("thickness", [1, 2, 7, 80])
@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
def test_wall_thickness_is_exact_on_axis(thickness, axes):
    mask = np.zeros((200, 150), int)
    mask[64 : 64 + thickness] = 1
    walls = wall_thickness(mask.transpose(axes), 0, pixel_size=2)
    assert walls["thickness_um"].tolist() == [2 * thickness]
    assert walls["length_um"].item() == pytest.approx(2 * (150 - thickness), abs=2)


@pytest.mark.parametrize("degrees", [10, 30, 45, 70])
def test_thickness_does_not_depend_on_direction(degrees):
    angle = np.radians(degrees)
    walls = wall_thickness(np.abs(X * np.cos(angle) + Y * np.sin(angle) + 0.2) < 10, 0)
    assert (
        19 < compute_mean_thickness(walls) < 20.1
    )  # the circle stops at the steps of a slanting edge


def test_wall_thickness_measures_ring():
    walls = wall_thickness(np.abs(np.hypot(Y, X) - 100) < 8, 0)
    assert compute_mean_thickness(walls) == pytest.approx(16, abs=0.7)
    assert walls["length_px"].sum() == pytest.approx(200 * np.pi, rel=0.03)


def test_wall_thickness_skips_rims():
    mask = np.tile(np.repeat([2, 1, 0, 1, 0, 1], [5, 9, 5, 4, 5, 12]), (40, 1))
    assert wall_thickness(mask, 0, exclude=2)["thickness_px"].tolist() == [4]
