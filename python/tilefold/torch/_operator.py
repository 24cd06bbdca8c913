"""tilefold as a registered operator, for tracers, torch.compile, meta tensors and tensor subclasses."""

from typing import Any

import torch
from torch import Tensor

from .._call import Weights, call
from .._frameworks.torch import refuse_gradient
from .._options import parse_activation
from ._geometry import Geometry, options_for

_library = torch.library.Library("tilefold", "DEF")
_library.define(
    "_convolve(Tensor x, Tensor w, Tensor? bias, bool transposed, int[] stride, int[] padding, int[] padding_end, "
    "int[] output_padding, int[] dilation, int groups, str? activation, float[] parameters, bool channels_last) "
    "-> Tensor"
)


def precision_for(dtype: torch.dtype, on_cuda: bool) -> str | None:
    # This is cudnn.conv.fp32_precision, without the microseconds of its Python wrappers.
    relaxed = on_cuda and dtype is torch.float32 and torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"
    return "tf32" if relaxed else None


def _new_output(x: Tensor, w: Tensor, bias: Tensor | None, transposed: bool, *options: Any) -> Tensor:
    """Shapes may be symbolic here, so the library cannot be asked."""
    *per_axis, groups, _, _, channels_last = options
    extents = []
    for extent, kernel, stride, begin, end, extra, dilation in zip(x.shape[2:], w.shape[2:], *per_axis, strict=True):
        reach = (kernel - 1) * dilation + 1 - begin - end
        extents.append((extent - 1) * stride + reach + extra if transposed else (extent - reach) // stride + 1)
    shape = (x.shape[0], w.shape[1] * groups if transposed else w.shape[0], *extents)
    order = (0, *range(2, x.dim()), 1) if channels_last else tuple(range(x.dim()))
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


def _compute(x: Tensor, w: Tensor, bias: Tensor | None, transposed: bool, *options: Any) -> Tensor:
    stride, begin, end, extra, dilation, groups, activation, parameters, _ = options
    padding = tuple(zip(begin, end, strict=True))
    geometry = Geometry(transposed, tuple(stride), padding, tuple(extra), tuple(dilation), groups)
    native = options_for(geometry, activation and (activation, *parameters), precision_for(x.dtype, x.is_cuda))
    with torch.no_grad():
        return call(native, Weights(w, bias), x, out=_new_output(x, w, bias, transposed, *options))


for _key in ("CPU", "CUDA"):
    _library.impl("_convolve", _compute, _key)
torch.library.register_fake("tilefold::_convolve", _new_output, lib=_library)
torch.library.register_autograd("tilefold::_convolve", refuse_gradient, lib=_library)


def _spread(value: Any, name: str, rank: int) -> list[int]:
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    if len(values) not in (1, rank):
        raise ValueError(f"{name} is {value!r}, but needs one value, or one for each of {rank} spatial axes")
    return values * (rank // len(values))


def _is_channels_last(x: Tensor, w: Tensor) -> bool:
    tensor = w if x.shape[1] == 1 else x
    return bool(tensor.shape[1] > 1 and tensor.stride(1) < tensor.stride(-1))


def convolve(
    x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry, activation: Any, channels_last: bool | None
) -> Tensor:
    rank = w.dim() - 2
    if x.dim() != w.dim():
        raise ValueError(f"input has shape {tuple(x.shape)}, but needs {rank + 1} or {rank + 2} axes")
    stride, dilation = _spread(geometry.stride, "stride", rank), _spread(geometry.dilation, "dilation", rank)
    if geometry.padding == "same":
        totals = [(int(w.shape[2 + i]) - 1) * dilation[i] for i in range(rank)]
        begin, end = [total // 2 for total in totals], [total - total // 2 for total in totals]
    else:
        begin = end = _spread(0 if geometry.padding == "valid" else geometry.padding, "padding", rank)
    extra = _spread(geometry.output_padding, "output_padding", rank)
    name, *parameters = parse_activation(activation, "activation") or (None,)
    last = _is_channels_last(x, w) if channels_last is None else channels_last
    return torch.ops.tilefold._convolve(
        x, w, bias, geometry.transposed, stride, begin, end, extra, dilation, geometry.groups, name, parameters, last
    )
