"""The calls that have been recorded and not yet run, and the tensors that wait for them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Container, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from ... import _core
from ..._frameworks.torch import TORCH
from .._ops.kept import Kept
from . import lazy, room
from .audit import Audit
from .guess import Guess
from .meta import Meta, lies_as
from .operation import Operation, Place
from .program import Program, Run, Wanted, program_for

_MOST_KEPT = 4096


class Watcher(Protocol):
    def run(self, program: Program, launch: Callable[[], Any]) -> Any:
        """Must call `launch`, and return its result."""

    def broke(self, function: Any) -> None:
        """This call of the model's made the record run early."""


def _stream_of(device: torch.device) -> int:
    return 0 if device.index is None else TORCH.stream(device.index)


def runs_beside_the_host(device: torch.device) -> bool:
    return device.index is not None and device.index == torch._C._cuda_getDevice()


class Record(_core.Tape):
    """The tape writes each call into `steps`, and calls `move_to`, `consult`, `witness` and `run` as it needs them."""

    def __init__(self, kept: dict[int, Kept] | None, left: list[int], audit: Audit, watcher: Watcher | None) -> None:
        """With `kept`, parameters stay packed in it. `left` has the weights' ids of layers that PyTorch is to run."""
        self.lock = threading.RLock()  # another thread may need a value
        super().__init__(self.lock, kept is not None, left)
        self.kept, self.audit, self.watcher = kept, audit, watcher
        self.witness, self.suspects = audit.witness, audit.suspects_all()
        self.torch_stream: Any = None
        self.guess: Guess | None = None
        self.runs = 0

    def move_to(self, place: Place) -> None:
        if self.place is not None:
            self.run(None)
        self.place, self.stream = place, _stream_of(place.device)
        if place.device.index is not None:
            self.torch_stream = torch.accelerator.current_stream(place.device.index)

    def consult(self, operation: Operation, weight: Tensor | None) -> int | None:
        """Before an operation that may start a record. Gives the number of steps from which to be asked again."""
        if self.watcher or self.audit.copies or not runs_beside_the_host(self.place.device):
            return None
        if self.guess is None:
            self.guess = Guess((operation, self.runs, id(weight)))
        else:
            self.guess.follow(self.steps, self._begin)
        return self.guess.due()

    def settle(self, function: Any, tensors: list[Tensor]) -> None:
        """Runs the record for a call of `function`, and makes these ordinary tensors, with their views."""
        if self.watcher and len(self.steps):
            self.watcher.broke(function)
        self.run(set(map(id, tensors)))

    def run(self, needed: Container[int] | None) -> None:
        """Computes every value that Python still holds. `needed` has the ids of the tensors to settle, or is None for
        all. The others stay in the graph's own layout.

        A record with no convolution has gained little, so then all are settled, and what follows is left to PyTorch.
        """
        with self.lock:
            if not self.waits:
                return self.clear()
            there = contextlib.nullcontext() if self._is_in_its_place() else self._visit()
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), there:
                alive = dict(self.sift())
                settled = {
                    cell
                    for cell, tensors in alive.items()
                    if needed is None
                    or (cell.stored is None and not self.convolves)
                    or any(id(each) in needed for each in tensors)
                }
                self._compute(alive, settled)
                for cell, tensors in alive.items():
                    cell.value = None
                    if cell in settled:
                        self._hand_over(cell, tensors)

    def _begin(self, program: Program) -> Run:
        return Run(program, functools.partial(_keep, self.kept, self.steps.leaves), self.stream)

    def _evaluate(self, wanted: tuple[Wanted, ...]) -> list[Tensor]:
        program = program_for(self.steps, wanted, self.place.device)
        run = self.guess.conclude(program) if self.guess else None
        if run is None and (free_bytes := room.shortage(program)) is not None:
            program = program_for(self.steps, wanted, program.device, room.limit_for(self.steps, free_bytes))
            run = self._begin(program)
            # A block that is cut from a larger one in the cache would keep all of that from being used again.
            run.make_room = torch.cuda.empty_cache
        return self._finish(run or self._begin(program))

    def _finish(self, run: Run) -> list[Tensor]:
        launch = functools.partial(run.finish, self.steps.leaves, self.steps.addresses)
        self.runs += 1
        results: list[Tensor] = self.watcher.run(run.program, launch) if self.watcher else launch()
        return results

    def _compute(self, alive: dict[_core.Cell, list[Tensor]], settled: set[_core.Cell]) -> None:
        steps = self.steps
        try:
            cells = [
                cell
                for cell in alive
                if cell.stored is None or (cell in settled and not lies_as(cell.meta, cell.stored.stride()))
            ]
            wanted = tuple([(self.value_of(cell), cell.meta, cell in settled) for cell in cells])
            self.audit.restore(steps)
            steps.release()
            if cells:
                for cell, result in zip(cells, self._evaluate(wanted), strict=True):
                    cell.stored = result
        except BaseException as error:  # the inputs are partly gone, so it cannot run again
            for tensors in alive.values():
                for tensor in tensors:
                    lazy.abandon(tensor, error)
                    self.forget(tensor)
            raise
        finally:
            self.clear()
            self.guess = None

    def _hand_over(self, cell: _core.Cell, tensors: list[Tensor]) -> None:
        memory, cell.stored = cell.stored, None
        assert memory is not None
        if memory.stride() != cell.meta.strides:
            memory.as_strided_(cell.meta.shape, cell.meta.strides)
        # Views are made while the memory is still an ordinary tensor's.
        reals = [
            memory if i == 0 and meta == cell.meta else _view_of(memory, meta)
            for i, meta in enumerate(map(_core.lazy_meta, tensors))
        ]
        for tensor, real in zip(tensors, reals, strict=True):
            lazy.become(tensor, real)
            self.forget(tensor)

    def _is_in_its_place(self) -> bool:
        device, inference = self.place
        on_device = device.index is None or device.index == torch._C._cuda_getDevice()
        return on_device and _stream_of(device) == self.stream and inference == torch.is_inference_mode_enabled()

    @contextlib.contextmanager
    def _visit(self) -> Iterator[None]:
        """The work goes where it was asked for, and the stream that has become current waits for it."""
        device, inference = self.place
        with torch.inference_mode(inference), torch.no_grad(), contextlib.ExitStack() as stack:
            if device.index is not None:
                stack.enter_context(self.torch_stream)
            yield
        if _stream_of(device) != self.stream:
            torch.accelerator.current_stream(device.index).wait_stream(self.torch_stream)


def _view_of(memory: Tensor, meta: Meta) -> Tensor:
    view = memory.as_strided(meta.shape, meta.strides, meta.offset)
    return view.detach() if meta.is_detached else view


def _keep(all_kept: Any, leaves: list[Tensor], weights: int, bias: int) -> tuple[Any, int]:
    w = leaves[weights]
    if (kept := all_kept.get(id(w))) is None:
        if len(all_kept) >= _MOST_KEPT:  # as when offloading makes new parameters for each call
            all_kept.clear()
        kept = all_kept[id(w)] = Kept()
    return kept.packed, kept.version(w, None if bias < 0 else leaves[bias])
