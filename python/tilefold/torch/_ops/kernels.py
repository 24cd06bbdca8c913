"""The forward and the backward call on plain tensors. They know nothing of autograd, and give None for a call that is
left to PyTorch: one past the library's limits, or one that only its reference loops would run.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from torch._C import _get_cudnn_enabled, _get_fp32_precision_getter, _get_mkldnn_enabled
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler

from ... import _backward, _core
from ..._frameworks.torch import TORCH
from ..._options import make_options
from . import ahead, standard
from .kept import Kept
from .recipe import Geometry, Recipe, Wanted, as_tuples

_HALVES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_MOST_REMEMBERED = 2048
_UNNAMED = contextlib.nullcontext()


def _make_options(recipe: Recipe, precision: str | None, vendor_library: bool) -> _core.Options:
    """`vendor_library` only keeps the plans apart, since PyTorch's choice of a layout depends on it."""
    options = make_options(
        **recipe.geometry._asdict(),
        activation=recipe.activation,
        input_activation=recipe.input_activation,
        output_scale=recipe.output_scale,
        precision=precision,
    )
    ask = functools.partial(standard.picks_channels_last, recipe.geometry)
    return options.with_format(ask if recipe.channels_last is None else recipe.channels_last, True)


_remembered_options = functools.lru_cache(maxsize=_MOST_REMEMBERED)(_make_options)


def options_for(recipe: Recipe, x: Tensor, w: Tensor) -> _core.Options:
    """The flags are read without the microseconds of their Python wrappers."""
    dtype, on_cuda, precision = x.dtype, x.is_cuda, None
    enabled = _get_cudnn_enabled() if on_cuda else _get_mkldnn_enabled()
    if dtype is not torch.float32:
        precision = _HALVES.get(dtype) if w.dtype is torch.float32 else None
    elif on_cuda and enabled and _get_fp32_precision_getter("cuda", "conv") == "tf32":
        precision = "tf32"
    try:
        return _remembered_options(recipe, precision, enabled)
    except TypeError:  # a list cannot be a key; a wrong type raises again below
        pass
    geometry, *rest = as_tuples(recipe)
    return _remembered_options(Recipe(Geometry(*geometry), *rest), precision, enabled)


def _event(recipe: Recipe, w: Tensor, suffix: str = "") -> Any:
    return _RecordFunctionFast(f"tilefold.conv{'_transpose' * recipe.geometry.transposed}{w.dim() - 2}d{suffix}")


def forward(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    recipe: Recipe,
    scale: Tensor | None = None,
    kept: Kept | None = None,
) -> Tensor | None:
    """`scale` is a float32 factor for each channel's sums. Without `kept`, the weights are packed anew."""
    options, packed, version = options_for(recipe, x, w), None, 0
    if kept is not None:
        version, packed = kept.version(w, bias), kept.packed
    if profiler._is_profiler_enabled:
        with _event(recipe, w):
            return _core.run(options, TORCH, x, w, bias, scale, None, residual, None, packed, version)
    return _core.run(options, TORCH, x, w, bias, scale, None, residual, None, packed, version)


_formats: dict[Any, bool] = {}


def pytorchs_format(recipe: Recipe, x: Tensor, w: Tensor) -> bool:
    """`standard.picks_channels_last`, remembered."""
    if not standard.may_be_channels_last(x, w):
        return False
    key = options_for(recipe, x, w), x.shape, x.stride(), w.shape, w.stride(), x.dtype, x.is_cuda
    if (last := _formats.get(key)) is None:
        if len(_formats) >= _MOST_REMEMBERED:
            _formats.clear()
        last = _formats[key] = standard.picks_channels_last(recipe.geometry, x, w)
    return last


def _flags(wanted: Wanted) -> tuple[Any, Any]:
    dx, dw, dbias = wanted
    return (dx, dw is not None, dbias is not None, False), (dw is torch.float32, dbias is torch.float32)


def _dx_format(recipe: Recipe, x: Tensor, w: Tensor) -> bool | None:
    """PyTorch's, or None for that of x where the layer has a format of its own."""
    return pytorchs_format(recipe, x, w) if recipe.channels_last is None else None


def backward(dy: Tensor, x: Tensor, w: Tensor, y: Tensor | None, recipe: Recipe, wanted: Wanted) -> Any:
    """dx, dw and dbias, with None for each that is not wanted."""
    gradients, float32 = _flags(wanted)
    arguments = options_for(recipe, x, w), x, w, dy, gradients, y, None, float32, _dx_format(recipe, x, w), True
    try:
        with _event(recipe, w, "_backward") if profiler._is_profiler_enabled else _UNNAMED:
            results = _backward.backward(*arguments)
    except ValueError:  # past a limit that the forward pass does not have
        return None
    return results and results[:3]


def compile_forward(recipe: Recipe, x: Tensor, w: Tensor, *others: Tensor | None) -> None:
    """`others` are the bias, the scale and the residual. The recipe has a format."""
    options = options_for(recipe, x, w).with_format(recipe.channels_last, False)
    ahead.compile_for(lambda x, w, b, s, r: _core.plan(options, TORCH, x, w, b, s, r, True), x.device, x, w, *others)


def compile_backward(dy: Tensor, x: Tensor, w: Tensor, y: Tensor | None, recipe: Recipe, wanted: Wanted) -> None:
    options, (gradients, float32), last = options_for(recipe, x, w), _flags(wanted), _dx_format(recipe, x, w)

    def plan(dy: Any, x: Any, w: Any, y: Any) -> Any:
        return _backward.prepare_backward(options, x, w, dy, gradients, last, y, float32, TORCH)

    ahead.compile_for(plan, x.device, dy, x, w, y)


_expected: set[Any] = set()


def expect_backward(x: Tensor, w: Tensor, y: Tensor, recipe: Recipe, wanted: Wanted) -> None:
    """Starts to compile the backward kernels of a CUDA call that is new, while the forward pass goes on.

    dy will most likely be laid out as y is, or as x is if the operators between layers have a format of their own.
    """
    key = options_for(recipe, x, w), x.shape, x.stride(), w.shape, x.dtype, wanted
    if key in _expected or torch.cuda.is_current_stream_capturing():
        return
    if len(_expected) >= _MOST_REMEMBERED:
        _expected.clear()
    _expected.add(key)
    for last in {is_channels_last(y, w), is_channels_last(x, w)}:
        compile_backward(new(y.shape, last, y.dtype, "meta"), x, w, y if recipe.activation else None, recipe, wanted)


def is_channels_last(x: Tensor, w: Tensor) -> bool:
    tensor = w if x.shape[1] == 1 else x
    return bool(tensor.shape[1] > 1 and tensor.stride(1) < tensor.stride(-1))


def new(shape: Any, channels_last: bool | None, dtype: torch.dtype, device: Any) -> Tensor:
    order = (0, *range(2, len(shape)), 1) if channels_last else tuple(range(len(shape)))
    return torch.empty_permuted(shape, order, dtype=dtype, device=device)
