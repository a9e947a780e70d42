"""Segmentation networks in Flax NNX, and the blocks that they share."""

from coalscope.networks.attention_unet import AttentionGate, AttentionUNet
from coalscope.networks.blocks import DoubleConv, MultiScale, SharedMultiScale
from coalscope.networks.cbam import CBAM
from coalscope.networks.cokenet import CokeNet, PaperCokeNet
from coalscope.networks.layers import Conv, ConvBlock, Upsample
from coalscope.networks.transunet import TransUNet
from coalscope.networks.unet import CBAMUNet, UNet
from coalscope.networks.unet_plus_plus import UNetPlusPlus

#: The names that ``CokeNetSegmenter(network=...)`` takes.
NETWORKS: dict[str, type[UNet]] = {
    "cokenet": CokeNet,
    "cokenet-paper": PaperCokeNet,
    "unet": UNet,
    "unet-cbam": CBAMUNet,
    "unet-multiscale-cbam": PaperCokeNet,  # the paper's ablation sets them apart by the loss alone
    "unet++": UNetPlusPlus,
    "attention-unet": AttentionUNet,
    "transunet": TransUNet,
}

__all__ = [
    "CBAM",
    "NETWORKS",
    "AttentionGate",
    "AttentionUNet",
    "CBAMUNet",
    "CokeNet",
    "Conv",
    "ConvBlock",
    "DoubleConv",
    "MultiScale",
    "PaperCokeNet",
    "SharedMultiScale",
    "TransUNet",
    "UNet",
    "UNetPlusPlus",
    "Upsample",
]
