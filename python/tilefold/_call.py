"""What surrounds a native call on tensors of any framework. The call itself is python/native/call.cpp."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from . import _core
from ._frameworks import Framework, Tensor, framework_of


def on_stream(stream: Any, tensor: Tensor, name: str) -> AbstractContextManager[Any]:
    """Makes `stream`, unless it is None, the current one of the tensor's framework."""
    if stream is None:
        return nullcontext()
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        handle = (protocol() if callable(protocol) else protocol)[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is not int or not 0 <= handle < 2**64:
        raise TypeError(f"stream is {stream!r}, but must be a CUDA stream or its handle")
    return framework_of(tensor, name).on_stream(handle, tensor)


def call(
    run: Callable[[Framework, Tensor, Tensor, Tensor], Tensor],
    x: Tensor,
    residual: Tensor,
    out: Tensor,
    *others: Tensor,
) -> Tensor:
    """`run` is as `_core.Layer.run`. `others` are the rest of what the result depends on, for autograd."""
    framework, inputs = framework_of(x, "x"), (x, residual, *others)
    framework.expose(inputs)
    if out is None:
        return framework.finish(run(framework, x, residual, None), inputs)
    writer = framework_of(out, "out")
    writer.check_in_place((out, *inputs))
    return writer.finish_in_place(run(framework, x, residual, out))


def call_once(
    options: _core.Options,
    x: Tensor,
    w: Tensor,
    bias: Tensor,
    residual: Tensor,
    out: Tensor,
    w_scale: Tensor = None,
    w_zero_point: Tensor = None,
) -> Tensor:
    """Packs the weights for this call alone."""

    def run(framework: Framework, x: Tensor, residual: Tensor, out: Tensor) -> Tensor:
        return _core.run(options, framework, x, w, bias, w_scale, w_zero_point, residual, out, None, 0)

    return call(run, x, residual, out, w, bias)
