"""Paint, see, correct: all that ``coalscope label`` does, apart from drawing its window."""

from coalscope.data.bounding_box import BoundingBox
from coalscope.labelling.classes import CLASS_LISTS
from coalscope.labelling.project import Project
from coalscope.labelling.retouching import Retouching
from coalscope.labelling.session import Session

__all__ = ["CLASS_LISTS", "BoundingBox", "Project", "Retouching", "Session"]
