"""CARAFE by PyTorch's rules: registered operators for autograd and torch.compile, autocast, and a form for ONNX."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import forward_ad

from ..._carafe import Options, backward, forward, is_channels_last
from ..._frameworks.torch import is_tracked
from ..._options import integer
from .casts import autocast, autocast_dtype
from .routing import is_direct

_OPTIONS = "int kernel_size, int groups, int scale_factor, bool logits"
_library = torch.library.Library("tilefold", "FRAGMENT")
_library.define(f"_carafe(Tensor x, Tensor mask, {_OPTIONS}) -> Tensor")
_library.define(f"_carafe_gradient(Tensor x, Tensor mask, Tensor dy, bool of_mask, {_OPTIONS}) -> Tensor")


def _compute(x: Tensor, mask: Tensor, *options: Any) -> Tensor:
    with torch.no_grad():
        return forward(x, mask, Options(*options))


def _compute_gradient(x: Tensor, mask: Tensor, dy: Tensor, of_mask: bool, *options: Any) -> Tensor:
    with torch.no_grad():
        return backward(x, mask, dy, Options(*options), (not of_mask, of_mask))[of_mask]


def _new_like(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    order = (0, 2, 3, 1) if is_channels_last(tensor.shape, tensor.stride()) else (0, 1, 2, 3)
    return torch.empty_permuted(shape, order, dtype=tensor.dtype, device=tensor.device)


def _new_output(x: Tensor, mask: Tensor, kernel_size: int, groups: int, scale: int, logits: bool) -> Tensor:
    n, channels, height, width = x.shape
    return _new_like(x, (n, channels, height * scale, width * scale))


def _new_gradient(x: Tensor, mask: Tensor, dy: Tensor, of_mask: bool, *options: Any) -> Tensor:
    return _new_like(mask, mask.shape) if of_mask else _new_like(x, x.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, mask = ctx.saved_tensors  # read once: checkpointing allows no more
    gradients = [
        torch.ops.tilefold._carafe_gradient(x, mask, dy, of_mask, *ctx.options) if wanted else None
        for of_mask, wanted in zip((False, True), ctx.needs_input_grad, strict=False)
    ]
    return *gradients, None, None, None, None


def _refuse_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("tilefold's CARAFE has first-order, reverse-mode gradients only")


for _key in ("CPU", "CUDA"):
    _library.impl("_carafe", _compute, _key)
    _library.impl("_carafe_gradient", _compute_gradient, _key)
torch.library.register_fake("tilefold::_carafe", _new_output, lib=_library)
torch.library.register_fake("tilefold::_carafe_gradient", _new_gradient, lib=_library)
torch.library.register_autograd("tilefold::_carafe", _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd("tilefold::_carafe_gradient", _refuse_derivative, lib=_library)


def _in_standard_operators(x: Tensor, mask: Tensor, size: int, groups: int, scale: int, logits: bool) -> Tensor:
    """One product for each tap, so that no tensor is larger than the output."""
    n, channels, height, width = x.shape
    if logits:
        weights = mask.reshape(n, groups, size * size, scale, scale, height, width).softmax(2)
    else:
        weights = mask.reshape(n, groups, size * size, height, scale, width, scale).permute(0, 1, 2, 4, 6, 3, 5)
    padded = torch.nn.functional.pad(x, [size // 2] * 4)
    padded = padded.reshape(n, groups, channels // groups, 1, 1, height + size - 1, width + size - 1)
    inside = torch.nn.functional.pad(torch.ones_like(x[0, 0]), [size // 2] * 4) > 0
    terms = []
    for tap in range(size * size):
        window = ..., *(slice(at, at + extent) for at, extent in zip(divmod(tap, size), (height, width), strict=True))
        # A tap outside the image is skipped, whatever its mask holds.
        terms.append(torch.where(inside[window], weights[:, :, tap : tap + 1] * padded[window], 0))
    total = sum(terms[1:], terms[0])
    return total.permute(0, 1, 2, 5, 3, 6, 4).reshape(n, channels, height * scale, width * scale)


def reassemble(x: Tensor, mask: Tensor, kernel_size: int, groups: int, scale_factor: int, logits: bool) -> Tensor:
    for name, tensor in (("features", x), ("masks", mask)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is of type {type(tensor).__name__}, but must be a torch.Tensor")
    sizes = _size(kernel_size, "kernel_size"), _size(groups, "group_size"), _size(scale_factor, "scale_factor")
    dtype = autocast_dtype(x)
    x, mask = autocast(x, dtype), autocast(mask, dtype)
    if torch.onnx.is_in_onnx_export():
        return _in_standard_operators(x, mask, *sizes, logits)
    if is_direct(x, mask) and not is_tracked((x, mask)):
        with _RecordFunctionFast("tilefold.carafe"):
            return forward(x, mask, Options(*sizes, logits))
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(each).tangent is not None for each in (x, mask)):
        _refuse_derivative()  # the dispatcher would drop the tangent silently
    return torch.ops.tilefold._carafe(x, mask, *sizes, logits)


def _size(value: Any, name: str) -> int:
    return value if torch.compiler.is_compiling() else integer(value, name)
