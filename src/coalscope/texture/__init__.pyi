from . import robustness as robustness
from .glcm import GLCM as GLCM
from .maceral_classifier import MaceralClassifier as MaceralClassifier
from .maps import class_map as class_map
from .maps import feature_map as feature_map
from .mfdfa2d import MFDFA2D as MFDFA2D
from .pairwise_svc import PairwiseSVC as PairwiseSVC
from .patch_features import PatchFeatures as PatchFeatures
