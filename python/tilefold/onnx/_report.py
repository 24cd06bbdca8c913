"""What tilefold claims of a model, what it leaves and why, and what that gains."""

import ctypes
import json
import statistics
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilefold.onnx._provider import CPU, Model, library_path, register, runtime, session

_RUNS = 5


class Node(NamedTuple):
    """A node of the graph as ONNX Runtime has simplified it. It has a region, or else a reason."""

    op: str
    name: str
    region: int | None = None
    reason: str | None = None


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _counted(nodes: Iterable[Node]) -> str:
    return ", ".join(f"{count} {_printable(op)}" for op, count in Counter(node.op for node in nodes).most_common())


@dataclass(frozen=True, repr=False)
class Report:
    claimed: tuple[Node, ...]
    left: tuple[Node, ...]
    seconds: float
    onnxruntime_seconds: float
    difference: float
    """The largest of any output, relative to that output's largest value; infinite if their shapes differ."""

    def __repr__(self) -> str:
        regions = len({node.region for node in self.claimed})
        lines = [f"tilefold runs {len(self.claimed)} nodes, in {regions} region{'s' * (regions != 1)}"]
        lines += [f"  {_counted(self.claimed)}"] * bool(self.claimed)
        lines += [f"ONNX Runtime keeps {len(self.left)}"]
        for reason, _ in Counter(node.reason for node in self.left).most_common():
            lines.append(f"  {_printable(str(reason))}: {_counted(n for n in self.left if n.reason == reason)}")
        gain = self.onnxruntime_seconds / self.seconds
        return "\n".join(
            [
                *lines,
                f"ONNX Runtime alone {1e3 * self.onnxruntime_seconds:10.2f} ms",
                f"with tilefold      {1e3 * self.seconds:10.2f} ms, {gain:.2f}x",
                f"The outputs differ by {self.difference:.1e} of their largest value.",
            ]
        )


def recorded_session(model: Model, sess_options: Any = None, **options: Any) -> tuple[Any, list[Node]]:
    """`session`, and what became of each node."""
    register()
    record = ctypes.CDLL(library_path()).tilefold_onnx_record
    record.restype = ctypes.c_char_p
    record(ctypes.c_bool(True))
    try:
        made = session(model, sess_options, **options)
    finally:
        lines = record(ctypes.c_bool(False)).splitlines()
    return made, [Node(**json.loads(line.decode(errors="replace"))) for line in lines]


def _timed(made: Any, inputs: Mapping[str, Any]) -> tuple[list[Any], float]:
    outputs, times = made.run(None, inputs), []
    for _ in range(_RUNS):
        start = time.perf_counter()
        made.run(None, inputs)
        times.append(time.perf_counter() - start)
    return outputs, statistics.median(times)


def _difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    if ours.shape != theirs.shape:
        return np.inf
    differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    largest = np.abs(theirs[np.isfinite(theirs)].astype(float)).max(initial=0) or 1
    return float(np.abs(ours[differs].astype(float) - theirs[differs]).max(initial=0) / largest)


def report(model: Model, inputs: Mapping[str, Any], sess_options: Any = None, **options: Any) -> Report:
    """Runs the model on `inputs` with and without tilefold. Print the result. The rest is as for `session`."""
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs is a {type(inputs).__name__}, but must map the model's input names to arrays")
    # One session lives at a time, since the threads of an idle one spin.
    theirs, their_seconds = _timed(runtime().InferenceSession(model, sess_options, [CPU]), inputs)
    made, nodes = recorded_session(model, sess_options, **options)
    ours, seconds = _timed(made, inputs)
    numbers = [(a, b) for a, b in zip(ours, theirs, strict=True) if isinstance(b, np.ndarray) and b.dtype.kind in "fiu"]
    return Report(
        tuple(node for node in nodes if node.region is not None),
        tuple(node for node in nodes if node.region is None),
        seconds,
        their_seconds,
        float(np.max([0, *(_difference(a, b) for a, b in numbers)])),
    )
