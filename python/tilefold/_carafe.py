"""CARAFE and its gradients on arrays of any framework. docs/carafe.md has the formulas."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _core, _nvrtc
from ._call import on_stream
from ._frameworks import CPU, Framework, Layout, Tensor, framework_of, view_beside
from ._options import integer


class Options(NamedTuple):
    kernel_size: int
    groups: int
    scale_factor: int
    logits: bool
    algorithm: str = ""


def carafe(
    x: Tensor,
    mask: Tensor,
    kernel_size: int,
    groups: int,
    scale_factor: int,
    *,
    logits: bool = False,
    algorithm: str | None = None,
    stream: Any = None,
) -> Tensor:
    """Upsamples x by S = `scale_factor`: each output pixel is a weighted sum of the K x K window around its source.

    x is (N, C, H, W) and the mask is (N, groups*K*K, H*S, W*S), with any strides. The result is of x's framework, and
    channels-last if x is. For PyTorch's autograd, use `tilefold.torch.carafe`.

    Args:
        logits: the mask is an encoder's raw (N, groups*K*K*S*S, H, W), to be pixel-shuffled and put through a softmax.
        algorithm: pins an algorithm by name.
        stream: a CUDA stream or its handle. The default is the current stream of x's framework.
    """
    options = make_options(kernel_size, groups, scale_factor, logits, algorithm)
    with on_stream(stream, x, "x"):
        return forward(x, mask, options)


def carafe_backward(
    x: Tensor,
    mask: Tensor,
    dy: Tensor,
    kernel_size: int,
    groups: int,
    scale_factor: int,
    *,
    logits: bool = False,
    algorithm: str | None = None,
    stream: Any = None,
) -> tuple[Tensor, Tensor]:
    """The gradients of x and of the mask, given `dy`, that of `carafe`'s result."""
    options = make_options(kernel_size, groups, scale_factor, logits, algorithm)
    with on_stream(stream, x, "x"):
        return backward(x, mask, dy, options, (True, True))


def make_options(kernel_size: Any, groups: Any, scale_factor: Any, logits: Any, algorithm: Any) -> Options:
    if not isinstance(logits, bool):
        raise TypeError(f"logits is {logits!r}, but must be True or False")
    if not isinstance(algorithm, str | None):
        raise TypeError(f"algorithm is {algorithm!r}, but must be a name or None")
    sizes = integer(kernel_size, "kernel_size"), integer(groups, "groups"), integer(scale_factor, "scale_factor")
    return Options(*sizes, logits, algorithm or "")


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """The format of the output and of a gradient that follow this tensor. The numbers may be symbolic."""
    if len(shape) != 4 or shape[1] == 1:
        return False
    return bool(0 < abs(strides[1]) < abs(strides[3] if shape[3] > 1 else strides[2]))


@functools.lru_cache(maxsize=512)
def _bind(
    options: Options, x: Layout, mask: Layout, dy: Layout | None, openmp_threads: int
) -> tuple[_core.Carafe, list[Layout]]:
    """The checked call, and the layouts of y, dx and dmask."""
    if x[3] != CPU:
        _nvrtc.preload()
    native = _core.Carafe(*options, x, is_channels_last(*x[:2]), mask, is_channels_last(*mask[:2]), dy, openmp_threads)
    return native, [(tuple(shape), tuple(strides), x[2], x[3], 0) for shape, strides in native.outputs()]


def _threads_and_stream(framework: Framework, device: int) -> tuple[int, int]:
    if device != CPU:
        return 0, framework.stream(device)
    return framework.threads() if framework.openmp else 0, 0


def forward(x: Tensor, mask: Tensor, options: Options) -> Tensor:
    framework = framework_of(x, "x")
    x_view, mask_view = framework.view(x, "x"), view_beside(framework, mask, "mask")
    threads, stream = _threads_and_stream(framework, x_view[1][3])
    native, layouts = _bind(options, x_view[1], mask_view[1], None, threads)
    address, y = framework.empty(layouts[0], x)
    native.forward(x_view[0], mask_view[0], address, stream)
    return framework.finish(y, (x, mask))


def backward(x: Tensor, mask: Tensor, dy: Tensor, options: Options, wanted: Sequence[bool]) -> tuple[Tensor, Tensor]:
    """A gradient that is not wanted is None."""
    framework = framework_of(x, "x")
    x_view, mask_view, dy_view = (
        framework.view(x, "x"),
        view_beside(framework, mask, "mask"),
        view_beside(framework, dy, "dy"),
    )
    threads, stream = _threads_and_stream(framework, x_view[1][3])
    native, layouts = _bind(options, x_view[1], mask_view[1], dy_view[1], threads)
    outputs = [framework.empty(layouts[1 + i], x) if wanted[i] else (None, None) for i in range(2)]
    native.backward(x_view[0], mask_view[0], dy_view[0], outputs[0][0], outputs[1][0], stream)
    dx, dmask = (framework.finish(outputs[i][1], (x, mask, dy)) if wanted[i] else None for i in range(2))
    return dx, dmask
