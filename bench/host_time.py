"""The host's time for one call of a small converted layer on CUDA, beside PyTorch's.

The layer is so small that the GPU always waits for the host. Each figure is the least of several rounds, taken in turn.
"""

import copy
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import tilefold
import tilefold.torch

ROUNDS, CALLS = 25, 200


def microseconds(call: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def main() -> None:
    layer = nn.Conv2d(64, 64, 3, padding=1).to("cuda", torch.float16, memory_format=torch.channels_last)
    x = torch.randn(1, 64, 16, 16).to("cuda", torch.float16, memory_format=torch.channels_last)
    models = {
        "PyTorch": layer,
        "convert": tilefold.torch.convert(copy.deepcopy(layer)),
        "convert, frozen": tilefold.torch.convert(copy.deepcopy(layer), frozen=True),
        "tilefold.Conv": tilefold.Conv(layer.weight, layer.bias, padding=1),
    }
    with torch.no_grad():
        rounds = [[microseconds(lambda m=m: m(x)) for m in models.values()] for _ in range(ROUNDS)]  # type: ignore[misc]
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for name, times in zip(models, zip(*rounds, strict=True), strict=True):
        print(f"{name:16}{min(times):6.1f} microseconds")


if __name__ == "__main__":
    main()
