"""The host's time for calls so small that the kernels take next to none, beside PyTorch's.

    host_time.py                     one layer on CUDA
    host_time.py --device cpu        one layer, on one thread
    host_time.py --device cpu --models

`--models` times classifiers of their real depth with a few channels, on one small picture. Each figure is the least of
several rounds, taken in turn.
"""

import argparse
import copy
import dataclasses
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import tilefold
import tilefold.torch

ROUNDS, LAYER_CALLS, MODEL_CALLS = 25, 200, 3


def microseconds(calls: dict[str, Callable[[Tensor], Any]], x: Tensor, count: int) -> dict[str, float]:
    def once(call: Callable[[Tensor], Any]) -> float:
        if x.is_cuda:
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call(x)
        return (time.perf_counter() - start) / count * 1e6

    rounds = [[once(call) for call in calls.values()] for _ in range(ROUNDS)]
    return dict(zip(calls, map(min, zip(*rounds, strict=True)), strict=True))


def time_layer(device: str) -> None:
    channels, side, dtype = (64, 16, torch.float16) if device == "cuda" else (2, 2, torch.float32)
    layer = nn.Conv2d(channels, channels, 3, padding=1).to(device, dtype, memory_format=torch.channels_last)
    x = torch.randn(1, channels, side, side).to(device, dtype, memory_format=torch.channels_last)
    calls = {
        "PyTorch": layer,
        "convert": tilefold.torch.convert(copy.deepcopy(layer)),
        "convert, frozen": tilefold.torch.convert(copy.deepcopy(layer), frozen=True),
        "tilefold.Conv": tilefold.Conv(layer.weight, layer.bias, padding=1),
    }
    for name, each in microseconds(calls, x, LAYER_CALLS).items():
        print(f"{name:16}{each:6.1f} microseconds")


def narrow_models() -> dict[str, nn.Module]:
    from timm.models import create_model, efficientnet, nfnet
    from torchvision.models import DenseNet

    few = dataclasses.replace(
        nfnet.model_cfgs["nfnet_l0"], channels=(32,) * 4, stem_chs=16, group_size=4, num_features=8
    )
    return {
        "resnet50": create_model("resnet50", channels=(2,) * 4, num_classes=8),
        "densenet121": DenseNet(4, (6, 12, 24, 16), 8, 2, num_classes=8),
        "efficientnet": efficientnet._gen_efficientnet("efficientnet_b0", channel_multiplier=0.02, num_classes=8),
        "nfnet": nfnet.NormFreeNet(few, num_classes=8),
        "one layer, ReLU": nn.Sequential(nn.Conv2d(3, 2, 8, 8), nn.ReLU()),
    }


def time_models(device: str) -> None:
    x = torch.randn(1, 3, 32, 32, device=device)
    print(f"{'microseconds':16}{'PyTorch':>9}{'convert':>9}{'speed-up':>9}")
    for name, model in narrow_models().items():
        calls = {"PyTorch": model.eval().to(device), "convert": tilefold.torch.convert(copy.deepcopy(model))}
        theirs, ours = microseconds(calls, x, MODEL_CALLS).values()
        print(f"{name:16}{theirs:9.0f}{ours:9.0f}{theirs / ours:9.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--models", action="store_true", help="time whole models in place of one layer")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{torch.cuda.get_device_name() if arguments.device == 'cuda' else 'CPU'}, PyTorch {torch.__version__}")
    with torch.no_grad():
        (time_models if arguments.models else time_layer)(arguments.device)


if __name__ == "__main__":
    main()
