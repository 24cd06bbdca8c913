"""The public operators. docs/operators.md describes their options."""

from collections.abc import Sequence
from typing import Any, NoReturn

from . import _core
from ._call import call, call_once, on_stream
from ._frameworks import Tensor, framework_of
from ._options import Activation, Padding, PerAxis, WeightLayout, integer, make_options


def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    upsample: PerAxis = 1,
    input_activation: Activation = None,
    residual: Tensor | None = None,
    output_scale: float = 1.0,
    activation: Activation = None,
    precision: str | None = None,
    algorithm: str | None = None,
    workspace_limit: int | None = None,
    layout: str | None = None,
    weight_layout: WeightLayout = None,
    buffers: Sequence[int] | None = None,
    out: Tensor | None = None,
    stream: Any = None,
) -> Tensor:
    """Computes `activation(output_scale * (conv(input_activation(x), w) + bias + residual))`.

    x is (N, Ci, spatial...) with 1 to 3 spatial axes and any strides, and w is (Co, Ci/groups, kernel...). The result
    is of x's framework, and channels-last if x is. The weights are packed on every call: `Conv` packs them once.

    Args:
        padding: an int, one int or (begin, end) pair per axis, "valid", "same", "same_upper" or "same_lower".
        upsample: repeats each element of x this often along each axis first, with no upsampled copy being made.
        activation: a name such as "relu", or `("leaky_relu", slope)` or `("clamp", lo, hi)`.
        precision: "tf32" or "mixed" lets float32 tensors be multiplied with less precision, and "fp8" 16-bit ones.
        algorithm: pins an algorithm by name.
        workspace_limit: the most scratch memory that the algorithm may use, in bytes.
        layout: "NC1HWC0" or "NDC1HWC0" if x, the residual and the result are blocked, as `to_layout` makes them.
        weight_layout: `("FRACTAL_Z", shape)` or `("FRACTAL_Z_3D", shape)` if w is blocked, from weights of the shape
            (Co, Ci/groups, kernel...), for `conv_transpose` too.
        buffers: the bytes of the "staged" algorithm's input buffer and accumulator.
        out: where to write the result. It may be the residual.
        stream: a CUDA stream or its handle. The default is the current stream of x's framework.
    """
    options = make_options(
        False,
        stride,
        padding,
        dilation,
        groups,
        input_activation,
        output_scale,
        activation,
        precision,
        algorithm,
        workspace_limit,
        layout=layout,
        weight_layout=weight_layout,
        buffers=buffers,
        upsample=upsample,
    )
    with on_stream(stream, x, "x"):
        return call_once(options, x, w, bias, residual, out)


def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    output_shape: PerAxis | None = None,
    dilation: PerAxis = 1,
    groups: int = 1,
    input_activation: Activation = None,
    residual: Tensor | None = None,
    output_scale: float = 1.0,
    activation: Activation = None,
    precision: str | None = None,
    algorithm: str | None = None,
    workspace_limit: int | None = None,
    layout: str | None = None,
    weight_layout: WeightLayout = None,
    buffers: Sequence[int] | None = None,
    out: Tensor | None = None,
    stream: Any = None,
) -> Tensor:
    """Transposed convolution, with the options of `conv` but `upsample`. w is (Ci, Co/groups, kernel...).

    Args:
        output_padding: lengthens each axis at its end.
        output_shape: the spatial extents of the result, from which the padding follows.
    """
    options = make_options(
        True,
        stride,
        padding,
        dilation,
        groups,
        input_activation,
        output_scale,
        activation,
        precision,
        algorithm,
        workspace_limit,
        output_padding,
        output_shape,
        layout=layout,
        weight_layout=weight_layout,
        buffers=buffers,
    )
    with on_stream(stream, x, "x"):
        return call_once(options, x, w, bias, residual, out)


class _Layer:
    def __init__(self, options: _core.Options, w: Tensor, bias: Tensor, stream: Any) -> None:
        with on_stream(stream, w, "w"):
            self._native = _core.Layer(options, framework_of(w, "w"), w, bias, None, None)

    def __call__(
        self, x: Tensor, *, residual: Tensor | None = None, out: Tensor | None = None, stream: Any = None
    ) -> Tensor:
        if stream is None:
            return call(self._native.run, x, residual, out)
        with on_stream(stream, x, "x"):
            return call(self._native.run, x, residual, out)

    def _plan(self, x: Tensor, residual: Tensor = None, out: Tensor = None) -> _core.Plan:
        return self._native.plan(framework_of(x, "x"), x, residual, out)

    def tune(self, x: Tensor, *, residual: Tensor | None = None, out: Tensor | None = None) -> dict[str, float]:
        """Times each usable algorithm on tensors like these, and returns their seconds, fastest first.

        The winner is kept in the tuning file, so later calls of this shape use it, in other processes too.
        """
        return dict(sorted(self._plan(x, residual, out).tune(), key=lambda each: each[1]))

    def __copy__(self) -> "_Layer":
        return self  # nothing that a user can see of it ever changes

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Layer":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be pickled: store its weights and options, and make it again")


class Conv(_Layer):
    """`conv` with its weights packed once, for inputs of any batch size, extent and layout.

    It copies w and bias, and never sees a later change to them. It may be called from many threads and on many streams.
    """

    def __init__(
        self,
        w: Tensor,
        bias: Tensor | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        upsample: PerAxis = 1,
        input_activation: Activation = None,
        output_scale: float = 1.0,
        activation: Activation = None,
        precision: str | None = None,
        algorithm: str | None = None,
        workspace_limit: int | None = None,
        layout: str | None = None,
        weight_layout: WeightLayout = None,
        buffers: Sequence[int] | None = None,
        stream: Any = None,
    ) -> None:
        options = make_options(
            False,
            stride,
            padding,
            dilation,
            groups,
            input_activation,
            output_scale,
            activation,
            precision,
            algorithm,
            workspace_limit,
            layout=layout,
            weight_layout=weight_layout,
            buffers=buffers,
            upsample=upsample,
        )
        super().__init__(options, w, bias, stream)


class ConvTranspose(_Layer):
    """`conv_transpose` with its weights packed once, as `Conv` is to `conv`."""

    def __init__(
        self,
        w: Tensor,
        bias: Tensor | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        output_shape: PerAxis | None = None,
        dilation: PerAxis = 1,
        groups: int = 1,
        input_activation: Activation = None,
        output_scale: float = 1.0,
        activation: Activation = None,
        precision: str | None = None,
        algorithm: str | None = None,
        workspace_limit: int | None = None,
        layout: str | None = None,
        weight_layout: WeightLayout = None,
        buffers: Sequence[int] | None = None,
        stream: Any = None,
    ) -> None:
        options = make_options(
            True,
            stride,
            padding,
            dilation,
            groups,
            input_activation,
            output_scale,
            activation,
            precision,
            algorithm,
            workspace_limit,
            output_padding,
            output_shape,
            layout=layout,
            weight_layout=weight_layout,
            buffers=buffers,
        )
        super().__init__(options, w, bias, stream)


def set_num_threads(n: int) -> None:
    """Sizes tilefold's own pool of threads. Calls on PyTorch tensors follow `torch.set_num_threads` instead."""
    _core.set_num_threads(integer(n, "n", bits=32))
