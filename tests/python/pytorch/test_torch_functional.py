"""tilefold.torch.functional does what torch.nn.functional does."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import tilefold
from helpers import assert_close, channels_last, needs_jit_trace
from tilefold.torch import functional


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: x[0], lambda x: x.as_subclass(Tagged)])
def test_positional_arguments_are_in_pytorchs_order(rank, wrap):
    x, w, bias = wrap(torch.randn(2, 6, *[7] * rank)), torch.randn(6, 3, *[2] * rank), torch.randn(6)
    for name, arguments in [
        (f"conv{rank}d", (2, [1] * rank, 3, 2)),
        (f"conv{rank}d", (1, "same", 3, 2)),
        (f"conv{rank}d", (2, "valid", 1, 2)),
        (f"conv_transpose{rank}d", (4, (0,) * rank, 1, 2, 3)),
    ]:
        y = getattr(functional, name)(x, w, bias, *arguments, activation=("leaky_relu", 0.2))
        assert type(y) is type(x)
        assert_close(y, F.leaky_relu(getattr(F, name)(x, w, bias, *arguments), 0.2))


@pytest.mark.parametrize("wanted", range(3))
def test_tilefolds_own_function_refuses_a_gradient(wanted):
    tensors = [torch.randn(1, 2, 4, 4), torch.randn(3, 2, 3, 3), torch.randn(3)]
    tensors[wanted].requires_grad_()
    y = tilefold.conv(*tensors).relu_()
    assert_close(y, F.conv2d(*tensors).relu())
    with pytest.raises(NotImplementedError, match="no gradients"):
        y.sum().backward()
    with torch.no_grad():
        assert not tilefold.conv(*tensors).requires_grad


def test_threads_and_sizes_do_not_share_the_room_that_weights_are_packed_in():
    def run(seed):
        generator = torch.Generator().manual_seed(seed)
        for channels in (3, 64, 8, 200) * 3:
            x, w = (torch.randn(shape, generator=generator) for shape in [(1, channels, 9), (channels, channels, 9)])
            assert_close(functional.conv1d(x, w), F.conv1d(x.double(), w.double()))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(3)))


def test_autocast():
    x, w, bias = torch.randn(1, 8, 9), torch.randn(8, 4, 3), torch.randn(4)
    with torch.autocast("cpu", torch.bfloat16):
        y = functional.conv_transpose1d(x, w, bias)
        assert functional.conv_transpose1d(x.double(), w.double()).dtype == torch.float64
    assert y.dtype == torch.bfloat16
    assert_close(y, F.conv_transpose1d(x.bfloat16().double(), w.bfloat16().double(), bias.double()), 5e-3)


def test_meta_tensors_give_the_shape():
    x, w = channels_last(torch.empty(2, 4, 5, 6, device="meta")), torch.empty(4, 3, 4, 4, device="meta")
    y = functional.conv_transpose2d(x, w, stride=2, padding=1)
    assert y.is_meta
    assert y.shape == (2, 3, 10, 12)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "trace",
    [pytest.param(getattr(torch.jit, "trace", None), marks=needs_jit_trace), lambda function, x: make_fx(function)(x)],
)
def test_a_trace_computes_on_new_input(trace):
    w = torch.randn(3, 2, 3)
    traced = trace(lambda x: functional.conv1d(x, w, activation="relu"), torch.randn(1, 2, 8))
    x = torch.randn(1, 2, 8)
    assert_close(traced(x), F.conv1d(x, w).relu())


def test_bad_arguments():
    x, w = torch.ones(1, 2, 5), torch.ones(2, 2, 3)
    with pytest.raises(ValueError, match="weight has shape"):
        functional.conv2d(x, w)
    with pytest.raises(TypeError, match="input is of type ndarray"):
        functional.conv1d(x.numpy(), w)
    with pytest.raises(ValueError, match="stride is 2"):
        functional.conv1d(x, w, stride=2, padding="same")
    with pytest.raises(ValueError, match="padding is 'same'"):
        functional.conv_transpose1d(x, w, padding="same")
    with pytest.raises(TypeError, match=r"stride is 1\.5"):
        functional.conv1d(x, w, stride=1.5)
