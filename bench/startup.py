"""Measures what a call costs on CUDA apart from its kernel: first calls, new input lengths, and the host's time.

Needs timm. First calls are measured in new processes, with an empty kernel cache and then with the one that they left.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import tilefold
import tilefold.torch

Figures = dict[str, float]
LENGTHS = 200
HOST_CALLS = 300  # few enough that their launches never fill the stream's queue


class Bench:
    def __init__(self, device: str) -> None:
        self.cuda = device == "cuda"
        self.place = {"device": device, "dtype": torch.float16 if self.cuda else torch.float32}
        self.random(1).add_(1)  # starts CUDA

    def random(self, *shape: int) -> torch.Tensor:
        """Channels-last."""
        tensor = torch.randn(shape[0], *shape[2:], *shape[1:2], **self.place)
        return tensor.movedim(-1, 1) if len(shape) > 2 else tensor

    def wait(self) -> None:
        if self.cuda:
            torch.cuda.synchronize()

    def milliseconds(self, call: Callable[[], Any]) -> float:
        self.wait()
        start = time.perf_counter()
        call()
        self.wait()
        return 1e3 * (time.perf_counter() - start)

    def layers(self) -> Figures:
        """The process's very first call also loads the driver and NVRTC."""
        figures = {}
        for name, kind, w, stride in [
            ("3x3, the first of the process", tilefold.Conv, (64, 64, 3, 3), 1),
            ("4x4 transposed", tilefold.ConvTranspose, (128, 64, 4, 4), 2),
            ("3x3x3", tilefold.Conv, (32, 32, 3, 3, 3), 1),
        ]:
            layer = kind(self.random(*w), self.random(w[1]), stride=stride, padding=1, activation="relu")
            x = self.random(2, w[0], *[64] * (len(w) - 2))
            figures[f"{name}, ms"] = self.milliseconds(partial(layer, x))
        return figures

    def model(self, converted: bool = True) -> Figures:
        import timm

        model = timm.create_model("resnet18").eval().to(**self.place, memory_format=torch.channels_last)
        if converted:
            tilefold.torch.convert(model, frozen=True, memory_format=torch.channels_last)
        call = partial(model, self.random(8, 3, 224, 224))
        first = self.milliseconds(call)
        return {"first call, ms": first, "later calls, ms": min(self.milliseconds(call) for _ in range(10))}

    def pytorch_model(self) -> Figures:
        return self.model(converted=False)

    def memory(self) -> Figures:
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        figures = {"host": resident_pages * resource.getpagesize() / 2**20}
        if self.cuda:
            torch.cuda.empty_cache()
            free, total = torch.cuda.mem_get_info()
            figures["device"] = (total - free) / 2**20
        return figures

    def lengths(self) -> Figures:
        layer = tilefold.ConvTranspose(self.random(256, 128, 16), self.random(128), stride=8, padding=4)
        longest = self.random(1, 256, 20 * LENGTHS + 17)
        layer(longest)
        before = self.memory()
        inputs = (self.random(1, 256, 17 + 20 * i) for i in range(LENGTHS))
        times = sorted(self.milliseconds(partial(layer, x)) for x in inputs)
        growth = {f"{where} memory gained, MiB": size - before[where] for where, size in self.memory().items()}
        return {"median call, ms": times[LENGTHS // 2], "slowest call, ms": times[-1]} | growth

    def host_microseconds(self, call: Callable[[], Any]) -> float:
        times = []
        for _ in range(8):
            self.wait()
            start = time.perf_counter()
            for _ in range(HOST_CALLS):
                call()
            times.append(time.perf_counter() - start)
        return 1e6 * min(times) / HOST_CALLS

    def host(self) -> Figures:
        def module() -> Any:
            return nn.Conv2d(64, 64, 3, padding=1).to(**self.place, memory_format=torch.channels_last)

        plain, x = module(), self.random(1, 64, 8, 8)
        w, bias = plain.weight, plain.bias
        calls = {
            "torch.conv2d without bias": partial(torch.conv2d, x, w, None, 1, 1),
            "torch.conv2d": partial(torch.conv2d, x, w, bias, 1, 1),
            "tilefold.Conv": partial(tilefold.Conv(w, bias, padding=1), x),
            "tilefold.conv": partial(tilefold.conv, x, w, bias, padding=1),
            "nn.Conv2d": partial(plain, x),
            "nn.Conv2d, converted": partial(tilefold.torch.convert(module()), x),
            "nn.Conv2d, frozen": partial(tilefold.torch.convert(module(), frozen=True), x),
        }
        return {f"{name}, us": self.host_microseconds(call) for name, call in calls.items()}


# The title, the method of Bench, and whether to run it again on the cache that it filled.
PARTS = [
    ("A layer's first call", "layers", True),
    ("ResNet-18, converted", "model", True),
    ("ResNet-18, PyTorch", "pytorch_model", False),
    (f"{LENGTHS} lengths through a vocoder layer", "lengths", False),
    ("Host time of a call", "host", False),
]


def run_part(part: str, device: str, cache: str) -> Figures:
    command = [sys.executable, __file__, "--device", device, "--child", part]
    child = subprocess.run(command, env=os.environ | {"TILEFOLD_CACHE_DIR": cache}, stdout=subprocess.PIPE, check=True)
    return json.loads(child.stdout.splitlines()[-1]) | {"kernels in the cache": len(list(Path(cache).rglob("*.bin")))}


def main() -> None:
    names = [part for _, part, _ in PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    parser.add_argument("--child", choices=names, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch finds no GPU")
    if args.child:
        with torch.no_grad():
            print(json.dumps(getattr(Bench(args.device), args.child)()))
        return
    for title, part, again in PARTS:
        if part in args.parts:
            with tempfile.TemporaryDirectory() as cache:
                for state in [", cold cache", ", warm cache"] if again else [""]:
                    print(title + state, flush=True)
                    for name, value in run_part(part, args.device, cache).items():
                        print(f"  {name:36} {round(value, 2):10g}", flush=True)


if __name__ == "__main__":
    main()
