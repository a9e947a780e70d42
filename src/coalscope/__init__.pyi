from . import data as data
from . import datasets as datasets
from . import io as io
from . import measure as measure
from . import metrics as metrics
from . import mfdfa as mfdfa
from . import mosaic as mosaic
from . import networks as networks
from . import plots as plots
from . import reflectance as reflectance
from . import report as report
from . import segmentation as segmentation
from . import texture as texture
from . import tiling as tiling
from . import workflows as workflows
from ._utils.errors import CoalscopeError as CoalscopeError
from .data import Legend as Legend
from .data import Micrograph as Micrograph
from .model_files import load as load
from .model_files import save as save
from .reflectance import ReflectanceCalibration as ReflectanceCalibration
from .segmentation import CokeNetSegmenter as CokeNetSegmenter
from .texture import GLCM as GLCM
from .texture import MFDFA2D as MFDFA2D
from .texture import MaceralClassifier as MaceralClassifier
from .texture import PairwiseSVC as PairwiseSVC

__version__: str
