"""Training and applying segmentation networks."""

from coalscope.segmentation.estimator import CokeNetSegmenter
from coalscope.segmentation.losses import dice_loss, focal_loss

__all__ = ["CokeNetSegmenter", "dice_loss", "focal_loss"]
