"""The Python side on a GPU: streams, graphs, allocators and the other frameworks."""

import copy
import gc
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import tilefold
from helpers import BOUNDS, assert_close, cases, channels_last, needs_cuda
from test_api import Foreign
from test_torch_convert import image, network
from tilefold.torch import convert, functional, revert

pytestmark = needs_cuda
DELAY_CYCLES = 100_000_000  # long enough that work on the wrong stream would come first


@pytest.fixture
def layer():
    """One fp16 layer, so that the tests share its kernels."""
    x, w, bias = (t.half() for t in (torch.randn(2, 32, 20, 24), torch.randn(32, 32, 3, 3) / 17, torch.randn(32)))
    expected = F.conv2d(x.double(), w.double(), bias.double())
    return channels_last(x).cuda(), w.cuda(), bias.cuda(), expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@settings(max_examples=5)
@given(data=st.data())
def test_matches_pytorch(dtype, data):
    case = data.draw(cases(dtype, channels=(16, 3, 32)))
    y = case.run(torch.Tensor.cuda)
    assert (y.device.type, y.dtype) == ("cuda", dtype)
    assert_close(y, case.expected(), BOUNDS[dtype])


@pytest.mark.parametrize("how", ["current", "object", "handle"])
def test_runs_in_the_order_of_the_stream(layer, how):
    x, w, bias, expected = layer
    prepared, late, stream = tilefold.Conv(w, bias), torch.zeros_like(x), torch.cuda.Stream()
    prepared(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(DELAY_CYCLES)
        late.copy_(x)
    option = {"current": None, "object": stream, "handle": stream.cuda_stream}[how]
    with torch.cuda.stream(stream if option is None else None):
        results = [prepared(late, stream=option), tilefold.conv(late, w, bias, stream=option)]
    stream.synchronize()
    for y in results:
        assert_close(y, expected, 1e-3)


@pytest.mark.parametrize("kind", ["function", "layer", "frozen"])
def test_a_first_call_can_be_captured(layer, kind):
    x, w, bias, expected = layer
    module = torch.nn.Conv2d(32, 32, 3).cuda().half().requires_grad_(False)
    module.load_state_dict({"weight": w, "bias": bias})
    calls = {"function": lambda x: tilefold.conv(x, w, bias), "layer": tilefold.Conv(w, bias)}
    call = calls.get(kind) or convert(module, frozen=True)
    static, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = call(static)
    assert_close(call(x), expected, 1e-3)  # before the graph has ever packed the weights
    static.copy_(x)
    graph.replay()
    assert_close(y, expected, 1e-3)


def module_of(w, bias):
    module = torch.nn.Conv2d(32, 32, 3, device="cuda", dtype=torch.float16).requires_grad_(False)
    module.load_state_dict({"weight": w, "bias": bias})
    return convert(module, frozen=True)


def test_a_graph_of_a_frozen_layer_follows_its_weights_and_outlives_revert(layer):
    x, w, bias, expected = layer
    module, graph = module_of(w, bias), torch.cuda.CUDAGraph()
    module(x)
    with torch.cuda.graph(graph):
        y = module(x)
    for sign in (1, -1, 1):
        module.weight.data.copy_(sign * w), module.bias.data.copy_(sign * bias)
        graph.replay()
        assert_close(y, sign * expected, 1e-3)
    module.weight[3, 5, 1, 1] = 8
    expected = module(x)
    revert(module)
    gc.collect()
    torch.cuda.empty_cache()
    graph.replay()
    assert torch.equal(y, expected)


def test_a_frozen_layer_never_waits_and_each_stream_sees_a_change(layer):
    x, w, bias, expected = layer
    module, results = module_of(w, bias), []
    module(x), module.weight.data.neg_().neg_()
    for sign, stream in zip((-1, 1, -1), [torch.cuda.Stream(), torch.cuda.current_stream()] * 2, strict=False):
        with torch.cuda.stream(stream):
            module(x)  # so that PyTorch's allocator has this stream's memory
            torch.cuda.synchronize()
            torch.cuda._sleep(DELAY_CYCLES)
            module.weight.data.neg_(), module.bias.data.neg_()
            results.append((module(x), sign * expected))
            assert not stream.query()
        stream.synchronize()
    for pair in results:
        assert_close(*pair, 1e-3)


def test_memory_comes_from_pytorch_and_goes_back(layer):
    x, w, bias, _ = layer
    gc.collect()
    before = torch.cuda.memory_allocated()
    prepared = tilefold.Conv(w, bias)
    y = prepared(x)
    assert torch.cuda.memory_allocated() >= before + y.nbytes + 2 * w.nbytes
    del prepared, y
    assert torch.cuda.memory_allocated() <= before


def test_mixed_devices_and_frameworks_are_refused(layer):
    x, w, bias, _ = layer
    with pytest.raises(ValueError, match="x is on cuda"):
        tilefold.conv(x, w.cpu())
    with pytest.raises(TypeError, match="bias is a DLPack tensor"):
        tilefold.conv(x, w, Foreign(bias))


def test_dlpack(layer):
    x, w, bias, expected = layer
    assert_close(tilefold.Conv(Foreign(w), Foreign(bias))(Foreign(x)).tensor, expected, 1e-3)


def test_cupy(layer):
    cupy = pytest.importorskip("cupy")
    x, w, bias = (cupy.from_dlpack(tensor) for tensor in layer[:3])
    stream = cupy.cuda.Stream()
    results = [tilefold.conv(x, w, bias), tilefold.Conv(w, bias)(x, stream=stream)]
    stream.synchronize()
    for y in results:
        assert isinstance(y, cupy.ndarray)
        assert_close(y.get(), layer[3], 1e-3)


def test_jax(layer):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    x, w, bias = (jax.numpy.asarray(tensor.cpu().numpy()) for tensor in layer[:3])
    y = tilefold.conv(x, w, bias)
    assert isinstance(y, jax.Array)
    assert y.devices() == x.devices()
    assert_close(np.asarray(y), layer[3], 1e-3)


@pytest.mark.parametrize(("flag", "precision"), [("ieee", "fp32"), ("tf32", "tf32")])
def test_tf32_follows_cudnns_flag(layer, flag, precision):
    torch.backends.cudnn.conv.fp32_precision = flag
    x, w = torch.randn_like(layer[0].float()), torch.randn_like(layer[1].float())
    assert torch.equal(functional.conv2d(x, w), tilefold.conv(x, w, precision=precision))


def test_tf32_is_off_without_cudnn(layer, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    x, w = torch.randn_like(layer[0].float()), torch.randn_like(layer[1].float())
    assert_close(functional.conv2d(x, w), F.conv2d(x.double(), w.double()))


@pytest.mark.parametrize("frozen", [False, True])
def test_converted_model_under_autocast(frozen):
    model, x = network().requires_grad_(False), image()
    ours = convert(copy.deepcopy(model), frozen=frozen, memory_format=torch.channels_last).cuda()
    with torch.autocast("cuda"):
        y = ours(x.cuda())
    assert y.dtype == torch.float16
    assert_close(y, model(x), 3e-3)  # three layers
