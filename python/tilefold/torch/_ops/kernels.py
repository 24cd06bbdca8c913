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

from ... import _core
from ..._frameworks.torch import TORCH
from ..._options import make_options
from . import ahead, standard
from .kept import Kept
from .recipe import Geometry, Recipe, Wanted, as_tuples

_HALVES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_MOST_REMEMBERED = 2048
_UNNAMED = contextlib.nullcontext()


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def _options(
    given: Any, of_x: torch.dtype, of_w: torch.dtype, vendor_library: bool, cudnns_precision: Any
) -> _core.Options:
    """`vendor_library` only keeps the plans apart, since PyTorch's choice of a layout depends on it."""
    recipe = Recipe(Geometry(*given[0]), *given[1:])
    tf32 = "tf32" if cudnns_precision == "tf32" else None
    options = make_options(
        **recipe.geometry._asdict(),
        activation=recipe.activation,
        input_activation=recipe.input_activation,
        output_scale=recipe.output_scale,
        precision=_HALVES.get(of_x, tf32) if of_w is torch.float32 or of_x is torch.float32 else None,
    )
    ask = functools.partial(standard.picks_channels_last, recipe.geometry)
    return options.with_format(ask if recipe.channels_last is None else recipe.channels_last, True)


def options_for(recipe: Recipe, x: Tensor, w: Tensor) -> _core.Options:
    """The flags are read without the microseconds of their Python wrappers."""
    dtype, precision = x.dtype, None
    if not x.is_cuda:
        enabled = _get_mkldnn_enabled()
    elif (enabled := _get_cudnn_enabled()) and dtype is torch.float32:
        precision = _get_fp32_precision_getter("cuda", "conv")
    try:
        return _options(recipe, dtype, w.dtype, enabled, precision)
    except TypeError:  # a list cannot be a key; a wrong type raises again below
        pass
    return _options(as_tuples(recipe), dtype, w.dtype, enabled, precision)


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


def _flags(wanted: Wanted) -> tuple[Any, Any]:
    dx, dw, dbias = wanted
    return (dx, dw is not None, dbias is not None, False), (dw is torch.float32, dbias is torch.float32)


def backward(dy: Tensor, x: Tensor, w: Tensor, y: Tensor | None, recipe: Recipe, wanted: Wanted) -> Any:
    """dx, dw and dbias, with None for each that is not wanted. They lie as PyTorch's, or with a format, as x and w."""
    gradients, float32 = _flags(wanted)
    with _event(recipe, w, "_backward") if profiler._is_profiler_enabled else _UNNAMED:
        results = _core.backward(options_for(recipe, x, w), TORCH, x, w, dy, gradients, y, None, float32)
    return results and results[:3]


def compile_forward(recipe: Recipe, x: Tensor, w: Tensor, *others: Tensor | None) -> None:
    """`others` are the bias, the scale and the residual. The recipe has a format."""
    options = options_for(recipe, x, w).with_format(recipe.channels_last, False)
    ahead.compile_for(lambda x, w, b, s, r: _core.plan(options, TORCH, x, w, b, s, r, True), x.device, x, w, *others)


def compile_backward(dy: Tensor, x: Tensor, w: Tensor, y: Tensor | None, recipe: Recipe, wanted: Wanted) -> None:
    options, (gradients, float32) = options_for(recipe, x, w), _flags(wanted)
    last = standard.picks_channels_last(recipe.geometry, x, w) if recipe.channels_last is None else None

    def plan(dy: Any, x: Any, w: Any, y: Any) -> Any:
        return _core.plan_backward(options, TORCH, x, w, dy, gradients, y, None, float32, last)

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
