"""Bad arguments raise an error that names them, and nothing is written."""

import numpy as np
import pytest
import torch

import tilefold
from helpers import needs_jit_trace


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def misaligned(*shape):
    return np.ndarray(shape, np.float32, bytearray(4 * np.prod(shape) + 1), offset=1)


BAD = [
    (TypeError, "x is of type list", {"x": [[[1.0]]]}),
    (TypeError, "w is of type NoneType", {"w": None}),
    (TypeError, "bias is of type float", {"bias": 1.0}),
    (TypeError, "x is int32", {"x": ones(1, 4, 8, 8, dtype=np.int32)}),
    (TypeError, "x is object", {"x": ones(1, 4, 8, 8, dtype=object)}),
    (TypeError, "x is byte-swapped", {"x": ones(1, 4, 8, 8, dtype=np.dtype(np.float32).newbyteorder())}),
    (TypeError, "x is complex64", {"x": torch.ones(1, 4, 8, 8, dtype=torch.complex64)}),
    (TypeError, "x is float64.*float32", {"x": ones(1, 4, 8, 8, dtype=np.float64)}),
    (TypeError, "x must be a strided tensor", {"x": torch.ones(1, 4, 8, 8).to_sparse()}),
    (ValueError, "x is on meta", {"x": torch.ones(1, 4, 8, 8, device="meta")}),
    (ValueError, r"x has shape \(1, 3, 8, 8\).*4 input channels", {"x": ones(1, 3, 8, 8)}),
    (ValueError, r"x has shape \(4, 8, 8\)", {"x": ones(4, 8, 8)}),
    (ValueError, r"x has shape \(\)", {"x": ones()}),
    (ValueError, "x has 9 axes", {"x": ones(*[1] * 9)}),
    (ValueError, "output extent of 0", {"x": ones(1, 4, 2, 8)}),
    (ValueError, "x has strides.*multiples of 4", {"x": np.ones((1, 4, 8, 8), "f4,u1")["f0"]}),
    (ValueError, "x is at address.*aligned", {"x": misaligned(1, 4, 8, 8)}),
    (ValueError, "w is at address.*aligned", {"w": misaligned(2, 4, 3, 3)}),
    (ValueError, "bias has shape", {"bias": ones(3)}),
    (ValueError, "residual has shape", {"residual": ones(1, 2, 1, 1)}),
    (ValueError, "stride is.*0", {"stride": 0}),
    (ValueError, r"stride is \(\)", {"stride": ()}),
    (ValueError, r"stride is \(1, 1, 1\)", {"stride": (1, 1, 1)}),
    (ValueError, "stride is.*64 bits", {"stride": 2**70}),
    (TypeError, "stride is 1.0", {"stride": 1.0}),
    (TypeError, "stride is True", {"stride": True}),
    (TypeError, "stride is '1'", {"stride": "1"}),
    (TypeError, r"dilation is \(1, None\)", {"dilation": (1, None)}),
    (ValueError, "padding is.*-1", {"padding": -1}),
    (ValueError, "padding is 'full'", {"padding": "full"}),
    (ValueError, r"padding is \(1, 1, 1, 1\)", {"padding": (1, 1, 1, 1)}),
    (ValueError, r"padding is \[\(1, 2, 3\)", {"padding": [(1, 2, 3), (0, 0)]}),
    (ValueError, "groups is 3", {"groups": 3}),
    (TypeError, "groups is None", {"groups": None}),
    (ValueError, "activation is.*swish.*silu", {"activation": "swish"}),
    (ValueError, r"activation is 'clamp'.*lo, hi", {"activation": "clamp"}),
    (ValueError, "activation clamps", {"activation": ("clamp", 1, 0)}),
    (ValueError, "only leaky_relu and clamp", {"activation": ("relu", 1)}),
    (TypeError, "activation is.*numbers", {"activation": ("leaky_relu", "0.1")}),
    (TypeError, "activation is.*name", {"activation": torch.relu}),
    (ValueError, "input_activation is tanh", {"input_activation": "tanh"}),
    (ValueError, "output_scale is nan", {"output_scale": float("nan")}),
    (TypeError, "output_scale is None", {"output_scale": None}),
    (ValueError, "precision is fp16", {"precision": "fp16"}),
    (TypeError, "precision is 32", {"precision": 32}),
    (ValueError, "algorithm.*fastest.*reference", {"algorithm": "fastest"}),
    (ValueError, "workspace_limit is -1", {"workspace_limit": -1}),
    (ValueError, "stream is 5", {"stream": 5}),
    (ValueError, "stream is 0", {"stream": 0, "x": torch.ones(1, 4, 8, 8)}),
    (TypeError, "stream is 'main'", {"stream": "main"}),
]


@pytest.mark.parametrize(("error", "message", "arguments"), BAD, ids=[message for _, message, _ in BAD])
def test_bad_argument(error, message, arguments):
    out = ones(1, 2, 6, 6)
    with pytest.raises(error, match=message):
        tilefold.conv(**{"x": ones(1, 4, 8, 8), "w": ones(2, 4, 3, 3)} | arguments, out=out)
    assert (out == 1).all()


def test_bad_out():
    x, w = ones(2, 2, 1), ones(2, 2, 1)
    for out, message in [
        (x, "overlap x"),
        (w, "overlap w"),
        (ones(2, 2, 2), "output has shape"),
        (np.broadcast_to(ones(2, 2, 1), (2, 2, 1)), "out is read-only"),
        (torch.ones(1).expand(2, 2, 1), "must not overlap"),
        (torch.ones(2, 2, 1, requires_grad=True), "requires a gradient"),
    ]:
        with pytest.raises(ValueError, match=message):
            tilefold.conv(x, w, out=out)
        assert (out == 1).all()


def test_bad_transposed_options():
    x, w = ones(1, 2, 4), ones(2, 2, 3)
    with pytest.raises(ValueError, match="output_padding is"):
        tilefold.conv_transpose(x, w, stride=2, output_padding=2)
    with pytest.raises(ValueError, match="output_shape"):
        tilefold.conv_transpose(x, w, padding=1, output_shape=4)


def test_layer_is_checked_when_it_is_made():
    with pytest.raises(ValueError, match="bias has shape"):
        tilefold.Conv(ones(2, 4, 3), ones(4))
    with pytest.raises(ValueError, match="w has shape"):
        tilefold.ConvTranspose(ones(2, 4))


def test_huge_output_is_refused_before_it_is_allocated():
    with pytest.raises(ValueError, match="at most"):
        tilefold.conv(ones(1, 1, 1, 1, 1), ones(1, 1, 1, 1, 1), padding=10**6)


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (2**40, ValueError), (1.5, TypeError)])
def test_bad_thread_count(count, error):
    with pytest.raises(error, match=f"(n|count) is {count}"):
        tilefold.set_num_threads(count)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@needs_jit_trace
def test_tracing_is_refused_rather_than_recorded_wrongly():
    w = torch.ones(2, 2, 1)
    with pytest.raises(RuntimeError, match="cannot record"):
        torch.jit.trace(lambda x: tilefold.conv(x, w), torch.ones(1, 2, 3))
