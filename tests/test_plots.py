from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.colors import to_rgb

from coalscope import plots
from coalscope.data import Legend, tag_array

Q, SCALES = np.array([-2.0, 0, 2]), np.array([4, 8, 16])
H = 2 - Q / 10
SPECTRUM = SimpleNamespace(
    q=Q, scales=SCALES, h=H, tau=Q * H - 2, alpha=2 - Q / 5, f=2 - Q**2 / 10,
    log_fluctuations=np.log(3 * SCALES[:, None] ** H),
)  # fmt: skip
SPECIAL_NAMES = ["$\\nonsense$", "_hidden"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def get_legend_texts(ax):
    ax.figure.canvas.draw()
    return [text.get_text().replace(r"\$", "$").strip() for text in ax.get_legend().get_texts()]


def test_fits_pass_through_an_exact_power_law():
    lines = plots.fluctuations(SPECTRUM).lines
    assert len(lines) == 6
    for markers, fit in zip(lines[::2], lines[1::2], strict=True):
        np.testing.assert_allclose(fit.get_xydata(), markers.get_xydata())


@pytest.mark.parametrize(
    ("plot", "x", "y"),
    [
        (plots.hurst, "q", "h"),
        (plots.mass_exponents, "q", "tau"),
        (plots.singularity_spectrum, "alpha", "f"),
    ],
)
def test_curves_share_axes_and_keep_their_names(plot, x, y):
    ax = plot(SPECTRUM, label=SPECIAL_NAMES[0])
    assert plot(SPECTRUM, label=SPECIAL_NAMES[1], ax=ax) is ax
    np.testing.assert_array_equal(ax.lines[0].get_data(), [vars(SPECTRUM)[x], vars(SPECTRUM)[y]])
    assert get_legend_texts(ax) == SPECIAL_NAMES


def test_scatter_draws_one_series_per_class():
    assert (
        get_legend_texts(plots.descriptor_scatter(np.eye(4, 3), SPECIAL_NAMES * 2)) == SPECIAL_NAMES
    )
    with pytest.raises(ValueError, match=r"shape \(4, 3\)"):
        plots.descriptor_scatter(np.eye(4), SPECIAL_NAMES * 2)
    with pytest.raises(ValueError, match="three-dimensional"):
        plots.descriptor_scatter(np.eye(4, 3), SPECIAL_NAMES * 2, ax=pyplot.subplots()[1])


def test_bars_are_percentages():
    ax = plots.stability_bars(pd.DataFrame([[0.1, 0.2], [3, np.inf]], SPECIAL_NAMES, SPECIAL_NAMES))
    assert [bar.get_height() for bar in ax.patches] == pytest.approx([10, 300, 20, 0])
    assert [text.get_text() for text in ax.texts] == ["", "", "", "∞"]
    assert get_legend_texts(ax) == SPECIAL_NAMES


def test_training_curves_skip_missing_scores():
    history = {"step": [1, 2], "seconds": [5, 9], "loss": [3, 2], "validation_iou": [None, 0.5]}
    loss, iou = plots.training_curves(history, x="seconds").figure.axes
    assert loss.lines[0].get_xydata().tolist() == [[5, 3], [9, 2]]
    assert iou.lines[0].get_xydata().tolist() == [[9, 0.5]]
    assert len(plots.training_curves({**history, "validation_iou": []}).figure.axes) == 1


@pytest.mark.parametrize("channels", [(), (3,), (5,)])
def test_overlay_tints_each_class(channels):
    image, mask = np.full((1, 3, *channels), 4000, np.uint16), np.array([[0, 85, 255]])
    image[0, 1:] = 0
    names = dict(zip([85, 255], SPECIAL_NAMES, strict=True))
    ax = plots.overlay(image, mask, names=names, ignore_label=0, alpha=1)
    expected = [to_rgb(color) for color in ("white", *Legend.of(names).palette.values())]
    np.testing.assert_allclose(ax.images[0].get_array()[0], expected, atol=1e-6)
    assert get_legend_texts(ax) == SPECIAL_NAMES


def test_overlay_skips_masked_pixels():
    mask = np.ma.array([["b", "b"]], mask=[[False, True]])
    ax = plots.overlay(np.zeros((1, 2)), mask, classes=["a", "b"], alpha=1)
    np.testing.assert_allclose(ax.images[0].get_array()[0], [to_rgb("tab:orange"), (0, 0, 0)])


def test_overlay_subsamples_mosaic():
    mosaic = np.broadcast_to(np.uint8(1), (100, 50_000))
    displayed = plots.overlay(mosaic, mosaic).images[0]
    assert displayed.get_array().shape[1] <= 2048
    assert displayed.get_extent()[1] == 49_999.5


@pytest.mark.parametrize(
    ("label", "colours"),
    [(None, ["0.85", "tab:red", "tab:red", "0.45"]), (1, ["0.85", "tab:blue", "tab:red", "0.45"])],
)
def test_error_map_colors_each_outcome(label, colours):
    ax = plots.error_map([[1, 1, 2, 0]], [[1, 2, 1, 1]], label=label, ignore_label=0)
    np.testing.assert_allclose(ax.images[0].get_array()[0], [to_rgb(c) for c in colours])


@pytest.mark.parametrize("plot", [plots.overlay, plots.error_map])
def test_sizes_must_match(plot):
    with pytest.raises(ValueError, match=r"\(2, 3\).*\(3, 2\)"):
        plot(np.zeros((2, 3)), np.zeros((3, 2)))


def get_overlay_colors(mask, image=None, **options):
    image = np.zeros(np.shape(mask)) if image is None else image
    return plots.overlay(image, mask, alpha=1, **options).images[0].get_array()[0]


def test_colors_are_independent_of_other_classes():
    np.testing.assert_array_equal(get_overlay_colors([[0, 3, 7]])[1:], get_overlay_colors([[3, 7]]))
    markers = plots.descriptor_scatter(np.eye(2, 3), [3, 7]).collections
    np.testing.assert_allclose(
        [d.get_facecolor()[0, :3] for d in markers], get_overlay_colors([[3, 7]]), atol=1e-6
    )


def test_overlay_uses_mask_legend():
    legend = Legend({0: "blank", 1: "pore"}, colours={1: "#ff0000"}, roles={0: "unlabelled"})
    mask = tag_array([[0, 1, 1]], legend=legend)
    image = tag_array(np.zeros((1, 3)), has_data=np.array([[True, True, False]]))
    assert get_overlay_colors(mask, image).tolist() == [[0, 0, 0], [1, 0, 0], [0, 0, 0]]
    assert get_legend_texts(plots.overlay(image, np.asarray(mask), names=legend)) == ["pore"]


def test_error_map_matches_classes_by_name():
    legend = Legend({0: "blank", 1: "pore", 2: "wall"}, roles={0: "unlabelled"})
    predicted = tag_array([[0, 1, 1]], legend=Legend({0: "wall", 1: "pore"}))
    displayed = (
        plots.error_map(tag_array([[2, 2, 0]], legend=legend), predicted).images[0].get_array()
    )
    np.testing.assert_allclose(displayed[0], [to_rgb(c) for c in ("0.85", "tab:red", "0.45")])


def test_overlay_accepts_float_labels():
    ax = plots.overlay(np.eye(3), np.eye(3) * [0, 0.5, 1])
    assert len({patch.get_facecolor() for patch in ax.get_legend().get_patches()}) == 3


def test_confusion_matrix_labels_recall_and_precision():
    rows = [*SPECIAL_NAMES, "cannot tell"]
    ax = plots.confusion_matrix(pd.DataFrame([[30, 10], [0, 50], [10, 0]], rows, SPECIAL_NAMES))
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.texts] == ["30.0", "10.0", "50.0", "10.0"]
    assert [text.get_text()[-5:] for text in ax.get_yticklabels()] == ["(75%)", "100%)", " tell"]
    assert [text.get_text()[-5:] for text in ax.get_xticklabels()] == ["100%)", "(83%)"]
