"""CARAFE and its gradients on arrays of any framework. docs/carafe.md has the formulas."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _core
from ._call import on_stream
from ._frameworks import Tensor, framework_of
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


def forward(x: Tensor, mask: Tensor, options: Options) -> Tensor:
    framework = framework_of(x, "x")
    framework.expose((x, mask))
    return framework.finish(_core.carafe(options, framework, is_channels_last, x, mask), (x, mask))


def backward(x: Tensor, mask: Tensor, dy: Tensor, options: Options, wanted: tuple[bool, bool]) -> tuple[Tensor, Tensor]:
    """A gradient that is not wanted is None."""
    framework = framework_of(x, "x")
    gradients = _core.carafe_backward(options, framework, is_channels_last, x, mask, dy, *wanted)
    dx, dmask = (each if each is None else framework.finish(each, (x, mask, dy)) for each in gradients)
    return dx, dmask
