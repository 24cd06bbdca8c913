"""What a converted convolution layer does when it is called.

`self` is also one of PyTorch's convolution modules, whose attributes are read on each call, as PyTorch does.
"""

import functools
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import _C, Tensor, nn
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.nn import functional as F

from ... import _core
from ..._frameworks.torch import TORCH
from .._capture.mode import active, offer
from .._layout.mode import current
from .._ops import int8, kernels
from .._ops.convolve import convolve
from .._ops.kept import Kept
from .._ops.outrun import outruns_layer
from .._ops.recipe import Geometry, Recipe
from .._ops.routing import DTYPES, PLAIN, PYTORCH, Route, route
from .._ops.standard import arranged, function_for
from .classes import Converted, pytorchs_class

_PYTORCHS_GLOBALS = vars(nn.modules.conv)
_new = tuple.__new__  # makes a named tuple in a third of the time that its class takes


@dataclass
class Settings:
    """_stored.py says what a copy or a pickle takes of them."""

    frozen: bool
    channels_last: bool | None
    levels: int8.Levels | None = None  # of the input, if the layer is quantised
    kept: Kept = field(default_factory=Kept)
    integers: int8.Remembered = field(default_factory=int8.Remembered)
    shortcut: _core.Shortcut = field(default_factory=_core.Shortcut)


def is_pytorchs(method: Any) -> bool:
    """Not so once a library has patched the class, as some do for LoRA and for seamless tiling."""
    return getattr(method, "__globals__", None) is _PYTORCHS_GLOBALS


def _in_format(layer: Any, y: Any, w: Any) -> Any:
    """A subclass's own backward pass may `view` its gradient, so it keeps PyTorch's layout."""
    last = layer._tilefold.channels_last
    if last is None or type(w) not in PLAIN or not isinstance(y, Tensor):
        return y
    return arranged(y, last, -1 - len(layer.kernel_size))


def _kept_for(settings: Settings, w: Any, bias: Any) -> Kept | None:
    """Weights that are computed, as by weight norm, may differ from the last call's with no trace."""
    keeps = settings.frozen and type(w) is Parameter and (bias is None or type(bias) is Parameter)
    return settings.kept if keeps else None


_geometry_of = operator.attrgetter(*Geometry._fields)


def _decide(layer: Any, x: Tensor, w: Tensor, bias: Any) -> tuple[_core.Options | None, Kept | None]:
    """For the shortcut, which asks again when one of the things named below is another object. A list could change."""
    settings, geometry = layer._tilefold, Geometry(*_geometry_of(layer))
    values = [each for value in geometry for each in (value if type(value) is tuple else (value,))]
    is_fixed = all(type(each) in (int, bool, str) for each in values)
    if not (is_fixed and layer.padding_mode == "zeros" and x.dtype is w.dtype and x.dtype in DTYPES):
        return None, None
    if outruns_layer(layer, x, w):
        return None, None
    return kernels.options_for(Recipe(geometry, None, settings.channels_last), x, w), _kept_for(settings, w, bias)


_core.adopt_layers(
    decide=_decide,
    # It is not taken while one of these says so, nor under forward-mode autograd or the profiler.
    watchers=(
        *(_C.is_grad_enabled, _C._is_any_autocast_enabled, _C._are_functorch_transforms_active, _C._is_tracing),
        *(_C._len_torch_function_stack, _C._len_torch_dispatch_stack),
    ),
    forward_ad=forward_ad,
    profiler=profiler,
    # Beside the tensors' classes, types and device, a decision rests on the layer's attributes and these flags.
    attributes=(*Geometry._fields, "padding_mode"),
    of_cpu=(_C._get_mkldnn_enabled,),
    of_cuda=(_C._get_cudnn_enabled,),
    of_cuda_in_float32=(_C._get_cudnn_enabled, functools.partial(_C._get_fp32_precision_getter, "cuda", "conv")),
    tensor=Tensor,
    float32=torch.float32,
    framework=TORCH,
)


