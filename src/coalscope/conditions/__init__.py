"""What a model was trained on (light, bit depth, material), and how new images compare."""

from coalscope.conditions.assessment import Assessment, DoubtfulImageWarning, UnfamiliarImageError
from coalscope.conditions.conditions import Conditions
from coalscope.conditions.light import Light
from coalscope.conditions.sample import Sample
from coalscope.conditions.shading import Mirror, Shading, read_mirror, remove_shading

__all__ = [
    "Assessment",
    "Conditions",
    "DoubtfulImageWarning",
    "Light",
    "Mirror",
    "Sample",
    "Shading",
    "UnfamiliarImageError",
    "read_mirror",
    "remove_shading",
]
