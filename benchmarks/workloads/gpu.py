"""A training step fed by Feedline, over the same step on one fixed batch. It needs a CUDA GPU."""

import statistics
import time
import warnings
from collections.abc import Iterable
from itertools import islice, pairwise, repeat
from typing import Any

import numpy as np

import feedline as fl

MOST, MOST_FOR_SMALL = 1.03, 1.15
# Starting an iteration is not part of a step.
WARM_STEPS = 10
ROUNDS = 5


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
    """The median of each round's ratio: resident, from the host, and after a function."""
    import torch

    model, rows = model.to(device), fl.from_arrays(x, np.arange(len(x)) % 10)
    optimizer = torch.optim.AdamW(model.parameters())

    def seconds(batches: Iterable[Any]) -> float:
        for number, (inputs, labels) in enumerate(islice(batches, WARM_STEPS + steps)):
            if number == WARM_STEPS:
                torch.get_device_module(device).synchronize()
                began = time.perf_counter()
            inputs = inputs.permute(0, 3, 1, 2) / 255 if inputs.ndim == 4 else inputs
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - began

    plan = rows.shuffle(seed=0).repeat().batch(size)
    loaders = [
        plan.to_torch(device, resident=True),
        plan.to_torch(device),
        plan.map(lambda inputs, labels: (inputs, labels)).to_torch(device),
    ]
    fixed = repeat(tuple(torch.as_tensor(field, device=device) for field in plan.peek()))

    def one_round() -> list[float]:
        """The fixed batch runs on both sides of each loader, since a GPU's clock drifts."""
        limits, fed = [seconds(fixed)], []
        for loader in loaders:
            fed.append(seconds(loader))
            limits.append(seconds(fixed))
        return [2 * own / sum(sides) for own, sides in zip(fed, pairwise(limits), strict=True)]

    one_round()  # It moves the resident rows, and lets cuDNN choose its kernels.
    rounds = [one_round() for _ in range(ROUNDS)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def judged(ratio: float, most: float) -> str:
    return f"{ratio:.3f}x (at most {most}, {'met' if ratio <= most else '**missed**'})"


def table(device: str, name: str, cases: list[tuple[str, Any, Any, int, int, float]]) -> str:
    """A case is a title, a model, its rows, a batch size, steps, and the limit from the host."""
    lines = [f"| On {name} | Resident | From the host | After a function |", "|---|---|---|---|"]
    with warnings.catch_warnings():
        # Rows that fall back to the host must not be reported as resident.
        warnings.simplefilter("error", fl.FeedlineWarning)
        for title, model, x, size, steps, most in cases:
            resident, host, mapped = ratios(model, x, size, steps, device)
            figures = judged(resident, MOST), judged(host, most), f"{mapped:.3f}x"
            lines.append(f"| {title} | {' | '.join(figures)} |")
    return "\n".join(lines)


def report() -> str:
    import torch

    if not torch.cuda.is_available():
        return "GPU feeding was not measured: PyTorch finds no CUDA device."
    rng = np.random.default_rng(0)
    numbers = rng.random((10**6, 135), np.float32)
    images = rng.integers(0, 256, (8192, 192, 192, 3), "u1")
    cases = [
        ("MLP, batch 4,096", mlp(torch.nn), numbers, 4096, 500, MOST_FOR_SMALL),
        ("ResNet-18, 256 decoded images of 192 x 192", resnet18(torch.nn), images, 256, 60, MOST),
    ]
    return table("cuda", torch.cuda.get_device_name(), cases)
