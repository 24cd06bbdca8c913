"""Gradients of the functional calls and of converted models are PyTorch's, and work with the rest of PyTorch."""

import copy
import io
import itertools
import os
import pickle
import sys
from datetime import timedelta

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from helpers import ACTIVATIONS, BOUNDS, assert_close, cases, channels_last, is_channels_last, needs_cuda, operators_in
from test_torch_convert import LAYERS, image, network
from tilefold.torch import convert, functional
from tilefold.torch._ops import autograd, composite
from tilefold.torch._ops.recipe import Geometry, Recipe, to_text

ALLOCATIONS = {"aten::empty", "aten::empty_strided", "aten::new_empty_strided"}
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


pytestmark = pytest.mark.usefixtures("without_tf32")


def gradients_of(call, tensors):
    y = call()
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return y, *torch.autograd.grad(y, list(tensors), dy)


def assert_all_close(ours, theirs, bound=1e-5):
    for pair in zip(ours, theirs, strict=True):
        assert_close(*pair, bound)


def assert_same_gradients(ours, model, x, bound=1e-5):
    """Of a converted model, or a compiled one, and the model itself."""
    x = x.detach().requires_grad_()
    assert_all_close(*[gradients_of(lambda m=m: m(x), [x, *m.parameters()]) for m in (ours, model)], bound)


def recipe_of(case):
    options = case.options
    extra = options.get("output_padding", 0)
    geometry = (case.transposed, options["stride"], options["padding"], extra, options["dilation"], options["groups"])
    after = (options["activation"], None, options["input_activation"], options["output_scale"])
    return Recipe(Geometry(*geometry), *after)


@settings(max_examples=60)
@given(cases(torch.float32, channels=(1, 3, 8)))
def test_random_layers_with_all_that_can_be_fused(case):
    tensors = case.x, case.w, case.bias, case.residual
    leaves = [each.requires_grad_() for each in tensors if each is not None]
    ours = gradients_of(lambda: autograd.convolve(*tensors, recipe_of(case), False), leaves)
    # A sum of few terms, or of saturated ones, is no measure of the rounding of each.
    for mine, theirs in zip(ours, gradients_of(case.expected, leaves), strict=True):
        torch.testing.assert_close(
            mine.double(), theirs.double(), rtol=1e-5, atol=1e-5 * max(theirs.abs().max().item(), 1)
        )


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("name", ["conv1d", "conv_transpose2d"])
def test_first_and_second_derivatives(name, activation):
    rank, geometry = int(name[-2]), {"stride": 2, "padding": 1, "groups": 2}
    tensors = [torch.randn(shape, requires_grad=True) for shape in [(2, 4, *[4] * rank), (4, 2, *[2] * rank), (4,)]]

    def derivatives(y):
        first = torch.autograd.grad(y.sin().sum(), tensors, create_graph=True)
        return *first, *torch.autograd.grad(sum(each.square().sum() for each in first), tensors)

    ours, operators = operators_in(
        lambda: derivatives(getattr(functional, name)(*tensors, **geometry, activation=activation))
    )
    assert "aten::conv" not in operators
    exact = ACTIVATIONS[activation](getattr(F, name)(*[each.double() for each in tensors], **geometry))
    assert_all_close(ours, derivatives(exact))


@devices
def test_gradient_penalty(device):
    def penalty(model):
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.Tanh(), nn.ConvTranspose2d(4, 2, 3), nn.Tanh()).to(device)
    x = image().to(device).requires_grad_()
    ours, operators = operators_in(lambda: penalty(convert(copy.deepcopy(model))))
    assert "aten::conv" not in operators
    assert_all_close(ours, penalty(model))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("batch", [(), (2,)])
def test_kinds_of_layer(name, batch):
    models = []
    for _ in range(2):  # the older weight norm cannot be copied
        torch.manual_seed(0)
        models.append(nn.Sequential(LAYERS[name](), nn.ReLU(inplace=True)))
    x = torch.randn(*batch, 4, *[5] * len(models[0][0].kernel_size))
    assert_same_gradients(convert(models[0]), models[1], x)


