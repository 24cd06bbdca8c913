"""PyTorch's methods that reach a tensor's memory past its dispatcher. Each has a stand-in from the import on.

A stand-in first gives their values to any arguments that wait, on any thread. One that hands out an address also marks
the storage, for audit.py: a model may take a pointer as it is built, and first write through it many calls later.
They are native, so that they cost little and `torch.compile` takes them for PyTorch's own.
"""

import sys

import torch
from torch import Tensor

from ... import _core

# These ask for addresses only to compare them, to save what lies there, or to launch a kernel that a record has seen.
_TRUSTED = ("tilefold", "torch", "triton", "accelerate", "huggingface_hub", "peft", "safetensors", "transformers")


def _replace(owner: type, *names: str, exposes: bool = True, trusted: tuple[str, ...] = ()) -> None:
    for name in names:
        theirs = getattr(owner, name)
        if isinstance(theirs, property):
            setattr(owner, name, property(_core.stand_in(owner, theirs.fget, exposes, trusted)))
        else:
            setattr(owner, name, _core.stand_in(owner, theirs, exposes, trusted))


def replace_all() -> None:
    _replace(Tensor, "as_subclass", "apply_", "map_", "map2_", "tolist", "untyped_storage", exposes=False)
    _replace(Tensor, "numpy", "__dlpack__", "__cuda_array_interface__")
    for owner in (Tensor, torch.UntypedStorage, torch.TypedStorage):
        _replace(owner, "data_ptr", trusted=_TRUSTED)
    if compiler := sys.modules.get("torch._dynamo.trace_rules"):
        compiler.get_tensor_method.cache_clear()
