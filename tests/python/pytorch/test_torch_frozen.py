"""`convert(frozen=True)` keeps the weights packed, and still computes what the model would."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

from helpers import DEVICES, assert_close, needs_jit_trace
from test_torch_convert import image, network
from tilefold.torch import convert, quantize, revert

pytestmark = pytest.mark.usefixtures("no_grad", "without_tf32")
devices = pytest.mark.parametrize("device", DEVICES)


def wide_layer(device="cpu"):
    """Far more weights than a sample holds, and an input that shows each of them."""
    return nn.Conv1d(256, 256, 3, device=device), torch.ones(1, 256, 3, device=device)


def packed_bytes(layer):
    return layer._tilefold.kept.packed.bytes


@devices
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_packs_once(device, mode):
    with mode():
        layer, x = wide_layer(device)
        y = convert(layer, frozen=True)(x)
        layer.weight.data[7, 9, 1] = 100  # which leaves no trace, and is in no sample
        assert torch.equal(layer.eval().to(device)(x), y)
        layer.load_state_dict(layer.state_dict())
        assert layer(x)[0, 7] > 90


def set_in_place(layer, value):
    layer.weight[7, 9, 1] = value


def assign_data(layer, value):
    for _ in range(2):  # so that the second may take the address that the weights had
        layer.weight.data = layer.weight.data.clone()
    layer.weight.data[7, 9, 1] = value


def swap(layer, value):
    other = nn.Parameter(layer.weight.clone())
    other.data[7, 9, 1] = value
    torch.utils.swap_tensors(layer.weight, other)


@devices
@pytest.mark.parametrize("change", [set_in_place, assign_data, swap])
def test_one_changed_value_is_seen_if_pytorch_knows_of_it(change, device):
    layer, x = wide_layer(device)
    convert(layer, frozen=True)(x)
    for value in (100, 200, 300):
        change(layer, value)
        assert_close(layer(x), F.conv1d(x, layer.weight, layer.bias))


@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_computed_weights_are_followed_whole(norm, quantized):
    layer, x = wide_layer()
    layer = quantize(norm(layer), [x]) if quantized else convert(norm(layer), frozen=True)
    layer(x)
    max(layer.parameters(), key=torch.numel).data[7] = 1
    assert_close(layer(x)[0, 7], F.conv1d(x, layer.weight, layer.bias)[0, 7])


def step(model, x, parameters, evaluate_first=False):
    with torch.enable_grad():
        model(x).square().mean().backward()
    if evaluate_first:
        model(x)
    torch.optim.SGD(parameters, 0.1, fused=True).step()


def from_a_vector(model, x):
    nn.utils.vector_to_parameters(2 * nn.utils.parameters_to_vector(model.parameters()), model.parameters())


CHANGES = {
    "fused step": lambda model, x: step(model, x, model.parameters(), True),
    "fused step of the norm": lambda model, x: step(model, x, model[1].parameters()),
    "other weights": lambda model, x: [functional_call(model, {"0.weight": k * model[0].weight}, x) for k in range(3)],
}
UNTRAINED_CHANGES = {
    "vector": from_a_vector,
    "add to the data": lambda model, x: model[0].weight.data.add_(0.1),
    "copy to the data": lambda model, x: model[3].weight.data.copy_(model[3].weight.flip(0)),
    "change the bias's data": lambda model, x: model[6].bias.data.neg_(),
    "change the norm's data": lambda model, x: model[1].running_var.data.mul_(3),
    "train the norm": lambda model, x: model[1].train()(x.repeat(1, 3, 1, 1)[:, :8]),
    "change eps": lambda model, x: setattr(model[1], "eps", 1.0),
    "replace a parameter": lambda model, x: setattr(model[6], "bias", nn.Parameter(x.new_ones(2))),
    "patch _conv_forward": lambda model, x: setattr(model[6], "_conv_forward", lambda x, w, bias: F.conv2d(x, -w)),
}
CHANGES |= UNTRAINED_CHANGES


@devices
@pytest.mark.parametrize("name", CHANGES)
def test_a_frozen_model_follows_each_change(name, device):
    model, x = network().to(device), image().to(device)
    ours = convert(copy.deepcopy(model), frozen=True)
    ours(x)
    during = [CHANGES[name](each, x) for each in (ours, model)]
    for pair in zip(*[each if isinstance(each, list) else [] for each in during], strict=True):
        assert_close(*pair)
    assert_close(ours.eval()(x), model.eval()(x), 1e-4)  # a step amplifies the gradients' rounding


@devices
@pytest.mark.parametrize("name", UNTRAINED_CHANGES)
def test_a_quantised_model_follows_each_change(name, device):
    x = image().to(device)
    used = quantize(network().to(device), [x])
    fresh, before = copy.deepcopy(used), used(x)
    for each in (used, fresh):
        CHANGES[name](each, x)
    assert torch.equal(used.eval()(x), fresh.eval()(x))
    assert not torch.equal(used(x), before)


@pytest.mark.parametrize("spectral_norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_frozen_spectral_norm_goes_on_iterating_in_training(spectral_norm):
    layer, x = spectral_norm(nn.Conv2d(3, 4, 3)), image()
    for buffer in layer.buffers():
        buffer.copy_(F.normalize(torch.rand_like(buffer), dim=0))
    ours = convert(copy.deepcopy(layer), frozen=True)
    for training in (False, True, True, False):
        assert_close(ours.train(training)(x), layer.train(training)(x))


def test_a_gradient_reaches_frozen_weights_that_are_no_parameter():
    layer, w = convert(nn.Conv1d(1, 1, 1, bias=False), frozen=True), torch.ones(1, 1, 1, requires_grad=True)
    del layer.weight
    with torch.enable_grad():
        layer.weight = 2 * w
        layer(torch.ones(1, 1, 3)).sum().backward()
    assert w.grad == 6


def test_the_packed_copies_are_bounded_and_go_with_the_weights():
    layer = convert(nn.Conv2d(128, 128, 3, padding=1), frozen=True)
    for height in range(1, 40, 3):
        for width in (1, 7, 18, 32):
            layer(torch.zeros(1, 128, height, width))
            assert 0 < packed_bytes(layer) <= 12 * layer.weight.nbytes
    layer.half()
    assert packed_bytes(layer) == 0
    layer(torch.zeros(1, 128, 4, 4, dtype=torch.float16))
    packed = layer._tilefold.kept.packed
    revert(layer)
    gc.collect()
    assert packed.bytes == 0


@needs_jit_trace
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_frozen_model_passes_the_checks_of_jit_trace():
    model, x = network(), image()
    with torch.enable_grad():
        traced = torch.jit.trace(convert(copy.deepcopy(model), frozen=True), image())
    assert_close(traced(x), model(x))
