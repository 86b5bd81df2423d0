"""A training step fed by Feedline, over the same step on one fixed batch. It needs a CUDA GPU."""

import statistics
import time
from collections.abc import Iterable
from itertools import islice, repeat
from typing import Any

import numpy as np

import feedline as fl


def mlp(nn: Any) -> Any:
    layers = [nn.Linear(135, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)]
    return nn.Sequential(*layers)


def resnet18(nn: Any) -> Any:
    def convolution(inputs: int, outputs: int, size: int, stride: int) -> Any:
        layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return nn.Sequential(layer, nn.BatchNorm2d(outputs))

    class Residual(nn.Module):
        def __init__(self, inputs: int, outputs: int) -> None:
            super().__init__()
            stride = outputs // inputs
            first, second = (
                convolution(inputs, outputs, 3, stride),
                convolution(outputs, outputs, 3, 1),
            )
            self.path = nn.Sequential(first, nn.ReLU(), second)
            self.shortcut = (
                nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)
            )

        def forward(self, x: Any) -> Any:
            return (self.path(x) + self.shortcut(x)).relu()

    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    return nn.Sequential(*stem, *map(Residual, widths[:-1], widths[1:]), *head)


def ratios(model: Any, x: Any, size: int, steps: int, device: str) -> list[float]:
    """The median of each round's ratio: resident, and from the host."""
    import torch

    model, rows = model.to(device), fl.from_arrays(x, np.arange(len(x)) % 10)
    optimizer = torch.optim.AdamW(model.parameters())

    def seconds(batches: Iterable[Any]) -> float:
        for number, (inputs, labels) in enumerate(islice(batches, steps + 3)):
            if number == 3:  # Starting an iteration is not part of a step.
                torch.get_device_module(device).synchronize()
                began = time.perf_counter()
            inputs = inputs.permute(0, 3, 1, 2) / 255 if inputs.ndim == 4 else inputs
            with torch.autocast(device, enabled=device == "cuda"):
                loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - began

    plan = rows.shuffle(seed=0).repeat().batch(size)
    loaders = [plan.to_torch(device, resident=resident) for resident in (True, False)]
    fixed = repeat(next(iter(loaders[1])))
    rounds = [[seconds(loader) / seconds(fixed) for loader in loaders] for _ in range(6)]
    return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]


def report() -> str:
    import torch

    if not torch.cuda.is_available():
        return "GPU feeding was not measured: PyTorch finds no CUDA device."
    rng = np.random.default_rng(0)
    table, images = (
        rng.random((10**6, 135), np.float32),
        rng.integers(0, 256, (8192, 192, 192, 3), "u1"),
    )
    lines = [f"| On {torch.cuda.get_device_name()} | Resident | From the host |", "|---|---|---|"]
    for name, build, x, size, steps, most in [
        ("MLP, batch 4,096", mlp, table, 4096, 500, 1.15),
        ("ResNet-18, 256 images of 192 x 192", resnet18, images, 256, 60, 1.03),
    ]:
        resident, host = ratios(build(torch.nn), x, size, steps, "cuda")
        lines.append(f"| {name} | {resident:.2f}x (at most 1.03) | {host:.2f}x (at most {most}) |")
    return "\n".join(lines)
