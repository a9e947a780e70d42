"""The PyTorch networks that coalscope's segmenter is measured against."""

from itertools import batched, pairwise, product

import torch
from torch import nn
from torch.nn import functional


def create_conv_norm(inputs, outputs, size=3, stride=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def create_double_conv(inputs, outputs):
    return nn.Sequential(
        create_conv_norm(inputs, outputs),
        nn.ReLU(inplace=True),
        create_conv_norm(outputs, outputs),
        nn.ReLU(inplace=True),
    )


class UNet(nn.Module):
    """Four levels down and up, with 16 channels at full resolution."""

    def __init__(self, channels, classes):
        super().__init__()
        widths = [16, 32, 64, 128, 256]
        decoder_widths = list(pairwise(reversed(widths)))
        self.down = nn.ModuleList(
            create_double_conv(*step) for step in pairwise([channels, *widths])
        )
        self.up = nn.ModuleList(nn.ConvTranspose2d(*step, 2, 2) for step in decoder_widths)
        self.merge = nn.ModuleList(
            create_double_conv(2 * width, width) for _, width in decoder_widths
        )
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], dim=1))
        return self.head(x)


class Residual(nn.Module):
    """ResNet's basic block, which halves the resolution where it widens."""

    def __init__(self, inputs, outputs):
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.first = create_conv_norm(inputs, outputs, stride=stride)
        self.second = create_conv_norm(outputs, outputs)
        self.shortcut = nn.Identity() if stride == 1 else create_conv_norm(inputs, outputs, 1, 2)

    def forward(self, x):
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


class ResNetUNet(nn.Module):
    """A ResNet-18 encoder, without pretrained weights, under a decoder of 256 to 16 channels."""

    def __init__(self, channels, classes):
        super().__init__()
        self.stem = create_conv_norm(channels, 64, size=7, stride=2)
        self.stages = nn.ModuleList(
            nn.Sequential(Residual(inputs, outputs), Residual(outputs, outputs))
            for inputs, outputs in pairwise([64, 64, 128, 256, 512])
        )
        steps = zip(pairwise([512, 256, 128, 64, 32, 16]), [256, 128, 64, 64, 0], strict=True)
        self.decoder = nn.ModuleList(
            create_double_conv(inputs + skip, outputs) for (inputs, outputs), skip in steps
        )
        self.head = nn.Conv2d(16, classes, 3, padding=1)

    def forward(self, x):
        skips = [self.stem(x).relu_()]
        x = functional.max_pool2d(skips[0], 3, 2, 1)
        for stage in self.stages:
            skips.append(x := stage(x))
        x = skips.pop()
        for block in self.decoder:
            x = functional.interpolate(x, scale_factor=2)
            x = block(torch.cat([x, skips.pop()], dim=1) if skips else x)
        return self.head(x)


def build_network(network, channels, classes):
    """Return a network in the channels-last layout, which is PyTorch's fastest on a CPU."""
    return network(channels, classes).to(memory_format=torch.channels_last)


def to_tensor(images):
    """View float32 images (n, H, W, C) as a channels-last tensor."""
    return torch.from_numpy(images).permute(0, 3, 1, 2)


@torch.inference_mode()
def predict_image(model, image):
    """Return the class indices of one standardized float32 image (H, W, C), in a single pass."""
    height, width, _ = image.shape
    batch = functional.pad(to_tensor(image[None]), (0, -width % 32, 0, -height % 32), "reflect")
    logits = model.eval()(batch.contiguous(memory_format=torch.channels_last))
    return logits[0, :, :height, :width].permute(1, 2, 0).numpy().argmax(axis=-1)


@torch.inference_mode()
def predict_tiled(model, image, tile_size=512, overlap=32, batch_size=16):
    """Return the class indices of a uint8 image (H, W, C), with all the work on `model`'s device.

    The image is uploaded once. Tiles are cut, batched, standardized, predicted in the model's dtype
    and blended there, and only the labels are downloaded.
    """
    weight = next(model.parameters())
    pixels = torch.from_numpy(image).to(weight.device)
    starts = [
        [*range(0, side - tile_size, tile_size - overlap), side - tile_size]
        for side in image.shape[:2]
    ]
    regions = [
        (slice(top, top + tile_size), slice(left, left + tile_size))
        for top, left in product(*starts)
    ]
    ramp = torch.arange(tile_size, device=weight.device) + 0.5
    ramp = torch.minimum(ramp, ramp.flip(0)) ** 2
    window = torch.outer(ramp, ramp)
    total = torch.zeros((model.head.out_channels, *image.shape[:2]), device=weight.device)
    for batch in batched(regions, batch_size, strict=False):
        tiles = torch.stack([pixels[region] for region in batch]).permute(0, 3, 1, 2)
        probabilities = model((tiles.to(weight.dtype) - 128) / 64).float().softmax(1) * window
        for (rows, columns), tile in zip(batch, probabilities, strict=True):
            total[:, rows, columns] += tile
    return total.argmax(0).to(torch.uint8).cpu().numpy()


def fold_batch_norm(model):
    """Merge each batch normalization of an evaluation-mode `model` into its convolution."""
    for module in list(model.modules()):
        if isinstance(module, nn.Sequential) and isinstance(module[-1], nn.BatchNorm2d):
            module[0] = nn.utils.fuse_conv_bn_eval(module[0], module[1])
            del module[1]
    return model