@devices
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("memory_format", [None, torch.channels_last])
def test_a_model_and_its_copies(device, frozen, memory_format):
    model = network().to(device)
    ours = convert(copy.deepcopy(model), frozen=frozen, memory_format=memory_format)
    for each in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_same_gradients(each, model, image().to(device))


def test_a_frozen_model_that_is_trained_packs_again():
    model, x = network(), image()
    ours = convert(copy.deepcopy(model), frozen=True)
    for each in (model, ours):
        with torch.no_grad():
            each(x)
        each(x).sum().backward()
        torch.optim.SGD(each.parameters(), 0.01).step()
    with torch.no_grad():
        assert_close(ours(x), model(x))


def test_gradients_are_laid_out_as_their_tensors_and_need_no_copy():
    x, w = (channels_last(torch.randn(shape)).requires_grad_() for shape in [(2, 4, 9), (6, 4, 3)])
    y = functional.conv1d(x, w, activation="relu")
    dy = torch.randn_like(y)
    torch.autograd.grad(y, (x, w), dy, retain_graph=True)  # which asks PyTorch for its layout
    (dx, dw), operators = operators_in(lambda: torch.autograd.grad(y, (x, w), dy))
    assert is_channels_last(dx)
    assert dw.stride() == w.stride()
    assert {name for name in operators.split() if name.startswith("aten::")} <= ALLOCATIONS


LAYOUTS = [torch.clone, channels_last, lambda t: t.transpose(0, 1).contiguous().transpose(0, 1)]


@devices
@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("name", ["conv1d", "conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"])
def test_weight_gradients_have_pytorchs_strides(name, groups, device):
    rank = int(name[-2])
    for lay_x, lay_w in itertools.product(LAYOUTS[:2], LAYOUTS):
        x = lay_x(torch.randn(2, 4, *[5] * rank, device=device))
        w = lay_w(torch.randn(4, 4 // groups, *[3] * rank, device=device)).requires_grad_()
        got, want = (
            torch.autograd.grad(getattr(home, name)(x, w, groups=groups).square().sum(), w)[0]
            for home in (functional, F)
        )
        assert got.squeeze().stride() == want.squeeze().stride()
        assert_close(got, want)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model, x = network(), image().requires_grad_()
    ours = convert(copy.deepcopy(model))
    checkpoint(ours, x, use_reentrant=reentrant).sum().backward()
    model(x).sum().backward()
    assert_all_close(*[[parameter.grad for parameter in each.parameters()] for each in (ours, model)])


def test_an_empty_batch_has_gradients_of_zero():
    layer = convert(nn.Conv1d(2, 3, 3))
    layer(torch.ones(0, 2, 5)).sum().backward()
    assert not layer.weight.grad.any()
    assert not layer.bias.grad.any()


@devices
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_writes_float32_gradients(device, dtype):
    x, w, bias = (torch.randn(shape).to(dtype).float() for shape in [(2, 8, 40), (8, 8, 3), (8,)])
    tensors = [each.to(device).requires_grad_() for each in (x, w, bias)]
    with torch.autocast(device, dtype):
        y = functional.conv1d(*tensors)
    dy = torch.randn_like(y)
    dx, dw, dbias = torch.autograd.grad(y, tensors, dy)
    expected = torch.autograd.grad(F.conv1d(*tensors), tensors, dy.float())
    assert_close(dx, expected[0], BOUNDS[dtype])
    assert_all_close((dw, dbias), expected[1:])  # never rounded to 16 bits


@devices
@pytest.mark.parametrize("create_graph", [False, True])
def test_under_autocast_the_backward_pass_reads_the_weights_that_the_forward_pass_saw(device, create_graph):
    def gradients(layer):
        with torch.autocast(device, torch.float16):
            y = layer(x)
        with torch.no_grad():
            layer.weight.add_(1)
        (dx,) = torch.autograd.grad(y.sum(), x, create_graph=create_graph)
        return [dx, *torch.autograd.grad(dx.square().sum(), layer.weight)] if create_graph else [dx]

    layer, x = nn.Conv1d(8, 8, 3, device=device), torch.randn(2, 8, 9, device=device, requires_grad=True)
    assert_all_close(gradients(convert(copy.deepcopy(layer))), gradients(layer), 2e-3)  # both sides round


@devices
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_loss_scaling_skips_a_step_that_overflows(device, activation):
    w = nn.Parameter(torch.ones(8, 8, 3, device=device))
    optimiser, scaler = torch.optim.SGD([w], 1e-3), torch.amp.GradScaler(device, 2.0**17, backoff_factor=2.0**-10)
    changed = []
    for _ in range(2):
        with torch.autocast(device, torch.float16):
            y = functional.conv1d(torch.ones(1, 8, 16, device=device), w, activation=activation)
        optimiser.zero_grad()
        scaler.scale(y.float().sum()).backward()
        scaler.step(optimiser)
        scaler.update()
        changed.append(bool((w != 1).any()))
    assert changed == [False, True]


def test_forward_mode_and_torch_func():
    model, x = network(), image()
    ours = convert(copy.deepcopy(model))
    with forward_ad.dual_level():
        assert_close(*[forward_ad.unpack_dual(each(forward_ad.make_dual(x, x))).tangent for each in (ours, model)])
    assert_close(*[torch.vmap(torch.func.grad(lambda x, m=m: m(x[None]).sum()))(x) for m in (ours, model)])


@devices
@pytest.mark.parametrize("transposed", [False, True])
def test_opcheck(device, transposed):
    x, w, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 4, 7), (4, 2, 3), (4,)])
    recipe = Recipe(Geometry(transposed, 2, 1, 0, 1, 2), "tanh", transposed)
    torch.library.opcheck(composite.CONVOLVE, (x, w, bias, None), composite.arguments_for(recipe, [3], None))
    x, w, text = x.detach(), channels_last(w.detach()), to_text(recipe._replace(activation=None), [3])
    torch.library.opcheck(torch.ops.tilefold._forward.default, (x, w, None, None, text, ""))
    torch.library.opcheck(torch.ops.tilefold._forward.scaled, (x, w, None, None, text, "", bias.detach()))
    dy = torch.ops.tilefold._forward(x, w, None, None, text, "")
    torch.library.opcheck(torch.ops.tilefold._backward, (dy, x, w, text, True, w.dtype, w.dtype))


