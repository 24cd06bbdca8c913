"""What the guards cost on a GPU: the locality rules on data with NaNs, and the check of frozen weights.

See docs/performance/gpu.md.
"""

import argparse
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import tilefold.torch
from harness.gpu import time_graph
from harness.operands import Operands, Ours, arranged
from harness.suite import Config, Layer, read_suite

CONFIG, CALLS = Config("fp16", "channels-last"), 4
# These pad no product with zeros. The first that takes a layer is its yardstick.
EXACT = ("direct:cuda", "tiled:fma")
SHARES = (0.001, 0.05, 1)  # of the pixels that are NaN


def _exact(operands: Operands) -> Ours:
    for algorithm in EXACT[:-1]:
        with suppress(ValueError):
            (ours := Ours(operands, CONFIG, algorithm)).plan()
            return ours
    return Ours(operands, CONFIG, EXACT[-1])


def _frozen_and_fixed(operands: Operands) -> tuple[nn.Module, Any]:
    """The same kernel with the check and without it."""
    layer = operands.layer
    kind = getattr(nn, f"Conv{'Transpose' * layer.transposed}{len(layer.x) - 2}d")
    module = kind(layer.x[1], layer.y[1], layer.w[2:], **layer.geometry, device="cuda", dtype=operands.dtype)
    module.weight.data = arranged(operands.w, True)
    fixed = (tilefold.ConvTranspose if layer.transposed else tilefold.Conv)(module.weight, module.bias, **layer.options)
    return tilefold.torch.convert(module, frozen=True, fuse=False), fixed


@torch.no_grad()
def _prepare(layer: Layer) -> tuple[Ours, Ours, nn.Module, Any]:
    operands = Operands(layer, CONFIG.dtype, "cuda")
    pair = Ours(operands, CONFIG, None), _exact(operands)
    for each in pair:
        each.plan().compile()
    frozen, fixed = _frozen_and_fixed(operands)
    fixed(operands.input(True))
    return *pair, frozen, fixed


def _time(call: Callable[[Tensor], Tensor], x: Tensor) -> float:
    return time_graph([partial(call, x)] * CALLS) * 1e6


def _holed(x: Tensor, share: float) -> Tensor:
    return x.clone().masked_fill_(torch.rand_like(x[:, :1], dtype=torch.float32) < share, torch.nan)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path, nargs="?", default=Path(__file__).parent / "workloads/gpu.jsonl")
    layers = [each for each in read_suite(parser.parse_args().suite) if isinstance(each, Layer)]
    with ThreadPoolExecutor() as pool:
        prepared = list(pool.map(_prepare, layers))
    torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    print(torch.cuda.get_device_name(), "\n| Layer | us | Check, us |", *(f"{share:.1%} NaN |" for share in SHARES))
    checks, worst = [], []
    for layer, (ours, exact, frozen, fixed) in zip(layers, prepared, strict=True):
        x, y = ours.operands.input(True), ours.operands.output(True)
        plain, yardstick = (_time(partial(each.prepared, y=y), x) for each in (ours, exact))
        ratios = [_time(partial(ours.prepared, y=y), _holed(x, share)) / yardstick for share in SHARES]
        with torch.no_grad():
            check = _time(frozen, x) - _time(fixed, x)
        print(f"| {layer.name} | {plain:.1f} | {check:.1f} |", *(f"{each:.2f}x |" for each in ratios), flush=True)
        checks.append((check, check / plain))
        worst.append(max(ratios))
    microseconds, share = map(statistics.median, zip(*checks, strict=True))
    print(f"The check takes {microseconds:.1f} us, or {share:.1%}, in the median.")
    print(f"With NaNs the worst layer takes {max(worst):.2f}x its yardstick's time.")


if __name__ == "__main__":
    main()
