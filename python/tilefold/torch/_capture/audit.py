"""Gives each recorded call the weights that it had, though code that no mode sees has changed them since.

A record reads a layer's weights where they lie, when it runs. NumPy or a raw pointer could write them first. To
copy them all on every call would cost as much as many a convolution, so they are copied where there is cause:
on a model's first call, on every call of a model that has been caught once, where their address has been handed
out, and where NumPy or another process shares their memory. A change that shows in any other weight is an error.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ... import _core
from .lazy import WAY_OUT

_MOST_BYTES_ON_TRIAL = 256 << 20  # of the host's memory, for one graph
_BITS = {2: torch.int16, 4: torch.int32}
_CHANGED_UNSEEN = (
    "A layer's weights were changed between its call and the running of tilefold's graph, by another thread "
    f"or native code. Later calls will work on copies. To need none: {WAY_OUT}"
)


@dataclass
class Conduct:
    """What is known of a model."""

    tried: set[Any] = field(default_factory=set)  # the methods that have been called
    writes_unseen: bool = False


def _span_of(tensor: Tensor) -> Tensor:
    """Its memory from the first value to the last, as integers."""
    length = 1 + sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((length,), (1,)).view(_BITS[tensor.itemsize])


def _is_shared(storage: torch.UntypedStorage) -> bool:
    """An array that NumPy was given holds the storage, beside the tensor and this object. A mapped file does not."""
    if storage.resizable() or storage.device.type != "cpu":
        return False
    return torch._C._storage_Use_Count(storage._cdata) > 2 or storage.is_shared()


class Audit:
    """Of one call of a model's method."""

    def __init__(self, conduct: Conduct, method: Any) -> None:
        self.conduct, self.on_trial = conduct, method not in conduct.tried
        conduct.tried.add(method)
        self.copies: dict[int, Tensor] = {}  # by leaf
        self.bytes_on_trial = 0
        self.room = _MOST_BYTES_ON_TRIAL  # which a limit on the CPU's memory lowers

    def suspects_all(self) -> bool:
        return self.on_trial or self.conduct.writes_unseen

    def witness(self, leaf: int, tensor: Tensor) -> None:
        if self.conduct.writes_unseen or _core.is_exposed(tensor) or _is_shared(tensor.untyped_storage()):
            self.copies[leaf] = _span_of(tensor).clone()
        elif self.on_trial and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
            span = _span_of(tensor)
            if self.bytes_on_trial + span.nbytes <= min(self.room, _MOST_BYTES_ON_TRIAL):
                self.bytes_on_trial += span.nbytes
                self.copies[leaf] = span.to("cpu", copy=True)

    def restore(self, steps: _core.Steps) -> None:
        """Puts its copy in the place of each leaf that may have changed. On a GPU, to compare would mean a wait."""
        changed, leaves = set(steps.changed()), steps.leaves
        if not (changed or self.copies):
            return
        copies, self.copies, self.bytes_on_trial = self.copies, {}, 0
        for leaf, copy in copies.items():
            if leaf not in changed and copy.is_cpu and not torch.equal(copy, _span_of(leaves[leaf]).cpu()):
                changed.add(leaf)
            if leaf in changed or not copy.is_cpu:
                leaves[leaf] = copy.to(leaves[leaf].device)
                steps.addresses[leaf] = leaves[leaf].data_ptr()
        self.conduct.writes_unseen |= bool(changed)
        if not changed <= copies.keys():
            raise RuntimeError(_CHANGED_UNSEEN)
