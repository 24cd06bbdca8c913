"""Group norm and instance norm in a model that was converted to channels-last, against PyTorch's in float64."""

import copy
import pickle
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from helpers import BOUNDS, assert_close, channels_last, is_channels_last, needs_cuda, operators_in
from tilefold.torch import convert, revert
from tilefold.torch._ops import averages

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
needs_cl = pytest.mark.skipif(sys.platform == "win32" and not shutil.which("cl"), reason="Inductor needs MSVC")
pytestmark = pytest.mark.usefixtures("without_tf32")

# Channels that fill an access or not, many groups or one, and few pixels or enough for several rounds of a sum.
NORMS = {
    "groups": (lambda: nn.GroupNorm(32, 128), (2, 128, 33, 20)),
    "one_group": (lambda: nn.GroupNorm(1, 24, eps=0.1), (3, 24, 50)),
    "wide": (lambda: nn.GroupNorm(7, 2100), (2, 2100, 3, 4)),
    "no_parameters": (lambda: nn.GroupNorm(2, 12, affine=False), (1, 12, 6, 7)),
    "odd": (lambda: nn.InstanceNorm2d(21, affine=True), (3, 21, 15, 13)),
    "two_channels": (lambda: nn.InstanceNorm3d(2), (2, 2, 12, 20, 21)),
    "one_channel": (lambda: nn.InstanceNorm1d(1, affine=True), (5, 1, 4000)),
    "many_samples": (lambda: nn.InstanceNorm2d(40, affine=True), (700, 40, 3, 5)),
    "long": (lambda: nn.InstanceNorm3d(32, affine=True), (1, 32, 50, 160, 161)),
}


def converted(norm):
    return convert(nn.Sequential(nn.Conv1d(1, 1, 1), norm), memory_format=torch.channels_last)[1]


def pair_of(name, dtype=torch.float32):
    """Ours, and PyTorch's in float64."""
    norm = NORMS[name][0]().to("cuda", dtype)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return converted(copy.deepcopy(norm)), norm.double()


def input_of(name, dtype=torch.float32):
    shape = NORMS[name][1]
    means = torch.randn(*shape[:2], *[1] * (len(shape) - 2), device="cuda")
    return channels_last((torch.randn(shape, device="cuda") * 3 + means).to(dtype))


def both_passes(norm, x, dy):
    x = x.detach().requires_grad_()
    y = norm(x)
    return y, *torch.autograd.grad(y, [x, *norm.parameters()], dy.to(y.dtype))


@needs_cuda
@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, False), (torch.bfloat16, False), (torch.float16, True)], ids=str
)
def test_both_passes_are_right_reproducible_and_channels_last(name, dtype, autocast):
    (ours, exact), x = pair_of(name, torch.float32 if autocast else dtype), input_of(name, dtype)
    dy = ((torch.randn_like(x) + 0.25 + x / 8) / 64).contiguous()  # so that no sum cancels, or overflows fp16
    with torch.autocast("cuda", enabled=autocast):
        results, operators = operators_in(lambda: both_passes(ours, x, dy))
        again = both_passes(ours, x, channels_last(dy))
        assert results[0].dtype == revert(copy.deepcopy(ours))(x).dtype
    assert not [each for each in operators.split() if each.startswith("aten::") and each.endswith("_norm")]
    assert results[0].stride() == results[1].stride() == x.stride()
    assert all(map(torch.equal, results, again))
    for mine, theirs in zip(results, both_passes(exact, x.double(), dy), strict=True):
        assert_close(mine, theirs, BOUNDS[mine.dtype])


@needs_cuda
def test_a_large_mean_or_an_outlier_does_not_swamp_the_variance():
    (ours, exact), x = pair_of("long"), input_of("long")
    x[:, :16] += 300
    x[:, 16:, 0, 0, 0] = 1e4
    with torch.no_grad():
        assert_close(ours(x), exact(x.double()))


@needs_cuda
def test_a_constant_gives_the_bias_and_a_nan_stays_in_its_group():
    (ours, _), x = pair_of("groups"), input_of("groups")
    x[0, :4], x[1, 5, 3, 3] = 7.3, torch.nan
    y = ours(x)
    assert torch.equal(y[0, :4], ours.bias[:4, None, None].expand_as(y[0, :4]))
    assert y[1, 4:8].isnan().all()
    assert y.isnan().sum() == y[1, 4:8].numel()


@needs_cuda
@pytest.mark.parametrize("name", ["groups", "odd"])
def test_second_derivatives_of_a_norm_that_is_used_twice(name):
    def penalty(norm, x):
        tensors = [x.requires_grad_(), *norm.parameters()]
        slopes = torch.autograd.grad(norm(norm(x).tanh()).sin().sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in slopes), tensors)

    (ours, exact), x = pair_of(name), input_of(name)
    theirs = penalty(revert(copy.deepcopy(ours)), x.clone())
    for mine, other, truth in zip(penalty(ours, x.clone()), theirs, penalty(exact, x.double()), strict=True):
        assert (mine - truth).norm() <= max(3 * (other - truth).norm(), 1e-5 * truth.norm())