class Layer(Converted):
    _tilefold = Settings(False, None)  # for a layer made by calling a converted one's class

    def _tilefold_is_usual(self: Any) -> bool:
        """Whether `forward` is tilefold's convolution of the input by the layer's own weights, and nothing else."""
        kind = type(self)
        if self.transposed:
            return kind.forward is ConvTranspose.forward
        ours = kind._conv_forward is Conv._conv_forward and "_conv_forward" not in vars(self)
        return ours and is_pytorchs(kind.forward)

    def _tilefold_prepare(self: Any, x: Tensor, output_size: Any = None) -> tuple[Tensor, Geometry]:
        padding, extra = self.padding, self.output_padding
        if self.padding_mode != "zeros":
            if self.transposed:
                raise ValueError(f"padding_mode is {self.padding_mode!r}, but a transposed layer takes only 'zeros'")
            x, padding = F.pad(x, self._reversed_padding_repeated_twice, self.padding_mode), 0
        if output_size is not None:
            kernel = self.kernel_size
            extra = tuple(
                self._output_padding(x, output_size, self.stride, padding, kernel, len(kernel), self.dilation)
            )
        return x, _new(Geometry, (self.transposed, self.stride, padding, extra, self.dilation, self.groups))

    def _tilefold_call(self: Any, x: Any, w: Any, bias: Any, output_size: Any = None) -> Tensor | None:
        """The one place where a layer decides who serves a call. None leaves it to PyTorch."""
        settings = self._tilefold
        if settings.levels is not None and isinstance(x, Tensor):  # PyTorch has nothing to put in its place
            x, geometry = self._tilefold_prepare(x, output_size)
            recipe = Recipe(geometry, None, settings.channels_last)
            return int8.convolve(x, w, bias, None, recipe, settings.levels, settings.integers)
        if not is_dynamo_compiling():
            if active.recorder is not None:
                if output_size is None and self.padding_mode == "zeros":
                    function, arguments = function_for(_geometry_of(self), len(self.kernel_size))
                    if (y := offer(function, (x, w, bias, *arguments))) is not NotImplemented:
                        return y if settings.channels_last is None else _in_format(self, y, w)
            elif (mode := current.mode) is not None:
                y = mode.convolve(self._tilefold_run, x, w, bias, output_size, settings.channels_last)
                if y is not NotImplemented:
                    return y
            elif output_size is None and (y := settings.shortcut.call(self, x, w, bias)) is not None:
                return y
        return self._tilefold_run(x, w, bias, output_size, settings.channels_last)

    def _tilefold_run(self: Any, x: Any, w: Any, bias: Any, output_size: Any, last: bool | None) -> Tensor | None:
        if (way := route(x, w, bias)) is PYTORCH or (way is not Route.TRACED and outruns_layer(self, x, w)):
            return None
        x, geometry = self._tilefold_prepare(x, output_size)
        recipe = _new(Recipe, (geometry, None, last, None, 1.0))
        return convolve(x, w, bias, recipe, way, _kept_for(self._tilefold, w, bias))

    def _load_from_state_dict(self: Any, *args: Any, **kwargs: Any) -> None:
        """Parameters that were made in inference mode keep no count of their changes."""
        self._tilefold.kept.release()
        self._tilefold.integers = int8.Remembered()
        super()._load_from_state_dict(*args, **kwargs)  # type: ignore[misc]


class Conv(Layer):
    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        is_converted = isinstance(self, Conv)  # a bound method may be kept past `revert`
        theirs = (self._tilefold_base if is_converted else pytorchs_class(self))._conv_forward
        if not (is_converted and is_pytorchs(theirs)):
            return theirs(self, input, weight, bias)
        y = self._tilefold_call(input, weight, bias)
        return _in_format(self, theirs(self, input, weight, bias), weight) if y is None else y


class ConvTranspose(Layer):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        theirs = pytorchs_class(self).forward
        if not (hasattr(self, "_tilefold") and is_pytorchs(theirs)):  # a bound method may be kept past `revert`
            return theirs(self, input) if output_size is None else theirs(self, input, output_size)
        weight, bias = self.weight, self.bias
        if (y := self._tilefold_call(input, weight, bias, output_size)) is not None:
            return y
        # Not through `theirs`, which would compute parametrized weights a second time.
        input, geometry = self._tilefold_prepare(input, output_size)
        function, arguments = function_for(geometry, len(self.kernel_size))
        return _in_format(self, function(input, weight, bias, *arguments), weight)
