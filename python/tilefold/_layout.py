"""Conversion to and from blocked layouts. docs/layouts.md draws them."""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _core, _nvrtc
from ._call import on_stream
from ._frameworks import CPU, Layout, Tensor, framework_of, optional_view
from ._options import integer, integers

_NUMBER_TYPE = re.compile(r"(?:u?int|b?float)(8|16|32|64)(?:_\w+)?|bool")


class _Request(NamedTuple):
    layout: str
    groups: int
    c0: int = 0
    shape: tuple[int, ...] | None = None  # of the plain output, if that is what is wanted
    channels_last: bool = False


def to_layout(
    a: Tensor, layout: str, *, c0: int | None = None, groups: int = 1, out: Tensor | None = None, stream: Any = None
) -> Tensor:
    """Copies a, which may have any strides, into a blocked layout. The padding is 0.

    Args:
        layout: "NC1HWC0" or "NDC1HWC0" for activations, "FRACTAL_Z" or "FRACTAL_Z_3D" for (Co, Ci/groups, kernel...)
            weights, or "FRACTAL_NZ" for (batch..., M, K) matrices.
        c0: the channels in a block. The default is 32 bytes of them.
        out: where to write the result.
        stream: a CUDA stream or its handle. The default is the current stream of a's framework.
    """
    lanes = 0 if c0 is None else integer(c0, "c0", "an int or None")
    if c0 is not None and lanes < 1:
        raise ValueError(f"c0 is {c0}, but must be positive")
    return _convert(a, _Request(_name(layout), integer(groups, "groups"), c0=lanes), out, stream)


def from_layout(
    a: Tensor,
    layout: str,
    shape: Sequence[int],
    *,
    groups: int = 1,
    channels_last: bool = False,
    out: Tensor | None = None,
    stream: Any = None,
) -> Tensor:
    """The inverse of `to_layout`: the plain tensor of this shape that a holds. C0 is a's last extent.

    Args:
        channels_last: makes axis 1 of a new result its innermost in memory.
    """
    if not isinstance(channels_last, bool):
        raise TypeError(f"channels_last is {channels_last!r}, but must be True or False")
    request = _Request(_name(layout), integer(groups, "groups"), 0, integers(shape, "shape"), channels_last)
    return _convert(a, request, out, stream)


def _name(layout: Any) -> str:
    if not isinstance(layout, str):
        raise TypeError(f'layout is {layout!r}, but must be a name such as "NC1HWC0"')
    return layout


@functools.lru_cache(maxsize=512)
def _bind(request: _Request, a: Layout, out: Layout | None, openmp_threads: int) -> tuple[_core.Conversion, Layout]:
    """The checked conversion, and the layout of its output."""
    dtype, device = a[2:4]
    width = _NUMBER_TYPE.fullmatch(dtype)
    if width is None:
        raise TypeError(f"a is {dtype}, but must be of a boolean, integer or floating-point type of 8 to 64 bits")
    if out is not None and out[2] != dtype:
        raise TypeError(f"out is {out[2]}, but must have a's type, {dtype}")
    if device != CPU:
        _nvrtc.preload()
    native = _core.Conversion(*request, a, out, int(width[1] or 8), openmp_threads)
    shape, strides = native.output()
    return native, (tuple(shape), tuple(strides), dtype, device, 0)


def _convert(a: Tensor, request: _Request, out: Tensor | None, stream: Any) -> Tensor:
    with on_stream(stream, a, "a"):
        framework = framework_of(a, "a")
        view, out_view = framework.view(a, "a"), optional_view(framework, out, "out", writable=True)
        device = view[1][3]
        threads = framework.threads() if device == CPU and framework.openmp else 0
        native, output = _bind(request, view[1], out_view[1], threads)
        handle = 0 if device == CPU else framework.stream(device)
        if out is None:
            address, result = framework.empty(output, a)
            native.run(view[0], address, handle)
            return framework.finish(result, (a,))
        writer = framework_of(out, "out")
        writer.check_in_place((out, a))
        native.run(view[0], out_view[0], handle)
        return writer.finish_in_place(out)
