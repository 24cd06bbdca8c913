"""The torch.compile back end. Most tests run the rewritten graph without Inductor, whose compilations are slow."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from helpers import assert_close, channels_last, is_channels_last, needs_cuda, operators_in
from test_torch_convert import Causal, image, network, norm
from test_torch_training import assert_all_close, assert_same_gradients, devices, gradients_of
from tilefold.torch import _compiler, convert, functional
from tilefold.torch._compiler.nodes import plain_name
from tilefold.torch._ops import kernels, registered


@pytest.fixture(autouse=True)
def _fresh(without_tf32):
    torch._dynamo.reset()


class Rewriting:
    """A back end that keeps the names of the calls which are left."""

    def __init__(self, then="eager"):
        self.then = torch._dynamo.lookup_backend(then)

    def __call__(self, module, inputs):
        _compiler.rewrite(module)
        graphs = [each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
        self.calls = [name for graph in graphs for node in graph.nodes if (name := plain_name(node))]
        return self.then(module, inputs)


def check(function, *shapes, grad=True):
    """Compares values, strides and gradients with eager mode's. Gives the calls that are left, but for our helpers."""
    backend = Rewriting()
    tensors = [torch.randn(shape, requires_grad=grad) for shape in shapes]
    results = [
        gradients_of(lambda f=f: f(*tensors), tensors) if grad else [f(*tensors)]
        for f in (torch.compile(function, backend=backend, fullgraph=True), function)
    ]
    assert_all_close(*results)
    assert results[0][0].stride() == results[1][0].stride()
    return [name for name in backend.calls if name == "_convolve" or (name[0] != "_" and name != "getitem")]


X, W, CHANNELS = (2, 8, 6, 7), (8, 8, 3, 3), (8,)
STATISTICS = torch.linspace(-1, 1, 8), torch.linspace(0.5, 2, 8)


def conv(x, w, bias=None):
    return F.conv2d(x, w / 8, bias, padding=1)


def residual_in_place(x, w):
    y = F.batch_norm(conv(x, w), *STATISTICS, w[0, :, 0, 0], w[1, :, 0, 0])
    y += x
    F.relu(y, inplace=True)
    return y


