"""From masks and checked points to composition, pores and walls, as pandas tables."""

from coalscope.data import Legend as Classes
from coalscope.measure.checked_points import (
    CANNOT_TELL,
    POINT_COLUMNS,
    class_accuracy,
    confusion_matrix,
    count_answers,
    find_unsampled_fields,
    update_predictions,
)
from coalscope.measure.comparison import compare
from coalscope.measure.evaluation import evaluate
from coalscope.measure.fractions import composition, point_count, porosity, texture_index
from coalscope.measure.lab_count_reader import read_point_count
from coalscope.measure.lab_counts import compare_point_count, select_specimen
from coalscope.measure.pore_sizes import pores, split_at_throats
from coalscope.measure.precision import Precision, estimate_precision
from coalscope.measure.sampling import sample_points
from coalscope.measure.size_distributions import Structure, size_histograms, size_statistics
from coalscope.measure.tally import Tally
from coalscope.measure.walls import wall_thickness

__all__ = [
    "CANNOT_TELL",
    "POINT_COLUMNS",
    "Classes",
    "Precision",
    "Structure",
    "Tally",
    "class_accuracy",
    "compare",
    "compare_point_count",
    "composition",
    "confusion_matrix",
    "count_answers",
    "estimate_precision",
    "evaluate",
    "find_unsampled_fields",
    "point_count",
    "pores",
    "porosity",
    "read_point_count",
    "sample_points",
    "select_specimen",
    "size_histograms",
    "size_statistics",
    "split_at_throats",
    "texture_index",
    "update_predictions",
    "wall_thickness",
]
