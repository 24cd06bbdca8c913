"""PyTorch tensors, with PyTorch's allocator, current stream and threads.

They are read by `data_ptr`, `shape` and `stride`: `__dlpack__` is slower, and refuses one that requires a gradient.
python/native/tensors.cpp has a faster way for the plain tensors of a convolution.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from .. import _core, _system
from .base import CPU, Framework, Layout, Tensor, View

DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if type(dtype) is torch.dtype}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_SERVED = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.uint8, torch.int32)


def _allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: str, index: int) -> tuple[int, Tensor]:
    layout = shape, strides, _DTYPES[dtype]
    if index == CPU or index == torch._C._cuda_getDevice():
        return _core.make_plain(index, layout)
    with torch.cuda.device(index):
        return _core.make_plain(index, layout)


def refuse_gradient(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "this call computes no gradients: use tilefold.torch.functional, or a converted layer that is not quantised"
    )


class _WithoutGradient(torch.autograd.Function):
    """Ties a finished output to its inputs, so that asking for their gradient is an error and not a silent zero."""

    @staticmethod
    def forward(ctx: Any, output: list[Tensor], *inputs: Tensor) -> Tensor:
        return output[0]  # in a list, or autograd would return a view of it that may not be changed in place

    backward = staticmethod(refuse_gradient)
    jvp = staticmethod(refuse_gradient)


def is_tracked(tensors: tuple[Tensor, ...]) -> bool:
    """Whether autograd may be following any of these."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if getattr(tensor, "requires_grad", False):
                return True
    return forward_ad._current_level >= 0


class Torch(Framework):
    name = "PyTorch"

    def __init__(self) -> None:
        self.openmp = _core.adopt_openmp(_system.openmp_library(Path(torch.__file__).parent))
        if self.openmp:
            self.threads = torch.get_num_threads  # type: ignore[method-assign]
        if torch.version.cuda:
            # torch.cuda.current_stream builds a Stream object, which takes as long as the launch.
            self.stream = torch._C._cuda_getCurrentRawStream  # type: ignore[method-assign]
        _core.adopt_pytorch(self, torch, bool(torch.version.cuda), self.openmp)

    def view(self, tensor: Tensor, name: str, writable: bool = False) -> View:
        if tensor.is_cuda:
            device = tensor.get_device()
        elif tensor.is_cpu:
            device = CPU
        else:
            raise ValueError(f"{name} is on {tensor.device}, but must be on the CPU or a CUDA device")
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a strided tensor with memory of its own")
        if tensor.is_neg() or tensor._is_zerotensor():  # the memory holds the opposite values, or there is none
            if writable:
                raise ValueError(f"{name} is a negated view or autograd's zero tensor, but must be writable")
            tensor = tensor.resolve_neg() if tensor.is_neg() else torch.zeros_like(tensor)
        try:
            address = tensor.data_ptr()
            return address, (tensor.shape, tensor.stride(), DTYPE_NAMES[tensor.dtype], device, address % 16), tensor
        except RuntimeError as error:
            raise TypeError(f"{name} must be a strided tensor with memory of its own: {error}") from None

    def plain_view(self, tensor: Tensor) -> View | None:
        """For the extension, where PyTorch has no DLPack interface in C."""
        try:
            view = self.view(tensor, "a tensor")
        except (TypeError, ValueError):
            return None
        return view if tensor.dtype in _SERVED and tensor.dim() <= 5 else None

    def empty(self, layout: Layout, like: Tensor) -> tuple[int, Any]:
        return _allocate(layout[0], layout[1], layout[2], layout[3])

    def scratch(self, size: int, device: int) -> tuple[int, Any]:
        return _allocate((size,), (1,), "uint8", device)

    def expose(self, tensors: tuple[Tensor, ...]) -> None:
        """In training, a converted model's mode keeps a tensor in another layout until its strides are asked for."""
        if torch._C._is_torch_function_mode_enabled():
            for tensor in tensors:
                if type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested:
                    tensor.stride()

    def finish(self, y: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        _refuse_tracing()
        return _WithoutGradient.apply([y], *inputs) if is_tracked(inputs) else y

    def finish_in_place(self, out: Tensor) -> Tensor:
        if isinstance(out, torch.Tensor):
            torch.autograd.graph.increment_version(out)
        return out

    def check_in_place(self, tensors: tuple[Tensor, ...]) -> None:
        _refuse_tracing()
        if is_tracked(tensors):
            raise ValueError("out is given, but a tensor of the call requires a gradient: use torch.no_grad()")

    @contextmanager
    def on_stream(self, handle: int, tensor: Tensor) -> Iterator[None]:
        if not tensor.is_cuda:
            super().on_stream(handle, tensor)
        # The allocator must know the stream too. ExternalStream takes 0 to mean a new stream.
        device = tensor.device
        with torch.cuda.stream(
            torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
        ):
            yield


def _refuse_tracing() -> None:
    if torch._C._is_tracing():  # the trace would hold the allocation of the output and nothing else
        raise RuntimeError("torch.jit.trace cannot record this call: use tilefold.torch.functional")


TORCH = Torch()