FUSED = {
    "bias": lambda x, w: w[:, 0, :1, :1] + conv(x, w, w[0, :, 0, 0]),
    "frozen batch norm by hand": lambda x, w: conv(x, w) * w[:1, :, :1, :1] + w[1:2, :, :1, :1],
    "batch norm, scale, residual": lambda x, w: F.batch_norm(conv(x, w), *STATISTICS) * 0.5 + x,
    "differences": lambda x, w: (conv(x, w, w[0, :, 0, 0]) - w[:, 0, :1, :1] - 0.25) * 1,
    "residual, bias": lambda x, w: conv(x, w) + x + w[:, 0, :1, :1],
    "batch norm, residual, relu": residual_in_place,
    "grouped transposed, batch norm": lambda x, w: F.batch_norm(
        F.conv_transpose2d(x, w[:, :4], stride=2, groups=2), *STATISTICS
    ),
    "residual, scale, activation": lambda x, w: F.leaky_relu((x + conv(x, w)) / 3, 0.25),
    "silu": lambda x, w: F.silu(F.dropout(conv(x, w), 0.5, training=False)),
    "gelu": lambda x, w: F.gelu(conv(x, w)),
    "hardtanh": lambda x, w: F.hardtanh(conv(x, w), -0.5, 0.25, inplace=True),
    "method": lambda x, w: conv(x, w).sigmoid(),
    "padding": lambda x, w: F.conv2d(F.pad(x, (2, 0, 0, 1)), w, stride=2, padding=(1, 0)),
    "same": lambda x, w: torch.conv2d(input=x, weight=w[..., :2], padding="same"),
    "upsampling": lambda x, w: conv(F.interpolate(x, scale_factor=2), w).relu(),
    "upsampling to a size, padding, groups": lambda x, w: F.conv2d(
        F.pad(F.interpolate(x, (18, 7), mode="nearest-exact"), (1, 0, 2, 0)), w[:, :4, :, :2], groups=2
    ),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", FUSED)
def test_neighbours_are_fused(name):
    tensors = (4, 8, 6, 7), W
    assert [call for call in check(FUSED[name], *tensors) if call != "div"] == ["_convolve"]


@pytest.mark.parametrize("name", [name for name in FUSED if "batch norm" in name])
def test_factors_are_fused_in_inference_whatever_the_weights_size(name):
    assert [call for call in check(FUSED[name], (1, 8, 2, 2), W, grad=False) if call != "div"] == ["_convolve"]


@devices
@pytest.mark.parametrize("training", [False, True])
def test_a_batch_norm_of_large_values_loses_nothing_in_float16(training, device):
    model = nn.Sequential(nn.Conv2d(64, 8, 3, bias=False).half(), nn.BatchNorm2d(8)).eval().to(device)
    model[1].running_var.fill_(1e8)
    x, backend = (1e4 * torch.randn(2, 64, 20, 20, device=device)).half(), Rewriting("aot_eager")
    with torch.set_grad_enabled(training):
        y = torch.compile(model, backend=backend, fullgraph=True)(x)
    assert_close(y, copy.deepcopy(model).double()(x.double()), 1e-3)
    assert ("batch_norm" in backend.calls) == training


def test_a_layer_does_not_move_past_a_change_to_a_factor_that_it_took():
    def function(x, w):
        factor = w[:, 0, :1, :1] * 2
        y = conv(x, w) * factor
        factor.zero_()
        return y.relu()

    assert check(function, X, W, grad=False)[-2:] == ["zero", "relu"]


def test_an_input_activation_is_fused_where_it_would_be_a_pass_of_its_own():
    def block(x, w):
        x = F.conv1d(F.pad(F.leaky_relu(x, 0.1), (2, 0)), w) + x
        return F.conv1d(F.interpolate(x.relu(), scale_factor=2), w)

    assert check(block, (2, 8, 9), (8, 8, 3), grad=False) == ["_convolve"] * 2


def input_changes_before_the_sum(x, w):
    x = x * 2
    y = conv(x, w)
    x[0].zero_()
    return y + x


def input_changes_after_its_padding(x, w):
    x = x * 2
    padded = F.pad(x, (1, 1))
    x.mul_(3)
    return F.conv2d(padded, w)


def activation_changes_the_skip(x, w):
    x = x * 2
    return torch.cat([x, conv(F.relu(x, inplace=True), w)], 1)


def sum_changes_the_other(x, w):
    total = x * 2
    half = total[:1]
    total += conv(x, w)
    return half


def changed_through_a_view(x, w):
    y = conv(x, w) ** 2
    y.view(2, -1)[:, :5] = 0
    return conv(y, w)


def changed_after_its_activation(x, w):
    return F.leaky_relu(conv(x, w)).add_(1)


def activation_without_gradient(x, w):
    y = conv(x, w)
    with torch.no_grad():
        y = y.relu()
    return conv(y + x, w)


KEPT = {
    "reflection": lambda x, w: conv(F.pad(x, (1, 1, 1, 1), "reflect"), w),
    "padding with ones": lambda x, w: conv(F.pad(x, (1, 1), value=1.0), w),
    "cropping": lambda x, w: conv(F.pad(x, (-1, 1)), w),
    "padding of a transposed layer": lambda x, w: F.conv_transpose2d(F.pad(x, (1, 1)), w),
    "bilinear": lambda x, w: conv(F.interpolate(x, scale_factor=2, mode="bilinear"), w),
    "nearly twice": lambda x, w: conv(F.interpolate(x, scale_factor=2.1), w),
    "upsampling and a stride": lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2), w, stride=2),
    "upsampling and wide padding": lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2), w, padding=3),
    "two users": lambda x, w: (y := conv(x, w)).relu() + y,
    "twice itself": lambda x, w: (y := conv(x, w)) + y,
    "alpha": lambda x, w: torch.add(conv(x, w), x, alpha=2),
    "broadcast": lambda x, w: conv(x, w) + x[:1],
    "a term for each column": lambda x, w: conv(x[..., :1].expand(-1, -1, -1, 8), w) + w[0, :, 0, 0],
    "reciprocal": lambda x, w: torch.div(2, conv(x, w).sigmoid()),
    "sum after scale": lambda x, w: conv(x, w) * 0.5 + x,
    "a number for a bias": lambda x, w: conv(x, w) + 1,
    "difference from a number": lambda x, w: 1 - conv(x, w, w[0, :, 0, 0]),
    "padding and cropping": lambda x, w: conv(F.pad(x, (-1, 0, 1, 1)), w),
    "padding of the channels": lambda x, w: conv(F.pad(x[:, :6], (1, 1, 0, 0, 2, 0)), w),
    "padding, then upsampling": lambda x, w: conv(F.interpolate(F.pad(x, (1, 0, 0, 1)), scale_factor=(2, 1)), w),
    "sum after activation": lambda x, w: conv(x, w).relu() + x,
    "batch norm after sum": lambda x, w: F.batch_norm(conv(x, w) + x, *STATISTICS),
    "batch statistics": lambda x, w: F.batch_norm(conv(x, w), None, None, training=True),
    "tanh form of gelu": lambda x, w: F.gelu(conv(x, w), approximate="tanh"),
    "view": lambda x, w: (conv(x, w) ** 2).view(2, -1),
    "as_strided": lambda x, w: F.max_pool2d(conv(x, w), 2).as_strided((5,), (3,)),
    "contiguous, view": lambda x, w: conv(x, w).permute(0, 2, 3, 1).contiguous().view(-1, 8),
    "squeeze_": lambda x, w: conv(conv(x, w), w[:1]).squeeze_(1),
    "chunks": lambda x, w: conv(x, w).chunk(2, 1)[1],
    "unbatched": lambda x, w: conv(conv(x, w)[0], w).view(-1),
    "channels-last": lambda x, w: conv(channels_last(x), w).sin(),
    "checkpoint": lambda x, w: checkpoint(conv, conv(x, w), w, use_reentrant=False).view(-1),
}
KEPT |= {
    function.__name__: function
    for function in (
        input_changes_after_its_padding,
        activation_changes_the_skip,
        sum_changes_the_other,
        changed_through_a_view,
        changed_after_its_activation,
        activation_without_gradient,
    )
}


