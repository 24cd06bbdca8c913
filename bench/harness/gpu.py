"""Measures on CUDA, beside cuDNN: replays of a graph over inputs and outputs that together exceed the L2."""

import math
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import carafe, gradients
from .operands import Operands, cudnn_flags, pytorch_call
from .quantized import operands_for, ours_for
from .results import Row
from .suite import LAYOUTS, CarafeLayer, Config, Layer, matches

L2_MULTIPLE = 4  # how many times the inputs and outputs of a graph's calls fill the L2
LEAST_CALLS, MOST_CALLS = 2, 64
REPLAYS = 5
OUR_FP16 = "tilefold fp16"  # the peer of int8: PyTorch has no int8 convolution on CUDA
REST_CYCLES = 2_000_000  # about a millisecond of idling, in which the host enqueues the replays


def time_graph(calls: Sequence[Callable[[], Any]]) -> float:
    """The median seconds per call. Outputs are kept, so that no two calls write to the same memory."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()  # torch.cuda.graph would also empty the allocator's cache, which takes longer than the rest
    try:
        outputs = [call() for call in calls]
    finally:
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    torch.cuda._sleep(REST_CYCLES)
    for event in events:  # the replay before the first event warms up
        graph.replay()
        event.record()
    events[-1].synchronize()
    del outputs
    return statistics.median(events[i].elapsed_time(events[i + 1]) for i in range(REPLAYS)) / 1e3 / len(calls)


class Gpu:
    def __init__(self, algorithm: str | None, packing: bool, peers: Sequence[str], untuned: Sequence[str]) -> None:
        if not torch.cuda.is_available():
            raise ValueError("device is cuda, but PyTorch finds no GPU")
        self.algorithm, self.packing, self.with_cudnn, self.untuned = algorithm, packing, "cudnn" in peers, untuned
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
        properties = torch.cuda.get_device_properties(torch.cuda.current_device())
        self.machine, self._l2_bytes = properties.name, properties.L2_cache_size
        self.versions = {"PyTorch": str(torch.__version__), "cuDNN": str(torch.backends.cudnn.version())}

    def peak_flops(self, config: Config) -> float:
        """cuBLAS on zeros, which draw too little power to lower the clock."""
        if config.dtype == "int8":  # tensor cores take twice as many bytes as halves
            return 2 * self.peak_flops(Config("fp16", config.layout))
        torch.backends.cuda.matmul.allow_tf32 = config.precision == "tf32"
        dtype = torch.float16 if config.precision == "mixed" else getattr(torch, config.dtype)
        a = torch.zeros(8192, 8192, dtype=dtype, device="cuda")
        seconds = time_graph([lambda: a @ a.T])
        torch.backends.cuda.matmul.allow_tf32 = False
        return 2 * len(a) ** 3 / seconds

    def bytes_per_second(self) -> float:
        a, b = torch.zeros(2, 2**27, device="cuda")
        return 2 * a.nbytes / time_graph([lambda: torch.neg(a, out=b)] * LEAST_CALLS)

    def prepare(self, layers: Sequence[Layer], configs: Sequence[Config]) -> None:
        """Compiles all kernels at once. What fails here fails again, and is reported, when its layer is measured."""
        with ThreadPoolExecutor() as pool:
            for layer in layers:
                for config in configs:
                    with suppress(Exception):
                        make: Any = gradients.OurGradients if config.backward else ours_for
                        plan = make(operands_for(layer, config, "cuda"), config, self.algorithm).plan()
                        pool.submit(plan.compile)

    def is_lost(self) -> bool:
        """Whether a fault has ended this process's use of the GPU."""
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            return True
        return False

    def measure(self, layer: Layer, rows: dict[Config, Row]) -> None:
        # The peers come first: PyTorch would reuse for them a cuDNN plan that it chose for a check without autotuning.
        times: dict[tuple[str, ...], float] = {}
        for config, row in rows.items():
            if config.dtype == "int8" and not row.peers:
                with row.noting_failure(OUR_FP16):
                    row.peers[OUR_FP16] = self._time_fp16(layer, Config("fp16", config.layout))
            elif self.with_cudnn and not row.peers:
                self._measure_cudnn(layer, config, row, times)
        for config, row in rows.items():
            with row.noting_failure():
                (self._measure_our_gradients if config.backward else self._measure_ours)(layer, config, row)
        if not self.is_lost():
            torch.cuda.empty_cache()

    def measure_carafe(self, layer: CarafeLayer, config: Config, row: Row) -> None:
        _, unfold = carafe.checked_calls(layer, config, "cuda", row)
        sets = self._sets_for(layer.elements * getattr(torch, config.dtype).itemsize)
        row.seconds = time_graph([carafe.calls_on(layer, config, "cuda", seed)[0] for seed in range(sets)])
        if self.with_cudnn and not row.peers:
            row.peers = {carafe.UNFOLD: time_graph([unfold])}
        torch.cuda.empty_cache()

    def _sets_for(self, size: int) -> int:
        return min(max(math.ceil(L2_MULTIPLE * self._l2_bytes / size), LEAST_CALLS), MOST_CALLS)

    def _sets(self, operands: Operands) -> range:
        size = (math.prod(operands.layer.x) + math.prod(operands.layer.y)) * operands.dtype.itemsize
        return range(self._sets_for(size))

    def _inputs(self, operands: Operands, channels_last: bool) -> list[Tensor]:
        return [operands.input(channels_last, index) for index in self._sets(operands)]

    def _time_gradients(self, call: gradients.Gradients, operands: Operands, channels_last: bool) -> float:
        sets = [gradients.inputs_of(operands, channels_last, index) for index in self._sets(operands)]
        return time_graph([partial(call, *each) for each in sets])

    def _time_cudnn(self, operands: Operands, config: Config, last: bool) -> float:
        if config.backward:
            peer = gradients.pytorch_gradients(operands.layer, operands.w, config, last)
            return self._time_gradients(peer, operands, last)
        call = pytorch_call(operands.layer, operands.w, last)
        return time_graph([partial(call, x) for x in self._inputs(operands, last)])

    def _measure_cudnn(self, layer: Layer, config: Config, row: Row, times: dict[tuple[str, ...], float]) -> None:
        autotune = not matches(layer.name, self.untuned)
        row.peer_note = "" if autotune else "without autotuning"
        for layout in LAYOUTS if config.channels_last else [config.layout]:
            name, key, last = f"cuDNN {layout}", (config.precision, config.step, layout), layout == "channels-last"
            with row.noting_failure(name):
                if key not in times:
                    operands = Operands(layer, config.dtype, "cuda")
                    cudnn_flags(autotune, tf32=config.precision != "fp32")
                    times[key] = self._time_cudnn(operands, config, last)
                row.peers[name] = times[key]

    def _time_fp16(self, layer: Layer, config: Config) -> float:
        operands = operands_for(layer, config, "cuda")
        ours, last = ours_for(operands, config, None), config.channels_last
        return time_graph([partial(ours.prepared, x, operands.output(last)) for x in self._inputs(operands, last)])

    def _measure_our_gradients(self, layer: Layer, config: Config, row: Row) -> None:
        operands = Operands(layer, config.dtype, "cuda")
        ours = gradients.OurGradients(operands, config, self.algorithm)
        ours.describe(row)
        inputs = gradients.inputs_of(operands, config.channels_last)
        exact = torch.float64 if config.precision == "fp32" else torch.float32
        row.error = gradients.check_all(
            ours(*inputs), gradients.reference(operands, config, *inputs, exact), config.bound
        )
        row.seconds = self._time_gradients(ours, operands, config.channels_last)

    def _measure_ours(self, layer: Layer, config: Config, row: Row) -> None:
        operands = operands_for(layer, config, "cuda")
        ours = ours_for(operands, config, self.algorithm)
        ours.describe(row)
        inputs = self._inputs(operands, config.channels_last)
        exact = torch.float64 if config.precision == "fp32" else torch.float32
        expected = operands.with_epilogue(operands.bare_reference(inputs[0], exact))
        row.error = ours.verify(ours.prepared, inputs[0], expected)
        pairs = [(x, operands.output(config.channels_last)) for x in inputs]
        row.seconds = time_graph([partial(ours.prepared, *pair) for pair in pairs])
        if self.packing and config.dtype != "int8":  # qconv checks its scales on the host, which no graph records
            ours.verify(ours.packing, inputs[0], expected)
            row.packing_seconds = time_graph([partial(ours.packing, *pair) for pair in pairs])
