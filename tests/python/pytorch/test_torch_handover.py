"""What runs in PyTorch runs converted, with the same result, whether the kernels serve it or PyTorch does."""

import copy
import functools
import itertools
import os
import pickle
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import tilefold.torch
from helpers import DEVICES, assert_close, channels_last, needs_jit_trace, operators_in
from tilefold.torch import convert, functional, revert

pytestmark = pytest.mark.usefixtures("without_tf32")
devices = pytest.mark.parametrize("device", DEVICES)


def network():
    layers = [nn.Conv2d(2, 4, 2, padding="same"), nn.GroupNorm(2, 4), nn.Tanh(), nn.ConvTranspose2d(4, 2, 3, padding=1)]
    return nn.Sequential(*layers)


def runs_on_the_kernels(model, x):
    with torch.no_grad():
        return "aten::conv" not in operators_in(lambda: model(x))[1]


def second_derivative_of_an_l1_loss(model, x):
    (slope,) = torch.autograd.grad(F.l1_loss(model(x), x.detach()), model[0].weight, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), model[3].weight)[0]


def penalty_through_cat_and_abs(model, x):
    (slope,) = torch.autograd.grad(torch.cat([x, model(x)], 1).abs().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), model[0].weight)[0]


def zero_gradient(model, x):
    return torch.autograd.grad(torch.cat([x, model(x), model[:2](x)], 1).sgn().sum(), x)[0]


def vmap_over_grad(model, x):
    y = model(x)
    return torch.vmap(lambda dy: torch.autograd.grad(y, x, dy, retain_graph=True)[0])(torch.stack([y, y * y]).detach())


def tangent_in_the_backward_pass(model, x):
    y = model[3](model[0](x))
    with torch.autograd.forward_ad.dual_level():
        (dx,) = torch.autograd.grad(y, x, torch.autograd.forward_ad.make_dual(x.detach(), x.detach().sin()))
        return torch.autograd.forward_ad.unpack_dual(dx).tangent


def per_sample_gradients(model, x):
    call_for_per_sample_grads(model[0])(x).square().sum().backward()
    return model[0].weight.grad_sample


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    return torch.tensor(counter.get_total_flops())


def wrapped_bias(model, x):
    bias = model[0].bias.detach()
    return torch.func.functional_call(model[0], {"bias": TwoTensor(bias, 2 * bias)}, x.detach()).b


def wrapped_gradient(model, x):
    y = model[0](x)
    return torch.autograd.grad(y, x, TwoTensor(y.detach(), y.detach().sin()))[0].b


