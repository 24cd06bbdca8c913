"""What one call under a `memory_limit` holds, and the words in which it is refused."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from ... import _core
from .lazy import tensors_in

_MOST_NAMES = 3
# A rehearsal's tensors may lie otherwise than the real ones, and it copies none. So what it finds is raised a little.
_MARGIN_SHARE, _MARGIN_BYTES = 64, 256 << 10


def _in_words(count: int) -> str:
    unit, name = (1 << 30, "GiB") if count >= 1 << 30 else (1 << 20, "MiB") if count >= 1 << 20 else (1 << 10, "KiB")
    return f"{count / unit:.1f} {name}"


def storage_of(tensor: Tensor) -> int | None:
    """Tells apart the memory of tensors that are alive together."""
    return torch._C._storage_id(tensor) if _core.lazy_cell(tensor) is None and torch._C._has_storage(tensor) else None


class Budget:
    """Follows the memory that the call has allocated, for as long as anything holds it.

    The allocator's own count would take in other threads' tensors, and the CPU's has none.
    """

    def __init__(self, limit: int, model: nn.Module, device: torch.device) -> None:
        self.limit, self.model, self.device = limit, model, device
        self.needed = limit  # more, once the call has been refused
        self.holders, self.has_guessed = "", False
        self.followed: dict[int, tuple[StorageWeakRef, int, torch.device]] = {}

    def follow(self, tensor: Tensor) -> None:
        """A tensor on the meta device stands for one on the call's."""
        storage = tensor.untyped_storage()
        self.followed[storage._cdata] = (
            StorageWeakRef(storage),
            storage.nbytes(),
            self.device if tensor.is_meta else tensor.device,
        )

    def held_bytes(self) -> int:
        self.followed = {key: entry for key, entry in self.followed.items() if not entry[0].expired()}
        return sum(size for _, size, device in self.followed.values() if device == self.device)

    def demand(self, peak_bytes: int, kept_bytes: int) -> None:
        """The call comes to this peak, after which the model's code holds `kept_bytes`."""
        if peak_bytes > self.needed:
            self.needed = peak_bytes
            self.holders = self._describe(kept_bytes)

    def _describe(self, kept_bytes: int) -> str:
        sizes: dict[Any, tuple[str, int]] = {}
        for path, module in self.model.named_modules():
            for attribute, value in vars(module).items():
                name = f"{path or type(module).__name__}.{attribute}"
                for tensor in tensors_in([value], []):
                    if cell := _core.lazy_cell(tensor):
                        sizes[cell] = name, cell.meta.shape.numel() * cell.meta.dtype.itemsize
                    elif (key := storage_of(tensor)) in self.followed:
                        sizes[key] = name, self.followed[key][1]
        named: Counter[str] = Counter()
        for name, size in sizes.values():
            named[name] += size
        places = [f"{_in_words(size)} in {name}" for name, size in named.most_common(_MOST_NAMES)]
        if (rest := kept_bytes - sum(size for _, size in named.most_common(_MOST_NAMES))) > 0:
            places.append(f"{_in_words(rest)} in {'other' if named else 'its'} variables or the result")
        return f" That counts what the model's own code holds there: {', '.join(places)}." if places else ""

    def refusal(self, is_complete: bool) -> ValueError:
        least = self.needed + (self.needed // _MARGIN_SHARE + _MARGIN_BYTES if self.has_guessed else 0)
        more = (
            "" if is_complete else " The rest of the call depends on values that were not computed, and may need more."
        )
        return ValueError(
            f"memory_limit is {self.limit} bytes, but this call needs at least {least} "
            f"({_in_words(least)}).{self.holders}{more}"
        )
