"""The quantised operators. docs/quantisation.md has their arithmetic."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _core
from ._call import call_once, on_stream
from ._conv import _Layer
from ._frameworks import CPU, Bare, Tensor, framework_of, optional_view
from ._options import integer, make_options

PerChannel = float | Sequence[float] | Tensor

_ROUNDINGS = ("half_even", "half_away")
_OPTIONS = {"stride", "padding", "dilation", "groups", "input_activation", "output_scale", "activation", "precision"}
_OPTIONS |= {"algorithm", "workspace_limit", "layout", "weight_layout"}
_TRANSPOSED_OPTIONS = _OPTIONS | {"output_padding", "output_shape"}

# Equal options become one object, so that plans are looked up by its identity.
_quantized = functools.lru_cache(maxsize=1024)(_core.Options.quantized)


def _on_host(value: Any, name: str, kinds: str) -> np.ndarray:
    """Numbers, or a tensor of any framework and device, as an array. `kinds` are the NumPy kinds that it may have."""
    if hasattr(value, "__dlpack__") and not isinstance(value, (np.ndarray, np.generic)):
        framework = framework_of(value, name)
        address, layout, _owner = framework.view(value, name)
        shape, strides, dtype, device, _ = layout
        begin, end = _core.byte_range(layout)
        memory = np.empty(end - begin, np.uint8)
        if end > begin:
            stream = 0 if device == CPU else framework.stream(device)
            _core.copy(device, memory.ctypes.data, address + begin, end - begin, stream)
        if dtype == "bfloat16":
            raise TypeError(f"{name} is bfloat16, but must be float32")
        size = np.dtype(dtype).itemsize
        value = np.ndarray(tuple(shape), dtype, memory.data, -begin, [step * size for step in strides])
    array = np.asarray(value)
    if array.dtype.kind not in kinds:
        raise TypeError(f"{name} is {value!r}, but must hold {'numbers' if 'f' in kinds else 'integers'}")
    return array


def _scalar(value: Any, name: str, kinds: str) -> Any:
    array = _on_host(value, name, kinds)
    if array.size != 1:
        raise ValueError(f"{name} has shape {array.shape}, but must be one value")
    return array.item()


def _scale(value: Any, name: str) -> float | None:
    return None if value is None else float(_scalar(value, name, "iuf"))


def _zero_point(value: Any, name: str) -> int:
    return integer(_scalar(value, name, "iu"), name, bits=32)


def _options(
    transposed: bool,
    given: dict[str, Any],
    x_zero_point: Any,
    x_scale: Any,
    y_scale: Any,
    y_zero_point: Any,
    rounding: Any,
) -> _core.Options:
    """`given` are the options of a float layer."""
    if not isinstance(rounding, str) or rounding not in _ROUNDINGS:
        raise ValueError(f"rounding is {rounding!r}, but must be one of {', '.join(_ROUNDINGS)}")
    if unknown := sorted(given.keys() - (_TRANSPOSED_OPTIONS if transposed else _OPTIONS)):
        raise TypeError(f"{unknown[0]} is not an option of this operator")
    return _quantized(
        make_options(transposed, **given),
        _zero_point(x_zero_point, "x_zero_point"),
        _scale(x_scale, "x_scale"),
        _scale(y_scale, "y_scale"),
        _zero_point(y_zero_point, "y_zero_point"),
        rounding == "half_away",
    )


def _per_channel(options: _core.Options, w: Tensor, bias: Tensor, scale: Any, zero_point: Any) -> tuple[Any, Any]:
    """The scales and the zero points are checked on the host, and then copied to the weights' device."""
    framework = framework_of(w, "w")
    w_layout = framework.view(w, "w")[1]
    dtype, device = w_layout[2:4]

    def layout(array: np.ndarray | None) -> Any:
        return None if array is None else (array.shape, (1,) * array.ndim, array.dtype.name, device, 0)

    def upload(array: np.ndarray) -> Bare:
        address, owner = framework.scratch(array.nbytes, device)
        _core.copy(device, address, array.ctypes.data, array.nbytes, 0 if device == CPU else framework.stream(device))
        return Bare(address, layout(array), owner)

    if dtype not in ("int8", "uint8"):
        raise TypeError(f"w is {dtype}, but must be int8 or uint8")
    zero_points, limits = _on_host(zero_point, "w_zero_point", "iu"), np.iinfo(dtype)
    if (outside := zero_points[(zero_points < limits.min) | (zero_points > limits.max)]).size:
        raise ValueError(f"w_zero_point has {outside[0]}, but for {dtype} must be from {limits.min} to {limits.max}")
    with np.errstate(over="ignore"):
        scales = None if scale is None else np.array(_on_host(scale, "w_scale", "iuf"), np.float32, order="C")
    zero_points = np.array(zero_points, dtype, order="C")
    options.check(w_layout, optional_view(framework, bias, "bias")[1], layout(scales), layout(zero_points))
    if scales is not None:
        options.check_scales(scales.ctypes.data, scales.size)
    return None if scales is None else upload(scales), upload(zero_points) if zero_points.any() else None


