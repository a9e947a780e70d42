"""The representation of images and classes, from the file to the model to the report."""

from coalscope.data.bounding_box import BoundingBox
from coalscope.data.legend import Legend
from coalscope.data.micrograph import Micrograph
from coalscope.data.tagged import Tagged, tag_array

__all__ = ["BoundingBox", "Legend", "Micrograph", "Tagged", "tag_array"]
