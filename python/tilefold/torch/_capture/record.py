"""The calls that have been recorded and not yet run, and the tensors that wait for them."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import _storage_id
from torch.nn import Parameter

from ... import _core
from ..._frameworks.torch import TORCH
from .._ops.kept import Kept
from . import lazy
from .guess import Guess
from .lazy import Cell, Lazy
from .meta import is_dense, lies_as, meta_of
from .operation import Operation, Place
from .program import Program, Run, program_for

# Copies and computed weights are kept until the record runs, which eager PyTorch would have freed.
_MOST_HELD_BYTES = 32 << 20
_MOST_KEPT = 4096
_CHANGED_UNSEEN = (
    "TorchScript or native code has changed a layer's weights between its call and the running of tilefold's graph. "
    "Convert the model with tilefold.torch.convert(model, fuse=False)"
)

Watch = Callable[[Program, Callable[[], Any]], Any]


def _stream_of(device: torch.device) -> int:
    return 0 if device.index is None else TORCH.stream(device.index)


class Record(_core.Tape):
    """Tape.record writes each call into `steps`, and its inputs into `leaves` and `addresses`. `borrowed` has the
    leaves that are the caller's own, with their versions, `fresh` the tensors made since the last run,
    and `tensors` a weak reference to each older one that waits."""

    def __init__(self, kept: dict[int, Kept] | None, left: set[int], watch: Watch | None) -> None:
        """With `kept`, parameters stay packed in it. `left` has the ids of the weights whose layers PyTorch is to run.
        `watch` is given each run, to make it."""
        super().__init__()
        self.kept, self.left, self.watch, self.freezes = kept, left, watch, kept is not None
        self.lock = threading.RLock()  # another thread may need a value
        self.torch_stream: Any = None
        self.runs = 0
        self._start()

    def _start(self) -> None:
        self.steps, self.leaves, self.addresses, self.borrowed = [], [], [], []
        self.storages: set[int] = set()  # of the leaves that are borrowed
        self.storages_known = 0
        self.held_bytes = 0
        self.convolves = False
        self.guess: Guess | None = None

    def move_to(self, place: Place) -> None:
        self.settle_all()
        self.place, self.stream = place, _stream_of(place.device)
        if place.device.index is not None:
            self.torch_stream = torch.accelerator.current_stream(place.device.index)

    def admit(self, operation: Operation, tensors: list[Tensor]) -> bool:
        """Asked before an operation that is in place, or that starts a record."""
        if operation.target:
            return _covers_its_memory_alone(tensors[0], tensors)
        if operation.convolves and id(tensors[operation.weights[0]]) in self.left:
            return False
        if self.held_bytes > _MOST_HELD_BYTES and self.convolves:
            self.run(())
        self.convolves |= operation.convolves
        if operation.stream_index is None or self.watch or operation.stream_index != torch._C._cuda_getDevice():
            return True
        if self.guess is not None:
            self.guess.follow(self.steps, self.addresses, self._begin)
        else:
            self.guess = Guess((operation, self.runs, id(tensors[operation.weights[0]]) if operation.weights else 0))
        return True

    def _leaf(self, tensor: Tensor) -> int:
        address = tensor.data_ptr()
        self.leaves.append(tensor)
        self.addresses.append(address)
        self.steps.append((None, meta_of(tensor), address % 16, None))
        return len(self.steps) - 1

    def reload(self, cell: Cell) -> int:
        """For a value that an earlier run has stored."""
        cell.value = self._leaf(cell.stored)
        return cell.value

    def take(self, tensor: Tensor, is_weight: bool) -> int:
        """For an ordinary tensor that is no parameter. A layer's weights are read where they lie. Anything else is
        copied now, since NumPy or native code could change it unseen before the record runs."""
        if is_weight or type(tensor._base) is Parameter:
            self.borrow(tensor)
        else:
            tensor = tensor.clone()
        self.held_bytes += tensor.nbytes
        return self._leaf(tensor)

    def overwrite(self, target: Lazy, value: int) -> Lazy:
        cell = target._cell
        if target._meta is not cell.meta:
            self.steps.append((target._meta, cell.meta, value))
        cell.value, cell.stored = len(self.steps) - 1, None
        return target

    def reads(self, tensors: list[Tensor]) -> bool:
        """Whether a recorded call has yet to read the memory of any of these."""
        if self.storages_known < len(self.borrowed):
            self.storages.update([_storage_id(tensor) for tensor, _ in self.borrowed[self.storages_known :]])
            self.storages_known = len(self.borrowed)
        return not all(map(torch._C._has_storage, tensors)) or not self.storages.isdisjoint(map(_storage_id, tensors))

    def settle(self, tensors: list[Lazy]) -> None:
        """Runs the record, and makes these ordinary tensors, with their views."""
        with self.lock:
            self.run({each._cell for each in tensors if type(each) is Lazy})

    def settle_all(self) -> None:
        with self.lock:
            self.run(None)

    def run(self, needed: Any) -> None:
        """Computes every value that Python still holds. Those that are not needed stay in the graph's own layout.

        A record with no convolution has gained little, so then all are settled, and what follows is left to PyTorch.
        """
        if not (self.fresh or self.tensors):
            return
        with torch._C.DisableTorchFunction():
            self.sift()
        alive: dict[Cell, list[Lazy]] = {}
        for reference in self.tensors:
            if (tensor := reference()) is not None:
                alive.setdefault(tensor._cell, []).append(tensor)
        there = contextlib.nullcontext() if self._is_in_its_place() else self._visit()
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), there:
            settled = {
                cell
                for cell in alive
                if needed is None or cell in needed or (cell.stored is None and not self.convolves)
            }
            self._compute(
                [cell for cell in alive if cell.stored is None or (cell in settled and not _is_ready(cell))], settled
            )
            self.tensors = []
            for cell, tensors in alive.items():
                cell.value = None
                if cell in settled:
                    _hand_over(cell, tensors)
                else:
                    self.tensors += map(weakref.ref, tensors)

    def _begin(self, program: Program) -> Run:
        return Run(program, functools.partial(_keep, self.kept, self.leaves), self.stream)

    def _compute(self, cells: list[Cell], settled: set[Cell]) -> None:
        wanted = [
            (self.reload(cell) if cell.value is None else cell.value, cell.meta, cell in settled) for cell in cells
        ]
        try:
            if any(version is not None and tensor._version != version for tensor, version in self.borrowed):
                raise RuntimeError(_CHANGED_UNSEEN)
            self.borrowed = []
            if cells:
                program = program_for(self.steps, wanted, self.place.device)
                run = (self.guess and self.guess.conclude(program)) or self._begin(program)
                launch = functools.partial(run.finish, self.leaves, self.addresses)
                self.runs += 1
                for cell, result in zip(cells, self.watch(program, launch) if self.watch else launch(), strict=True):
                    cell.stored = result
        except BaseException as error:  # the inputs are partly gone, so it cannot run again
            for reference in self.tensors:
                if (tensor := reference()) is not None:
                    tensor._cell.owner = lazy.Lost(error)
            self.tensors = []
            raise
        finally:
            self._start()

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


def _keep(all_kept: Any, leaves: list[Tensor], weights: int, bias: int) -> tuple[Any, int]:
    w = leaves[weights]
    if (kept := all_kept.get(id(w))) is None:
        if len(all_kept) >= _MOST_KEPT:  # as when offloading makes new parameters for each call
            all_kept.clear()
        kept = all_kept[id(w)] = Kept()
    return kept.packed, kept.version(w, None if bias < 0 else leaves[bias])


def _covers_its_memory_alone(target: Tensor, tensors: list[Tensor]) -> bool:
    if type(target) is not Lazy:
        return False
    cell, meta = target._cell, target._meta
    whole = meta is cell.meta or (meta.shape.numel() == cell.meta.shape.numel() and is_dense(meta))
    return whole and not any(type(each) is Lazy and each._cell is cell and each._meta != meta for each in tensors)


def _is_ready(cell: Cell) -> bool:
    assert cell.stored is not None
    return lies_as(cell.meta, cell.stored.stride())


def _hand_over(cell: Cell, tensors: list[Lazy]) -> None:
    memory, cell.stored = cell.stored, None
    assert memory is not None
    if memory.stride() != cell.meta.strides:
        memory.as_strided_(cell.meta.shape, cell.meta.strides)
    # Views are made while the memory is still an ordinary tensor's.
    reals = [memory.as_strided(meta.shape, meta.strides, meta.offset) for meta in (each._meta for each in tensors[1:])]
    first = tensors[0]._meta
    reals.insert(0, memory if first == cell.meta else memory.as_strided(first.shape, first.strides, first.offset))
    for tensor, real in zip(tensors, reals, strict=True):
        lazy.become(tensor, real)