@pytest.mark.parametrize("name", KEPT)
def test_the_model_cannot_tell(name):
    assert "_convolve" in check(KEPT[name], X, W)


def test_a_layer_does_not_move_past_a_change_to_its_input():
    assert "add" in check(input_changes_before_the_sum, X, W, grad=False)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_tensors_are_channels_last_between_layers_both_ways(rank, monkeypatch):
    kind = {name: getattr(nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose", "InstanceNorm")}
    model = nn.Sequential(
        kind["Conv"](2, 8, 3, bias=False),
        norm(kind["InstanceNorm"], 8, affine=True),
        nn.LeakyReLU(inplace=True),
        kind["ConvTranspose"](8, 8, 2, 2),
        norm(lambda channels: nn.GroupNorm(2, channels), 8),
        nn.SiLU(),
        kind["Conv"](8, 3, 1),
    )
    seen, run = [], kernels.backward
    monkeypatch.setattr(kernels, "backward", lambda dy, x, *rest: seen.append((dy, x)) or run(dy, x, *rest))
    backend = Rewriting("aot_eager")
    assert_same_gradients(torch.compile(model, backend=backend, fullgraph=True), model, torch.randn(2, 2, *[6] * rank))
    assert backend.calls == ["_convolve", "_normalize", "leaky_relu", "_convolve", "_normalize", "silu", "_convolve"]
    assert [is_channels_last(tensor) for pair in seen for tensor in pair] == [False, True, True, True, True, False]


def test_a_norm_of_an_empty_batch_is_pytorchs():
    assert check(lambda x, w: F.group_norm(conv(x, w), 2), (0, *X[1:]), W)[-2:] == ["_convolve", "group_norm"]


def test_converted_layers_and_our_functional_calls_are_fused_too():
    layer = convert(Causal(8, 8, 3))
    calls = check(lambda x, w: functional.conv1d(layer(x).tanh(), w, padding=1) + x, (2, 8, 9), (8, 8, 3))
    assert calls == ["_convolve"] * 2


def test_dynamic_shapes():
    model, backend = nn.Sequential(nn.Upsample(scale_factor=2), network(), nn.GroupNorm(1, 2)), Rewriting("aot_eager")
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for x, stance in ((image(), "default"), (torch.randn(4, 3, 9, 5), "fail_on_recompile")):
            with torch.compiler.set_stance(stance):
                assert_close(compiled(x), model(x))
    assert not {"interpolate", "batch_norm", "relu", "tanh"} & set(backend.calls)


def test_dynamic_shapes_in_training():
    def function(x, w):
        y = F.batch_norm(conv(F.interpolate(x, scale_factor=2), w), *STATISTICS).relu()
        return F.conv2d(F.pad(y, (2, 0, 2, 0)), w) + y

    backend, w = Rewriting("aot_eager"), nn.Parameter(torch.randn(W))
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    for shape, stance in (((2, 8, 6, 7), "default"), ((3, 8, 9, 5), "fail_on_recompile")):
        tensors = [torch.randn(shape, requires_grad=True), w]
        with torch.compiler.set_stance(stance):
            assert_all_close(*(gradients_of(functools.partial(f, *tensors), tensors) for f in (compiled, function)))
    assert not {"interpolate", "batch_norm", "relu", "pad", "add"} & set(backend.calls)


def test_autocast_inside_the_graph():
    def function(x, w):
        with torch.autocast("cpu", torch.float16):
            y = conv(x, w).relu()
        return conv(y + x, w)

    x, w, backend = torch.randn(X), torch.randn(W), Rewriting("aot_eager")
    assert_close(torch.compile(function, backend=backend, fullgraph=True)(x, w), function(x, w), 1e-3)
    assert backend.calls.count("_convolve") == 2


def test_float64_is_left_to_pytorch():
    backend = Rewriting()
    torch.compile(conv, backend=backend)(torch.randn(X).double(), torch.randn(W).double())
    assert backend.calls == ["div", "conv2d"]


# Inductor need not probe the C++ compiler, since it has no kernel to write. Its cache would hide our changes.
QUICKLY = {"cpp.vec_isa_ok": False, "fx_graph_cache": False}


@devices
def test_training_with_inductor(device):
    model = nn.Sequential(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(2, 8, 3), nn.ConvTranspose1d(8, 2, 2, 2)).to(device)
    compiled = torch.compile(copy.deepcopy(model), backend="tilefold", fullgraph=True, options=QUICKLY)
    x = torch.randn(2, 2, 9, device=device)
    assert_same_gradients(compiled, model, x)
    if torch.__version__ >= "2.11":
        assert "tilefold::" not in operators_in(lambda: compiled(x.requires_grad_()).sum().backward())[1]


@pytest.mark.parametrize(("device", "graphs"), [("cpu", False), pytest.param("cuda", True, marks=needs_cuda)])
def test_inductors_freezing_packs_once(device, graphs):
    registered._kept.clear()
    model = nn.Sequential(nn.Conv2d(3, 12, 3), norm(nn.BatchNorm2d, 12), nn.ReLU(), nn.Conv2d(12, 2, 1, bias=False))
    model, x = model.eval().to(device), image().to(device)
    compiled = torch.compile(model, backend="tilefold", options=QUICKLY | {"triton.cudagraphs": graphs})
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        expected = model(x)
        for _ in range(4):
            assert_close(compiled(x), expected)
    assert [bool(kept.packed.bytes) for each in registered._kept.values() for kept in each.values()] == [True] * 2


def test_options_are_checked_by_inductor():
    with pytest.raises(Exception, match="Unexpected optimization option colour"):
        torch.compile(network(), backend="tilefold", options={"colour": 1})(image())