@needs_cuda
def test_a_graph_and_offloaded_tensors_give_the_same_bits():
    (ours, _), x = pair_of("groups"), input_of("groups")
    dy, graph = torch.randn_like(x), torch.cuda.CUDAGraph()
    expected = [each.detach() for each in both_passes(ours, x, dy)]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous().cpu(), lambda t: t.cuda()):
        assert all(map(torch.equal, both_passes(ours, x, dy), expected))
    with torch.no_grad(), torch.cuda.graph(graph):
        y = ours(x)
    graph.replay()
    assert torch.equal(y, expected[0])


@devices
def test_all_other_calls_are_pytorchs(device, monkeypatch):
    def check(norm, x):
        ours = converted(copy.deepcopy(norm.to(x)))
        assert torch.equal(ours(x), norm(x if x.is_cuda else x.contiguous()))
        assert all(map(torch.equal, ours.buffers(), norm.buffers()))

    x = channels_last(torch.randn(4, 4, 5, 6, device=device))
    for other in (x.contiguous(), x[:, :, 1:], x.double(), x[:, :, 0, 0], x[:0]):
        check(nn.GroupNorm(2, 4), other)
    check(nn.InstanceNorm2d(4, track_running_stats=True), x)
    check(nn.InstanceNorm3d(4), x)  # which has no batch
    with pytest.raises(RuntimeError, match="weight"):
        converted(nn.GroupNorm(2, 6)).to(device)(x)
    monkeypatch.setattr(nn.GroupNorm, "forward", lambda self, input: input + 1)
    check(nn.GroupNorm(2, 4), x)


class OwnCall(nn.GroupNorm):
    def forward(self, x):
        return nn.functional.group_norm(x, self.num_groups)


@pytest.mark.parametrize("norm", [nn.GroupNorm(2, 8), OwnCall(2, 8), nn.InstanceNorm2d(8), nn.BatchNorm2d(8)], ids=repr)
def test_a_large_mean_costs_no_accuracy_on_the_cpu(norm):
    x = 50 + 0.02 * torch.randn(2, 8, 64, 64)
    assert torch.equal(converted(copy.deepcopy(norm))(channels_last(x)), norm(x))


BARE = {
    "group": lambda y: F.group_norm(y, 2),
    "group, by keyword": lambda y: torch.group_norm(input=y, num_groups=2),
    "batch": lambda y: F.batch_norm(y, None, None, training=True),
    "batch, by torch": lambda y: torch.batch_norm(y, None, None, None, None, True, 0.1, 1e-5, False),
}


class Bare(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.conv = name, nn.Conv2d(8, 8, 1, bias=False)
        nn.init.dirac_(self.conv.weight)

    def forward(self, x):
        return BARE[self.name](self.conv(x))


@pytest.mark.parametrize(("fuse", "grad"), [(True, True), (True, False), (False, False)])
@pytest.mark.parametrize("name", BARE)
def test_a_large_mean_costs_no_accuracy_in_a_models_own_call(name, fuse, grad):
    model, x = Bare(name), 50 + 0.02 * torch.randn(2, 8, 64, 64)
    ours = pickle.loads(pickle.dumps(convert(copy.deepcopy(model), fuse=fuse, memory_format=torch.channels_last)))
    with torch.set_grad_enabled(grad):
        y, operators = operators_in(lambda: ours(x))
    assert "aten::conv" not in operators
    assert_close(y, model.double()(x.double()), 3e-4)
    assert not torch._C._len_torch_function_stack()


class Normed(nn.Module):
    """A block with no convolution."""

    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, x):
        return self.apply_norm(x)

    def apply_norm(self, x):
        return BARE[self.name](x)


class Deep(Bare):
    def __init__(self, name, way=lambda function, x: function(x)):
        super().__init__(name)
        self.stages, self.way = nn.ModuleList([nn.Sequential(Bare(name), nn.Identity()), Normed(name)]), way

    def forward(self, x):
        return self.way(self._part, self.conv(x))

    def _part(self, x):
        return BARE[self.name](x).sin()


class Picky(Deep):
    def forward(self, x):
        return self.stages[1](self.conv(x)) if type(self.stages[1]) is Normed else None


def with_a_large_mean(model):
    x = 50 + 0.02 * torch.randn(2, 8, 64, 64)
    return convert(copy.deepcopy(model), memory_format=torch.channels_last), model.double(), x


