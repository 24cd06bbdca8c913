"""Records a call that must keep a `memory_limit`: each graph is planned for what the call has left.

One graph does not know what later ones will need. So when one cannot keep the limit, the call goes on as a rehearsal,
which finds the least for all of it. That computes and allocates nothing. Its tensors wait for ever, with contents on
the meta device, where PyTorch's own calls are made too. Whatever needs a real value ends it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ... import _core
from .._ops.kept import Kept
from . import lazy, room
from .audit import Audit
from .budget import Budget, storage_of
from .meta import meta_of
from .mode import QUESTIONS, STARTERS, Recorder
from .program import Wanted, program_for
from .record import Watcher
from .translate import one_of

# A copy of a smaller input costs little, and lets the model use it again without breaking the graph.
_MOST_COPIED_BYTES = 256 << 10
# Computed weights may wait for their graph in this share of the limit. A break would make its values whole.
_SHARE_FOR_WAITING_WEIGHTS = 4
_QUESTIONS = frozenset(QUESTIONS)


class _NoValues(BaseException):
    """A model's own handlers must not take it for one of its errors."""


class LimitedRecorder(Recorder):
    def __init__(
        self, kept: dict[int, Kept] | None, left: list[int], audit: Audit, watcher: Watcher | None, budget: Budget
    ) -> None:
        super().__init__(kept, left, audit, watcher)
        self.budget = budget
        self.most_copied_bytes = _MOST_COPIED_BYTES
        self.most_held_bytes = max(self.most_held_bytes, budget.limit // _SHARE_FOR_WAITING_WEIGHTS)
        self.settled: dict[int, Any] = {}  # the meta storages of what would be ordinary tensors
        self.viewed: set[int | None] = set()  # those of them that a view would hold beside a leaf
        self._share_with_audit()

    def _share_with_audit(self) -> None:
        """Its copies of the weights are gone before a graph runs. Until then PyTorch's calls have the other half."""
        if self.budget.device.type == "cpu":
            self.audit.room = (self.budget.limit - self.budget.held_bytes()) // 2

    @property
    def rehearses(self) -> bool:
        return self.budget.needed > self.budget.limit

    def conclude(self, call: Callable[[], Any], within: Callable[[Recorder, Callable[[], Any]], Any]) -> Any:
        """Makes the call `within` this record, which that ends."""
        error: BaseException | None = None

        def attempt() -> Any:
            nonlocal error
            try:
                return call()
            except BaseException as failure:  # the record's end must not add its own needs to this
                ends_rehearsal = self.rehearses and isinstance(failure, (_NoValues, Exception))
                error = self.budget.refusal(is_complete=False) if ends_rehearsal else failure
                raise

        try:
            result = within(self, attempt)
        except BaseException:
            if not self.rehearses:
                raise
            if error is None:  # it came from the record's end
                error = self.budget.refusal(is_complete=False)
        if not self.rehearses:
            return result
        error = error or self.budget.refusal(is_complete=True)
        for _, tensors in self.sift():
            for tensor in tensors:
                lazy.abandon(tensor, error)
                self.forget(tensor)
        raise error

    def consult(self, operation: Any, weight: Tensor | None) -> None:
        """No run starts early, since what is left for it is not known yet."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _QUESTIONS or not self.is_open:
            return super().__torch_function__(function, types, args, kwargs)
        try:
            if self.rehearses and function not in STARTERS and self._would_pass(lazy.tensors_in((args, kwargs), [])):
                raise _NoValues
            result = super().__torch_function__(function, types, args, kwargs)
        except _NoValues:
            return self._pretend(function, args, kwargs or {})
        self._follow(result, (args, kwargs))
        return result

    def _follow(self, result: Any, arguments: Any) -> None:
        """Counts what PyTorch has allocated for a result."""
        made = [each for each in lazy.tensors_in([result], []) if storage_of(each) is not None]
        given = set(map(storage_of, lazy.tensors_in(arguments, []))) if made else set()
        if made := [each for each in made if storage_of(each) not in given and (self.rehearses or not each.is_meta)]:
            with self.lock:
                for tensor in made:
                    self.budget.follow(tensor)
                held_bytes = self.budget.held_bytes()
                self.budget.demand(held_bytes, held_bytes)
                self._share_with_audit()

    def _evaluate(self, wanted: tuple[Wanted, ...]) -> list[Tensor]:
        budget, leaves = self.budget, self.steps.leaves
        budget.device = self.place.device
        budget.has_guessed |= self.rehearses
        limit = room.limit_for(self.steps, 0)
        for leaf in limit.released:  # among them are the record's own copies
            budget.follow(leaves[leaf])
        held_bytes = budget.held_bytes()
        if self.viewed:
            limit = limit._replace(
                released=tuple(i for i in limit.released if storage_of(leaves[i]) not in self.viewed)
            )
        program = program_for(self.steps, wanted, budget.device, limit._replace(bytes=budget.needed - held_bytes))
        kept_bytes = held_bytes - sum(leaves[leaf].nbytes for leaf in limit.released)
        kept_bytes += sum(meta.shape.numel() * meta.dtype.itemsize for _, meta, _ in wanted)
        budget.demand(held_bytes + program.peak_bytes, kept_bytes)
        if self.rehearses:
            layouts = program.blocks[program.inputs : program.inputs + program.outputs]
            results = [
                torch.empty_strided(shape, strides, dtype=dtype, device="meta") for shape, strides, dtype in layouts
            ]
        else:
            results = self._finish(self._begin(program))
        for result in results:
            budget.follow(result)
        self._share_with_audit()
        return results

    # All that follows serves the rehearsal.

    def _hand_over(self, cell: _core.Cell, tensors: list[Tensor]) -> None:
        assert cell.stored is not None
        if not cell.stored.is_meta:
            return super()._hand_over(cell, tensors)
        self._note_settled(cell.stored)
        if cell.stored.nbytes > _MOST_COPIED_BYTES and any(_core.lazy_meta(each) != cell.meta for each in tensors):
            self.viewed.add(storage_of(cell.stored))

    def _note_settled(self, stored: Tensor) -> None:
        key = torch._C._storage_id(stored)
        self.settled[key] = self.budget.followed.get(key)  # whose weak reference keeps the key from being used again

    def settle(self, function: Any, tensors: list[Tensor]) -> None:
        super().settle(function, tensors)
        if any(_core.lazy_owner(each) is self for each in tensors):
            raise _NoValues(str(self.budget.refusal(is_complete=False)))  # as another thread would show it

    def _would_pass(self, tensors: list[Tensor]) -> bool:
        """Whether a real call would have only ordinary tensors here, which are not all real now."""
        contents = [cell.stored for cell in map(_core.lazy_cell, tensors) if cell is not None]
        return bool(contents) and all(each is not None and storage_of(each) in self.settled for each in contents)

    def _pretend(self, function: Any, args: Any, kwargs: Any) -> Any:
        real: list[Tensor] = []
        self.budget.has_guessed = True

        def on_meta(tensor: Tensor) -> Tensor:
            if (cell := _core.lazy_cell(tensor)) is None:
                with torch.inference_mode(False):  # so that it counts its changes
                    real.append(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"))
                return real[-1]
            meta = _core.lazy_meta(tensor)
            assert cell.stored is not None
            return cell.stored if meta == cell.meta else cell.stored.as_strided(meta.shape, meta.strides, meta.offset)

        def hollow(tensor: Tensor) -> Any:
            self._note_settled(tensor)
            return self.adopt(one_of(meta_of(tensor)._replace(device=self.budget.device)), tensor)

        def moved(device: torch.device) -> torch.device:
            return torch.device("meta") if device == self.budget.device else device

        args, kwargs = tree_map_only(torch.device, moved, tree_map_only(Tensor, on_meta, (args, kwargs)))
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            raise _NoValues from error
        if any(each._version for each in real):
            raise _NoValues
        self._follow(result, (args, kwargs))
        return tree_map_only(lambda each: isinstance(each, Tensor) and each.is_meta, hollow, result)