class Doubling(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return 2 * result if function in (F.conv2d, F.conv_transpose2d, F.group_norm) else result


def under_a_mode(model, x):
    with Doubling():
        return model(x)


class Negating(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return -result if function is F.conv2d else result


USES = {
    "vectorised jacobian": lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
    "vectorised hessian": lambda m, x: torch.autograd.functional.hessian(
        lambda x: m[0](x).sin().sum(), x, vectorize=True
    ),
    "symbolic trace": lambda model, x: torch.fx.symbolic_trace(model)(x),
    "symbolic trace of a layer": lambda model, x: torch.fx.symbolic_trace(model[0])(x),
    "subclass": lambda model, x: model(x.as_subclass(Negating)),
    "float64": lambda model, x: model.double()(x.double()),
    "negated view": lambda model, x: model(torch.complex(x, x).conj().imag),
}
USES |= {
    use.__name__: use
    for use in (
        *(second_derivative_of_an_l1_loss, penalty_through_cat_and_abs, zero_gradient, vmap_over_grad),
        *(tangent_in_the_backward_pass, per_sample_gradients, flops, wrapped_bias, wrapped_gradient, under_a_mode),
    )
}


@devices
@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore::DeprecationWarning")
@pytest.mark.parametrize("options", [{}, {"frozen": True, "memory_format": torch.channels_last}], ids=["plain", "fast"])
@pytest.mark.parametrize("name", USES)
def test_a_use_of_the_model_gives_the_same(name, options, device):
    model, x = network().to(device), torch.randn(2, 2, 4, 4, device=device, requires_grad=True)
    ours = convert(copy.deepcopy(model), **options)
    assert_close(USES[name](ours, x), USES[name](model, x), 1e-4)  # derivatives through a norm cancel


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.last = network(), nn.Conv2d(2, 2, 1)

    def forward(self, x):
        return self.last(self.body(x) + x).relu()


def forward_flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return torch.tensor(counter.get_total_flops())


def with_other_weights(model, x):
    model(x)
    return torch.func.functional_call(model, {name: 2 * each for name, each in model.named_parameters()}, x)


INFERENCE = {name: USES[name] for name in ("symbolic trace", "subclass", "float64", "negated view", "under_a_mode")} | {
    "export": lambda model, x: torch.export.export(model, (x,)).module()(x + 1),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module()(x + 1),
    "trace": lambda model, x: torch.jit.trace(model, x)(x + 1),
    "script": lambda model, x: torch.jit.script(model)(x),
    "make_fx": lambda model, x: make_fx(model)(x)(x + 1),
    "compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True)(x),
    "vmap": lambda model, x: torch.vmap(model)(x[:, None]),
    "meta": lambda model, x: torch.tensor(model.to("meta")(x.to("meta")).shape),
    "pickle": lambda model, x: pickle.loads(pickle.dumps(model))(x),
    "flops": forward_flops,
    "other weights": with_other_weights,
}


@devices
@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("options", [{}, {"frozen": True, "memory_format": torch.channels_last}], ids=["plain", "fast"])
@pytest.mark.parametrize("name", INFERENCE)
def test_a_use_of_a_fused_model_gives_the_same(name, options, device, no_grad):
    if name in ("trace", "script") and not hasattr(torch.jit, name):
        pytest.skip("this PyTorch has no TorchScript")
    torch._dynamo.reset()
    model, x = Block().to(device), torch.randn(2, 2, 4, 4, device=device)
    ours = convert(copy.deepcopy(model), **options)
    assert "tilefold.graph" in operators_in(lambda: ours(x))[1]
    assert_close(INFERENCE[name](ours, x), INFERENCE[name](model, x))


def test_a_zero_gradient_through_carafe_and_a_zero_tensor_as_input():
    x = torch.randn(2, 3, 6, 6, requires_grad=True)
    torch.cat([x, tilefold.torch.carafe(x, torch.rand(2, 9, 6, 6), 3, 1, 1)], 1).sgn().sum().backward()
    assert not x.grad.any()
    zeros, w = torch._efficientzerotensor(2, 6, 6, 6)[:, 3:], torch.ones(1, 3, 1, 1)
    assert not tilefold.conv(zeros, w).any()
    assert not functional.conv2d(zeros, w).any()


def test_subclasses_traces_and_a_default_device_keep_the_kernels():
    model, x = convert(nn.Sequential(nn.Conv2d(2, 2, 3), nn.ConvTranspose2d(2, 2, 3))), torch.randn(1, 2, 5, 5)
    assert runs_on_the_kernels(model, x.as_subclass(Negating))
    assert type(model(x.as_subclass(Negating))) is Negating
    assert runs_on_the_kernels(torch.fx.symbolic_trace(model), x)
    with torch.device("cpu"):
        assert runs_on_the_kernels(model, x)


def test_the_profiler_names_both_passes():
    model = convert(nn.Sequential(nn.Conv1d(2, 2, 3), nn.ConvTranspose1d(2, 2, 3)))
    names = set(operators_in(lambda: model(torch.ones(1, 2, 5)).sum().backward())[1].split())
    assert {f"tilefold.conv{kind}1d{way}" for kind in ("", "_transpose") for way in ("", "_backward")} <= names


@pytest.mark.parametrize(("dtype", "taps"), [(torch.float64, 3), (torch.complex64, 3), (torch.float32, 70001)], ids=str)
def test_what_only_the_reference_would_run_is_pytorchs(dtype, taps):
    x, w = torch.randn(1, 1, taps + 2, dtype=dtype), torch.randn(1, 1, taps, dtype=dtype, requires_grad=True)
    y, operators = operators_in(lambda: functional.conv1d(x, w))
    assert "aten::conv1d" in operators
    assert torch.equal(y, F.conv1d(x, w))
    assert y.requires_grad


def test_a_bad_input_raises_pytorchs_error():
    with pytest.raises(RuntimeError, match="to have 2 channels, but got 3"):
        convert(nn.Conv1d(2, 2, 1))(torch.ones(1, 3, 4))


@devices
@pytest.mark.parametrize("vendor_library", [True, False])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_outputs_and_input_gradients_have_pytorchs_strides(rank, vendor_library, device, monkeypatch):
    def strides(layer, x):
        y = layer(x)
        tensors = y, *[torch.autograd.grad(y, x, y.detach(), True, again)[0] for again in (False, True)]
        return [[step for step, extent in zip(t.stride(), t.shape, strict=True) if extent > 1] for t in tensors]

    monkeypatch.setattr(torch.backends.cudnn if device == "cuda" else torch.backends.mkldnn, "enabled", vendor_library)
    layouts = (lambda tensor: tensor, channels_last)
    geometries = [{"kernel_size": 1}, {"kernel_size": 2, "dilation": 2}, {"kernel_size": 3, "groups": 4}]
    for kind, geometry, of_w in itertools.product(("Conv", "ConvTranspose"), geometries, layouts):
        layer = getattr(nn, f"{kind}{rank}d")(4, 4, **geometry, device=device).requires_grad_(False)
        layer.weight.data = of_w(layer.weight.data)
        ours = convert(copy.deepcopy(layer))
        for batch, of_x in itertools.product((1, 2), layouts):
            x = of_x(torch.randn(batch, 4, *[4] * rank, device=device)).requires_grad_()
            assert strides(ours, x) == strides(layer, x), (layer, layer.weight.stride(), x.stride())


def hook(layer):
    layer.kept = layer.forward
    layer.forward = functools.partial(lambda layer, x: layer.kept(x), layer)


def hook_in_a_closure(layer):
    kept = layer.forward
    layer.forward = lambda x: kept(x)


def hook_in_a_registry(layer):
    layer.registry = type("Registry", (), {})()
    layer.registry.hooks = [functools.partial(print)]
    layer.registry.hooks[0].forward = layer.forward
    layer.forward = lambda x: layer.registry.hooks[0].forward(x)


def unhook(layer):
    layer.forward = vars(layer).pop("kept", layer.forward)


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
@pytest.mark.parametrize("hook", [hook, hook_in_a_closure, hook_in_a_registry])
def test_wrappers_around_forward_in_any_order(kind, hook):
    for steps in itertools.permutations((convert, convert, revert, hook, unhook)):
        layer, x, converted = kind(2, 2, 3), torch.randn(1, 2, 5), False
        expected = layer(x)
        for step in steps:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                step(layer)
            converted = step is convert or (converted and step is not revert)
            assert_close(layer(x), expected)
        assert runs_on_the_kernels(layer, x) == converted


@pytest.mark.parametrize("hook", [hook, hook_in_a_closure, hook_in_a_registry])
def test_wrappers_around_a_fused_models_forward_in_any_order(hook, no_grad):
    for steps in itertools.permutations((convert, revert, hook, unhook)):
        model, x, converted = nn.Sequential(nn.Conv1d(2, 2, 3), nn.Tanh()), torch.randn(1, 2, 5), False
        expected = model(x)
        for step in steps:
            step(model)
            converted = step is convert or (converted and step is not revert)
        y, operators = operators_in(functools.partial(model, x))
        assert_close(y, expected)
        assert ("tilefold.graph" in operators) == converted


def test_bound_methods_outlive_revert():
    model, x = network(), torch.randn(1, 2, 4, 4)
    methods = [each.forward for each in convert(model, memory_format=torch.channels_last)]
    expected = revert(model)(x)
    assert torch.equal(functools.reduce(lambda x, method: method(x), methods, x), expected)


@pytest.mark.parametrize("name", ["Conv2d.forward", "Conv2d._conv_forward", "ConvTranspose2d.forward"])
def test_a_later_patch_of_pytorchs_class_is_followed(name, monkeypatch):
    kind, method = name.split(".")
    layer = convert(getattr(nn, kind)(1, 1, 1))
    monkeypatch.setattr(getattr(nn, kind), method, lambda *_: "patched")
    assert layer(torch.ones(1, 1, 1, 1)) == "patched"


@needs_jit_trace
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Using padding='same'")
def test_torchscript():
    model, x = network(), torch.randn(1, 2, 4, 4)
    assert torch.equal(torch.jit.script(convert(copy.deepcopy(model), memory_format=torch.channels_last))(x), model(x))


@pytest.fixture
def mesh(monkeypatch):
    from torch.distributed.device_mesh import init_device_mesh

    if sys.platform != "linux":
        pytest.skip("PyTorch for Windows has no HashStore")
    monkeypatch.setitem(os.environ, "GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), world_size=1, rank=0)
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def test_dtensor(mesh):
    from torch.distributed.tensor import distribute_module, distribute_tensor

    layer, x = nn.Conv2d(2, 2, 2, stride=2), torch.randn(1, 2, 4, 4)
    ours = distribute_module(convert(copy.deepcopy(layer), frozen=True), mesh)
    assert_close(ours(distribute_tensor(x, mesh)).full_tensor(), layer(x))


@pytest.mark.parametrize("sharded_first", [False, True])
def test_fully_shard(mesh, sharded_first):
    from torch.distributed.fsdp import FSDPModule, fully_shard

    model, x = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ConvTranspose2d(4, 2, 3)), torch.randn(1, 2, 5, 5)
    ours = copy.deepcopy(model)
    steps = [lambda: convert(ours, frozen=True), lambda: [fully_shard(each, mesh=mesh) for each in (*ours, ours)]]
    for step in reversed(steps) if sharded_first else steps:
        step()
    for _ in range(2):
        assert runs_on_the_kernels(ours, x)
        for each in (ours, model):
            each(x).sum().backward()
            torch.optim.SGD(each.parameters(), 0.01).step()
        with torch.no_grad():
            assert_close(ours(x), model(x))
    assert not runs_on_the_kernels(revert(ours), x)
    assert isinstance(ours[0], FSDPModule)
    assert_close(ours(x), model(x))