def test_one_graph_serves_every_size():
    model = network()
    ours = convert(copy.deepcopy(model), memory_format=torch.channels_last)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_gradients(compiled, model, image())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_gradients(compiled, model, torch.randn(4, 3, 9, 5))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dynamo", "frozen"), [(True, False), (False, True)])
def test_onnx_export_gives_standard_operators(dynamo, frozen):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model, x, file = nn.Sequential(network(), nn.Conv2d(2, 2, 2, padding="same")).eval(), image(), io.BytesIO()
    expected = model(x)
    with torch.no_grad():
        torch.onnx.export(convert(model, frozen=frozen), (x,), file, input_names=["x"], dynamo=dynamo, verbose=False)
    nodes = onnx.load_from_string(file.getvalue()).graph.node
    assert {node.domain for node in nodes} == {""}
    assert [node.op_type for node in nodes if "Conv" in node.op_type] == ["Conv", "ConvTranspose", "Conv", "Conv"]
    assert_close(onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})[0], expected)


def train(model, batches):
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for x in batches:
        optimiser.zero_grad()
        model(x).square().mean().backward()
        optimiser.step()
    return [parameter.detach() for parameter in model.parameters()]


def rank_of_two(rank, folder):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    model, batches = torch.load(folder / "job", weights_only=False)
    meeting = (folder / "meeting").as_uri()
    torch.distributed.init_process_group("gloo", meeting, timedelta(seconds=120), world_size=2, rank=rank)
    parameters = train(nn.parallel.DistributedDataParallel(model), [x.chunk(2)[rank] for x in batches])
    torch.save(parameters, folder / str(rank))
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks meet on Linux's loopback interface")
def test_two_distributed_ranks_match_one_process(tmp_path):
    model, batches = convert(network(), memory_format=torch.channels_last), [image() for _ in range(3)]
    torch.save((model, batches), tmp_path / "job")
    torch.multiprocessing.spawn(rank_of_two, (tmp_path,), nprocs=2)
    expected = train(model, batches)
    for rank in "01":
        assert_all_close(torch.load(tmp_path / rank), expected)
