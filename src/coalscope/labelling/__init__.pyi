from .classes import CLASS_LISTS as CLASS_LISTS
from .counting import CountSession as CountSession
from .project import Project as Project
from .session import Session as Session
from .workspace import Retouching as Retouching
