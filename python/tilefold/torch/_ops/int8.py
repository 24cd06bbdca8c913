"""What a layer does once `quantize` has given it levels for its input: float in, int8 products, float out."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._profiler import _RecordFunctionFast

from ... import _core
from ..._call import call_once
from ..._frameworks.torch import TORCH
from ..._options import make_options
from . import standard
from .casts import autocast, autocast_dtype
from .folding import norm_as_affine, scale_outputs
from .kept import Kept, version_of
from .recipe import Geometry, Recipe, as_tuples

_W_LEVELS = 127  # on each side of zero
MOST_TERMS = 2**31 // (255 * 128)  # of a sum that int32 holds for any int8 weights, past which a layer is refused


class Levels(NamedTuple):
    """An input stands for `scale * (level - zero_point)`, with levels from 0 to 255."""

    scale: float
    zero_point: int

    @classmethod
    def spanning(cls, low: float, high: float) -> "Levels":
        """Zero is always a level, since the padding must be one."""
        low, high = min(low, 0.0), max(high, 0.0)
        scale = (high - low) / 255 if high - low > 1e-12 else 1.0
        return cls(scale, round(-low / scale))

    def of(self, x: Tensor) -> tuple[Tensor, bool]:
        """Also gives whether x may hold a NaN, which has no level."""
        # The conversion truncates, so the half makes it round.
        x, factor, offset = x.detach().float(), 1 / self.scale, self.zero_point + 0.5
        levels = torch.empty_like(x, dtype=torch.uint8) if x.is_cpu else None
        if levels is None or levels.stride() != x.stride():  # the strides are kept only where x is dense
            return torch.add(torch.tensor(offset), x, alpha=factor).clamp_(0, 255).to(torch.uint8), True
        address, _, x = TORCH.view(x, "x")
        threads = TORCH.threads() if TORCH.openmp else 0
        return levels, _core.to_levels(address, x.numel(), factor, offset, levels.data_ptr(), threads)


class _Integers(NamedTuple):
    w: Tensor
    bias: Tensor | None
    scales: Tensor


def _quantize(w: Tensor, bias: Tensor | None, norm: Any, geometry: Geometry) -> _Integers:
    """Folds the batch norm in, and gives each output channel's largest weight the last level."""
    if norm is not None:
        scale, shift = norm_as_affine(norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps)
        w = scale_outputs(w, scale, geometry.transposed, geometry.groups)
        bias = shift if bias is None else shift + bias * scale
    w = w.float()
    by_output = w.unflatten(0, (geometry.groups, -1)).transpose(1, 2) if geometry.transposed else w.unsqueeze(0)
    largest = torch.linalg.vector_norm(by_output, torch.inf, tuple(range(2, by_output.dim())), keepdim=True)
    scales = torch.nn.functional.threshold_(largest.div_(_W_LEVELS), 1e-14, 1.0)
    integers = (by_output / scales).round_().to(torch.int8)
    integers = integers.transpose(1, 2) if geometry.transposed else integers
    return _Integers(integers.flatten(0, 1), bias if bias is None else bias.float(), scales.flatten())


class Remembered:
    """A CPU layer's int8 weights, for as long as the tensors that they were made of stay the same.

    Only the device could tell that of CUDA tensors, so those are rounded again on every call.
    """

    def __init__(self) -> None:
        self.kept = Kept()
        self._last: tuple[Any, list[Any], _Integers] | None = None

    def of(self, w: Tensor, bias: Tensor | None, norm: Any, geometry: Geometry) -> _Integers:
        own = [each for each in (w, bias) if each is not None]
        stored = [each for each in own if type(each) is torch.nn.Parameter]
        computed = [each for each in own if type(each) is not torch.nn.Parameter]  # as by weight norm: compared whole
        if norm is not None:
            stored += [
                each for each in (norm.running_mean, norm.running_var, norm.weight, norm.bias) if each is not None
            ]
        marks = [(id(each), version_of(each), _core.stamp(each) or object()) for each in stored]
        state, last = (marks, len(computed), geometry.groups, norm is not None and norm.eps), self._last
        if last is None or last[0] != state or not all(map(torch.equal, computed, last[1])):
            # The stored tensors' memory is held, so that no other can take its address.
            held = [each.clone() for each in computed] + [each.detach() for each in stored]
            last = self._last = state, held, _quantize(w, bias, norm, geometry)
        return last[2]


@functools.lru_cache(maxsize=1024)
def _options(geometry: Geometry, activation: Any, levels: Levels, channels_last: bool) -> _core.Options:
    options = make_options(**geometry._asdict(), activation=activation)
    return options.quantized(levels.zero_point, levels.scale, None, 0, False).with_format(channels_last, False)


def _spread_nans(x: Tensor, y: Tensor, kernel: Any, geometry: Geometry) -> None:
    """Makes a NaN of each output whose window holds one, by convolving a tensor of zeros and NaNs for each group."""
    groups = geometry.groups
    marks = x.unflatten(1, (groups, -1)).amax(2).float().clamp_(0, 0)
    spread = call_once(make_options(**geometry._asdict()), marks, marks.new_ones(groups, 1, *kernel), None, None, None)
    y.unflatten(1, (groups, -1)).add_(spread.unsqueeze(2))


@torch.compiler.disable
def convolve(
    x: Tensor, w: Tensor, bias: Tensor | None, norm: Any, recipe: Recipe, levels: Levels, remembered: Remembered
) -> Tensor:
    """With the batch norm that follows the layer, if there is one."""
    if not x.is_floating_point():
        raise TypeError(f"input is {x.dtype}, but a quantised layer takes floating-point values and rounds them itself")
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        raise RuntimeError("a quantised layer cannot be exported or traced: use torch.save, or call revert first")
    if x.dim() == w.dim() - 1:
        return convolve(x.unsqueeze(0), w, bias, norm, recipe, levels, remembered).squeeze(0)
    geometry, last = Geometry(*as_tuples(recipe.geometry)), recipe.channels_last
    with torch.no_grad(), _RecordFunctionFast("tilefold.quantized_conv"):
        last = x.dim() == w.dim() and standard.picks_channels_last(geometry, x, w) if last is None else last
        packed, version = None, 0
        if w.is_cpu:
            integers = remembered.of(w, bias, norm, geometry)
            version, packed = remembered.kept.version(integers.w, integers.bias), remembered.kept.packed
        else:
            integers = _quantize(w, bias, norm, geometry)
        rounded, may_have_nan = levels.of(x)
        options = _options(geometry, recipe.activation, levels, last)
        y = _core.run(options, TORCH, rounded, *integers, None, None, None, packed, version)
        if may_have_nan and y.numel():
            _spread_nans(x, y, w.shape[2:], geometry)
        y = autocast(y.to(x.dtype), autocast_dtype(x))
    return TORCH.finish(y, (x, w, bias))
