"""A record's steps as a planned and compiled graph, which serves every later record that has the same steps."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._profiler import _RecordFunctionFast

from ... import _core
from ..._frameworks.torch import TORCH
from .meta import NODE_TYPES, Meta
from .operation import Operation

# A step is one of these, where the numbers are earlier steps:
#   (None, meta, address % 16, frozen)       a tensor that exists; `frozen` is None unless it is a parameter
#   (cell's meta, view's meta, number)       a view of that step's memory
#   (Operation, numbers...)
Step = tuple[Any, ...]
# A step, its meta, and whether it must lie as that says.
Wanted = tuple[int, Meta, bool]

_MOST_PROGRAMS = 256
_SMALL_BYTES = 8 << 20


class Limit(NamedTuple):
    """The most that a run may hold. It frees the leaves in `released`. A twin is a leaf and the one that it repeats."""

    bytes: int
    released: tuple[int, ...]
    twins: tuple[tuple[int, int], ...]


def _build(steps: list[Step], twins: dict[int, int]) -> tuple[_core.Graph, list[int]]:
    graph = _core.Graph()
    nodes: list[int] = []
    inputs: list[int] = []
    for head, *rest in steps:
        if isinstance(head, Operation):
            nodes.append(graph.append(head.graph, [nodes[step] for step in rest], head.node))
        elif head is None:
            meta, past, _ = rest
            inputs.append(graph.input(NODE_TYPES[meta.dtype], meta.shape, meta.strides, past & -past or 16))
            nodes.append(inputs[twins.get(len(inputs) - 1, -1)])
        else:
            view, step = rest
            nodes.append(graph.view(nodes[step], head.strides, view.shape, view.strides, view.offset))
    return graph, nodes


class Program:
    def __init__(
        self, record: _core.Steps, wanted: tuple[Wanted, ...], device: torch.device, threads: int, limit: Limit | None
    ) -> None:
        """Where no plan keeps the limit it takes the leanest, as `peak_bytes` shows."""
        steps = record.decode()
        self.key, self.steps = record.key(), steps  # the key has the addresses of objects that the steps keep alive
        graph, nodes = _build(steps, dict(limit.twins if limit else ()))
        leaves = [step for step in steps if step[0] is None]
        frozen = [step[3] for step in leaves]
        outputs = [
            (nodes[step], NODE_TYPES[meta.dtype], meta.strides if fixed else None) for step, meta, fixed in wanted
        ]
        index = device.index if device.type == "cuda" else -1
        self.runner = _core.Runner(
            graph, outputs, index, threads, [i for i, each in enumerate(frozen) if each], limit and limit[:2]
        )
        self.device, self.peak_bytes = device, self.runner.peak_bytes()
        self.threads, self.inputs, self.outputs = threads, len(frozen), len(wanted)
        self.blocks: list[Any] = [((size,), (1,), torch.uint8) for size in self.runner.block_bytes()]
        for i, (_, meta, _) in enumerate(wanted):
            self.blocks[self.inputs + i] = tuple(meta.shape), self.runner.output_strides(i), meta.dtype
        # A run that starts early cannot free its inputs, so it goes only so far into those that take memory.
        sizes = [0 if step[3] is not None else step[1].shape.numel() * step[1].dtype.itemsize for step in leaves]
        room = max(self.peak_bytes // 8, _SMALL_BYTES)
        self.early_inputs = sum(total <= room for total in itertools.accumulate(sizes))
        self.seconds_per_step = self.runner.estimated_seconds() / len(steps)


class Run:
    """One run of a program, which may begin before all of its inputs are known. The device must be the current one."""

    def __init__(self, program: Program, keep: Callable[[int, int], Any], stream: int) -> None:
        self.program, self.keep, self.stream, self.progress = program, keep, stream, _core.Progress()
        self.held: list[Any] = [True] * len(program.blocks)  # a block's tensor, and None once it is given back
        self.make_room: Callable[[], None] | None = None  # is called before each block is taken

    def advance(self, addresses: list[int]) -> None:
        program = self.program
        with _RecordFunctionFast("tilefold.graph"):
            program.runner.run(
                TORCH,
                addresses,
                self.held,
                program.blocks,
                self.keep,
                self.stream,
                program.threads,
                self.progress,
                self.make_room,
            )

    def finish(self, leaves: list[Tensor], addresses: list[int]) -> list[Tensor]:
        """`leaves` becomes the list of blocks, from which each input goes when the run is done with it."""
        inputs = self.program.inputs
        leaves[:] = [waits and leaf for waits, leaf in zip(self.held, leaves, strict=False)] + self.held[inputs:]
        self.held = leaves
        self.advance(addresses)
        return self.held[inputs : inputs + self.program.outputs]


@functools.lru_cache(maxsize=_MOST_PROGRAMS)
def _shelf(*key: Any) -> list[Program]:
    return []


def program_for(
    steps: _core.Steps, wanted: tuple[Wanted, ...], device: torch.device, limit: Limit | None = None
) -> Program:
    threads = TORCH.threads() if device.type == "cpu" else 0
    shelf = _shelf(steps.key(), wanted, device, threads, limit)
    if not shelf:
        shelf.append(Program(steps, wanted, device, threads, limit))
    return shelf[0]
