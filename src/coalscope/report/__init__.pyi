from .settings import Settings as Settings
from .writing import write_report as write_report
