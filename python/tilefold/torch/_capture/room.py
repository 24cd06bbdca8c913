"""How much memory a run can count on: what a GPU has free, and the inputs that the run itself will free."""

import sys

import torch
from torch import Tensor

from ... import _core
from .program import Limit, Program

# Asking takes the host some tens of microseconds. A smaller run would feel that, and tiles would spare it little.
_LEAST_BYTES_TO_ASK = 64 << 20
# Blocks are rounded up, and kernels that are loaded take memory too.
_SHARE_TO_PLAN_FOR = 0.9
# Plans are remembered by their limit, which is therefore rounded down to this many bits.
_BITS_OF_A_LIMIT = 4


def free_bytes(device: torch.device, enough: int) -> int | None:
    """What PyTorch can still allocate there, or some part of it that is `enough`. None where that is not known."""
    if device.type != "cuda" or torch.cuda.get_allocator_backend() not in ("native", "cudaMallocAsync"):
        return None
    if torch.cuda.is_current_stream_capturing():
        return None
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, active, split = (
        stats[f"{name}_bytes"]["all"]["current"] for name in ("reserved", "active", "inactive_split")
    )
    # What is left of a segment that is partly in use cannot be given back for a larger one.
    cached: int = reserved - active - split
    if cached >= enough:
        return cached
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return cached + max(min(free, allowed - reserved), 0)


def shortage(program: Program) -> int | None:
    """None if the program fits in its device's free memory, and else the bytes to plan for."""
    if program.peak_bytes < _LEAST_BYTES_TO_ASK:
        return None
    needed = program.peak_bytes + _LEAST_BYTES_TO_ASK
    free = free_bytes(program.device, needed)
    if free is None or free >= needed:
        return None
    usable = max(min(int(free * _SHARE_TO_PLAN_FOR), free - _LEAST_BYTES_TO_ASK), 0)
    dropped = max(usable.bit_length() - _BITS_OF_A_LIMIT, 0)
    return usable >> dropped << dropped


def _owns_its_memory(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()  # which is its second user
    is_alone = tensor._use_count() == 1 and torch._C._storage_Use_Count(storage._cdata) == 2
    return is_alone and storage.resizable() and storage.nbytes() == tensor.nbytes


def limit_for(steps: _core.Steps, most_bytes: int) -> Limit:
    """Takes each tensor out of all but its first place among the leaves, so that giving that back frees it."""
    leaves = steps.leaves
    firsts: dict[int, int] = {}
    twins = [(i, first) for i, each in enumerate(map(id, leaves)) if (first := firsts.setdefault(each, i)) != i]
    for twin, _ in twins:
        leaves[twin] = None
    probe = [object()]
    alone = sys.getrefcount(probe[0])
    released = [i for i in firsts.values() if sys.getrefcount(leaves[i]) == alone and _owns_its_memory(leaves[i])]
    return Limit(most_bytes, tuple(released), tuple(twins))