@pytest.mark.parametrize("kind", [Deep, Picky])
@pytest.mark.parametrize("name", BARE)
def test_a_large_mean_costs_no_accuracy_in_a_block_that_is_called_alone(name, kind):
    model = kind(name, None)
    ours, exact, x = with_a_large_mean(model)
    for twin in (ours, pickle.loads(pickle.dumps(ours))):
        assert_close(twin.stages[0][0](x), exact.stages[0][0](x.double()), 3e-4)
        assert_close(twin.stages[1](twin.conv(x)), exact.stages[1](x.double()), 3e-4)
    if kind is Deep:
        assert_close(ours.stages[1].apply_norm(ours.conv(x)), exact.stages[1](x.double()), 3e-4)
    else:
        assert_close(ours(x), exact(x.double()), 3e-4)
    with pytest.raises((TypeError, AttributeError)):
        ours.stages[1](None)
    assert not torch._C._len_torch_function_stack()
    for module, original in zip(revert(ours).modules(), model.modules(), strict=True):
        assert (type(module), module._forward_hooks, module._forward_pre_hooks) == (type(original), {}, {})


class Recomputed(torch.autograd.Function):
    """A model's own checkpoint."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, dy):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return None, torch.autograd.grad(ctx.function(x), x, dy)[0]


CHECKPOINTS = {
    "by hooks": lambda function, x: checkpoint(function, x, use_reentrant=False),
    "reentrant": lambda function, x: checkpoint(function, x, use_reentrant=True),
    "its own": Recomputed.apply,
    "nested": lambda function, x: Recomputed.apply(lambda x: checkpoint(function, x, use_reentrant=False), x),
}


@pytest.mark.parametrize("way", CHECKPOINTS)
@pytest.mark.parametrize("name", ["group", "batch"])
def test_a_checkpoint_repeats_the_same_norm(name, way):
    ours, _, x = with_a_large_mean(Deep(name))
    dy, gradients = torch.randn_like(x), []
    for each in (ours.way, CHECKPOINTS[way]):
        ours.way, given = each, x.clone().requires_grad_()
        ours(given).backward(dy)
        gradients.append(given.grad)
    assert torch.equal(*gradients)
    assert not torch._C._len_torch_function_stack()


TRACERS = {
    "jit": lambda model, x: torch.jit.trace(model, x),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", ["group", "batch"])
def test_a_large_mean_costs_no_accuracy_in_a_traced_program(name, tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no TorchScript")
    ours, exact, x = with_a_large_mean(nn.Sequential(Bare(name)))
    assert_close(TRACERS[tracer](ours, torch.randn_like(x))(x), exact(x.double()), 3e-4)
    assert not torch._C._len_torch_function_stack()


def test_batch_norm_of_ordinary_values_stays_channels_last():
    assert is_channels_last(converted(nn.BatchNorm2d(8))(channels_last(torch.randn(2, 8, 20, 20) + 1)))


class InFloat32(nn.GroupNorm):
    def forward(self, x):
        return 2 * super().forward(x.float()).to(x.dtype)


@devices
def test_a_model_with_norms_and_its_copies(device):
    layers = [nn.Conv2d(3, 8, 3), InFloat32(2, 8), nn.ReLU(True), nn.Conv2d(8, 8, 3), nn.InstanceNorm2d(8), nn.Tanh()]
    model, x = nn.Sequential(*layers).to(device), torch.randn(2, 3, 12, 12, device=device, requires_grad=True)
    ours = convert(copy.deepcopy(model), memory_format=torch.channels_last)
    dy = torch.randn(2, 8, 8, 8, device=device)
    expected = model(x), *torch.autograd.grad(model(x), x, dy)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    for call in (ours, pickle.loads(pickle.dumps(ours)), compiled, lambda x: checkpoint(ours, x, use_reentrant=False)):
        for pair in zip((call(x), *torch.autograd.grad(call(x), x, dy)), expected, strict=True):
            assert_close(*pair)
    assert device == "cpu" or is_channels_last(ours(x))
    assert list(ours.state_dict()) == list(model.state_dict())
    assert list(map(type, revert(ours))) == list(map(type, model))
    assert type(convert(ours)[1]) is InFloat32


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.pool = nn.Conv2d(4, 8, 3), nn.AvgPool2d(7, 1, 3)

    def forward(self, x):
        y = self.conv(x)
        return self.pool(y) + F.avg_pool2d(input=y, kernel_size=3, stride=1, padding=(1, 1))


@devices
@pytest.mark.parametrize("way", ["eager", "checkpointed", pytest.param("compiled", marks=needs_cl)])
def test_a_padded_average_has_the_right_gradient(device, way, monkeypatch):
    averages.mend()
    monkeypatch.setattr(averages, "DEVICES", {device})
    model, x = Averaging().to(device), torch.randn(2, 4, 12, 12, device=device, requires_grad=True)
    ours, dy = convert(copy.deepcopy(model), memory_format=torch.channels_last), torch.randn(2, 8, 10, 10).to(device)
    ours = torch.compile(ours, backend="tilefold") if way == "compiled" else ours
    y = checkpoint(ours, x, use_reentrant=False) if way == "checkpointed" else ours(x)
    assert_close(*(torch.autograd.grad(each, x, dy)[0] for each in (y, model(x))))
