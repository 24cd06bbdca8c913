"""Measures on the CPU. The contenders take turns, and each has the cores to itself."""

import ctypes
import math
import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import carafe, gradients
from .cpu_peers import PEERS
from .operands import Operands, check
from .quantized import QuantizedOperands, operands_for, ours_for
from .results import Row
from .suite import LAYOUTS, CarafeLayer, Config, Layer

ROUNDS = 3  # a contender's time is the median of its best turn, which a burst of noise cannot spoil
TURN_SECONDS = 0.03
HOPELESS = 2.0  # a peer that is this many times slower than PyTorch and ONNX Runtime gets no second turn
PEER_SLACK = 10  # the peers' Winograd kernels are less exact than tilefold's bound allows
OURS, PACKING = "tilefold", "tilefold, packing"


def keep_freed_memory() -> None:
    """Spares PyTorch the page faults of a fresh output on each call, as the other peers' own arenas do."""
    trim_threshold, mmap_max = -1, -4  # <malloc.h>
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, 2**31 - 1)
    mallopt(mmap_max, 0)


def wait_until_idle() -> None:
    """Lets the last contender's threads stop spinning."""
    nap = 0.004
    for _ in range(200):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < 0.25 * nap:
            return


def take_turn(call: Callable[[], Any]) -> float:
    """The median seconds of a call. The first one wakes the threads, and counts only if it is the fastest."""
    wait_until_idle()
    times: list[float] = []
    while sum(times) < TURN_SECONDS or (len(times) < 2 and times[0] < 3 * TURN_SECONDS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times[0], statistics.median(times[1:] or times))


def best_turn(call: Callable[[], Any]) -> float:
    return min(take_turn(call) for _ in range(2 * ROUNDS))


class Cpu:
    def __init__(self, algorithm: str | None, packing: bool, peers: Sequence[str], threads: int | None) -> None:
        self.algorithm, self.packing = algorithm, packing
        self.threads = threads or torch.get_num_threads()
        torch.set_num_threads(self.threads)
        keep_freed_memory()
        self.peers = [PEERS[name]() for name in peers]
        self.versions = {peer.name: peer.version for peer in self.peers}
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        self.machine = f"{model[1] if model else platform.machine()}, {self.threads} threads"

    def peak_flops(self, config: Config) -> float:
        """The better of MKL's and oneDNN's fp32 rates, since which is better depends on the processor's maker."""
        if config.dtype == "int8":  # a dot product of four bytes takes the place of one multiply-add
            return 4 * self.peak_flops(Config("fp32", config.layout))
        a = torch.ones(1024, 1024)
        x, w = (
            torch.ones(shape).contiguous(memory_format=torch.channels_last)
            for shape in [(self.threads, 128, 50, 50), (128, 128, 3, 3)]
        )
        conv_flops = 2 * self.threads * 48 * 48 * w.numel()
        return max(2 * len(a) ** 3 / best_turn(lambda: a @ a), conv_flops / best_turn(lambda: torch.conv2d(x, w)))

    def bytes_per_second(self) -> float:
        a, b = torch.zeros(2, 2**24)
        return 2 * a.nbytes / best_turn(lambda: b.copy_(a))

    def prepare(self, layers: Sequence[Layer], configs: Sequence[Config]) -> None:
        """Nothing is compiled for the CPU."""

    def is_lost(self) -> bool:
        return False

    def measure(self, layer: Layer, rows: dict[Config, Row]) -> None:
        for config, row in rows.items():
            with row.noting_failure():
                checked = self._checked_gradients if config.backward else self._checked_calls
                times = _compete(checked(layer, config, row))
                row.seconds, row.packing_seconds = times.pop(OURS, None), times.pop(PACKING, None)
                row.peers = row.peers or times

    def measure_carafe(self, layer: CarafeLayer, config: Config, row: Row) -> None:
        ours, unfold = carafe.checked_calls(layer, config, "cpu", row)
        row.seconds = best_turn(ours)
        if self.peers and not row.peers:
            row.peers = {carafe.UNFOLD: take_turn(unfold)}

    def _checked_gradients(self, layer: Layer, config: Config, row: Row) -> dict[str, Callable[[], Any]]:
        """Only PyTorch has gradients. A weight gradient's sums are too long for its float32 to be the reference."""
        operands = Operands(layer, config.dtype, "cpu")
        inputs = gradients.inputs_of(operands, config.channels_last)
        exact = torch.float32 if config.step == "input_gradient" else torch.float64
        expected = gradients.reference(operands, config, *inputs, exact)
        calls: dict[str, Callable[[], Any]] = {}
        with row.noting_failure():
            ours = gradients.OurGradients(operands, config, self.algorithm)
            ours.describe(row)
            row.error = gradients.check_all(ours(*inputs), expected, config.bound)
            calls[OURS] = partial(ours, *inputs)
        if row.peers or "PyTorch" not in self.versions:
            return calls
        for layout in LAYOUTS if config.channels_last else [config.layout]:
            name, last = f"PyTorch {layout}", layout == "channels-last"
            with row.noting_failure(name):
                call = partial(
                    gradients.pytorch_gradients(layer, operands.w, config, last), *gradients.inputs_of(operands, last)
                )
                gradients.check_all(call(), expected, max(config.bound, PEER_SLACK * 1e-5))
                calls[name] = call
        return calls

    def _checked_calls(self, layer: Layer, config: Config, row: Row) -> dict[str, Callable[[], Any]]:
        operands = operands_for(layer, config, "cpu")
        x = operands.input(config.channels_last)
        bare = operands.bare_reference(x, torch.float32)
        calls: dict[str, Callable[[], Any]] = {}
        with row.noting_failure():
            ours = ours_for(operands, config, self.algorithm)
            ours.describe(row)
            expected, y = operands.with_epilogue(bare), operands.output(config.channels_last)
            row.error = ours.verify(ours.prepared, x, expected)
            if self.packing:
                ours.verify(ours.packing, x, expected)
                calls[PACKING] = partial(ours.packing, x, y)
            calls[OURS] = partial(ours.prepared, x, y)
        for peer in [] if row.peers else self.peers:
            if layer.upsample and peer.name != "PyTorch":
                continue
            if isinstance(operands, QuantizedOperands):
                for name, make in peer.quantized_variants(layer, config).items():
                    with row.noting_failure(name):
                        call, read = make(operands, x, self.threads)
                        row.peer_errors[name] = check(read(call()), operands.requantized(bare), math.inf)
                        calls[name] = call
                continue
            for name, build in peer.variants(config).items():
                with row.noting_failure(name):
                    call, read = build(layer, x, operands.w, self.threads)
                    wait_until_idle()
                    check(read(call()), bare, max(config.bound, PEER_SLACK * 1e-5))
                    calls[name] = call
        return calls


def _compete(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    times = dict.fromkeys(calls, math.inf)
    for _ in range(ROUNDS):
        usual = min((times[name] for name in times if name.startswith(("PyTorch", "ONNX"))), default=math.inf)
        for name, call in calls.items():
            if name in (OURS, PACKING) or times[name] <= HOPELESS * usual:
                times[name] = min(times[name], take_turn(call))
    return times
