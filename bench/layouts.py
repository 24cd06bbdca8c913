"""Bandwidth of to_layout and from_layout on 64 MiB tensors, beside a plain copy and PyTorch's pad, permute and copy.

Each figure is the share of the copy's bandwidth, counting the bytes read and written, with outputs allocated before.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tilefold
from harness.gpu import time_graph

BYTES = 64 << 20
GPU_SETS = 4  # of tensors that a graph takes turns over, so that none is found in the L2
CPU_RUNS, CPU_SECONDS = 7, 0.1  # whichever comes first

Call = Callable[[], Any]


@dataclass(frozen=True)
class Case:
    layout: str
    rest: tuple[int, ...]  # the shape after the first axis, which is as long as fills the bytes
    channels_last: bool = False

    def plain(self, dtype: torch.dtype, device: str) -> Tensor:
        shape = (round(BYTES / dtype.itemsize / math.prod(self.rest)), *self.rest)
        bits = torch.randint(1, 64, (math.prod(shape) * dtype.itemsize,), dtype=torch.uint8, device=device).view(dtype)
        return bits.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1) if self.channels_last else bits.view(shape)


CASES = [
    Case("NC1HWC0", (256, 128, 128)),
    Case("NC1HWC0", (256, 128, 128), channels_last=True),
    Case("NC1HWC0", (250, 57, 57)),
    Case("NC1HWC0", (250, 57, 57), channels_last=True),
    Case("NDC1HWC0", (64, 64, 64, 64)),
    Case("NDC1HWC0", (64, 64, 64, 64), channels_last=True),
    Case("FRACTAL_Z", (2048, 3, 3)),
    Case("FRACTAL_Z", (2048, 3, 3), channels_last=True),
    Case("FRACTAL_Z_3D", (1024, 3, 3, 3)),
    Case("FRACTAL_NZ", (4096,)),
]


class PyTorch:
    """The same conversions as one copy between views, after a pad where blocks are not full."""

    def __init__(self, layout: str, plain: Tensor, blocked: Tensor) -> None:
        c0, rank, self.plain, self.blocked = blocked.shape[-1], plain.ndim, plain, blocked
        rows = -len(plain) % 16 if layout.startswith("FRACTAL") else 0
        self.pads = [0, 0] * (rank - 2) + [0, -plain.shape[1] % c0, 0, rows]
        self.split = (len(plain) + rows, -(-plain.shape[1] // c0), c0, *plain.shape[2:])
        outer = [3, 1, 4, 5] if rank == 5 else [1, *range(3, rank + 1)]
        self.order = [*outer, 0, 2] if layout.startswith("FRACTAL") else [0, *outer, 2]
        self.view = blocked.view([self.split[i] for i in self.order])

    def to_layout(self) -> None:
        padded = torch.nn.functional.pad(self.plain, self.pads) if any(self.pads) else self.plain
        self.view.copy_(padded.view(self.split).permute(self.order))

    def from_layout(self) -> None:
        source = self.view.permute([self.order.index(i) for i in range(len(self.order))])
        if any(self.pads):
            self.plain.copy_(source.flatten(1, 2)[: len(self.plain), : self.plain.shape[1]])
        else:
            self.plain.view(self.split).copy_(source)


def time_on_cpu(calls: Sequence[Call]) -> float:
    times: list[float] = []
    while len(times) < CPU_RUNS and sum(times) < CPU_SECONDS:
        start = time.perf_counter()
        calls[0]()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def copy_timer(device: str) -> Callable[[], float]:
    """Measures the bytes a second of the faster of PyTorch's copy and, on the CPU, memcpy on as many threads."""
    sets = [torch.randint(256, (2, BYTES), dtype=torch.uint8, device=device) for _ in range(GPU_SETS)]
    calls = [partial(a.copy_, b) for a, b in sets]
    if device == "cuda":
        return cache(lambda: 2 * BYTES / time_graph(calls * 2))
    shares = [np.array_split(side.numpy(), torch.get_num_threads()) for side in sets[0]]
    pool = ThreadPoolExecutor(torch.get_num_threads())
    return lambda: 2 * BYTES / min(time_on_cpu([lambda: list(pool.map(np.copyto, *shares))]), time_on_cpu(calls))


def measure(case: Case, dtype: torch.dtype, device: str, copy_rate: Callable[[], float]) -> list[float]:
    """The copy's bytes a second, then those to and from the layout, ours and then PyTorch's. Checks ours first."""
    columns: list[list[Call]] = [[], [], [], []]
    for _ in range(GPU_SETS if device == "cuda" else 1):
        plain = case.plain(dtype, device)
        blocked = tilefold.to_layout(plain, case.layout)
        peer = PyTorch(case.layout, plain, torch.empty_like(blocked))
        peer.to_layout()
        back = tilefold.from_layout(blocked, case.layout, plain.shape, channels_last=case.channels_last)
        if not torch.equal(blocked, peer.blocked) or not torch.equal(back, plain):
            raise RuntimeError(f"wrong result for {case} in {dtype}")
        columns[0].append(partial(tilefold.to_layout, plain, case.layout, out=blocked))
        columns[1].append(partial(tilefold.from_layout, blocked, case.layout, plain.shape, out=back))
        columns[2].append(peer.to_layout)
        columns[3].append(peer.from_layout)
    timer = time_graph if device == "cuda" else time_on_cpu
    # The copy is timed again for each case, since the bandwidth that a shared host leaves varies by the second.
    return [copy_rate(), *((plain.nbytes + blocked.nbytes) / timer(calls * 2) for calls in columns)]


def compile_kernels(dtypes: Sequence[torch.dtype]) -> None:
    def convert(case: Case, dtype: torch.dtype) -> None:
        plain = case.plain(dtype, "cuda")
        tilefold.from_layout(tilefold.to_layout(plain, case.layout), case.layout, plain.shape, out=plain)

    with ThreadPoolExecutor() as pool:
        for done in [pool.submit(convert, case, dtype) for case in CASES for dtype in dtypes]:
            done.result()
    torch.cuda.synchronize()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtypes", nargs="+", choices=["int8", "float16", "float32"])
    arguments = parser.parse_args()
    names = arguments.dtypes or ["int8", "float16", "float32"]
    dtypes = [getattr(torch, name) for name in names]
    if arguments.device == "cuda":
        compile_kernels(dtypes)
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    copy_rate, copies = copy_timer(arguments.device), []
    print("Percent of a plain copy's bandwidth, to / from the layout, with PyTorch's in brackets:")
    print(f"\n| Layout | Plain tensor | {' | '.join(names)} |\n|---|---|{'---|' * len(names)}")
    for case in CASES:
        measured = [measure(case, dtype, arguments.device, copy_rate) for dtype in dtypes]
        copies += [copy for copy, *_ in measured]
        shares = [[100 * rate / copy for rate in rates] for copy, *rates in measured]
        cells = ["{:.0f} / {:.0f} ({:.0f} / {:.0f})".format(*each) for each in shares]
        shape = f"(n, {', '.join(map(str, case.rest))}){', channels-last' * case.channels_last}"
        print(f"| {case.layout} | {shape} | {' | '.join(cells)} |", flush=True)
    print(f"\nThe copy moved {statistics.median(copies) / 1e9:.0f} GB/s at the median.")


if __name__ == "__main__":
    main()
