"""Inference of a small convolutional network across each of its cuts, as one of two Gloo ranks."""

import json

import torch
import torch.distributed as dist
from palmette.distributed import measure_cuts
from torch import nn

CHANNELS = (3, 32, 64, 128, 256, 256)


def block(inputs: int, outputs: int) -> nn.Module:
    """It halves the image."""
    convolutions = nn.Conv2d(inputs, outputs, 3, padding=1), nn.Conv2d(outputs, outputs, 3, stride=2, padding=1)
    return nn.Sequential(convolutions[0], nn.ReLU(), convolutions[1], nn.ReLU())


if __name__ == "__main__":
    dist.init_process_group("gloo")
    layers = [*map(block, CHANNELS, CHANNELS[1:]), nn.Sequential(nn.Flatten(), nn.Linear(256 * 4 * 4, 10))]
    measured = {}
    for own in measure_cuts(layers, torch.rand(1, 3, 128, 128)):
        measured[f"cut_{own.cuts[0]}_ms"] = 1e3 * own.latency_seconds
        measured[f"cut_{own.cuts[0]}_per_second"] = own.samples_per_second
        measured[f"cut_{own.cuts[0]}_on_front"] = float(own.on_front)
    print(json.dumps(measured))
    dist.destroy_process_group()