def qconv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    x_zero_point: int = 0,
    w_zero_point: PerChannel = 0,
    x_scale: float | None = None,
    w_scale: PerChannel | None = None,
    y_scale: float | None = None,
    y_zero_point: int = 0,
    rounding: str = "half_even",
    residual: Tensor | None = None,
    out: Tensor | None = None,
    stream: Any = None,
    **options: Any,
) -> Tensor:
    """`conv` of int8 or uint8 tensors, which stand for `scale * (value - zero_point)`. The sums are exact in int32.

    The scales decide the result. With none it is the int32 sums. With `x_scale` and `w_scale` it is float32, after
    `conv`'s whole epilogue. With `y_scale` too it has x's type, and `activation` may be relu, relu6 or a clamp.
    `out` may have another 8-bit or floating-point type. `QConv` packs the weights once.

    Args:
        bias: int32, in units of `x_scale * w_scale`; or float32 if the result is float.
        w_zero_point, w_scale: one value, or one per output channel.
        rounding: "half_even", as in ONNX, or "half_away" from zero.
        options: those of `conv`, except `input_activation`, `upsample` and `buffers`.
    """
    native = _options(False, options, x_zero_point, x_scale, y_scale, y_zero_point, rounding)
    with on_stream(stream, x, "x"):
        return call_once(native, x, w, bias, residual, out, *_per_channel(native, w, bias, w_scale, w_zero_point))


def qconv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    x_zero_point: int = 0,
    w_zero_point: PerChannel = 0,
    x_scale: float | None = None,
    w_scale: PerChannel | None = None,
    y_scale: float | None = None,
    y_zero_point: int = 0,
    rounding: str = "half_even",
    residual: Tensor | None = None,
    out: Tensor | None = None,
    stream: Any = None,
    **options: Any,
) -> Tensor:
    """`conv_transpose` of int8 or uint8 tensors, with its options and those of `qconv`."""
    native = _options(True, options, x_zero_point, x_scale, y_scale, y_zero_point, rounding)
    with on_stream(stream, x, "x"):
        return call_once(native, x, w, bias, residual, out, *_per_channel(native, w, bias, w_scale, w_zero_point))


class _QuantizedLayer(_Layer):
    _transposed: bool

    def __init__(
        self,
        w: Tensor,
        bias: Tensor | None = None,
        *,
        x_zero_point: int = 0,
        w_zero_point: PerChannel = 0,
        x_scale: float | None = None,
        w_scale: PerChannel | None = None,
        y_scale: float | None = None,
        y_zero_point: int = 0,
        rounding: str = "half_even",
        stream: Any = None,
        **options: Any,
    ) -> None:
        native = _options(self._transposed, options, x_zero_point, x_scale, y_scale, y_zero_point, rounding)
        with on_stream(stream, w, "w"):
            per_channel = _per_channel(native, w, bias, w_scale, w_zero_point)
            self._native = _core.Layer(native, framework_of(w, "w"), w, bias, *per_channel)


class QConv(_QuantizedLayer):
    """`qconv` with its weights packed once, as `Conv` is to `conv`."""

    _transposed = False


class QConvTranspose(_QuantizedLayer):
    """`qconv_transpose` with its weights packed once."""

    _transposed = True
