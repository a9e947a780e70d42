from .blends import blend_code as blend_code
from .blends import blend_components as blend_components
from .calibration import ReflectanceCalibration as ReflectanceCalibration
from .practice import Practice as Practice
from .readings import reflectogram as reflectogram
from .readings import v_types as v_types
from .spots import read_spots as read_spots
from .summary import summarize as summarize
