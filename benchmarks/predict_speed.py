"""Pixels a second from an RGB image to its mask, beside U-Nets in eager PyTorch.

    python benchmarks/predict_speed.py --sizes 768 2048 --models cokenet cokenet-paper torch-unet

The models run in rotation, so that other load affects them equally. PyTorch gets the
faster of one pass over the whole image and 512x512 tiles without overlap. Speed does not depend on
the weights, so none is trained for more than a step.
"""

import argparse

import numpy as np
import pandas as pd
import torch_models
from measuring import make_noise, measure_seconds

from coalscope import CokeNetSegmenter

CLASS_COUNT = 4
TORCH_NETWORKS = {"torch-resnet18-unet": torch_models.ResNetUNet, "torch-unet": torch_models.UNet}


def create_coalscope_calls(network):
    image = make_noise(32, 32, 3)
    model = CokeNetSegmenter(network, max_steps=1, validation_fraction=0, force=True, verbose=False)
    model.fit([image], [image[..., 0] % CLASS_COUNT])
    return [lambda image: model.predict([image])]


def create_torch_calls(network):
    model = torch_models.build_network(network, 3, CLASS_COUNT)

    def predict_whole(image):
        return torch_models.predict_image(model, (image.astype(np.float32) - 128) / 64)

    def predict_tiled(image):
        starts = range(0, len(image), 512)
        return np.block(
            [[predict_whole(image[a : a + 512, b : b + 512]) for b in starts] for a in starts]
        )

    return [predict_whole, predict_tiled]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[768])
    parser.add_argument("--models", nargs="+", default=["cokenet", "torch-resnet18-unet"])
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    calls = [
        (name, call)
        for name in arguments.models
        for call in (
            create_torch_calls(TORCH_NETWORKS[name])
            if name in TORCH_NETWORKS
            else create_coalscope_calls(name)
        )
    ]
    for size in arguments.sizes:
        image = make_noise(size, size, 3)
        rounds = range(1 + arguments.repeats)
        first, *later = ([measure_seconds(call, image) for _, call in calls] for _ in rounds)
        names = [name for name, _ in calls]
        table = pd.DataFrame({"first call, s": first, "MP/s": size**2 / np.median(later, 0) / 1e6})
        best = table.groupby(np.array(names)).agg({"first call, s": "min", "MP/s": "max"})
        print(f"\n{size}x{size}\n{best.round(2)}", flush=True)


if __name__ == "__main__":
    main()
