"""`tilefold.torch.quantize`."""

import copy
import pickle

import pytest
import torch
from torch import nn

from helpers import DEVICES, assert_close, is_channels_last, operators_in
from tilefold.torch import convert, quantize, revert
from tilefold.torch._ops.int8 import Levels


def network():
    body = nn.Sequential(nn.Conv2d(8, 8, 3, padding="same", padding_mode="reflect", groups=8), nn.SiLU())
    up = nn.ConvTranspose2d(8, 6, 4, 2, 1, groups=2)
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), body, up).eval()


@pytest.mark.parametrize("device", DEVICES)
def test_is_close_to_float_survives_copies_and_reverts(device):
    model, x = network().to(device), torch.randn(4, 3, 15, 17, device=device)
    with torch.no_grad():
        expected, keys = model(x), list(model.state_dict())
        y = quantize(model, [x[:2], (x[2:],)])(x)
        assert 1e-4 < (y - expected).norm() / expected.norm() < 0.02
        assert list(model.state_dict()) == keys
        assert torch.equal(copy.deepcopy(model)(x), y)
        assert torch.equal(pickle.loads(pickle.dumps(model))(x), y)
        assert torch.equal(revert(model)(x), expected)


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
def test_is_exact_for_values_that_lie_on_the_levels_of_their_channel(kind):
    layer = kind(4, 6, 3, stride=2, padding=1, groups=2)
    x = torch.randint(-55, 201, (2, 4, 9)) / 4
    x[0, 0, :2] = torch.tensor([-55, 200]) / 4
    with torch.no_grad():
        layer.weight.random_(-127, 128)[..., 0] = 127
        scales = torch.tensor([1, 1e-3, 0, 7, 0.02, 3])
        layer.weight *= scales.view(2, 3, 1).repeat_interleave(2, 0) if layer.transposed else scales.view(6, 1, 1)
        expected, y = layer(x), quantize(layer, [x])(x)
    for channel in range(6):
        assert_close(y[:, channel], expected[:, channel])


def test_skipped_layers_stay_float_and_calibration_changes_no_statistics():
    model, x = network(), torch.randn(2, 3, 9, 9)
    with torch.no_grad():
        expected = model(x)
        quantize(model.train(), [x + 5], skip=["0", "3", "4*"])
        assert model[1].training
        assert_close(model.eval()(x), expected)


def test_warns_of_a_layer_that_calibration_missed():
    model = nn.Conv1d(2, 2, 1)
    model.spare = nn.Conv1d(2, 2, 1)
    with pytest.warns(UserWarning, match="spare: no calibration batch reached it"):
        quantize(model, [{"input": torch.randn(1, 2, 4)}])


def test_view_works_after_a_layer_unless_channels_last_is_asked_for():
    model, x = network(), torch.randn(2, 3, 9, 9)
    assert quantize(model, [x])(x).is_contiguous()
    assert is_channels_last(quantize(model, [x], memory_format=torch.channels_last)(x))


def test_refuses_integers_and_export(without_tf32):
    x = torch.randn(1, 2, 4)
    layer = quantize(nn.Conv1d(2, 2, 1), [x])
    with pytest.raises(TypeError, match=r"input is torch\.uint8"):
        layer(x.byte())
    with pytest.raises(RuntimeError, match="cannot be exported"):
        torch.export.export(layer, (x,))


def test_follows_a_change_of_the_weights():
    x = torch.randn(1, 2, 4)
    layer = quantize(nn.Conv1d(2, 2, 1, bias=False), [x])
    with torch.no_grad():
        y = layer(x)
        layer.weight.neg_()
        assert torch.equal(layer(x), -y)


@pytest.mark.parametrize("device", DEVICES)
def test_a_nan_reaches_the_outputs_whose_window_holds_it(device):
    model, x = network().to(device), torch.randn(2, 3, 21, 23, device=device)
    ours = quantize(copy.deepcopy(model), [x])
    clean = ours(x)
    x[1, 2, 9, 4] = torch.nan
    y, lost = ours(x), copy.deepcopy(model).cpu().double()(x.cpu().double()).isnan().to(device)
    assert torch.equal(y.isnan(), lost)
    assert torch.equal(y[~lost], clean[~lost])


def test_converting_again_keeps_the_levels_and_the_folding():
    x = torch.randn(2, 3, 9, 9)
    model = quantize(network(), [x])
    expected = model(x)
    y, operators = operators_in(lambda: convert(model, memory_format=torch.channels_last)(x))
    assert_close(y, expected)
    assert "batch_norm" not in operators


@pytest.mark.parametrize("index", range(3))
def test_a_module_with_a_hook_is_not_folded(index):
    model, x, seen = network(), torch.randn(2, 3, 9, 9), []
    for each in (quantize(copy.deepcopy(model), [x]), model):
        each[index].register_forward_hook(lambda module, args, y: seen.append(y))
        each(x)
    assert_close(*seen, 0.02)


@pytest.mark.parametrize(
    "activation", [nn.ReLU6(), nn.Hardtanh(-0.3, 0.2), nn.GELU(), nn.GELU("tanh"), nn.Hardswish(), nn.ELU()], ids=repr
)
def test_activations_after_a_layer(activation):
    x = 10 * torch.randn(2, 3, 9, 9)
    model = quantize(nn.Sequential(nn.Conv2d(3, 4, 3), activation), [x])
    assert_close(model(x), activation(model[0](x)))


def test_a_layer_whose_sums_could_wrap_stays_float():
    layer, x = nn.Conv1d(1024, 1, 65, bias=False), torch.ones(1, 1024, 65)
    nn.init.ones_(layer.weight)
    with pytest.warns(UserWarning, match="66560 terms"):
        assert quantize(layer, [x])(x).item() == pytest.approx(66560)


def test_the_output_has_the_type_that_autocast_gives():
    x = torch.randn(1, 2, 4)
    with torch.autocast("cpu", torch.bfloat16):
        assert quantize(nn.Conv1d(2, 2, 1), [x])(x).dtype == torch.bfloat16


def test_refuses_a_gradient():
    x = torch.randn(1, 2, 4, requires_grad=True)
    with pytest.raises(NotImplementedError):
        quantize(nn.Conv1d(2, 2, 1).requires_grad_(False), [x])(x).sum().backward()


@pytest.mark.parametrize(
    ("kind", "words", "batches", "skip"),
    [
        (ValueError, "is empty", [], ()),
        (ValueError, "must be finite", [torch.full((1, 3, 9, 9), torch.nan)], ()),
        (TypeError, "is a Tensor", torch.ones(1, 3, 9, 9), ()),
        (ValueError, "skip has 'head'", [torch.ones(1, 3, 9, 9)], "head"),
    ],
)
def test_bad_arguments_leave_the_model_as_it_was(kind, words, batches, skip):
    model = network()
    with pytest.raises(kind, match=words):
        quantize(model, batches, skip=skip)
    assert type(model[0]) is nn.Conv2d
    assert not model[0]._forward_pre_hooks


def test_levels_are_rounded_and_clipped_in_any_memory_order():
    levels = Levels(0.25, 100)
    x = torch.randn(2, 5, 71, 90) * 20
    x[0, 0, 0, :4] = torch.tensor([torch.inf, -torch.inf, 0.124, 0.126])
    for view in (x, x.contiguous(memory_format=torch.channels_last), x[..., ::2], x[:1].expand(3, -1, -1, -1), x[:0]):
        assert torch.equal(levels.of(view)[0], (view * 4 + 100.5).clamp(0, 255).to(torch.uint8))
    assert levels.of(x)[0][0, 0, 0, :4].tolist() == [255, 0, 100, 101]
