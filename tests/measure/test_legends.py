import numpy as np
import pytest

from coalscope import measure, metrics
from coalscope.data import Legend, tag_array

VL = Legend({1: "vitrinite", 2: "liptinite"})
LV = Legend({1: "liptinite", 2: "vitrinite"})
ONES = np.array([[1, 1, 1, 2]])


def test_composition_uses_mask_legend():
    names = {2: "vitrinite", 1: "liptinite", 0: "resin", 9: "no data"}
    legend = Legend(names, {"reactive": [1, 2]}, roles={0: "excluded", 9: "unlabelled"})
    mask = tag_array([[0, 9, 9, 1, 2, 2, 2]], legend=legend)
    for table in (measure.composition(measure.Tally.of(mask)), measure.point_count(mask, 1)):
        assert table["percent"].to_dict() == {"vitrinite": 75, "liptinite": 25, "reactive": 100}
        assert list(table.index) == ["vitrinite", "liptinite", "reactive"]
        assert set(table["denominator"]) == {"all classes except resin"}
    assert measure.composition(np.asarray(mask), names=legend).loc["vitrinite", "percent"] == 75
    assert measure.composition(mask, names={2: "V"}).loc["V", "percent"] == 75


def test_fields_are_pooled_by_name():
    table = measure.composition([tag_array(ONES, legend=VL), tag_array(3 - ONES, legend=LV)])
    assert table["percent"].to_dict() == {"vitrinite": 75, "liptinite": 25}


def test_truth_and_prediction_are_matched_by_name():
    true, predicted = tag_array(ONES, legend=VL), tag_array(3 - ONES, legend=LV)
    assert metrics.mean_iou(true, predicted) == 1
    for table in (
        measure.evaluate(true, predicted),
        measure.evaluate(ONES, predicted, names=VL.names),
    ):
        assert table["predicted_percent"].to_dict() == {"vitrinite": 75, "liptinite": 25}
        assert (table["iou"] == 1).all()


def test_scores_skip_unlabelled_pixels():
    true = tag_array([[1, 255, 1, 2]], legend=VL.with_spare("unlabelled")[0])
    predicted = tag_array([[1, 2, 255, 2]], legend=VL.with_spare("no data")[0])
    assert metrics.segmentation_scores(true, predicted)["iou"].to_dict() == {1: 1, 2: 1}
    assert measure.evaluate(true, predicted)["true_percent"].tolist() == [50, 50]


@pytest.mark.parametrize(("gap", "cut"), [((2, 2), 1), ((4, 5), 1), ((2, 4), 1), ((1, 3), 0)])
def test_pores_flags_contact_with_no_data(gap, cut):
    mask = np.pad(np.zeros((2, 2), np.uint8), 3, constant_values=1)
    mask[gap] = 255
    legend = Legend({0: "pore", 1: "wall"}).with_spare("no data")[0]
    mask = tag_array(mask, legend=legend, pixel_size=0.5)
    pores = measure.pores(mask, "pore", smallest=0)
    assert pores.loc[1, ["area_um2", "touches_edge"]].tolist() == [1, cut]
    assert measure.porosity(mask, "pore")["percent"] == pytest.approx(400 / 63)


def test_wall_thickness_skips_no_data():
    mask = np.tile(np.repeat([0, 255, 0, 1, 0], [5, 9, 5, 4, 5]), (40, 1))
    mask = tag_array(mask, legend=Legend().with_spare("no data")[0])
    assert measure.wall_thickness(mask, 0)["thickness_px"].tolist() == [4]
