"""Follows one call of a converted model: its graphs, what broke them, and what the profiler sees."""

import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._capture.program import Program
from .._capture.session import WATCHER
from .findings import BreakReport, CostReport, GraphReport

Timer = Callable[[Callable[[], Any]], tuple[float, Any]]


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    return getattr(getattr(function, "__self__", None), "__name__", name) if name == "__get__" else name  # a property


def _place_in_the_model() -> str:
    """The innermost caller that is neither PyTorch nor tilefold."""
    frame = inspect.currentframe()
    while frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "tilefold"):
        if frame.f_code is watch.__code__:
            return ""  # all of the model is PyTorch's
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


class _Watcher:
    def __init__(self, timed: Timer) -> None:
        self.timed = timed
        self.runs: dict[Program, list[float]] = {}
        self.breaks: Counter[tuple[str, str]] = Counter()

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = WATCHER.set(self)
        try:
            yield
        finally:
            WATCHER.reset(token)

    def run(self, program: Program, launch: Callable[[], Any]) -> Any:
        seconds, result = self.timed(launch)
        self.runs.setdefault(program, []).append(seconds)
        return result

    def broke(self, function: Any) -> None:
        self.breaks[_name_of(function), _place_in_the_model()] += 1


def watch(call: Callable[[], Any], timed: Timer) -> tuple[tuple[GraphReport, ...], float, tuple[BreakReport, ...]]:
    """The graphs, the seconds outside them, and the breaks. `timed` waits for the device, so nothing overlaps."""
    watcher = _Watcher(timed)
    with watcher.watching():
        seconds = timed(call)[0]
    graphs = tuple(
        GraphReport(len(times), sum(times), tuple(program.runner.describe())) for program, times in watcher.runs.items()
    )
    breaks = tuple(BreakReport(*key, count) for key, count in watcher.breaks.items())
    return graphs, seconds - sum(graph.seconds for graph in graphs), breaks


def costs(call: Callable[[], Any], device: torch.device) -> tuple[CostReport, ...]:
    on_cuda = device.type == "cuda"
    with torch.autograd.profiler.profile(use_device="cuda" if on_cuda else None, use_kineto=True) as profile:
        call()
    times: dict[str, list[float]] = {}
    for event in profile.function_events:
        if event.device_type.name.lower() == device.type and not event.is_user_annotation:
            microseconds = event.time_range.elapsed_us() if on_cuda else event.self_cpu_time_total
            times.setdefault(event.name, []).append(1e-6 * microseconds)
    found = [CostReport(name, len(each), sum(each)) for name, each in times.items()]
    return tuple(sorted(found, key=lambda cost: -cost.seconds))


def peak_bytes(call: Callable[[], Any], device: torch.device) -> int:
    """The most that the call holds of PyTorch's allocator, and the largest arena that a graph has beside that.

    Only the profiler knows the first on the CPU too.
    """
    watcher = _Watcher(lambda launch: (0.0, launch()))
    with watcher.watching(), torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    arena = max((program.runner.arena_bytes() for program in watcher.runs), default=0)
    events = [
        (event.start_ns(), event.nbytes())
        for event in profile.kineto_results.events()
        if event.name() == "[memory]" and event.device_type().name.lower() == device.type
    ]
    return arena + max(itertools.accumulate((size for _, size in sorted(events)), initial=0))
